"""A copy of the fp32 model on disk, from which variants are made to be run."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from onnxopt.graph.load import load
from onnxopt.graph.model import Model
from onnxopt.graph.save import write
from onnxopt.graph.source import Source
from onnxopt.job import Job
from onnxopt.rewrite import Rule
from onnxopt.rewrite.builder import Context
from onnxopt.rewrite.driver import Driver


class Workbench:
    def __init__(self, job: Job, model: Model) -> None:
        self.job = job
        # With the weights outside, a copy reads only those that it needs.
        self.file = _written(
            dataclasses.replace(model, external_data=True), tempfile.mkdtemp(dir=job.scratch)
        )
        self.model = self._copy()

    def _copy(self) -> Model:
        return load(self.file, keep=self.job.options.keep)

    def context(self, model: Model) -> Context:
        return Context(model, self.job.options, self.job.runtime.evaluate)

    @contextlib.contextmanager
    def variant(self, rule_for: Callable[[Model], Rule]) -> Iterator[tuple[Source, Model]]:
        model = self._copy()
        Driver(self.context(model), ()).run_rules([rule_for(model)])
        with tempfile.TemporaryDirectory(dir=self.job.scratch) as folder:
            yield _written(model, folder), model


def _written(model: Model, folder: str) -> Source:
    return Source(write(model, Path(folder, "model.onnx"))[-1])
