"""The variants of a fast convolution, and an estimate of each one's cost that rules most of them out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from onnxopt.graph.window import Window
from onnxopt.rules.conv.bilinear import Bilinear, direct, fourier, winograd

# The cost of moving one number, in multiply-adds.
MOVE = 10
# The numbers that fit in a core's own cache, and those that it can keep in the shared one.
_OWN_CACHE, _SHARED_CACHE = 2**19, 2**21
# The estimates are rough, so anything this close to the best is timed.
_MARGIN, _MOST_TILE_METHODS = 1.15, 3
# Tiles of pixels cost this much more than their parts add up to: their layout is dear to enter and leave.
_TILE_HANDICAP, _BLOCKS_HANDICAP = 1.35, 1.1
# Starting on a row costs as much as this many more pixels in it.
_ROW_OVERHEAD = 2
# A method that is estimated to take a larger share of the plain Conv's time gains nothing in a model.
_MOST_SHARE = 0.8
# Tiles to a strip: enough to pay for reading the weights once more.
_STRIP = 128
_BLOCK = 16


@dataclass(frozen=True)
class Problem:
    """A convolution at the size for which it is tuned."""

    window: Window
    inputs: int
    result_shape: tuple[int, ...]
    is_threaded: bool

    @property
    def outputs(self) -> int:
        return self.result_shape[1]

    @property
    def pixels(self) -> int:
        return math.prod(self.result_shape) // self.outputs

    @property
    def plain_cost(self) -> float:
        return (self.pixels + MOVE) * self.outputs * self.inputs * math.prod(self.window.kernel)


@dataclass(frozen=True)
class TileMethod:
    """A transform along every axis."""

    make: Callable[[int, int], Bilinear]
    span: int
    strip: int | None = None
    # With few tiles, the runtime spends longer rearranging the right operand of a MatMul than using it.
    weights_first: bool = False
    # The products are a grouped Conv, whose weights the runtime has ready in its blocked layout.
    in_blocks: bool = False

    def fits(self, window: Window) -> bool:
        # Rounding errors multiply across the axes, so the largest Winograd tiles take only one.
        is_too_inexact = self.make is winograd and self.span > 8 and sum(k > 1 for k in window.kernel) > 1
        return max(window.kernel) < self.span and not is_too_inexact

    def algorithms(self, window: Window) -> list[Bilinear]:
        """One algorithm for each axis."""
        return [direct(taps) if taps == 1 else self.make(self.span, taps) for taps in window.kernel]

    def cost(self, problem: Problem) -> float:
        """The estimated cost, which is infinite where another arrangement of the same tiles is better."""
        algorithms, inputs, outputs = self.algorithms(problem.window), problem.inputs, problem.outputs
        axes = zip(problem.result_shape[2:], algorithms, problem.window.dilations, strict=True)
        per_image = math.prod(d * math.ceil(size / (a.outputs * d)) for size, a, d in axes)
        tiles, products = problem.result_shape[0] * per_image, math.prod(a.products for a in algorithms)
        if self.in_blocks:
            return _cost_in_blocks(problem, algorithms, per_image)
        fits = tiles * products * (inputs + outputs) <= _SHARED_CACHE
        if self.strip is not None:
            is_apt = tiles > self.strip
        else:
            is_apt = tiles <= 100 if self.weights_first else tiles > 32 and (fits or tiles <= _STRIP)
        transforms = sum(
            inputs * (a.span + 1.5 * MOVE) + outputs * (a.outputs + MOVE) for a in algorithms if a.span > 1
        )
        per_product = inputs * outputs + MOVE * inputs + transforms
        fetching: float = MOVE * inputs * outputs
        if self.weights_first:  # The weights are not rearranged, but the tiles must fill whole vectors.
            tiles, fetching = tiles + -tiles % _BLOCK, fetching / 3
        return _TILE_HANDICAP * products * (tiles * per_product + fetching) if is_apt else math.inf


def _cost_in_blocks(problem: Problem, algorithms: list[Bilinear], tiles: int) -> float:
    """The cost with that many tiles to an image. Each transform is one small matrix product for a tile."""
    inputs, outputs, batch = problem.inputs, problem.outputs, problem.result_shape[0]
    products = math.prod(a.products for a in algorithms)
    if inputs % _BLOCK or outputs % _BLOCK or batch * tiles * products * (inputs + outputs) > _SHARED_CACHE:
        return math.inf
    read, written = math.prod(a.span for a in algorithms), math.prod(a.outputs for a in algorithms)
    transforms = inputs * (read + 4 * MOVE) + outputs * (written + 3 * MOVE)
    per_product = batch * tiles * (inputs * outputs + transforms) + MOVE * inputs * outputs
    return _BLOCKS_HANDICAP * products * per_product


@dataclass(frozen=True)
class RowMethod:
    """Winograd's method along the height only."""

    span: int
    in_strips: bool

    def fits(self, window: Window) -> bool:
        return len(window.kernel) == 2 and 1 < window.kernel[0] < self.span

    def cost(self, problem: Problem) -> float:
        """The estimated cost, which is infinite where the other of strips and whole images is better."""
        (taps, columns), (batch, _, height, width) = problem.window.kernel, problem.result_shape
        inputs, outputs = (count + -count % _BLOCK for count in (problem.inputs, problem.outputs))
        dilation = problem.window.dilations[0]
        tiles = dilation * math.ceil(height / (dilation * (self.span - taps + 1)))
        pixels = batch * tiles * self.span * (width + _ROW_OVERHEAD)
        filters, buffers = columns * inputs * outputs, pixels * (inputs + outputs)
        # Each strip reads all the weights, and a whole image's tiles all pass through memory.
        has_large_weights = self.span * filters > _OWN_CACHE
        if self.in_strips:
            is_apt = not has_large_weights or buffers > _SHARED_CACHE
        else:
            is_apt = (has_large_weights or problem.is_threaded) and buffers <= 2 * _SHARED_CACHE
        moves = MOVE * (4 * inputs + 3 * outputs)
        return pixels * (filters + moves) + MOVE * self.span * filters if is_apt else math.inf


