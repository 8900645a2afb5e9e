"""Proving a result the same and no slower, and rolling back whatever stands in the way."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from onnxopt.check.reference import Verdict
from onnxopt.check.regions import RegionCheck
from onnxopt.check.trace import Trace
from onnxopt.engine.attempt import Attempt
from onnxopt.engine.pipeline import Pipeline
from onnxopt.errors import CheckFailed
from onnxopt.graph.calls import runs_unknown_op
from onnxopt.graph.model import Model
from onnxopt.inputs.feeds import Trial
from onnxopt.job import Job
from onnxopt.report.data import Check, Rollback, SizeTiming, Timing
from onnxopt.rewrite import Declined, Patch, Stage
from onnxopt.rewrite.journal import Rewrite
from onnxopt.rewrite.site import Site
from onnxopt.runtime.process import RunFailed
from onnxopt.runtime.support import require_valid
from onnxopt.runtime.timing import SESSIONS, Race, outcome

# A rule that was wrong this often is not trusted anywhere in the model.
_STRIKES = 2
# A loss smaller than this is not worth a search, and is too small to find again reliably.
_LEAST_LOSS = 0.04
_LEAST_LOSS_MILLISECONDS = 0.02
# Each search rebuilds and times the model about ten times, and on a busy machine it may blame any rule.
_MOST_SEARCHES_FOR_A_LOSS = 2


@dataclass
class Proof:
    """Runs the pipeline until its result passes the check and is no slower, denying the guilty rewrites."""

    pipeline: Pipeline
    rollbacks: list[Rollback] = field(default_factory=list)
    _denied: set[str] = field(default_factory=set)

    @property
    def job(self) -> Job:
        return self.pipeline.job

    @property
    def _rolls_back_slowdowns(self) -> bool:
        """A conversion that was asked for is never rolled back for being slower."""
        options = self.job.options
        return options.rolls_back_slowdowns and options.precision_spec.is_exact and not self.job.conversions

    def run(self, model: Model) -> tuple[Attempt, Check, list[SizeTiming]]:
        """Rewrite a model that `job.converted` gave, and prove the result unless the options say not to.

        There is a timing for each size of the workload, the main one first.
        """
        attempt = Attempt(self.pipeline, model)
        if not self.job.options.verify:
            return attempt, Check.skipped(), []
        searches_left = _MOST_SEARCHES_FOR_A_LOSS if self._rolls_back_slowdowns else 0
        while True:
            attempt, check = self._make_right(attempt)
            self.job.progress("Timing")
            times = self._race(attempt)
            if times is None:
                return attempt, check, []
            timings = self._timings(times)
            if not (searches_left and self._is_slower(attempt, times)):
                return attempt, check, timings
            searches_left -= 1
            self.job.progress("Finding what made it slower")
            guilty = self._bisect(attempt, lambda prefix: self._is_slower(prefix, self._race(prefix)))
            if guilty is None:
                return attempt, check, timings
            self._denied.add(guilty.rule)
            speedup = self._over_workload(times).speedup(1).median
            self._roll_back(guilty.id, guilty.rule, f"the model ran at {speedup:.2f}x its speed")
            attempt = self._redo()

    def _make_right(self, attempt: Attempt) -> tuple[Attempt, Check]:
        if self.job.reference.failure is not None:
            original = self.job.load()
            # Behind an unknown op no type can be inferred, which says nothing against the model.
            if not runs_unknown_op(original, original.graph):
                require_valid(self.job.runtime, self.job.source, original)
        while True:
            attempt, verdict = self._pass_end_to_end(attempt)
            if verdict.excuse is None and verdict.doubt is None:
                return attempt, Check.of(verdict)
            known = len(self.rollbacks)
            self.job.progress("Checking each rewrite on its own")
            attempt, regions = self._by_region(verdict.trials)
            # After a rollback it is another model, which has yet to be checked as a whole.
            if len(self.rollbacks) == known:
                return attempt, Check.of(verdict, regions)
            attempt = self._redo()

    def _pass_end_to_end(self, attempt: Attempt) -> tuple[Attempt, Verdict]:
        while (verdict := self._verdict(attempt)).failed:
            self.job.progress("Finding the rewrite that broke it")
            guilty = self._bisect(attempt, lambda prefix: self._verdict(prefix).failed)
            if guilty is None:
                raise CheckFailed(
                    f"The model differs even when it is saved with no rewrite: {verdict.problem}."
                )
            self._roll_back(guilty.id, guilty.rule, str(verdict.problem))
            attempt = self._redo()
        return attempt, verdict

    def _verdict(self, attempt: Attempt) -> Verdict:
        self.job.progress("Checking the outputs")
        return attempt.verdict()

    def _by_region(self, trials: Sequence[Trial]) -> tuple[Attempt, RegionCheck]:
        """A new run, in which each rewrite is checked on its own, on one of these inputs."""
        reference, model = self.job.reference, self.job.converted(self.job.load())
        # A batch of one hides broadcasting faults, so the first input is the last resort.
        trial = min(trials, key=lambda each: (each is reference.trials[0], each.elements), default=None)
        feed = {} if trial is None else reference.feed_of(trial)
        regions = RegionCheck(Trace(self.job.runtime, model, feed))

        def inspect(site: Site, patch: Patch) -> Declined | None:
            if (problem := regions.problem(patch, is_exact=site.rule.stage is not Stage.CONVERT)) is None:
                return None
            self._roll_back(site.id, site.rule.name, problem)
            return Declined(f"it failed its check: {problem}")

        return Attempt(self.pipeline, model, denied=self._denied, inspector=inspect), regions

    def _redo(self, limit: int | None = None) -> Attempt:
        model = self.job.converted(self.job.load())
        return Attempt(self.pipeline, model, denied=self._denied, limit=limit)

    def _bisect(self, attempt: Attempt, is_bad: Callable[[Attempt], bool]) -> Rewrite | None:
        """The rewrite with which the model turns bad, or None if it is bad with none."""
        rewrites = attempt.journal.rewrites
        count = bisect.bisect_left(range(len(rewrites)), True, key=lambda limit: is_bad(self._redo(limit)))
        return rewrites[count - 1] if count else None

    def _roll_back(self, patch_id: str, rule: str, reason: str) -> None:
        """Deny a rewrite in all later runs. It cannot be undone in place, as later ones build on it."""
        self._denied.add(patch_id)
        if sum(rollback.rule == rule for rollback in self.rollbacks) + 1 >= _STRIKES:
            self._denied.add(rule)
        self.rollbacks.append(Rollback(patch_id, rule, reason, whole_rule=rule in self._denied))

    def _race(self, attempt: Attempt) -> Race | None:
        """The times of the original and the result: both at the first size, then both at the next."""
        if not self.job.reference.trials:
            return None
        sizes = self.job.workload.sizes
        original, result = (model for model, _ in self.job.entrants(attempt.file))
        entrants = [pair for size in sizes for pair in ((original, size.trial.feed), (result, size.feed))]
        try:
            return self.job.timer.race(entrants, seconds=1.0 + len(sizes), sessions=SESSIONS)
        except RunFailed:
            return None

    def _timings(self, times: Race) -> list[SizeTiming]:
        sizes = self.job.workload.sizes
        return [
            SizeTiming(size.label, size.share, Timing.of(race, size.shapes))
            for size, race in zip(sizes, times.by_input(len(sizes)), strict=True)
        ]

    def _over_workload(self, times: Race) -> Race:
        return times.weighted([size.share for size in self.job.workload.sizes])

    def _is_slower(self, attempt: Attempt, times: Race | None) -> bool:
        """Whether the times show a loss over the whole workload that is seen again in fresh sessions."""
        return self._shows_loss(times) and self._shows_loss(self._race(attempt))

    def _shows_loss(self, times: Race | None) -> bool:
        if times is None or outcome(speedup := (mean := self._over_workload(times)).speedup(1)) != "slower":
            return False
        loss = mean.milliseconds(1).median - mean.milliseconds(0).median
        return speedup.median < 1 - _LEAST_LOSS and loss > _LEAST_LOSS_MILLISECONDS
