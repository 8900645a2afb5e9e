"""The order of the stages."""

from __future__ import annotations

from collections.abc import Collection

from onnxopt.graph.model import Model
from onnxopt.job import Job
from onnxopt.rewrite import Stage
from onnxopt.rewrite.driver import Driver, Inspector
from onnxopt.search.choices.passes import fuse
from onnxopt.search.choices.plan import Tuning
from onnxopt.search.choices.tuner import Tuner
from onnxopt.search.converters import converter_for


class Pipeline:
    """Measures on its first run and remembers, so that each later run gives the same journal."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.converter = converter_for(job)
        self._tuner = Tuner(job)

    @property
    def tuning(self) -> Tuning | None:
        return self._tuner.tuning

    def run(
        self,
        model: Model,
        *,
        denied: Collection[str] = (),
        limit: int | None = None,
        inspector: Inspector | None = None,
    ) -> Driver:
        """Rewrite a model that `job.converted` gave, in place. The driver holds the journal."""
        job, target = self.job, self.job.options.target_spec
        driver = job.driver(model, denied, limit=limit, inspector=inspector)
        driver.run(Stage.SIMPLIFY)
        driver.run(Stage.SIMPLIFY, Stage.RESTRUCTURE)
        if target.runs(Stage.RUNTIME):
            driver.run(Stage.SIMPLIFY, Stage.RUNTIME)
        self.converter.convert(driver)
        if target.runs(Stage.CHOICE):
            self._tuner.choose(driver)
        if target.runs(Stage.FUSE):
            fuse(driver)
        return driver