_TILES = {
    **{f"Winograd {span}": (winograd, span) for span in (4, 6, 8, 10)},
    **{f"FFT {span}": (fourier, span) for span in (16, 32, 64)},
}
METHODS: dict[str, TileMethod | RowMethod] = {
    **{f"Winograd {span} by rows": RowMethod(span, in_strips=False) for span in range(6, 11)},
    **{f"Winograd {span} by rows, strips": RowMethod(span, in_strips=True) for span in range(6, 11)},
    **{name: TileMethod(*tile) for name, tile in _TILES.items()},
    **{f"{name}, weights first": TileMethod(*tile, weights_first=True) for name, tile in _TILES.items()},
    **{f"{name}, in blocks": TileMethod(*tile, in_blocks=True) for name, tile in _TILES.items()},
    **{f"{name}, strips": TileMethod(*tile, strip=_STRIP) for name, tile in _TILES.items()},
}


@functools.lru_cache(maxsize=256)
def shortlist(problem: Problem) -> list[str]:
    """The names of the methods that may win."""
    costs = {
        name: cost
        for name, method in METHODS.items()
        if method.fits(problem.window)
        if (cost := method.cost(problem)) < _MOST_SHARE * problem.plain_cost
    }
    ranked = sorted(costs, key=costs.__getitem__)
    # Methods by rows differ only in how their tiles fill the height, which the estimate knows.
    by_rows = {m.in_strips: name for name in reversed(ranked) if isinstance(m := METHODS[name], RowMethod)}
    tiled = [name for name in ranked if isinstance(METHODS[name], TileMethod)]
    found = [name for name in tiled[:_MOST_TILE_METHODS] if costs[name] < _MARGIN * costs[tiled[0]]]
    # The largest Winograd tile may prove too inexact, so the next is timed beside it.
    if found and all(name.startswith("Winograd 8") for name in found):
        found += {found[0].replace("8", "6")}.intersection(costs)
    to_beat = min((costs[name] for name in by_rows.values()), default=math.inf)
    return [*by_rows.values(), *(name for name in found if costs[name] < _MARGIN * to_beat)]
