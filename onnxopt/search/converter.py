"""The interface of the stage that narrows a model's numbers."""

from __future__ import annotations

from onnxopt.check.compare import Tolerance
from onnxopt.check.reference import Verdict
from onnxopt.errors import CheckFailed
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.job import Job
from onnxopt.options import Options
from onnxopt.rewrite.driver import Driver
from onnxopt.search.plan import Plan


class Converter:
    """The converter for fp32, which leaves the numbers as they are, and the base of the others.

    One object serves every run of a job, so that it can remember what it has measured.
    """

    def __init__(self, job: Job) -> None:
        self.job = job

    def convert(self, driver: Driver) -> Plan:
        """Narrow the numbers of the driver's model through patches, and return what was narrowed."""
        return Plan()

    def finish(self, driver: Driver) -> None:
        """Change how the weights are stored, once no other rule will look at them."""

    def check(self, file: Source, model: Model) -> Verdict:
        """Judge a finished model against the original."""
        return self.job.reference.check(file, model, Tolerance())


def over_budget(options: Options, error: float) -> CheckFailed:
    """The failure of a stored plan that gives this error."""
    return CheckFailed(
        f"With the plan {options.plan}, the error is {error:.3g}, over the budget of "
        f"{options.error_budget:g}. Run without --plan to choose again."
    )
