"""int8, layer by layer, inside an error budget that is measured on the user's samples."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxopt.check.reference import Verdict
from onnxopt.errors import BadInput
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.inputs.samples import HOW_TO_SAVE
from onnxopt.job import Job
from onnxopt.rewrite import Stage
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.journal import Finding
from onnxopt.runtime.process import RunFailed
from onnxopt.search.converter import Converter
from onnxopt.search.int8.evidence import Evidence
from onnxopt.search.int8.findings import describe, headline, withdrawn
from onnxopt.search.int8.grid import PER_CHANNEL_OPSET
from onnxopt.search.int8.judge import Judge, load_metric
from onnxopt.search.int8.replay import replay
from onnxopt.search.int8.search import Search
from onnxopt.search.int8.survey import Survey, survey
from onnxopt.search.int8.unit import Assignment
from onnxopt.search.int8.workbench import Workbench
from onnxopt.search.kept import requested

_OLDEST_OPSET = 11
# The rest of the time allowed is for the choices among the layers that stay in fp32.
_TIME_SHARE = 0.8


@dataclass(frozen=True)
class _Decision:
    survey: Survey
    assignment: Assignment
    findings: Sequence[Finding]


class Int8(Converter):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if not job.options.samples:
            raise BadInput(
                f"--precision int8 needs real inputs to calibrate on and to judge by. {HOW_TO_SAVE} "
                "Put 8 or more in a folder, and give that to --sample."
            )
        self._metric = load_metric(job.options.metric)
        # By the rewrites that came before: with one of them denied, the layers may be others.
        self._decisions: dict[tuple[str, ...], _Decision] = {}

    @functools.cached_property
    def _evidence(self) -> Evidence:
        if (failure := self.job.reference.failure) is not None:
            raise BadInput(f"int8 is measured by running the model, and the original does not run: {failure}")
        return Evidence.of(self.job.reference.trials, self.job.load())

    @functools.cached_property
    def _judge(self) -> Judge:
        return Judge(self.job, self._metric)

    def convert(self, driver: Driver) -> None:
        history = tuple(rewrite.id for rewrite in driver.journal.rewrites)
        if driver.limit is not None and len(history) >= driver.limit:
            return
        if history not in self._decisions:
            self._decisions[history] = self._decide(driver)
        decision = self._decisions[history]
        driver.run_rules([decision.survey.rule(decision.assignment, driver.model)])
        driver.run(Stage.SIMPLIFY)  # An fp32 layer takes in the Mul of the equalized one beside it.
        for finding in decision.findings:
            driver.journal.tell(finding)
        for finding in withdrawn(decision.assignment, driver.model):
            driver.journal.tell(finding)

    def _decide(self, driver: Driver) -> _Decision:
        job, options, model = self.job, self.job.options, driver.model
        if model.opset < _OLDEST_OPSET:
            raise BadInput(
                f"int8 needs opset {_OLDEST_OPSET}, and the model has {model.opset}. "
                f"Add --opset {PER_CHANNEL_OPSET}."
            )
        evidence, deadline = self._evidence, time.monotonic() + _TIME_SHARE * options.tune_seconds
        keep = requested(options.keep_fp32, model, driver.journal)
        job.progress("int8: calibrating")
        bench = Workbench(job, driver)
        found = survey(job, bench.original.model, bench.file, evidence, keep)
        search = Search(bench, found, evidence, self._judge, deadline)
        best = (
            search.best()
            if options.plan is None
            else replay(Path(options.plan), found, search, options.error_budget)
        )
        findings = list(describe(found, search, best, options.error_budget))
        if best is not None and evidence.warning is not None:
            findings.append(headline("evidence", evidence.warning))
        if not options.target_spec.allows_runtime_ops and model.opset < PER_CHANNEL_OPSET:
            text = f"Each weight has a single scale. --opset {PER_CHANNEL_OPSET} allows one for each channel."
            findings.append(headline("opset", text))
        return _Decision(found, {} if best is None else best.assignment, findings)

    def check(self, file: Source, model: Model) -> Verdict:
        """Generated inputs lie outside the calibrated ranges, so they only show that other sizes run."""
        if not any(decision.assignment for decision in self._decisions.values()):
            return super().check(file, model)
        trials, budget = self._evidence.held_out, self.job.options.error_budget
        generated = [trial for trial in self.job.reference.trials if not trial.is_real]
        try:
            results = list(self._judge.results(file, model, [*trials, *generated]))
        except RunFailed as failure:
            return Verdict(float("inf"), f"the model does not run: {failure}")
        error = self._judge.score(trials, results[: len(trials)]).worst
        measure = "relative L2" if self._metric is None else "by the given metric"
        if error > budget:
            return Verdict(
                error, f"an output is off by {error:.3g} ({measure}), over the budget of {budget:g}"
            )
        basis = (
            "the sample that calibrated it"
            if self._evidence.is_circular
            else "samples that took no part in calibration"
        )
        return Verdict(error, notes=(f"The error ({measure}) is measured on {basis}.",), trials=trials)
