"""`onnxopt.optimize`."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from onnxopt.api.arguments import ModelLike, Paths, open_job, options_of, paths_of, silently
from onnxopt.api.gate import GateFailed, judge
from onnxopt.engine.before_after import BeforeAfter
from onnxopt.engine.pipeline import Pipeline
from onnxopt.engine.proof import Proof
from onnxopt.engine.provider import with_provider_check
from onnxopt.errors import BadInput
from onnxopt.graph.io.formats import file_format
from onnxopt.graph.io.publish import check_writable
from onnxopt.graph.io.save import save, total_bytes
from onnxopt.graph.io.serialize import serialize
from onnxopt.graph.model import Model
from onnxopt.job import Job, Progress
from onnxopt.options import Options, StrPath
from onnxopt.report.compatibility import oldest_runtime
from onnxopt.report.data import Environment, Summary, Timing
from onnxopt.report.files import check_report_path, write_report
from onnxopt.report.hints import hints
from onnxopt.report.public import Report
from onnxopt.rewrite.supervision import Endless
from onnxopt.rules import catalog, select
from onnxopt.rules.loading import RuleSources, custom_rules
from onnxopt.runtime.support import require_supported
from onnxopt.search.variants import Variant

_LEAST_PROFILED_MILLISECONDS = 0.1


class Result:
    """The optimized model and the report. It unpacks: `model, report = optimize(...)`."""

    def __init__(self, model: onnx.ModelProto | Model | Path, report: Report) -> None:
        self._model = model
        self.report = report

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """With all its weights in memory, once it is asked for."""
        if isinstance(self._model, Path):
            return onnx.load_model(self._model, file_format(self._model))
        return serialize(self._model) if isinstance(self._model, Model) else self._model

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.report))


def optimize(
    model: ModelLike,
    output: StrPath | None = None,
    *,
    reports: Paths = (),
    profile: bool = False,
    min_speedup: float | None = None,
    dry_run: bool = False,
    custom_ops: Paths = (),
    rules: RuleSources = (),
    progress: Progress = silently,
    **options: Any,
) -> Result:
    """Optimize a model, prove the result, and write it to `output` if that is given.

    The other keywords are the fields of `onnxopt.options.Options`. A given proto is left as it is.
    Raises BadInput or CheckFailed, and then writes no model.
    """
    started, settings, report_files = time.perf_counter(), options_of(options), paths_of(reports)
    chosen = select([*custom_rules(rules), *catalog()], settings.only, settings.skip)
    if isinstance(model, str | os.PathLike) and Path(model).is_dir():
        raise BadInput(f"{model} is a folder. Give one model, or call onnxopt.optimize_folder.")
    destination = None if output is None or dry_run else Path(output)
    check_gate(min_speedup, settings)
    if destination is not None:
        check_writable(destination)
    with open_job(model, settings, custom_ops, progress, chosen) as job:
        _check_files(job, output, report_files)
        attempt, report = prove(job)
        both = BeforeAfter(job, attempt)
        if min_speedup is not None:
            gate, timing = judge(min_speedup, report.timing, both.race)
            report = replace(report, gate=gate, timing=timing)
            destination = destination if gate.passed else None
        report = _measured(report, both, in_full=profile or bool(report_files))
        progress("Saving")
        size = (
            total_bytes(attempt.model)
            if destination is None
            else save(attempt.model, destination, job.source)
        )
    report = replace(
        report,
        output=None if output is None else str(output),
        written=destination is not None,
        after=replace(report.after, bytes=size),
        seconds=time.perf_counter() - started,
    )
    for path in report_files:
        write_report(report, path)
    if report.gate is not None and not report.gate.passed:
        raise GateFailed(report)
    # The weights are views of IN, which the caller is free to overwrite from here on.
    return Result(destination or (attempt.model if dry_run else serialize(attempt.model)), report)


def prove(job: Job) -> tuple[Variant, Report]:
    """The result, and the report as far as it can be told before anything is written."""
    try:
        return _prove_once(job)
    except Endless as endless:
        job.rules = [rule for rule in job.rules if rule.name != endless.fault.rule]
        attempt, report = prove(job)
        return attempt, replace(report, faults=[endless.fault, *report.faults])


def _prove_once(job: Job) -> tuple[Variant, Report]:
    options = job.options
    job.progress("Loading")
    proof = Proof(Pipeline(job))  # It refuses a bad plan before any work is done.
    loaded = job.load()
    require_supported(job.runtime, job.source, loaded)
    before = Summary.of(loaded, loaded.stored_bytes)
    job.prepare(loaded)
    job.progress("Rewriting")
    attempt, check, workload = proof.run(job.converted(loaded))
    timing = workload[0].timing if workload else None
    check.notes.extend(job.sample_notes)
    is_exact = (
        options.precision_spec.is_exact and options.io_precision == "keep" and not options.broadcast_fp16
    )
    return attempt, Report(
        input=job.source.label if isinstance(job.source.given, Path) else None,
        target=options.target,
        precision=options.precision,
        exact=is_exact,
        max_error=None if is_exact else options.error_budget or None,
        oldest_onnxruntime=oldest_runtime(attempt.model),
        environment=Environment.here(job.timer.runtime, options.threads),
        before=before,
        after=Summary.of(attempt.model, 0),
        check=with_provider_check(job, attempt, check),
        timing=timing,
        workload=workload,
        hints=hints(attempt.model, options, timing),
        rollbacks=proof.rollbacks,
        faults=list(attempt.journal.faults.values()),
        findings=list(attempt.journal.findings.values()),
        tuning=proof.pipeline.tuning,
        rewrites=attempt.journal.entries,
        declined=attempt.journal.standing_refusals(attempt.model),
    )


def _measured(report: Report, both: BeforeAfter, *, in_full: bool) -> Report:
    """Each measurement loads both models again. Two are made unasked.

    A tuner's choice may cost memory, and the limit tells why a model gained nothing.
    """
    if report.timing is None:
        return report
    decisions = report.tuning.decisions if report.tuning else []
    wants_limit = report.exact and (in_full or _gained_nothing(report.timing))
    return replace(
        report,
        limit=both.limit(report.timing, report.before.nodes) if wants_limit else None,
        memory=both.memory() if in_full or any(each.chosen is not None for each in decisions) else None,
        profile=both.profile(report.timing, report.before.nodes) if in_full else None,
    )


def _gained_nothing(timing: Timing) -> bool:
    """For a model so small that the call is most of its time, a profile could not tell why."""
    return timing.outcome != "faster" and timing.after_ms.median > _LEAST_PROFILED_MILLISECONDS


def check_gate(min_speedup: float | None, options: Options) -> None:
    if min_speedup is not None and not 0 < min_speedup < math.inf:
        raise BadInput(f"--min-speedup takes a ratio above 0, such as 1.2, not {min_speedup}.")
    if min_speedup is not None and not options.verify:
        raise BadInput("--min-speedup needs the timing that --no-verify skips. Leave one of them out.")


def _check_files(job: Job, output: StrPath | None, reports: Sequence[Path]) -> None:
    """OUT may take the place of IN. No other file that is written may take the place of one in use."""
    samples = [("a sample", sample) for sample in job.options.samples]
    if output is not None:
        _refuse_overwriting(Path(output), samples)
    for path in reports:
        _refuse_overwriting(
            path, [*(("IN", file) for file in job.source.contents.files), ("OUT", output), *samples]
        )
        check_report_path(path)


def _refuse_overwriting(path: Path, in_use: Sequence[tuple[str, object]]) -> None:
    for role, other in in_use:
        if isinstance(other, str | os.PathLike) and _is_same_file(path, Path(other)):
            raise BadInput(f"Writing {path} would overwrite {role}. Give it another name.")


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
