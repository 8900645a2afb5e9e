"""The scale and zero point of an activation, and the nodes that quantize and dequantize it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from onnx_ir import Value

from onnxopt.graph.marks import Mark
from onnxopt.graph.values import Array, numpy_dtype
from onnxopt.rewrite import Builder

PER_CHANNEL_OPSET = 13
_TINY = 1e-12
# The ranges that are tried, as shares of the one that calibration saw.
_SHARES = np.geomspace(1.25, 0.25, 15)
# An outlier says more than its square suggests, and other inputs will have larger ones.
_CLIPPING_WEIGHT = 8
_INTEGERS = Mark[dict["Encoding", Value]]("integers")


@dataclass(frozen=True)
class QuantParams:
    """x ≈ scale · (q − zero), for q in uint8."""

    scale: float
    zero: int

    @classmethod
    def spanning(cls, low: float, high: float) -> QuantParams:
        """The parameters whose range is from low to high, widened to hold 0."""
        low, high = min(float(low), 0), max(float(high), 0)
        scale = max(high - low, _TINY) / 255
        return cls(scale, round(-low / scale))

    @property
    def operands(self) -> tuple[Array, Array]:
        return np.array(self.scale, np.float32), np.array(self.zero, np.uint8)

    @property
    def bounds(self) -> tuple[float, float]:
        return -self.zero * self.scale, (255 - self.zero) * self.scale

    def snap(self, data: Array) -> Array:
        """The data after it has been quantized and dequantized."""
        return np.asarray(np.clip(np.rint(data / self.scale), -self.zero, 255 - self.zero) * self.scale)

    def quantize(self, g: Builder, x: Value) -> Value:
        return g.op("QuantizeLinear", x, *self.operands)

    def dequantize(self, g: Builder, integers: Value) -> Value:
        return g.op("DequantizeLinear", integers, *self.operands)


@dataclass(frozen=True, eq=False)
class Encoding:
    """How a value of a region is held in integers: its channels are equalized, and then quantized."""

    params: QuantParams
    divisors: Array = field(default_factory=lambda: np.ones(1, np.float32))
    # The number of axes after that of the channels.
    spatial: int = 0
    # Its readers cannot tell the values below this apart, so the range need not hold them.
    floor: float = -np.inf

    def encode(self, g: Builder, x: Value) -> Value:
        """The integers of x. Those that it was decoded from, or that another reader has made, serve again."""
        known = _INTEGERS.get(x) or _INTEGERS.set(x, {})
        if self not in known or (node := known[self].producer()) is None or node.graph is not g.graph:
            known[self] = self.params.quantize(g, self._times(g, x, 1 / self.divisors))
        return known[self]

    def decode(self, g: Builder, integers: Value) -> Value:
        """The floats that the integers stand for. These nodes go if every reader takes the integers."""
        x = self._times(g, self.params.dequantize(g, integers), self.divisors)
        _INTEGERS.set(x, {self: integers})
        return x

    def _times(self, g: Builder, x: Value, factors: Array) -> Value:
        return x if factors.size == 1 else g.op("Mul", x, factors.reshape(-1, *[1] * self.spatial))


def search_params(
    typical: Array, peaks: Array, count: int, headroom: float, ceiling: float = np.inf
) -> QuantParams:
    """The parameters that best trade rounding against clipping, for a tensor of `count` elements.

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
    return QuantParams.spanning(low * headroom, min(high * headroom, ceiling))


def stored_as(g: Builder, integers: Value | Array, scale: Array, axis: int) -> Value:
    """A constant in QDQ form. Before opset 13 the scales must all be equal."""
    dtype = numpy_dtype(integers) if isinstance(integers, Value) else integers.dtype
    if g.opset < PER_CHANNEL_OPSET:
        return g.op("DequantizeLinear", integers, scale[0], np.zeros((), dtype))
    return g.op("DequantizeLinear", integers, scale, np.zeros(scale.shape, dtype), axis=axis)
