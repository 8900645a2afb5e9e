"""The variants of a tiled convolution, and a count of each one's work that rules most of them out."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnxopt.rules.conv.bilinear import Bilinear, direct, fourier, winograd
from onnxopt.rules.conv.common import Convolution

# The cost of moving one number, in multiply-adds.
_MOVE = 10
# What a core can keep near at hand, between its caches.
_CACHE_BYTES = 8 * 2**20
# The count is rough, so anything this close to the best is timed.
_MARGIN = 1.2
# Tiles to a strip: enough to pay for reading the weights once more.
_STRIP = 128


@dataclass(frozen=True)
class Method:
    make: Callable[[int, int], Bilinear] | None
    span: int
    strip: int | None = None
    # With few tiles, the runtime spends longer rearranging the right operand of a MatMul than using it.
    weights_first: bool = False

    def algorithms(self, conv: Convolution) -> list[Bilinear] | None:
        """One for each axis, or None if the kernel does not fit the tile."""
        kernel = conv.window.kernel
        if self.make is None:
            return [direct(taps) for taps in kernel]
        if max(kernel) >= self.span:
            return None
        return [direct(1) if taps == 1 else self.make(self.span, taps) for taps in kernel]


_TILES = {
    **{f"Winograd {span}": (winograd, span) for span in (4, 6, 8)},
    **{f"FFT {span}": (fourier, span) for span in (16, 32, 64)},
}
METHODS = {
    **{name: Method(*tile) for name, tile in _TILES.items()},
    **{f"{name}, weights first": Method(*tile, weights_first=True) for name, tile in _TILES.items()},
    **{f"{name}, strips": Method(*tile, strip=_STRIP) for name, tile in _TILES.items()},
    "direct, strips": Method(None, 1, strip=1024),
}


def shortlist(conv: Convolution, result_shape: tuple[int, ...]) -> list[str]:
    """The methods that may win at this size."""
    inputs, outputs = conv.layer.in_channels, conv.layer.out_channels
    pixels = math.prod(result_shape) // outputs
    plain = pixels * outputs * inputs * math.prod(conv.window.kernel)
    costs = {name: _cost(method, conv, result_shape) for name, method in METHODS.items() if method.make}
    found = [name for name, cost in costs.items() if cost < min(0.95 * plain, _MARGIN * min(costs.values()))]
    # The largest Winograd tile may prove too inexact, so the next is timed beside it.
    smaller = (name.replace("Winograd 8", "Winograd 6") for name in list(found))
    found += [name for name in smaller if name not in found and costs[name] < 0.95 * plain]
    # The direct method saves no arithmetic, but it can start a chain without a change of layout.
    is_start = pixels > 4096 and conv.axes == 2 and inputs <= 4 and outputs >= 16
    return found or ["direct, strips"] * is_start


def _cost(method: Method, conv: Convolution, result_shape: tuple[int, ...]) -> float:
    algorithms = method.algorithms(conv)
    if algorithms is None:
        return math.inf
    inputs, outputs = conv.layer.in_channels, conv.layer.out_channels
    axes = zip(result_shape[2:], algorithms, conv.window.dilations, strict=True)
    tiles = result_shape[0] * math.prod(d * math.ceil(size / (a.outputs * d)) for size, a, d in axes)
    products = math.prod(algorithm.products for algorithm in algorithms)
    fits = 4 * tiles * products * (inputs + outputs) <= _CACHE_BYTES
    if method.strip is not None:
        is_apt = tiles > method.strip
    else:
        is_apt = tiles <= 100 if method.weights_first else tiles > 32 and (fits or tiles <= _STRIP)
    transforms = sum(
        inputs * (a.span + 1.5 * _MOVE) + outputs * (a.outputs + _MOVE) for a in algorithms if a.span > 1
    )
    per_product = inputs * outputs + _MOVE * inputs + transforms
    return products * (tiles * per_product + _MOVE * inputs * outputs) if is_apt else math.inf
