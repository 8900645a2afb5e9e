"""A copy of the fp32 model on disk, from which variants are made to be run."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable

from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind
from onnxopt.job import Job
from onnxopt.rewrite import Rule, Stage
from onnxopt.rewrite.driver import Driver
from onnxopt.search.choices.passes import apply_all, fuse
from onnxopt.search.choices.plan import Decision
from onnxopt.search.choices.tuner import Tuner
from onnxopt.search.snapshot import Snapshot

_RIVAL_TIME_SHARE = 0.2


class Workbench:
    def __init__(self, job: Job, driver: Driver) -> None:
        self.job, self._start = job, Snapshot(job, driver)
        self.file, self.original = self._start.file, self._start.copy()

    @functools.cached_property
    def fp32_choices(self) -> list[Decision]:
        """What the tuner would do with the Convs. int8 must beat those forms, not the plain ones."""
        if not (self.job.options.timing_decides and "Conv" in map(kind, self.original.model.graph)):
            return []
        brief = copy.copy(self.job)
        brief.options = dataclasses.replace(
            brief.options, tune=_RIVAL_TIME_SHARE * brief.options.tune_seconds
        )
        tuner = Tuner(brief)
        tuner.choose(self._start.copy())
        assert tuner.tuning is not None
        return [decision for decision in tuner.tuning.decisions if decision.chosen is not None]

    @functools.cached_property
    def rival(self) -> Source:
        """The result that fp32 would give."""
        driver = self._start.copy()
        self._finish(driver)
        return self.job.on_disk(driver.model)

    def variant(self, rule_for: Callable[[Model], Rule], *, finished: bool) -> tuple[Source, Model]:
        """The model after a rule, and if it is to be `finished`, after the stages that follow too."""
        driver = self._start.copy()
        driver.run_rules([rule_for(driver.model)])
        if finished:
            self._finish(driver)
        return self.job.on_disk(driver.model), driver.model

    def _finish(self, driver: Driver) -> None:
        driver.run(Stage.SIMPLIFY)
        if self.job.options.target_spec.runs(Stage.CHOICE):
            apply_all(driver, {decision.id: decision.chosen or "" for decision in self.fp32_choices})
            fuse(driver)
