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
from onnxopt.search.converter import Converter
from onnxopt.search.fp16.convert import HALF, conversion
from onnxopt.search.fp16.emulation import fence, fences_hold
from onnxopt.search.fp16.flow import Flow
from onnxopt.search.fp16.guards import find_guards, overflowing
from onnxopt.search.fp16.lab import Lab
from onnxopt.search.fp16.plan import Plan, Planner
from onnxopt.search.fp16.regions import findings, regions
from onnxopt.search.fp16.search import fit
from onnxopt.search.kept import requested
from onnxopt.search.snapshot import Snapshot
from onnxopt.text import some

_MOST_LISTED = 5


class Half(Converter):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # By the rewrites that came before: only a rollback gives another model to measure.
        self._plans: dict[tuple[str, ...], tuple[Plan, str]] = {}
        # What the check last found wrong with a converted model.
        self._problem: str | None = None

    def convert(self, driver: Driver) -> None:
        journal = driver.journal
        if driver.limit is not None and len(journal.rewrites) >= driver.limit:
            return
        flow, history = Flow(driver.model), tuple(rewrite.id for rewrite in journal.rewrites)
        if history not in self._plans:
            self._plans[history] = self._plan(flow, driver)
        plan, outcome = self._plans[history]
        kept, rule = regions(flow, plan), conversion(plan)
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
        for finding in findings(kept, plan, outcome):
            journal.tell(finding)

    def _plan(self, flow: Flow, driver: Driver) -> tuple[Plan, str]:
        """The plan, and a sentence on what it rests on."""
        job = self.job
        kept = requested(job.options.keep_fp32, flow.model, driver.journal)

        def planner(peaks: dict[str, float]) -> Planner:
            return Planner(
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
                lab = Lab(job, flow, Snapshot(job, driver))
                # A wider margin is worth a few nodes in fp32, but not a failed run.
                is_wary = not (_has_samples(job) or job.options.require_fp16)
                start = planner(lab.peaks)
                if lab.large_trials and any(lab.emulated_errors(start.plan(), lab.large_trials)):
                    start = planner(lab.peaks | overflowing(lab.large_peaks))
                plan, error = fit(start, lab, job.options.error_budget, is_wary=is_wary)
                return plan, _measured(job, error)
            except RunFailed as reason:
                failure = str(reason)
        return planner({}).plan(), (
            "The model could not be run, so its ranges and its error were not measured, and only its "
            f"structure decided what stays in fp32: {failure.rstrip('.')}."
        )

    def check(self, file: Source, model: Model) -> Verdict:
        """As the runtime computes it, and then as half-precision hardware would."""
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
