"""int8 and int4, layer by layer, inside an error budget that is measured on the user's samples."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxopt.analysis.layer import as_layer
from onnxopt.check.reference import Verdict
from onnxopt.errors import BadInput
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import given_inputs, kind
from onnxopt.graph.values import name_of
from onnxopt.inputs.samples import HOW_TO_SAVE
from onnxopt.job import Job
from onnxopt.rewrite import Stage
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.journal import Finding
from onnxopt.runtime.process import RunFailed
from onnxopt.search.choices.tuner import TUNER_SHARE, Tuner
from onnxopt.search.converter import Converter, over_budget
from onnxopt.search.int8.findings import describe, headline, on_measures, on_storage, on_unreached, withdrawn
from onnxopt.search.int8.judge import RELATIVE, Judge
from onnxopt.search.int8.metrics import load_metric
from onnxopt.search.int8.params import PER_CHANNEL_OPSET
from onnxopt.search.int8.quantizable import Quantizable, carried_out, find_quantizable
from onnxopt.search.int8.regions import CONVS
from onnxopt.search.int8.search import Int8Search, Point
from onnxopt.search.int8.split import SampleSplit
from onnxopt.search.int8.storage import Storage, choose_storage, narrowest_fit, storage_rule
from onnxopt.search.int8.unit import Assignment
from onnxopt.search.int8.widening import has_half_layers, widen, widen_weights
from onnxopt.search.kept import requested
from onnxopt.search.plan import Plan
from onnxopt.search.variants import VariantBuilder

_OLDEST_OPSET = 11


@dataclass(frozen=True)
class _Outcome:
    """What the search decided for one model."""

    quantizable: Quantizable
    assignment: Assignment
    findings: Sequence[Finding]


class Int8(Converter):
    """Quantizes the layers that a search picks, or those that a stored plan names."""

    def __init__(self, job: Job, tuner: Tuner, stored: Plan | None) -> None:
        super().__init__(job)
        if not job.options.samples:
            raise BadInput(
                f"--precision {job.options.precision} needs real inputs to calibrate on and to judge by. "
                f"{HOW_TO_SAVE} "
                "Put 8 or more in a folder, and give that to --sample."
            )
        self._tuner, self._stored = tuner, None if stored is None else stored.int8
        self._metric = load_metric(job.options.metric)
        # By the rewrites that came before: with one of them denied, the layers may be others.
        self._outcomes: dict[tuple[str, ...], _Outcome] = {}
        self._storages: dict[tuple[str, ...], Storage | None] = {}
        # Whether the model came in fp16, and the weights of the layers that no sample has run.
        self._was_half = False
        self._unmeasured: set[str] = set()
        self._admits_storage = False

    @functools.cached_property
    def _split(self) -> SampleSplit:
        if (failure := self.job.reference.failure) is not None:
            raise BadInput(f"int8 is measured by running the model, and the original does not run: {failure}")
        return SampleSplit.of(self.job.reference.trials, self.job.load())

    @functools.cached_property
    def _judge(self) -> Judge:
        return Judge(self.job, self._split, self._metric)

    def convert(self, driver: Driver) -> Plan:
        if has_half_layers(driver.model):
            self._was_half = True
            driver.run_rules([widen_weights])
            driver.run_rules([widen])
            driver.run(*filter(self.job.options.target_spec.runs, (Stage.SIMPLIFY, Stage.RUNTIME)))
        # A Conv in int8 must beat its tuned form, so those choices come first. Others suit the result better
        # if they are made for it.
        if any(kind(node) in CONVS and as_layer(node) for node in driver.model.nodes()):
            self._tuner.choose_before_quantizing(driver)
        if (history := _history(driver)) is None:
            return Plan(int8={})
        if history not in self._outcomes:
            self._outcomes[history] = self._decide(driver)
        outcome = self._outcomes[history]
        driver.run_rules([outcome.quantizable.rule(outcome.assignment, driver.model)])
        done = carried_out(outcome.assignment, driver.journal)
        driver.run(Stage.SIMPLIFY)  # An fp32 layer takes in the Mul of the equalized one beside it.
        for finding in (*outcome.findings, *withdrawn(outcome.assignment, done)):
            driver.journal.tell(finding)
        return Plan(int8=done)

    def finish(self, driver: Driver) -> None:
        """Store narrowly what is left in fp32. It comes last, as every other rule wants plain weights."""
        if (history := _history(driver)) is None:
            return
        if history not in self._storages:
            kept = requested(self.job.options.keep_fp32, driver.model, driver.journal) | self._unmeasured
            self._storages[history] = choose_storage(
                self.job, driver, self._judge, kept, was_half=self._was_half, is_admitted=self._admits_storage
            )
        if (storage := self._storages[history]) is not None:
            driver.run_rules([storage_rule(storage.types)])
            if len(driver.journal.rewrites) > len(history):
                driver.journal.tell(on_storage(storage, self.job.options))

    def _decide(self, driver: Driver) -> _Outcome:
        job, options, model = self.job, self.job.options, driver.model
        if model.opset < _OLDEST_OPSET:
            raise BadInput(
                f"int8 needs opset {_OLDEST_OPSET}, and the model has {model.opset}. "
                f"Add --opset {PER_CHANNEL_OPSET}."
            )
        split, deadline = self._split, self._tuner.deadline
        keep = requested(options.keep_fp32, model, driver.journal)
        variants = VariantBuilder(job, driver)
        found = find_quantizable(job, variants.copy(), variants.file, split, keep)
        self._unmeasured |= {name_of(value) for node in found.unreached for value in given_inputs(node)}
        if self._tuner.decisions is None:
            deadline = deadline.first(1 - TUNER_SHARE)
        fit_storage = functools.partial(
            narrowest_fit, job, judge=self._judge, kept={*keep, *self._unmeasured}
        )
        made = {rewrite.id for rewrite in driver.journal.rewrites}
        choices = [each for each in self._tuner.decisions or () if each.id not in made]
        search = Int8Search(job, variants, found, split, self._judge, choices, deadline, fit_storage)
        best = search.best() if self._stored is None else self._replay(self._stored, found, search)
        self._admits_storage = best is not None and best.admits_storage
        findings = list(describe(found, search, best, options))
        if best is not None and split.warning is not None:
            findings.append(headline("evidence", split.warning))
        findings += on_measures(self._judge, None if best is None else best.score, options)
        findings += on_unreached(found)
        if not options.target_spec.allows_runtime_ops and model.opset < PER_CHANNEL_OPSET:
            text = f"Each weight has a single scale. --opset {PER_CHANNEL_OPSET} allows one for each channel."
            findings.append(headline("opset", text))
        return _Outcome(found, {} if best is None else best.assignment, findings)

    def _replay(self, forms: Mapping[str, str], found: Quantizable, search: Int8Search) -> Point | None:
        """The stored forms that still apply. They are calibrated anew, so the error is measured anew."""
        if not (assignment := found.assignment_of(forms)):
            return None
        point, options = search.point(assignment), self.job.options
        if point.score.worst > options.error_budget:
            raise over_budget(options, point.score.worst)
        return point

    def check(self, file: Source, model: Model) -> Verdict:
        """Judge on the samples. Generated inputs are out of range, and only show that it runs."""
        is_quantized = any(outcome.assignment for outcome in self._outcomes.values())
        if not (is_quantized or self._was_half or any(self._storages.values())):
            return super().check(file, model)
        trials, budget = self._split.held_out, self.job.options.error_budget
        generated = [trial for trial in self.job.reference.trials if not trial.is_real]
        try:
            score = self._judge.score(file, model, also_run=generated)
        except RunFailed as failure:
            return Verdict(float("inf"), f"the model does not run: {failure}")
        worst, measure = score.worst, RELATIVE if self._metric is None else f"by {self._metric.name}"
        if worst > budget:
            return Verdict(
                worst, f"an output is off by {worst:.3g} ({measure}), over the budget of {budget:g}"
            )
        basis = (
            "the sample that calibrated it"
            if self._split.is_circular
            else "samples that took no part in calibration"
        )
        return Verdict(
            score.worst_held_out, notes=(f"The error ({measure}) is measured on {basis}.",), trials=trials
        )


def _history(driver: Driver) -> tuple[str, ...] | None:
    """The ids of the rewrites so far. None if the driver may make no more, as in a bisection."""
    history = tuple(rewrite.id for rewrite in driver.journal.rewrites)
    return None if driver.limit is not None and len(history) >= driver.limit else history
