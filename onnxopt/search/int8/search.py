"""The fastest assignment inside the budget. Predictions say where to look; whole-model runs decide."""

from __future__ import annotations

import decimal
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from onnxopt.graph.model import Model
from onnxopt.job import Job
from onnxopt.runtime.process import RunFailed
from onnxopt.runtime.timing import Estimate, outcome
from onnxopt.search.deadline import Deadline
from onnxopt.search.int8.costs import (
    Costs,
    estimated_costs,
    estimated_milliseconds,
    measured_costs,
    size_merit,
)
from onnxopt.search.int8.judge import Judge, Score
from onnxopt.search.int8.pareto import Prediction, fastest_of_each_kind, pareto_front
from onnxopt.search.int8.quantizable import Quantizable
from onnxopt.search.int8.sensitivity import assumed_sensitivities, measured_sensitivities
from onnxopt.search.int8.split import SampleSplit
from onnxopt.search.int8.storage import Fit
from onnxopt.search.int8.unit import Assignment, Unit, forms_by_layer
from onnxopt.search.plan import Decision, chosen_variants
from onnxopt.search.variants import Variant, VariantBuilder

# A smaller gain is not worth the risk that an unseen input breaks the budget.
LEAST_SPEEDUP = 1.1
# Another way to run the Convs is tried if it promises this share of what the best does.
_RIVAL_SHARE = 0.4
_MOST_TRIES = 7
# Tries that are made even when the time is up, since fp32 is a poor answer.
_LEAST_TRIES = 3
# The first step down keeps this share of the saving, unless that is predicted this many times too far off.
_BOLD_SHARE, _BOLD_EXCESS = 0.88, 2.0
# The search ends when the assignments still open could add no more than this share to the time saved.
_CLOSE_ENOUGH = 0.015
# The places along a front that stand for all of it, as shares of its greatest saving.
_SPREAD = (1.0, 0.7, 0.4, 0.2)
# Racing a slow assignment holds the model twice in fp32. For a larger one, no curve is worth that.
_MOST_BYTES_FOR_A_CURVE = 2**30
# For measuring sensitivities: the share of --tune, and the runs where no clock may decide.
_SENSITIVITY_SHARE = 0.25
_LEAST_RUNS, _UNTIMED_RUNS = 8, 96
# The shares of an assignment's predicted error that are tried, to leave some for the weights' storage.
_ROOM_FOR_STORAGE = (0.93, 0.85, 0.7)
# A budget is suggested with room for another run's choices, and only for a gain that it will see again.
_SUGGESTED_ROOM, _SUGGESTED_SPEEDUP = 1.1, 1.15


@dataclass(frozen=True)
class Point:
    """An assignment that has been run in the whole model."""

    assignment: Assignment
    score: Score
    # Over the result that fp32 would give. None if it does not run.
    speedup: Estimate | None
    # The share of the fp32 result's time that its smaller file is worth.
    size_merit: float = 0.0
    # Whether it was shown to fit the budget with the weights that stay in fp32 stored in int8.
    admits_storage: bool = False

    @property
    def needs(self) -> float:
        """The least budget that admits it. It does not depend on the budget that was given."""
        return self.score.needs

    @property
    def merit(self) -> float:
        """The share of the fp32 result's time that it saves, with what its smaller file is worth."""
        if self.speedup is None:
            return -math.inf
        is_shown = outcome(self.speedup) != "no change"
        return self.size_merit + (1 - 1 / self.speedup.median if is_shown else 0)


@dataclass(frozen=True)
class Suggestion:
    """A larger budget, and the speed-up that it would allow."""

    budget: float
    speedup: float


