"""`--precision fp16` and `fp16-weights`: all in half, but for what would leave its range or its budget."""

from __future__ import annotations

from dataclasses import replace

import onnx

from onnxopt.check.compare import Budget
from onnxopt.check.reference import Verdict
from onnxopt.errors import CheckFailed
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.values import is_tensor, name_of
from onnxopt.job import Job
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.process import RunFailed
from onnxopt.search.converter import Converter, over_budget
from onnxopt.search.fp16.assigner import Assigner
from onnxopt.search.fp16.convert import HALF, conversion
from onnxopt.search.fp16.emulation import fence, fences_hold
from onnxopt.search.fp16.evaluator import Evaluator
from onnxopt.search.fp16.flow import Flow
from onnxopt.search.fp16.guards import find_guards, overflowing
from onnxopt.search.fp16.regions import findings, regions
from onnxopt.search.fp16.search import fit
from onnxopt.search.kept import requested
from onnxopt.search.plan import Fp16Assignment, Plan
from onnxopt.search.variants import VariantBuilder
from onnxopt.text import some

_MOST_LISTED = 5


class Fp16(Converter):
    """Converts all that the guards and a search, or a stored plan, do not keep in fp32."""

    def __init__(self, job: Job, stored: Plan | None) -> None:
        super().__init__(job)
        self._stored = None if stored is None else stored.fp16
        # By the rewrites that came before: only a rollback gives another model to measure.
        self._outcomes: dict[tuple[str, ...], tuple[Fp16Assignment, str]] = {}
        # What the check last found wrong with a converted model.
        self._problem: str | None = None

    def convert(self, driver: Driver) -> Plan:
        journal = driver.journal
        if driver.limit is not None and len(journal.rewrites) >= driver.limit:
            return Plan(fp16=Fp16Assignment())
        flow, history = Flow(driver.model), tuple(rewrite.id for rewrite in journal.rewrites)
        if history not in self._outcomes:
            self._outcomes[history] = self._decide(flow, driver)
        assignment, outcome = self._outcomes[history]
        kept, rule = regions(flow, assignment), conversion(assignment)
        if kept and self.job.options.require_fp16:
            listed = some([str(region) for region in kept], _MOST_LISTED, "; ")
            raise CheckFailed(f"--require-fp16 is given, but these have to stay in fp32: {listed}.")
        # An fp32 model is not what was asked for, so the conversion is not rolled back.
        if any(denied.partition("@")[0] == rule.name for denied in driver.denied):
            raise CheckFailed(
                f"The fp16 model fails its check: {self._problem}. Keep the nodes at fault with "
                "--keep-fp32, or try --precision fp16-weights."
            )
        driver.run_rules([rule])
        if (fault := journal.faults.get(rule.name)) is not None:
            raise CheckFailed(f"The conversion to fp16 failed, which is a bug in onnxopt: {fault.reason}")
        if len(journal.rewrites) == len(history):  # The driver took no patch.
            assignment = replace(assignment, nodes=[], weights=[])
        for finding in findings(kept, assignment, outcome):
            journal.tell(finding)
        return Plan(fp16=assignment)

    def _decide(self, flow: Flow, driver: Driver) -> tuple[Fp16Assignment, str]:
        """The assignment, and a sentence on what it rests on."""
        job = self.job
        kept = requested(job.options.keep_fp32, flow.model, driver.journal)

        def assigner(peaks: dict[str, float]) -> Assigner:
            return Assigner(
                flow,
                find_guards(flow, peaks, kept),
                weights_only=not job.options.precision_spec.computes_fp16,
            )

        failure = job.reference.failure
        if failure is None and not fences_hold(job.runtime):
            failure = "this ONNX Runtime cannot be made to round to half"
        if failure is None:
            job.progress("Measuring the ranges and the error in half")
            try:
                evaluator = Evaluator(job, flow, VariantBuilder(job, driver))
                # A wider margin is worth a few nodes in fp32, but not a failed run.
                is_wary = not (_has_samples(job) or job.options.require_fp16)
                start = assigner(evaluator.peaks)
                if evaluator.large_trials and any(
                    evaluator.emulated_errors(start.assign(), evaluator.large_trials)
                ):
                    start = assigner(evaluator.peaks | overflowing(evaluator.large_peaks))
                if self._stored is not None:
                    return self._measured_again(start.replay(self._stored), evaluator)
                assignment, error = fit(start, evaluator, job.options.error_budget, is_wary=is_wary)
                return assignment, _measured(job, error)
            except RunFailed as reason:
                failure = str(reason)
        return assigner({}).replay(self._stored or Fp16Assignment()), (
            "The model could not be run, so its ranges and its error were not measured, and only its "
            f"structure decided what stays in fp32: {failure.rstrip('.')}."
        )

    def _measured_again(self, assignment: Fp16Assignment, evaluator: Evaluator) -> tuple[Fp16Assignment, str]:
        """A stored assignment, with its error on this model, whose weights may be others."""
        options, error = self.job.options, max(evaluator.emulated_errors(assignment, evaluator.trials))
        if error > options.error_budget:
            raise over_budget(options, error)
        return assignment, _measured(self.job, error)

    def check(self, file: Source, model: Model) -> Verdict:
        """Judge the model as the runtime computes it, and then as half-precision hardware would."""
        reference, budget = self.job.reference, Budget(self.job.options.error_budget)
        verdict = reference.check(file, model, budget)
        results = (value for node in model.nodes() for value in node.outputs if is_tensor(value))
        halves = {name_of(value) for value in results if value.dtype == HALF and value.name}
        if halves and not verdict.failed:
            proto = file.read()
            fence(proto, halves)
            path = file.folder / "fenced.onnx"  # Beside the external weights.
            onnx.save_model(proto, path)
            true = reference.check(Source(path), model, budget, levels=[False])
            if true.failed or (true.problem and not verdict.problem):
                verdict = replace(true, problem=f"in true half precision, {true.problem}")
            elif not verdict.problem:
                verdict = replace(verdict, error=max(verdict.error, true.error))
        if verdict.failed:
            self._problem = verdict.problem
        return verdict


def _measured(job: Job, error: float) -> str:
    text = f"The error in true half precision is {error:.2g}, of {job.options.error_budget:g} allowed."
    return text if _has_samples(job) else f"{text} The inputs were generated; --sample gives real ranges."


def _has_samples(job: Job) -> bool:
    return any(trial.is_real for trial in job.reference.trials)
