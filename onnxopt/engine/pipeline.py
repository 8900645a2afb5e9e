"""The order of the stages."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from onnxopt.errors import BadInput
from onnxopt.graph.model import Model
from onnxopt.job import Job
from onnxopt.report.stored_plan import read_plan
from onnxopt.rewrite import Stage
from onnxopt.rewrite.driver import Driver, Inspector
from onnxopt.rewrite.journal import Finding
from onnxopt.rules.standard.leftovers import account_for_leftovers
from onnxopt.search.choices.tuner import Choices, Tuner
from onnxopt.search.converters import converter_for
from onnxopt.search.fingerprint import fingerprint
from onnxopt.search.guard.envelope import Guard
from onnxopt.search.passes import fuse
from onnxopt.search.plan import Plan
from onnxopt.search.schedule.scheduler import Scheduler, separated
from onnxopt.text import counted, some


class Pipeline:
    """Runs the stages in order. It measures in its first run only, so that later runs give the same journal.

    Raises BadInput if the plan that the options name is damaged, or was made for another model.
    """

    def __init__(self, job: Job) -> None:
        self.job, options = job, job.options
        self._stored = None
        if options.plan is not None:
            self._stored = read_plan(Path(options.plan), self._fingerprint, options.precision)
        scheduling, others = separated(self._stored)
        self._scheduler, self._tuner = Scheduler(job, scheduling), Tuner(job, others)
        self._tuner.tune_on(self._scheduler.part)
        self.converter = converter_for(job, self._tuner, self._stored)
        self._carried_out = Plan()
        # That of the model which the last run gave, even if a limit cut the run short.
        self.guard: Guard | None = None

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self.job.source.contents.proto)

    @property
    def tuning(self) -> Plan | None:
        """The decisions that the last whole run carried out. None if the options leave nothing to decide."""
        options = self.job.options
        if options.precision_spec.is_exact and not options.target_spec.runs(Stage.CHOICE):
            return None
        return replace(
            self._carried_out,
            fingerprint=self._fingerprint,
            seconds=max(self._tuner.seconds, self._scheduler.seconds),
        )

    def run(
        self,
        model: Model,
        *,
        denied: Collection[str] = (),
        limit: int | None = None,
        inspector: Inspector | None = None,
        before_nesting: Callable[[Model], None] = lambda _: None,
    ) -> Driver:
        """Rewrite a model that `job.converted` gave, in place. The driver holds the journal.

        `before_nesting` is shown the model if its nodes are about to move into a guard's If or a Loop.
        """
        job, target = self.job, self.job.options.target_spec
        driver = job.driver(model, denied, limit=limit, inspector=inspector)
        for conversion in job.conversions:
            if conversion.caveat:
                driver.journal.tell(
                    Finding("interface", conversion.name, conversion.caveat, is_headline=True)
                )
        driver.run(Stage.SIMPLIFY)
        self._scheduler.study(driver)
        driver.run(Stage.SIMPLIFY, Stage.RESTRUCTURE)
        if target.runs(Stage.RUNTIME):
            driver.run(Stage.SIMPLIFY, Stage.RUNTIME)
        if target.runs(Stage.SCHEDULE):
            self._scheduler.decide(driver, self._tuner.deadline)
        plan = self.converter.convert(driver)
        choices = self._tuner.choose(driver) if target.runs(Stage.CHOICE) else Choices([])
        if target.runs(Stage.FUSE):
            fuse(driver)
        if choices.add_guard is not None or self._scheduler.splits_input:
            before_nesting(model)
        self.guard = None if choices.add_guard is None else choices.add_guard()
        plan = replace(plan, decisions=choices.decisions, guard=self.guard, tuned_for=self._tuner.conditions)
        if target.runs(Stage.SCHEDULE):
            plan = replace(plan, decisions=[*self._scheduler.apply(driver), *plan.decisions])
        if target.runs(Stage.FINISH):
            driver.run(Stage.FINISH)
        if not target.allows_runtime_ops:
            account_for_leftovers(model, driver.journal)
        self.converter.finish(driver)
        if limit is None:
            self._carried_out = plan
            if self._stored is not None:
                self._account_for(self._stored, driver)
        return driver

    def _account_for(self, stored: Plan, driver: Driver) -> None:
        """Name the stored decisions that were not carried out, and refuse a plan of which none was."""
        wanted, done = stored.changes(), set(self._carried_out.changes())
        if not (missing := [change for change in wanted if change not in done]):
            return
        if len(missing) == len(wanted) and not driver.denied:
            raise BadInput(
                f"Nothing that {self.job.options.plan} chose applies to this model, with these options: "
                f"{some(missing)}. Run without --plan to decide again."
            )
        text = (
            f"Of the plan's {counted(len(wanted), 'decision')}, {len(missing):,} could not be applied: "
            f"{some(missing)}. A run without --plan may gain more."
        )
        driver.journal.tell(Finding("plan", "not applied", text, {"decisions": missing}, is_headline=True))
