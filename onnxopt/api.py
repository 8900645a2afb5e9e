"""`onnxopt.optimize`, which the command is a thin shell around."""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from onnxopt.errors import BadInput
from onnxopt.graph.model import Model
from onnxopt.graph.save import check_writable, save, to_proto, total_bytes
from onnxopt.graph.source import Source, file_format
from onnxopt.job import Job, Progress
from onnxopt.options import Options, StrPath
from onnxopt.pipeline import Pipeline
from onnxopt.proof import Attempt, Proof
from onnxopt.report.data import Check, Environment, Report, Summary
from onnxopt.report.hints import hints
from onnxopt.rules import catalog, select
from onnxopt.runtime.process import Runtime


class Result:
    """The optimized model and the report. It unpacks: `model, report = optimize(...)`."""

    def __init__(self, model: Model | Path, report: Report) -> None:
        self._model = model
        self.report = report

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """With all its weights in memory, once it is asked for."""
        if isinstance(self._model, Path):
            return onnx.load_model(self._model, file_format(self._model))
        return to_proto(self._model)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.report))


def optimize(
    model: StrPath | onnx.ModelProto,
    output: StrPath | None = None,
    *,
    progress: Progress = lambda _: None,
    **options: Any,
) -> Result:
    """Optimize a model, prove the result, and write it to `output` if that is given.

    The keywords are the fields of `onnxopt.options.Options`. A proto that is passed in is left as it is.
    Raises BadInput or CheckFailed, and then writes nothing.
    """
    started, settings = time.perf_counter(), Options(**options)
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise BadInput(f"The model must be a path or an onnx.ModelProto, not {type(model).__name__}.")
    source = Source(model if isinstance(model, onnx.ModelProto) else Path(model))
    rules = select(catalog(), settings.only, settings.skip)
    if output is not None:
        check_writable(Path(output))
    with Runtime() as runtime, tempfile.TemporaryDirectory(prefix="onnxopt-") as scratch:
        runtime.start()
        job = Job(source, settings, rules, runtime, Path(scratch), progress)
        progress("Loading")
        loaded = job.load()
        before = Summary.of(loaded, loaded.stored_bytes)
        job.samples(loaded)  # A bad sample is reported now, and not after the work.
        progress("Rewriting")
        proof = Proof(Pipeline(job))
        attempt = Attempt(job, proof.pipeline.run(job.converted(loaded)))
        attempt, check, timing = proof.run(attempt) if settings.verify else (attempt, Check.skipped(), None)
        progress("Saving")
        size = total_bytes(attempt.model) if output is None else save(attempt.model, Path(output))
        report = Report(
            input=source.label if isinstance(source.given, Path) else None,
            output=None if output is None else str(output),
            target=settings.target,
            environment=Environment.here(settings.threads),
            before=before,
            after=Summary.of(attempt.model, size),
            rewrites=attempt.journal.rewrites,
            findings=list(attempt.journal.findings.values()),
            declined=attempt.journal.standing_refusals(attempt.model),
            rollbacks=proof.rollbacks,
            faults=list(attempt.journal.faults.values()),
            check=check,
            timing=timing,
            hints=hints(attempt.model, settings),
            seconds=time.perf_counter() - started,
        )
    return Result(attempt.model if output is None else Path(output), report)
