"""The 256 levels that an activation is rounded to, and the nodes that take it there and back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from onnxopt.graph.nodes import first_input
from onnxopt.graph.values import Array, readers
from onnxopt.rewrite import Builder

PER_CHANNEL_OPSET = 13
_TINY = 1e-12
# The ranges that are tried, as shares of the one that calibration saw.
_SHARES = np.geomspace(1.25, 0.25, 15)
# An outlier says more than its square suggests, and other inputs will have larger ones.
_CLIPPING_WEIGHT = 8


@dataclass(frozen=True)
class Grid:
    scale: float
    zero: int

    @classmethod
    def spanning(cls, low: float, high: float) -> Grid:
        low, high = min(float(low), 0), max(float(high), 0)
        scale = max(high - low, _TINY) / 255
        return cls(scale, round(-low / scale))

    @property
    def operands(self) -> tuple[Array, Array]:
        return np.array(self.scale, np.float32), np.array(self.zero, np.uint8)

    def snap(self, data: Array) -> Array:
        return np.asarray(np.clip(np.rint(data / self.scale), -self.zero, 255 - self.zero) * self.scale)

    def quantize(self, g: Builder, x: Value) -> Value:
        """The integers of x. They are taken from the node before, or from another reader, if they exist."""
        if (node := x.producer()) is not None and node.meta.get("from_grid") == self:
            return first_input(node)
        node = next((reader for reader in readers(x) if reader.meta.get("to_grid") == self), None)
        if node is None:
            node = g.node("QuantizeLinear", x, *self.operands)
            node.meta["to_grid"] = self
        return node.outputs[0]

    def dequantize(self, g: Builder, integers: Value) -> Value:
        node = g.node("DequantizeLinear", integers, *self.operands)
        node.meta["from_grid"] = self
        return node.outputs[0]

    def round_trip(self, g: Builder, x: Value) -> Value:
        return self.dequantize(g, self.quantize(g, x))


def search_grid(typical: Array, peaks: Array, count: int, headroom: float, ceiling: float = np.inf) -> Grid:
    """The grid that best trades rounding against clipping, for a tensor of `count` elements.

    `typical` is a random few of them, and `peaks` are the extremes, which such a draw would miss.
    """
    typical, peaks = typical.ravel()[:: typical.size // 2**15 | 1], peaks.ravel()
    rounded_share = np.count_nonzero(typical) / typical.size

    def error(low: float, high: float) -> float:
        drawn, extreme = (np.square(data - np.clip(data, low, high)).sum() for data in (typical, peaks))
        clipping = max(drawn / typical.size, extreme / count)
        return float(rounded_share * ((high - low) / 255) ** 2 / 12 + _CLIPPING_WEIGHT * clipping)

    low, high = min(float(peaks.min()), 0), max(float(peaks.max()), 0)
    high = min((float(high * share) for share in _SHARES), key=lambda bound: error(low, bound))
    low = min((float(low * share) for share in _SHARES), key=lambda bound: error(bound, high))
    return Grid.spanning(low * headroom, min(high * headroom, ceiling))


def stored_as(g: Builder, integers: Array, scale: Array, axis: int) -> Value:
    """A constant in QDQ form. Before opset 13 the scales must all be equal."""
    if g.opset < PER_CHANNEL_OPSET:
        return g.op("DequantizeLinear", integers, scale[0], np.zeros((), integers.dtype))
    return g.op("DequantizeLinear", integers, scale, np.zeros(scale.shape, integers.dtype), axis=axis)
