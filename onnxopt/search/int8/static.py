"""Convs that read and write integers, with static scales that calibration fixes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.layer import Layer
from onnxopt.analysis.phases import as_phases, cropped, interleaved
from onnxopt.graph.nodes import first_input, operand
from onnxopt.graph.values import Array
from onnxopt.rewrite import Builder
from onnxopt.rules.conv.common import channels_first, channels_last
from onnxopt.search.int8.calibration import ActivationStats
from onnxopt.search.int8.channels_last import sources
from onnxopt.search.int8.coherence import felt_square
from onnxopt.search.int8.filters import Filters, least_scale
from onnxopt.search.int8.params import Encoding
from onnxopt.search.int8.regions import RegionOp
from onnxopt.search.int8.rounding import round_weights
from onnxopt.search.int8.unit import ModelCopy, some

# No output channel is taken to be quieter than this.
_LEAST_GAIN = 0.02
# A ConvTranspose's attributes that the Conv of its phases leaves out.
_NOT_OF_PHASES = dict.fromkeys(("auto_pad", "kernel_shape", "output_padding", "strides"))


class Kernel:
    """A Conv as a matrix for each group, with the patches of its input that calibration drew.

    A ConvTranspose is the Conv that computes its phases.
    """

    def __init__(self, layer: Layer, patches: Array) -> None:
        self.layer, self.phases = layer, as_phases(layer.node)
        weights = layer.weights().astype(np.float32)
        weights = weights.reshape(layer.out_channels, -1, *layer.stored_shape[2:])
        self._weights = weights if self.phases is None else self.phases.weights(weights)
        self._patches = patches.reshape(len(patches), layer.groups, self._weights.shape[1], -1)
        # Whether the runtime is known to add the products of channels 2i and 2i + 1 first.
        self.has_pairs = self._weights.shape[1] % 2 == 0

    @property
    def pads_input(self) -> bool:
        """Whether there is enough work for each input pixel to pay for a Pad. A model's input needs less."""
        node = self.layer.node
        is_strided = self.phases is None and max(operand(node, "strides") or [1]) > 1
        return max(self._weights.shape[2:]) > 1 and (not is_strided or sources(node) == {None})

    def by_output(self, vector: Array) -> Array:
        """Numbers for the channels of the result, or one for all, as [group, output, 1]."""
        repeats = 1 if self.phases is None else math.prod(self.phases.counts)
        every = np.tile(np.broadcast_to(vector, self.layer.out_channels), repeats)
        return every.reshape(self.layer.groups, -1, 1)

    def weights(self, divisors: Array) -> Array:
        """[group, output, input], for an input that these divisors have equalized."""
        grouped = self._weights.reshape(self.layer.groups, -1, *self._patches.shape[2:])
        return self._in_pairs(grouped * self._by_input(divisors))

    def rows(self, divisors: Array, *, every: bool = True) -> Array:
        """[group, position, input]: the patches of the equalized input, or some of them."""
        patches = self._patches if every else some(self._patches)
        return self._in_pairs(patches.swapaxes(0, 1) / self._by_input(divisors))

    def input_noise(self, encoding: Encoding) -> float:
        """The noise that rounding the input and the weights causes."""
        weights, rows = some(self.weights(encoding.divisors), 1), self.rows(encoding.divisors, every=False)
        rounded = round_weights(weights, paired=self.has_pairs).values
        errors = encoding.params.snap(rows) @ rounded.swapaxes(1, 2) - rows @ weights.swapaxes(1, 2)
        return felt_square(errors - errors.mean(1, keepdims=True))  # The bias makes up for the mean.

    @property
    def gains(self) -> Array:
        """The squared norm of each output channel's weights, as a multiple of the mean."""
        squares = np.square(self._weights).reshape(len(self._weights), -1).sum(1)
        by_channel = squares.reshape(-1, self.layer.out_channels).mean(0)
        return np.asarray(np.maximum(by_channel / (by_channel.mean() or 1), _LEAST_GAIN))

    def stored(self, integers: Array) -> Array:
        """Numbers in the order of `weights`, as [output, input of a group, *kernel]."""
        outputs, channels, *_ = self._weights.shape
        paired = integers.reshape(outputs, channels // (1 + self.has_pairs), -1, 1 + self.has_pairs)
        return paired.swapaxes(2, 3).reshape(self._weights.shape)

    def _by_input(self, divisors: Array) -> Array:
        return np.broadcast_to(divisors, self.layer.in_channels).reshape(self.layer.groups, 1, -1, 1)

    def _in_pairs(self, array: Array) -> Array:
        """[group, n, channel, kernel position] as [group, n, input], with each pair side by side."""
        groups, count, _, positions = array.shape
        paired = array.reshape(groups, count, -1, 1 + self.has_pairs, positions)
        return paired.swapaxes(3, 4).reshape(groups, count, -1)


@dataclass(frozen=True, eq=False)
class StaticConv:
    """A Conv with the encodings of its input and of its result, in one static scheme."""

    kernel: Kernel
    before: Encoding
    after: Encoding

    @property
    def weights(self) -> Array:
        """[group, output, input], between the equalized input and the equalized result."""
        return np.asarray(self.kernel.weights(self.before.divisors) / self._divisors)

    @property
    def bias(self) -> Array:
        return np.asarray(self.kernel.by_output(self.kernel.layer.bias()) / self._divisors)

    @property
    def rows(self) -> Array:
        return self.kernel.rows(self.before.divisors)

    @property
    def _divisors(self) -> Array:
        return self.kernel.by_output(self.after.divisors)


class StaticWeights:
    """A weight that is rounded once for all the Convs that read it. If several do, none may be equalized."""

    def __init__(self, convs: Sequence[StaticConv], per_channel: bool) -> None:
        self._convs, self._per_channel = convs, per_channel

    @functools.cached_property
    def _numbers(self) -> tuple[Filters, dict[StaticConv, Array]]:
        """The filters, and each Conv's bias with their mean error taken out."""
        kernel, weights = self._convs[0].kernel, self._convs[0].weights
        rows = {conv: conv.rows for conv in self._convs}
        least = np.max([least_scale(conv.bias, conv.before.params) for conv in rows], 0)
        guide = np.concatenate([*rows.values()], 1)
        rounded = round_weights(
            weights, guide, paired=kernel.has_pairs, per_channel=self._per_channel, least=least
        )
        biases = {}
        for conv, own in rows.items():
            exact, seen = (each.mean(1)[..., None] for each in (own, conv.before.params.snap(own)))
            biases[conv] = (conv.bias + weights @ exact - rounded.values @ seen).ravel()
        integers, scale = kernel.stored(rounded.integers), rounded.scale.ravel()
        return Filters(integers, scale, kernel.layer.groups, kernel.pads_input), biases

    def build(self, g: Builder, copy: ModelCopy, conv: StaticConv) -> dict[Value, Value]:
        """The replacement for one of the Convs, in a copy of the model."""
        (filters, biases), node = self._numbers, copy.node(conv.kernel.layer.node)
        x, params = conv.before.encode(g, first_input(node)), (conv.before.params, conv.after.params)
        convolve = functools.partial(filters.convolve, g, copy, x, biases[conv], params, like=node)
        if (phases := conv.kernel.phases) is None:
            y = convolve()
        else:
            spatial, channels = len(phases.counts), conv.kernel.layer.out_channels
            wide = channels_last(g, convolve(pads=phases.window.pads, **_NOT_OF_PHASES), spatial)
            image = cropped(g, interleaved(g, wide, phases.counts, channels), phases.before, phases.after)
            y = channels_first(g, image, spatial)
        return {RegionOp.at(node).result: conv.after.decode(g, y)}


def output_noise(seen: ActivationStats, encoding: Encoding, gains: Array | float = 1.0) -> float:
    """The noise that quantizing a value causes. A channel of a small gain feels it the more."""
    rows = np.maximum(some(seen.rows), encoding.floor)
    errors = encoding.params.snap(rows / encoding.divisors) * encoding.divisors - rows
    return felt_square(errors / np.sqrt(gains))
