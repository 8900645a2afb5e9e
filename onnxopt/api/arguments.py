"""From a caller's arguments to what the engine works with."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from onnxopt.errors import BadInput, unknown_name
from onnxopt.graph.io.save import INLINE_LIMIT
from onnxopt.graph.io.source import Source
from onnxopt.inputs.feeds import HOW_TO_GIVE_INPUTS, Trial
from onnxopt.inputs.recorded import RecordedModel, samples_of
from onnxopt.job import Job, Progress
from onnxopt.options import Options, StrPath
from onnxopt.recorder.identity import fingerprint
from onnxopt.recorder.store import WORKLOAD
from onnxopt.rewrite import Rule
from onnxopt.runtime.process import RunFailed, Runtime
from onnxopt.target import CPU_PROVIDER
from onnxopt.text import some

ModelLike: TypeAlias = StrPath | onnx.ModelProto
Paths: TypeAlias = StrPath | Sequence[StrPath]
Samples: TypeAlias = Sequence[StrPath | Mapping[str, Any]]

_TRIVIAL = '<ir_version: 7, opset_import: ["": 13]> g () => (float y) { y = Constant<value_float = 0.0>() }'


def silently(_: str) -> None:
    """The default for `progress`."""


def source_of(model: ModelLike) -> Source:
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise BadInput(f"The model must be a path or an onnx.ModelProto, not {type(model).__name__}.")
    return Source(model if isinstance(model, onnx.ModelProto) else Path(model))


def paths_of(given: Paths) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(each) for each in given]


def options_of(keywords: Mapping[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    for name in keywords:
        if name not in known:
            raise unknown_name("option", name, known)
    return Options(**keywords)


@contextlib.contextmanager
def open_job(
    model: ModelLike, options: Options, custom_ops: Paths, progress: Progress, rules: Sequence[Rule] = ()
) -> Iterator[Job]:
    source, libraries = source_of(model), paths_of(custom_ops)
    with contextlib.ExitStack() as stack:
        runtime = stack.enter_context(Runtime([str(path.absolute()) for path in libraries]))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxopt-")))
        runtime.start()  # It imports ONNX Runtime while the model is being read.
        if libraries:
            _check_libraries(runtime, libraries)
        job = Job(source, _with_own_samples(options, source), rules, runtime, scratch, progress)
        if options.provider != CPU_PROVIDER:
            job.provider = stack.enter_context(Runtime(runtime.libraries, options.provider))
            _check_provider(job.provider)
        yield job


def _check_provider(runtime: Runtime) -> None:
    if runtime.provider not in (available := runtime.call("providers")):
        raise BadInput(
            f"The installed ONNX Runtime has no provider {runtime.provider!r}, only {', '.join(available)}. "
            "Install a build that has it in place of onnxruntime, such as onnxruntime-gpu for CUDA."
        )


def _with_own_samples(options: Options, source: Source) -> Options:
    """The options with only this model's part of each recording, and by default with the recorded threads."""
    samples, threads = list(options.samples), options.threads
    for index, sample in enumerate(samples):
        if isinstance(sample, str | os.PathLike) and Path(sample).is_dir():
            samples[index] = folder = _own_part(Path(sample), source)
            if threads is None and (folder / WORKLOAD).exists():
                threads = RecordedModel.read(folder).threads
    return dataclasses.replace(options, samples=samples, threads=threads)


def _own_part(folder: Path, source: Source) -> Path:
    given, stored_bytes = source.given, source.contents.stored_bytes
    if isinstance(given, Path):
        own = samples_of(folder, given.stem, fingerprint(given))
    else:
        own = samples_of(
            folder, None, fingerprint(given.SerializeToString()) if stored_bytes < INLINE_LIMIT else ""
        )
    if own is None:
        others = some(sorted(each.name for each in folder.iterdir() if each.is_dir()), 8)
        raise BadInput(
            f"{folder} has no samples for {source.label}, only the folders {others}. "
            "Give --sample one of those."
        )
    return own


def _check_libraries(runtime: Runtime, libraries: Sequence[Path]) -> None:
    """A bad library would otherwise pass for a model that does not run."""
    for path in libraries:
        if not path.is_file():
            raise BadInput(f"There is no op library at {path}. Give --custom-ops a .so, .dylib or .dll file.")
    try:
        runtime.run_once(onnx.parser.parse_model(_TRIVIAL), {})
    except RunFailed as failure:
        raise BadInput(
            f"Cannot load --custom-ops: {failure}. It must be built for ONNX Runtime, on this platform."
        ) from None


def trials_of(job: Job) -> list[Trial]:
    """For the commands that can do nothing with a model that does not run."""
    if job.reference.failure is not None:
        raise does_not_run(job.source, job.reference.failure)
    return job.reference.trials


def does_not_run(source: Source, why: object) -> BadInput:
    return BadInput(
        f"ONNX Runtime cannot run {source.label}: {str(why).rstrip('.')}. "
        f"{HOW_TO_GIVE_INPUTS}. If it has ops of its own, give --custom-ops."
    )
