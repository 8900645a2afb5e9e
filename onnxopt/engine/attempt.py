"""One result of the pipeline, and its check from end to end."""

from __future__ import annotations

from collections.abc import Collection

from onnxopt.check.compare import Tolerance
from onnxopt.check.reference import Verdict
from onnxopt.engine.pipeline import Pipeline
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.inputs.feeds import Trial
from onnxopt.rewrite.driver import Inspector
from onnxopt.search.guard.branching import branches_swapped
from onnxopt.search.guard.envelope import Guard
from onnxopt.search.variants import Variant

# In narrow numbers the two branches of a guard round differently, and the search has judged only one.
_BUDGETS_FOR_THE_OTHER_BRANCH = 1.5
_SAMPLES_FOR_FURTHER_CHECKS = 2


class Attempt(Variant):
    """The model after one run of the pipeline, which the arguments are passed to."""

    def __init__(
        self,
        pipeline: Pipeline,
        model: Model,
        *,
        denied: Collection[str] = (),
        limit: int | None = None,
        inspector: Inspector | None = None,
    ) -> None:
        job = pipeline.job
        self._converter = pipeline.converter
        # The model before its nodes moved into subgraphs, where the check cannot see their values.
        self._flat: Source | None = None

        def keep_flat(flat: Model) -> None:
            if job.options.verify and job.options.precision_spec.is_exact:
                self._flat = job.on_disk(flat)

        driver = pipeline.run(
            model, denied=denied, limit=limit, inspector=inspector, before_nesting=keep_flat
        )
        super().__init__(job, driver)
        self._guard = pipeline.guard

    def verdict(self) -> Verdict:
        """The verdict on the model, on its inner values, and on both branches of its guard."""
        reference = self._job.reference
        if reference.failure is not None:
            return reference.check_loading(self.file)
        verdict = self._converter.check(self.file, self.model)
        if not verdict.failed and self._guard is not None:
            verdict = self._failure_of_other_branch(self._guard) or verdict
        if self._flat is not None and verdict.problem is None:
            inner = reference.check(
                self._flat, load(self._flat), Tolerance(), levels=(False,), only=self._some_trials()
            )
            if inner.problem is not None or inner.doubt is not None:
                return inner
        return verdict

    def _failure_of_other_branch(self, guard: Guard) -> Verdict | None:
        """The verdict on the model with its branches swapped, if that fails."""
        job, reference = self._job, self._job.reference
        with branches_swapped(self.model, guard):
            swapped = job.on_disk(self.model)
        if not job.options.precision_spec.is_exact:
            verdict = self._converter.check(swapped, self.model)
            is_far_off = verdict.error > _BUDGETS_FOR_THE_OTHER_BRANCH * job.options.error_budget
            has_no_data = not all(guard.admits_magnitudes(reference.feed_of(t)) for t in reference.workload)
            return verdict if verdict.failed and is_far_off and not has_no_data else None
        verdict = reference.check(swapped, self.model, Tolerance(), levels=(True,), only=self._some_trials())
        return verdict if verdict.failed else None

    def _some_trials(self) -> list[Trial]:
        """The generated trials and a few samples, for the further checks. All may take the tuned branch.

        That branch is right at any size, but a sample that holds "no data" is not for it.
        """
        reference, guard = self._job.reference, self._guard
        samples = [trial for trial in reference.trials if trial.is_real]
        if guard is not None:
            samples = [trial for trial in samples if guard.admits_magnitudes(reference.feed_of(trial))]
        return [*samples[:_SAMPLES_FOR_FURTHER_CHECKS], *(t for t in reference.trials if not t.is_real)]
