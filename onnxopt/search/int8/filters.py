"""The int8 weights of a Conv, and the nodes that apply them to integers."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx_ir import Value

from onnxopt.graph.values import Array
from onnxopt.rewrite import Builder
from onnxopt.search.int8.params import QuantParams, stored_as
from onnxopt.search.int8.unit import ModelCopy

# ONNX Runtime's direct kernels take channels in fours, and at least a block of outputs. A depthwise one takes
# whole blocks. Other Convs go through a general kernel, at half the speed or less.
_QUAD, _BLOCK = 4, 16
# With no more weights than this, a depthwise Conv gains less from whole blocks than the Pad costs.
_FEW_DEPTHWISE_WEIGHTS = 256
# The accumulator has 32 bits, and the products need their share.
_LARGEST_BIAS = 2.0**30
_TINY = 1e-12


@dataclass(frozen=True, eq=False)
class Filters:
    """int8 weights of [output, input of a group, *kernel], with a scale for each output."""

    integers: Array
    scale: Array
    groups: int
    # Whether zero channels may be added to the input, which is slow for each pixel once they are last.
    pads_input: bool = False

    @classmethod
    def scaling(cls, factors: Array, least: Array | float, axes: int) -> Filters:
        """The depthwise filters that multiply each channel by a factor. One below `least` counts as 0."""
        scale = np.maximum(np.abs(factors), np.maximum(least, _TINY)).astype(np.float32)
        return cls(np.rint(factors / scale).astype(np.int8).reshape(-1, *[1] * (axes - 1)), scale, len(scale))

    def convolve(
        self,
        g: Builder,
        copy: ModelCopy,
        x: Value,
        bias: Array,
        params: tuple[QuantParams, QuantParams],
        **settings: Any,
    ) -> Value:
        """The integers of the Conv of the integers x. `params` are those of its input and of its result."""
        before, after = params
        steps = np.rint(bias / self.scale / before.scale).astype(np.int32)
        if not g.has("QLinearConv"):
            w = stored_as(g, copy.constant(self.integers), self.scale, 0)
            b = stored_as(g, steps, self.scale * np.float32(before.scale), 0)
            y = g.op("Conv", before.dequantize(g, x), w, b, group=self.groups, **settings)
            return after.quantize(g, y)
        wide = self._aligned
        if added := wide._inputs - self._inputs:
            ends = [0, added, *[0] * (self.integers.ndim - 2)]
            x = g.op("Pad", x, pads=[0] * len(ends) + ends)
        zeros = np.zeros(len(wide.scale), np.int8)
        operands = (*before.operands, copy.constant(wide.integers), wide.scale, zeros, *after.operands)
        steps = np.pad(steps, (0, len(zeros) - len(steps)))
        y = g.op("QLinearConv", x, *operands, steps, group=wide.groups, **settings)
        if len(wide.scale) == len(self.scale):
            return y
        return g.op("Slice", y, starts=[0], ends=[len(self.scale)], axes=[1])

    @property
    def _inputs(self) -> int:
        return int(self.integers.shape[1]) * self.groups

    @functools.cached_property
    def _aligned(self) -> Filters:
        """The filters with zeros for the channels that the direct kernels lack."""
        outputs, inputs, *kernel = self.integers.shape
        more_inputs = more_outputs = more_groups = 0
        if self.groups == 1:
            more_inputs = -inputs % _QUAD if self.pads_input else 0
            is_direct = (inputs + more_inputs) % _QUAD == 0
            more_outputs = max(-outputs % _QUAD, _BLOCK - outputs) if is_direct else 0
        elif self.groups == outputs and inputs == 1 and self.integers.size > _FEW_DEPTHWISE_WEIGHTS:
            more_outputs = more_groups = -outputs % _BLOCK
        return Filters(
            np.pad(self.integers, [(0, more_outputs), (0, more_inputs), *[(0, 0)] * len(kernel)]),
            np.pad(self.scale, (0, more_outputs), "edge"),
            self.groups + more_groups,
        )


def least_scale(bias: Array, before: QuantParams) -> Array:
    """The weights' scale below which the bias would overflow, as in a channel that is nearly all bias."""
    return np.asarray(np.abs(bias) / before.scale / _LARGEST_BIAS)
