"""The order of the stages."""

from __future__ import annotations

from collections.abc import Collection

from onnxopt.graph.model import Model
from onnxopt.job import Job
from onnxopt.rewrite import Stage
from onnxopt.rewrite.builder import Context
from onnxopt.rewrite.driver import Driver, Inspector


def rewrite(
    job: Job,
    model: Model,
    *,
    denied: Collection[str] = (),
    limit: int | None = None,
    inspector: Inspector | None = None,
) -> Driver:
    """Rewrite the model in place. The driver that is returned holds the journal."""
    driver = Driver(Context(model, job.options, job.runtime.evaluate), job.rules, denied, limit, inspector)
    driver.run(Stage.SIMPLIFY)
    if job.options.for_onnxruntime:
        driver.run(Stage.SIMPLIFY, Stage.RUNTIME)
        driver.run(Stage.FUSE)
    return driver
