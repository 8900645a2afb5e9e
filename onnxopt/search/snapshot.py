"""A model at one point of the pipeline, on which to try things that the real run must not see."""

from __future__ import annotations

from onnxopt.graph.io.load import load
from onnxopt.job import Job
from onnxopt.rewrite.driver import Driver


class Snapshot:
    def __init__(self, job: Job, driver: Driver) -> None:
        self._job, self._denied = job, driver.denied
        self.file = job.on_disk(driver.model)

    def copy(self) -> Driver:
        return self._job.driver(load(self.file, keep=self._job.options.keep), self._denied)
