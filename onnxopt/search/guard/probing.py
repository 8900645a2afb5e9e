"""Timing models at other sizes than they were tuned for, to find where they stop being faster."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from onnxopt.inputs.resizing import shapes_of
from onnxopt.inputs.sizes import Sizes
from onnxopt.runtime.process import Feed, RunFailed, Runnable
from onnxopt.runtime.timer import Timer
from onnxopt.search.guard.envelope import SizeBound
from onnxopt.search.guard.series import SizeSeries, series_to, size_series

# A speed-up below the first is worth a guard. Once there is a guard, one below the second sets a limit.
LOSS, _SLIGHT_LOSS = 0.975, 0.99
# What must be left of a gain, if it falls for two more steps as it did in the last.
_CLEAR_GAIN = 1.05
# Towards a size that was not timed, a gain is trusted this far, and twice as far if it is large.
_TRUSTED_FACTOR, _LARGE_GAIN = 2, 1.2
# A slower model is tried on thin images of a smaller area.
_MILLISECONDS_FOR_THIN_IMAGES = 25
# About what a guard's test of sizes takes, and so the least loss that it can cure.
_LEAST_LOSS_MILLISECONDS = 0.01
# A result this close to a loss is measured once more.
_DOUBT = 0.05
_RACE_SECONDS, _ROUNDS = 0.12, (1, 20)
# A race runs each model twice before its rounds.
_LEAST_RUNS = 2 + _ROUNDS[0]
# A limit lies between the last size that gained and the first that did not, this far on a logarithmic scale.
_LEAST_REACH, _MOST_REACH = 0.15, 0.5


@dataclass
class _TimedSize:
    """One size of a series."""

    feed: Feed
    extent: int
    # By model, relative to the first. It stays empty if the size takes too long to time.
    speeds: dict[Runnable, float] = field(default_factory=dict)

    def speedup(self, model: Runnable, over: Runnable) -> float | None:
        return self.speeds[model] / self.speeds[over] if self.speeds else None


class SizeProbe:
    """Races models against the plain one along series of sizes, each model once at each size.

    `feeds` are the workload's, the main one first, and `cut` makes of an input what the models are given.
    """

    def __init__(
        self,
        timer: Timer,
        plain: Runnable,
        sizes: Sizes,
        feeds: Sequence[Feed],
        cut: Callable[[Feed], Feed],
        *,
        seconds_per_size: float,
    ) -> None:
        self._timer, self._plain, self._cut, self._seconds_per_size = timer, plain, cut, seconds_per_size
        self._main = _TimedSize(feeds[0], 0)
        self._shapes = shapes_of(feeds[0])
        self._milliseconds = self._plain_milliseconds(feeds[0])
        thin_area = min(1, _MILLISECONDS_FOR_THIN_IMAGES / max(self._milliseconds, 1))
        to_workload = (series_to(self._shapes, feed) for feed in feeds[1:])
        self._all_series = [*filter(None, to_workload), *size_series(sizes, feeds[0], thin_area)]
        # By the step's number. None stands for a size that the model does not take.
        self._steps: dict[tuple[SizeSeries, int], _TimedSize | None] = {}

    def loses(self, model: Runnable, beside: Sequence[Runnable] = ()) -> bool:
        """Whether the model loses to the plain one at an ordinary size. Those `beside` are timed too."""
        for series in self._all_series:
            steps = self._walk(series, series.ordinary_steps, [self._plain, model, *beside])
            if any((step.speedup(model, over=self._plain) or 1) < LOSS for step in steps):
                # The next model is likeliest to lose here too.
                self._all_series.sort(key=lambda each: each is not series)
                return True
        return False

    def bounds(self, tuned: Runnable, fallback: Runnable) -> list[SizeBound]:
        """The limits of the sizes at which `tuned` was seen to be the faster of the two."""
        self._time(self._main, [fallback, tuned])
        found: dict[tuple[str, tuple[int, ...]], SizeBound] = {}
        winners = [self._shapes]
        for series in self._all_series:
            if (limit := self._limit(series, tuned, fallback)) is not None:
                key = series.along.input, tuple(series.along.axes)
                found[key] = _narrowed(found.get(key, series.along), limit, grows=series.grows)
            elif series.is_of_workload and (step := self._steps.get((series, 0))) is not None:
                winners.append(shapes_of(step.feed))
        return [_widened(bound, [bound.extent(shapes) for shapes in winners]) for bound in found.values()]

    def _limit(self, series: SizeSeries, tuned: Runnable, fallback: Runnable) -> float | None:
        """The extent along the series at which `tuned` stops being the faster, or None if it does not."""
        extent, gains = series.along.extent(self._shapes), [self._main.speedup(tuned, over=fallback) or 1.0]
        for step in self._walk(series, len(series.steps), [fallback, tuned]):
            speedup = step.speedup(tuned, over=fallback)
            # An extreme that is too slow to time is admitted if the gain has held up so far.
            is_extreme = len(gains) > max(series.ordinary_steps, 1)
            if speedup is None and is_extreme and gains[-1] ** 3 / gains[-2] ** 2 > _CLEAR_GAIN:
                return None
            if speedup is None or speedup < _SLIGHT_LOSS:
                return _limit_between(extent, gains[-1], step.extent, speedup)
            extent = step.extent
            gains.append(speedup)
        return None

    def _walk(self, series: SizeSeries, count: int, models: Sequence[Runnable]) -> Iterator[_TimedSize]:
        """The first steps of a series that the model takes, with the times of those that are quick enough."""
        last = series.along.extent(self._shapes)
        for number in range(min(count, len(series.steps))):
            key = series, number
            # A step that was too slow for more models may be quick enough for these.
            if key not in self._steps or ((known := self._steps[key]) is not None and not known.speeds):
                self._steps[key] = self._find_step(series, number, last, models)
            if (step := self._steps[key]) is not None:
                if step.speeds:
                    self._time(step, models)
                last = step.extent
                yield step

    def _find_step(
        self, series: SizeSeries, number: int, last: int, models: Sequence[Runnable]
    ) -> _TimedSize | None:
        """The first of the step's inputs that lies beyond the last extent, and that the model takes."""
        seconds_at_start = _LEAST_RUNS * len(set(models)) * self._milliseconds / 1000
        start = max(series.along.extent(self._shapes), 1)
        for whole in series.steps[number]():
            feed = whole if series.is_of_workload else self._cut(whole)
            step = _TimedSize(feed, series.along.extent(shapes_of(feed)))
            if step.extent == last or (step.extent > last) != series.grows:
                continue
            growth = step.extent / start if series.grows else _elements(feed) / _elements(self._main.feed)
            is_slow = seconds_at_start * growth > self._seconds_per_size
            if (is_slow and not series.is_of_workload) or self._accepts(step, models):
                return step
        return None

    def _accepts(self, step: _TimedSize, models: Sequence[Runnable]) -> bool:
        """Whether the plain model takes the step's input. Raises RunFailed if only another does not."""
        try:
            self._time(step, models)
        except RunFailed:
            try:
                self._plain_milliseconds(step.feed)
            except RunFailed:
                return False
            raise
        return True

    def _plain_milliseconds(self, feed: Feed) -> float:
        return self._timer.race([(self._plain, feed)], seconds=0, rounds=(1, 1)).milliseconds(0).median

    def _time(self, step: _TimedSize, models: Sequence[Runnable]) -> None:
        """Race the models that have no speed at this step against one that has, or else against the first."""
        anchor = next(iter(step.speeds), models[0])
        if untimed := [each for each in dict.fromkeys(models) if each != anchor and each not in step.speeds]:
            speedups = self._race([anchor, *untimed], step.feed)
            if any(LOSS - _DOUBT < each < LOSS for each in speedups):
                again = self._race([anchor, *untimed], step.feed)
                speedups = [math.sqrt(a * b) for a, b in zip(speedups, again, strict=True)]
            step.speeds |= {anchor: 1.0} | dict(zip(untimed, speedups, strict=True))

    def _race(self, models: Sequence[Runnable], feed: Feed) -> list[float]:
        """The speed-up of each other model over the first."""
        entrants = [(model, feed) for model in models]
        times = self._timer.race(entrants, seconds=_RACE_SECONDS * len(entrants), rounds=_ROUNDS)
        first = times.milliseconds(0).median
        least_to_cure = first / (first + _LEAST_LOSS_MILLISECONDS)
        speedups = (times.speedup(index).median for index in range(1, len(entrants)))
        return [1.0 if least_to_cure < each < 1 else each for each in speedups]


