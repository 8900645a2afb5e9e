"""The original and the result side by side, for the measurements that only the report and the gate need."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from onnxopt.graph.source import Source
from onnxopt.job import Job
from onnxopt.report.data import Memory, Profile, by_op
from onnxopt.runtime.memory import peak_megabytes
from onnxopt.runtime.probes import runnable
from onnxopt.runtime.process import Feed, RunFailed, Runnable
from onnxopt.runtime.profile import profile
from onnxopt.runtime.timing import Race, race


@dataclass
class Contest:
    """For two models that have been timed, and so are known to run."""

    job: Job
    result: Source

    @functools.cached_property
    def _entrants(self) -> list[tuple[Runnable, Feed]]:
        reference = self.job.reference
        feed = reference.trials[0].feed
        return [(runnable(self.job.source), feed), (runnable(self.result), reference.adapter.feed(feed))]

    def race(self) -> Race:
        self.job.progress("Timing again, for --min-speedup")
        return race(self.job.runtime, self._entrants, self.job.options.threads)

    def memory(self) -> Memory | None:
        self.job.progress("Measuring memory")
        threads, libraries = self.job.options.threads, self.job.runtime.libraries
        try:
            peaks = self.job.original_peak_megabytes, peak_megabytes(*self._entrants[1], threads, libraries)
        except RunFailed:
            return None
        return Memory(*peaks) if any(peaks) else None

    def profile(self, runs: int) -> Profile | None:
        self.job.progress("Profiling")
        runtime, threads = self.job.runtime, self.job.options.threads
        try:
            return Profile(*(by_op(profile(runtime, *entrant, threads, runs)) for entrant in self._entrants))
        except RunFailed:
            return None


def profile_runs(nodes: int, milliseconds: float) -> int:
    """Enough for a steady median, as far as half a second and a profile of 20,000 events allow."""
    return max(1, min(15, 20_000 // (nodes + 1), max(3, int(500 / milliseconds))))
