"""Whole models with some decisions carried out, for the searches and the proof to run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from onnxopt.graph.calls import draws_noise
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.job import Job
from onnxopt.rewrite import Rule, Stage
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.journal import Journal
from onnxopt.runtime.loading import Probes, runnable
from onnxopt.runtime.process import Runnable
from onnxopt.search.passes import apply_choices, fuse


class Variant:
    """A rewritten model, with its journal and a scratch file that is written when it is first needed."""

    def __init__(self, job: Job, driver: Driver) -> None:
        self.model: Model = driver.model
        self.journal: Journal = driver.journal
        self._job = job

    @functools.cached_property
    def file(self) -> Source:
        return self._job.on_disk(self.model)


class VariantBuilder:
    """Builds variants of the model as it stands at one point of the pipeline.

    It works on copies, so that the real run sees nothing of a search but its decisions.
    """

    def __init__(self, job: Job, driver: Driver) -> None:
        self._job, self._denied = job, driver.denied
        self._probes = Probes(is_random=draws_noise(driver.model, driver.model.graph))
        # The model with no decision carried out.
        self.file = job.on_disk(driver.model)

    def copy(self) -> Driver:
        """A driver on a fresh copy of the model."""
        return self._job.driver(load(self.file, keep=self._job.options.keep), self._denied)

    def with_choices(self, choices: Mapping[str, str]) -> Driver:
        """A driver on a fresh copy, to which the variants that are chosen by id have been applied."""
        apply_choices(driver := self.copy(), choices)
        return driver

    def build(
        self,
        conversion: Callable[[Model], Rule] | None = None,
        choices: Mapping[str, str] | None = None,
        *,
        finished: bool = False,
    ) -> Variant:
        """A copy, after the rule that `conversion` makes for it and then the choices.

        A `finished` one is also simplified and fused, as the real run's result will be.
        """
        driver = self.copy()
        if conversion is not None:
            driver.run_rules([conversion(driver.model)])
        if finished:
            driver.run(Stage.SIMPLIFY)
        apply_choices(driver, choices or {})
        if finished and self._job.options.target_spec.runs(Stage.FUSE):
            fuse(driver)
        if self._job.options.target_spec.runs(Stage.FINISH):
            driver.run(Stage.FINISH)
        return Variant(self._job, driver)

    def runnable(self, file: Source) -> Runnable:
        """A variant's file as it is timed. Random ops are seeded, since noise can decide sizes."""
        return runnable(file, self._probes)
