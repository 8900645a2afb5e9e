"""The fastest assignment inside the budget. Predictions say where to look; whole-model runs decide."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.runtime.loading import runnable
from onnxopt.runtime.process import RunFailed
from onnxopt.runtime.timing import Estimate, outcome, race
from onnxopt.search.int8.costs import Costs, estimated_costs, measured_costs
from onnxopt.search.int8.evidence import Evidence
from onnxopt.search.int8.judge import Judge, Score
from onnxopt.search.int8.ladder import Rung, ladder
from onnxopt.search.int8.sensitivity import assumed_sensitivities, measured_sensitivities
from onnxopt.search.int8.survey import Survey
from onnxopt.search.int8.unit import Assignment
from onnxopt.search.int8.workbench import Workbench

# The rewrites that follow move the rounding a little, and must not tip the worst sample over the budget.
_SLACK = 1.05
_MOST_TRIES = 7
# Tries that are made even when the time is up, since fp32 is a poor answer.
_LEAST_TRIES = 3
# The search ends when the rungs still open could add no more than this share to the saving.
_CLOSE_ENOUGH = 0.02
_CURVE_POINTS = 4
# For weighing the units: the share of the time allowed, and the runs where the clock must not decide.
_WEIGHING_SHARE = 0.3
_UNTIMED_RUNS = 96


@dataclass(frozen=True)
class Point:
    assignment: Assignment
    # On the held-out samples.
    score: Score
    # The least budget under which it would be chosen.
    needs: float
    # Over the result that fp32 would give.
    speedup: Estimate | None


class Search:
    def __init__(
        self, bench: Workbench, survey: Survey, evidence: Evidence, judge: Judge, deadline: float
    ) -> None:
        self._bench, self._survey, self._evidence, self._judge = bench, survey, evidence, judge
        self._job, self._budget = bench.job, bench.job.options.error_budget
        self._is_timed = self._job.options.timing_decides
        self._deadline = deadline if self._is_timed else math.inf
        self._run_seconds = 0.0
        self.costs: Costs = measured_costs(bench, survey) if self._is_timed else estimated_costs(survey)
        self.sensitivities = assumed_sensitivities(survey.units)
        self.points: list[Point] = []

    def best(self) -> Point | None:
        """None if nothing inside the budget is faster than fp32."""
        rungs = ladder(self.costs, self.sensitivities)
        if len(rungs) == 1:
            return None
        if self.point(rungs[0].assignment).needs > self._budget:
            units = [unit for unit in self._survey.units if unit in rungs[0].assignment]
            self.sensitivities = measured_sensitivities(
                self._bench, units, self._evidence, self._judge, self._runs()
            )
            rungs = ladder(self.costs, self.sensitivities)
            self._descend(rungs)
        self._fill_curve(rungs)
        inside = [point for point in self.points if point.needs <= self._budget]
        if not self._is_timed:
            return max(inside, key=lambda point: self.costs.pruned(point.assignment)[1], default=None)
        faster = {p.speedup.median: p for p in inside if p.speedup and outcome(p.speedup) == "faster"}
        return faster[max(faster)] if faster else None

    def _runs(self) -> int:
        if not self._is_timed or not self._run_seconds:
            return _UNTIMED_RUNS
        return max(8, int(_WEIGHING_SHARE * (self._deadline - time.monotonic()) / self._run_seconds))

    def _descend(self, rungs: Sequence[Rung]) -> None:
        """Narrow the gap between a rung that fails and one that passes, aiming by the last miss."""
        failing, passing, last = 0, len(rungs) - 1, 0
        for tries in range(_MOST_TRIES):
            is_late = time.monotonic() > self._deadline and (
                tries >= _LEAST_TRIES or passing < len(rungs) - 1
            )
            if passing - failing < 2 or is_late:
                return
            if rungs[failing + 1].saving <= (1 + _CLOSE_ENOUGH) * rungs[passing].saving:
                return
            needs = self.point(rungs[last].assignment).needs
            index = (failing + passing) // 2
            if 0 < needs < math.inf and tries % 3 != 2:
                aim = 0.97 * rungs[last].error * self._budget / needs
                index = next((i for i in range(failing + 1, passing) if rungs[i].error <= aim), passing - 1)
            last = index
            if self.point(rungs[index].assignment).needs <= self._budget:
                passing = index
            else:
                failing = index

    def _fill_curve(self, rungs: Sequence[Rung]) -> None:
        """Measure some slower rungs too, for a user who wants less error."""
        for share in (0.7, 0.4, 0.2):
            if len(self.points) < _CURVE_POINTS and time.monotonic() < self._deadline:
                rung = next(rung for rung in rungs if rung.saving <= share * rungs[0].saving)
                if rung.assignment:
                    self.point(rung.assignment)

    def point(self, assignment: Assignment) -> Point:
        if known := next((point for point in self.points if point.assignment == assignment), None):
            return known
        self._job.progress(f"int8: trying {sum(len(unit.layers) for unit in assignment)} layers")
        rule_for = functools.partial(self._survey.rule, assignment)
        file, model = self._bench.variant(rule_for, finished=True)
        try:
            point = Point(assignment, *self._errors(file, model), self._speedup(file))
        except RunFailed:
            point = Point(assignment, Score(math.inf, math.inf), math.inf, None)
        self.points.append(point)
        return point

    def _errors(self, file: Source, model: Model) -> tuple[Score, float]:
        held_out, fitted, judge = self._evidence.held_out, self._evidence.calibration, self._judge
        with contextlib.closing(judge.results(file, model, [*held_out, *fitted])) as results:
            score = judge.score(held_out, list(itertools.islice(results, len(held_out))))
            needs = max(score.typical * self._evidence.margin, score.worst * _SLACK)
            # The samples that a model was fitted to can only speak against it.
            if needs <= self._budget:
                needs = max(needs, judge.score(fitted, list(results)).worst * _SLACK)
        return score, needs

    def _speedup(self, file: Source) -> Estimate:
        job = self._job
        feed = job.reference.feed_of(job.reference.trials[0])
        entrants = [(runnable(self._bench.rival), feed), (runnable(file), feed)]
        times = race(job.runtime, entrants, job.options.threads, seconds=0.7, rounds=(5, 30))
        self._run_seconds = times.milliseconds(0).median / 1000
        return times.speedup(1)
