"""The original and the result side by side, for the measurements that only the report and the gate need."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from onnxopt.engine.proof import Attempt
from onnxopt.errors import CheckFailed
from onnxopt.job import Job
from onnxopt.report.data import Memory, Profile, Timing, by_op
from onnxopt.runtime.memory import peak_megabytes
from onnxopt.runtime.process import Feed, RunFailed, Runnable
from onnxopt.runtime.profile import profile
from onnxopt.runtime.timing import Race, race

_PROFILE_MILLISECONDS = 500
_MOST_RUNS = 15
_MOST_EVENTS = 20_000


@dataclass
class Contest:
    """For two models that have been timed, and so are known to run."""

    job: Job
    attempt: Attempt

    @functools.cached_property
    def _entrants(self) -> list[tuple[Runnable, Feed]]:
        return self.job.entrants(self.attempt.file)

    def race(self) -> Race:
        self.job.progress("Timing again, for --min-speedup")
        try:
            return race(self.job.runtime, self._entrants, self.job.options.threads)
        except RunFailed as failure:
            raise CheckFailed(f"The timing for --min-speedup failed: {failure}. Run it again.") from None

    def memory(self) -> Memory | None:
        self.job.progress("Measuring memory")
        threads, libraries = self.job.options.threads, self.job.runtime.libraries
        try:
            peaks = self.job.original_peak_megabytes, peak_megabytes(*self._entrants[1], threads, libraries)
        except RunFailed:
            return None
        return Memory(*peaks) if any(peaks) else None

    def profile(self, timing: Timing, nodes: int) -> Profile | None:
        self.job.progress("Profiling")
        latencies = timing.before_ms.median, timing.after_ms.median
        try:
            return Profile(
                *(self._split(ms, *each, nodes) for ms, each in zip(latencies, self._entrants, strict=True))
            )
        except RunFailed:
            return None

    def _split(self, milliseconds: float, model: Runnable, feed: Feed, nodes: int) -> dict[str, float]:
        """The profiler slows each op and does not run the models in turns, so only its shares are used."""
        runs = min(_MOST_RUNS, _MOST_EVENTS // (nodes + 1), max(3, int(_PROFILE_MILLISECONDS / milliseconds)))
        times = by_op(profile(self.job.runtime, model, feed, self.job.options.threads, max(1, runs)))
        total = sum(times.values()) or 1.0
        return {op: milliseconds * time / total for op, time in times.items()}
