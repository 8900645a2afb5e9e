"""`onnxopt.bench`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from onnxopt.api.arguments import (
    ModelLike,
    Paths,
    Samples,
    does_not_run,
    open_job,
    silently,
    source_of,
    trials_of,
)
from onnxopt.check.provider import placement
from onnxopt.errors import BadInput
from onnxopt.graph.io.source import Source
from onnxopt.inputs.axes import Shapes
from onnxopt.inputs.feeds import Trial
from onnxopt.job import Job, Progress
from onnxopt.options import GivenShapes, Options
from onnxopt.report.data import Environment, by_op
from onnxopt.report.document import Document
from onnxopt.runtime.limit import Limit, limit, measure_peak
from onnxopt.runtime.loading import runnable
from onnxopt.runtime.process import RunFailed
from onnxopt.runtime.profile import NodeTime
from onnxopt.runtime.timing import SESSIONS, Estimate, outcome
from onnxopt.target import CPU_PROVIDER

_ROUNDS = (7, 100_000)


@dataclass(frozen=True)
class Entry:
    model: str
    shapes: Shapes
    milliseconds: Estimate
    # Over the first model.
    speedup: Estimate
    outcome: Literal["faster", "slower", "no change"]
    load_ms: float
    peak_mb: float | None
    # Milliseconds, the costliest first, if a profile was asked for.
    ops: dict[str, float]
    nodes: list[NodeTime]
    # What another provider than the CPU's leaves to the CPU.
    notes: list[str]
    # With a profile, on the CPU.
    limit: Limit | None = None


@dataclass(frozen=True, kw_only=True)
class Benchmark(Document):
    environment: Environment
    rounds: int
    models: list[Entry]


def bench(
    *models: ModelLike,
    samples: Samples = (),
    shapes: GivenShapes | None = None,
    threads: int | None = None,
    provider: str = CPU_PROVIDER,
    seconds: float = 3.0,
    profile: bool = False,
    custom_ops: Paths = (),
    progress: Progress = silently,
) -> Benchmark:
    """Time the models in turns, at ONNX Runtime's default optimization level."""
    if not models:
        raise BadInput("Give at least one model to time.")
    if not 0 < seconds < math.inf:
        raise BadInput(f"--seconds takes a number above 0, not {seconds}.")
    options = Options(
        samples=samples, shapes=shapes or {}, threads=threads, target="portable", provider=provider
    )
    with open_job(models[0], options, custom_ops, progress) as job:
        trials = [(source, _trial_for(job, source)) for source in (job.source, *map(source_of, models[1:]))]
        entrants = [(runnable(source), trial.feed) for source, trial in trials]
        environment = Environment.here(job.timer.runtime, job.options.threads)
        progress("Timing")
        try:
            notes = [placement(job.provider, each, t.feed) if job.provider else [] for each, t in trials]
            times = job.timer.race(entrants, seconds=seconds, rounds=_ROUNDS, sessions=SESSIONS)
            progress("Measuring memory")
            peaks = [job.timer.peak_megabytes(entrant) for entrant in entrants]
            profiles = [job.timer.profile(each) if profile else [] for each in entrants]
            peak = measure_peak(job.timer) if profile and not job.provider else None
        except RunFailed as failure:
            raise BadInput(f"The timing failed: {failure}. Try each model on its own.") from None
    entries = [
        Entry(
            source.label,
            trial.shapes,
            times.paired_milliseconds(index),
            times.speedup(index),
            outcome(times.speedup(index)),
            1000 * times.load_seconds[index],
            peaks[index] or None,
            by_op(profiles[index]),
            sorted(profiles[index], key=lambda node: -node.milliseconds),
            notes[index],
            None if peak is None else limit(profiles[index], peak),
        )
        for index, (source, trial) in enumerate(trials)
    ]
    return Benchmark(environment=environment, rounds=len(times.rounds), models=entries)


def _trial_for(job: Job, source: Source) -> Trial:
    """The first model's input, or one that is made up for a model with another interface."""
    trial = trials_of(job)[0]
    source.read()  # It names what is wrong with a file better than the runtime does.
    if source is not job.source and _failure(job, source, trial) is not None:
        trial = trials_of(replace(job, source=source, options=Options()))[0]
        if (failure := _failure(job, source, trial)) is not None:
            raise does_not_run(source, failure)
    return trial


def _failure(job: Job, source: Source, trial: Trial) -> RunFailed | None:
    return job.runtime.failure(runnable(source), [trial.feed], optimized=False)
