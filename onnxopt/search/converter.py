from __future__ import annotations

from onnxopt.check.compare import Tolerance
from onnxopt.check.reference import Verdict
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.job import Job
from onnxopt.rewrite.driver import Driver


class Converter:
    """fp32: the numbers stay as they are. One object serves every run of a job, so it can remember."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def convert(self, driver: Driver) -> None:
        """Narrow the numbers of the driver's model, through patches."""

    def check(self, file: Source, model: Model) -> Verdict:
        """Judge a finished model against the original."""
        return self.job.reference.check(file, model, Tolerance())