def _elements(feed: Feed) -> int:
    return max(1, sum(map(math.prod, shapes_of(feed).values())))


def _limit_between(good: int, gain: float, bad: int, loss: float | None) -> float:
    """The extent at which the gain is taken to end. `loss` is None where the size was not timed."""
    if loss is None:
        factor = 2 * _TRUSTED_FACTOR if gain >= _LARGE_GAIN else _TRUSTED_FACTOR
        return min(good * factor, bad) if bad > good else max(good / factor, bad)
    crossing = _MOST_REACH if gain <= loss else (gain - 1) / (gain - loss)
    reach = min(max(crossing, _LEAST_REACH), _MOST_REACH)
    return float((good or 0.5) ** (1 - reach) * (bad or 0.5) ** reach)


def _narrowed(bound: SizeBound, limit: float, *, grows: bool) -> SizeBound:
    if grows:
        return replace(bound, most=int(limit if bound.most is None else min(limit, bound.most)))
    return replace(bound, least=max(math.ceil(limit), bound.least or 0))


def _widened(bound: SizeBound, extents: Sequence[int]) -> SizeBound:
    """The bound, moved out as far as it takes to admit these extents."""
    least = None if bound.least is None else min(bound.least, *extents)
    return replace(bound, least=least, most=None if bound.most is None else max(bound.most, *extents))
