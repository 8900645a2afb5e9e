"""The other sizes at which tuned models are tried: series that lead away from the workload's main size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from onnxopt.inputs.axes import Assignment, Axis, Shapes
from onnxopt.inputs.resizing import resized, shapes_of
from onnxopt.inputs.sizes import Sizes
from onnxopt.runtime.process import Feed
from onnxopt.search.guard.envelope import SizeBound

_BATCHES = (1, 4, 32, 128)
# Each step of a series changes the area or the length by this factor.
_STEP = 4
_STEPS_UP, _STEPS_DOWN = 2, 4
_THINNINGS = (1 / 6, 1 / 48)
# Most networks that do not take every size take the multiples of this.
_STRIDE = 32


@dataclass(frozen=True, eq=False)
class SizeSeries:
    """Inputs that grow, or shrink, step by step along some axes."""

    # The axes, with no limits yet.
    along: SizeBound
    grows: bool
    # For each step, a function that gives inputs of about that size. The first that runs is to be used.
    steps: Sequence[Callable[[], Iterable[Feed]]]
    # How many of the first steps are ordinary uses of a model. The others are extremes.
    ordinary_steps: int
    # Whether its one step is a size of the workload.
    is_of_workload: bool = False


def size_series(sizes: Sizes, feed: Feed, thin_area: float) -> Iterator[SizeSeries]:
    """Series of the batch, the area or length, a decoder's cache and each side of an image.

    Images that are made thin have the share `thin_area` of the feed's area.
    """
    base = shapes_of(feed)
    current, axes = sizes.axes.sizes_in(base), sizes.axes

    def series(along: Sequence[Axis], grows: bool, steps: Sequence[Assignment], ordinary: int) -> SizeSeries:
        def feeds_at(wanted: Assignment) -> Callable[[], Iterable[Feed]]:
            return lambda: (resized(feed, shapes) for shapes in _near(sizes, base, wanted))

        bound = SizeBound(along[0].input, [axis.index for axis in along])
        return SizeSeries(bound, grows, list(map(feeds_at, steps)), ordinary)

    if batch := [axis for axis in axes.batch if axis in current][:1]:
        rows = current[batch[0]]
        larger, smaller = [n for n in _BATCHES if n > rows][:2], [n for n in _BATCHES[::-1] if n < rows]
        yield series(batch, True, [{batch[0]: n} for n in larger], ordinary=2)
        yield series(batch, False, [{batch[0]: n} for n in smaller], ordinary=len(smaller))
    free = [axis for axis in axes.tokens or axes.free if axis in current]
    extent = [axis for axis in free if axis.input == free[0].input]
    for along in filter(None, (extent, [axis for axis in axes.cache if axis in current][:1])):
        # Inputs that have the same size along their own free axes, such as an image and its mask, follow.
        moving = [
            a for a in (*along, *free) if a in along or (along is extent and _follows(a, along, current))
        ]
        side = _STEP ** (1 / len(along))
        for grows, count, factor in ((True, _STEPS_UP, side), (False, _STEPS_DOWN, 1 / side)):
            steps = [{a: _scaled(current[a], factor**step) for a in moving} for step in range(1, count + 1)]
            yield series(along, grows, steps, ordinary=1)
    for thin in extent if len(extent) > 1 else ():
        # The area stays large, so that only the side can be to blame.
        long = next(axis for axis in extent if axis != thin)
        sides = [_scaled(current[thin], factor) for factor in _THINNINGS]
        steps = [
            {thin: side, long: _scaled(current[long], thin_area * current[thin] / side)} for side in sides
        ]
        yield series([thin], False, steps, ordinary=0)


def series_to(base: Shapes, feed: Feed) -> SizeSeries | None:
    """The series whose one step is this input. It runs along the dims of the first input that differ much."""
    for name, shape in shapes_of(feed).items():
        pairs = enumerate(zip(shape, base.get(name, ()), strict=False))
        ratios = {axis: (new or 0.5) / (old or 0.5) for axis, (new, old) in pairs if new != old}
        change = max(ratios.values(), key=lambda ratio: abs(math.log(ratio)), default=1.0)
        if max(change, 1 / change) > 1.25:
            axes = [axis for axis, ratio in ratios.items() if (ratio > 1) == (change > 1)]
            return SizeSeries(
                SizeBound(name, axes), change > 1, [lambda: [feed]], ordinary_steps=1, is_of_workload=True
            )
    return None


def _follows(axis: Axis, along: Sequence[Axis], current: Assignment) -> bool:
    return any(axis.from_end == other.from_end and current[axis] == current[other] for other in along)


def _scaled(size: int, factor: float) -> int:
    return max(1, round(size * factor))


def _near(sizes: Sizes, base: Shapes, wanted: Assignment) -> Iterator[Shapes]:
    """Shapes with the wanted sizes, and then with those rounded, in case the model takes only such."""
    rounded = {axis: max(1, round(size / _STRIDE)) * _STRIDE for axis, size in wanted.items()}
    is_batch = wanted.keys() <= set(sizes.axes.batch)
    for assignment in [wanted] if is_batch or rounded == wanted else [wanted, rounded]:
        for shapes in sizes.resized(base, assignment):
            yield {name: shape for name, shape in shapes.items() if len(base.get(name, ())) == len(shape) > 0}