class Int8Search:
    """Walks along the Pareto front of predicted error and saving, and runs a few of its assignments.

    Which of them it runs depends on the budget and on timings. So before it settles for fp32, it runs the
    *fallbacks*, which depend on neither. A budget that admits one of those therefore holds in the next run.
    """

    def __init__(
        self,
        job: Job,
        variants: VariantBuilder,
        quantizable: Quantizable,
        split: SampleSplit,
        judge: Judge,
        choices: Sequence[Decision],
        deadline: Deadline,
        fit_storage: Callable[[Model], Fit | None],
    ) -> None:
        self._fit_storage = fit_storage
        self._job, self._variants, self._quantizable = job, variants, quantizable
        self._split, self._judge, self._choices = split, judge, chosen_variants(choices)
        self._budget, self._is_timed = job.options.error_budget, job.options.timing_decides
        self._deadline = deadline if self._is_timed else replace(deadline, seconds=math.inf)
        self._precision = job.options.precision_spec
        self.costs = self._estimated = estimated_costs(quantizable).counting_size(self._precision)
        if self._is_timed:
            self.costs = measured_costs(job, quantizable, choices).counting_size(self._precision)
        self.sensitivities = assumed_sensitivities(quantizable.units)
        self.points: list[Point] = []
        self._fallbacks_run: list[Point] = []

    def best(self) -> Point | None:
        """The fastest point inside the budget, or None if none is faster than fp32."""
        front = pareto_front(self.costs, self.sensitivities)
        if front[0].assignment and self.point(front[0].assignment).needs > self._budget:
            front = self._measured_front(self.costs)
            self._descend(front)
        elif self._is_timed:
            # Their predictions rest on different edges, and so compare only roughly.
            for rival in fastest_of_each_kind(self.costs, self.sensitivities):
                if rival.saving > _RIVAL_SHARE * front[0].saving:
                    self.point(rival.assignment)
        if self._fastest() is not None:
            self._fill_curve(front)
        if (fastest := self._fastest()) is not None:
            return self._with_room_for_storage(fastest, front)
        for assignment in self._fallbacks():
            self._fallbacks_run.append(point := self.point(assignment))
            if self._is_acceptable(point):
                return point
        return None

    def suggestion(self) -> Suggestion | None:
        """The least budget under which a run that ended in fp32 is sure to find a faster model."""
        offers = [
            Suggestion(_rounded_up(_SUGGESTED_ROOM * point.needs), point.speedup.median)
            for point in self._fallbacks_run
            if point.speedup and self.is_worthwhile(point) and math.isfinite(point.needs)
            if point.speedup.median >= _SUGGESTED_SPEEDUP
        ]
        return min(offers, key=lambda offer: offer.budget, default=None)

    def point(self, assignment: Assignment) -> Point:
        """The assignment's error and speed in the whole model. Each is measured once."""
        if known := next((point for point in self.points if point.assignment == assignment), None):
            return known
        self._job.progress(f"{self._job.options.precision}: trying {len(forms_by_layer(assignment))} layers")
        variant = self._build(assignment)
        try:
            score, speedup = self._judge.score(variant.file, variant.model), self._speedup(variant)
            point = Point(
                assignment, score, speedup, size_merit(self._quantizable, assignment, self._precision)
            )
        except RunFailed:
            point = Point(assignment, Score(), None)
        self.points.append(point)
        return point

    def _build(self, assignment: Assignment) -> Variant:
        conversion = functools.partial(self._quantizable.rule, assignment)
        return self._variants.build(conversion, self._choices, finished=True)

    def _with_room_for_storage(self, fastest: Point, front: Sequence[Prediction]) -> Point:
        """The point, or a slower one if only that leaves budget for a smaller file that is worth the time."""
        predicted = next((each.error for each in front if each.assignment == fastest.assignment), 0.0)
        slower = (next(each for each in front if each.error <= r * predicted) for r in _ROOM_FOR_STORAGE)
        worth = 0.0
        for assignment in (fastest.assignment, *(each.assignment for each in dict.fromkeys(slower))):
            if not assignment or self._merit(point := self.point(assignment)) + worth < self._merit(fastest):
                break
            if not self._is_acceptable(point):
                continue
            if (fit := self._fit_storage(self._build(assignment).model)) is None:
                break
            if fit.is_inside:
                self.points[self.points.index(point)] = admitted = replace(point, admits_storage=True)
                return admitted
            worth = self._precision.worth_of_size * fit.saved_bytes / self._quantizable.stored_bytes
        return fastest

    def is_worthwhile(self, point: Point) -> bool:
        """Whether it gains enough to be worth any error. Only int4 may pay for its size with time."""
        is_slower = point.speedup is None or outcome(point.speedup) == "slower"
        return point.merit >= 1 - 1 / LEAST_SPEEDUP and (self._precision.has_int4 or not is_slower)

    def _is_acceptable(self, point: Point) -> bool:
        return point.needs <= self._budget and (self.is_worthwhile(point) or not self._is_timed)

    def _fastest(self) -> Point | None:
        return max(filter(self._is_acceptable, self.points), key=self._merit, default=None)

    def _merit(self, point: Point) -> float:
        """The point's merit, by operation counts where no timing may decide."""
        if self._is_timed:
            return point.merit
        return self.costs.pruned(point.assignment)[1] / estimated_milliseconds(self._quantizable.units)

    def _fallbacks(self) -> Iterator[Assignment]:
        if pareto_front(self._estimated, self.sensitivities)[0].assignment:
            yield from _spread(self._measured_front(self._estimated))

    def _measured_front(self, costs: Costs) -> list[Prediction]:
        self.sensitivities = self.sensitivities | self._measured_sensitivities
        return pareto_front(costs, self._measured_sensitivities)

    @functools.cached_property
    def _measured_sensitivities(self) -> dict[Unit, float]:
        """The sensitivities. The fallbacks rest on them, so counts and not the clock decide the runs."""
        units, runs = self._quantizable.units, _UNTIMED_RUNS
        if self._is_timed:
            milliseconds = 1000 * _SENSITIVITY_SHARE * self._job.options.tune_seconds
            runs = max(
                _LEAST_RUNS, int(min(milliseconds / estimated_milliseconds(units, on_samples=True), 1e9))
            )
        else:
            gaining = pareto_front(self._estimated, self.sensitivities)[0].assignment
            units = [unit for unit in units if unit in gaining]
        return measured_sensitivities(self._job, self._variants, units, self._split, self._judge, runs)

    def _descend(self, front: Sequence[Prediction]) -> None:
        """Narrow the gap between an assignment that fails and one that passes, aiming by the last miss."""
        failing, passing, last = 0, len(front) - 1, 0
        for tries in range(_MOST_TRIES):
            is_late = self._deadline.has_passed and (tries >= _LEAST_TRIES or passing < len(front) - 1)
            if passing - failing < 2 or is_late:
                return
            saved = sum(
                self.costs.saved_milliseconds(*pair) or 0 for pair in front[passing].assignment.items()
            )
            if front[failing + 1].saving - front[passing].saving <= _CLOSE_ENOUGH * saved:
                return
            needs = self.point(front[last].assignment).needs
            index = (failing + passing) // 2
            if 0 < needs < math.inf and tries % 3 != 2:
                aim = 0.97 * front[last].error * self._budget / needs
                index = next((i for i in range(failing + 1, passing) if front[i].error <= aim), passing - 1)
            if not tries:
                index = min(index, _bold_first_try(front, self._budget / needs) or index)
            last = index
            if self.point(front[index].assignment).needs <= self._budget:
                passing = index
            else:
                failing = index

    def _fill_curve(self, front: Sequence[Prediction]) -> None:
        """Run some slower assignments too, for a user who wants less error."""
        if self._quantizable.stored_bytes > _MOST_BYTES_FOR_A_CURVE:
            return
        for assignment in _spread(front)[1:]:
            if len(self.points) < len(_SPREAD) and not self._deadline.has_passed:
                self.point(assignment)

    @functools.cached_property
    def _fp32(self) -> Variant:
        return self._variants.build(choices=self._choices, finished=True)

    def _speedup(self, variant: Variant) -> Estimate:
        feed = self._job.workload.main.feed
        entrants = [(self._variants.runnable(each.file), feed) for each in (self._fp32, variant)]
        return self._job.timer.race(entrants, seconds=0.7, rounds=(5, 30)).speedup(1)


def _bold_first_try(front: Sequence[Prediction], allowed: float) -> int | None:
    """The place of the last assignment that keeps most of the saving, if it has a chance.

    `allowed` is the share of the fastest one's error that the budget allows. It rests on one measurement,
    and a try that fails rules out all faster ones, so the first should not give up more than it must.
    """
    index = sum(each.saving >= _BOLD_SHARE * front[0].saving for each in front[1:-1])
    return index if front[index].error <= _BOLD_EXCESS * allowed * front[0].error else None


def _spread(front: Sequence[Prediction]) -> list[Assignment]:
    """A few assignments along the front, the fastest first, and fp32 not among them."""
    # The slowest stands in where the next after it is fp32.
    quantized = front[:-1]
    picks = (
        next((each for each in quantized if each.saving <= share * front[0].saving), quantized[-1])
        for share in _SPREAD
        if quantized
    )
    return [each.assignment for each in dict.fromkeys(picks)]


def _rounded_up(number: float) -> float:
    """The next number of two digits, so that what is printed is no smaller."""
    return float(decimal.Context(prec=2, rounding=decimal.ROUND_UP).create_decimal(number))
