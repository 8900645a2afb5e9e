"""The original and the result side by side, for the measurements that only the report and the gate need."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from onnxopt.errors import CheckFailed
from onnxopt.job import Job
from onnxopt.report.data import Memory, Profile, Timing, by_op
from onnxopt.runtime.limit import Limit, limit, measure_peak
from onnxopt.runtime.process import RunFailed
from onnxopt.runtime.profile import NodeTime
from onnxopt.runtime.timer import Entrant
from onnxopt.runtime.timing import SESSIONS, Race
from onnxopt.search.variants import Variant

_PROFILE_MILLISECONDS = 500
_MOST_RUNS = 15
_MOST_EVENTS = 20_000


@dataclass
class BeforeAfter:
    """Measures the original and the result. Both have been timed, and so are known to run."""

    job: Job
    result: Variant
    _profiles: dict[int, list[NodeTime]] = field(default_factory=dict, init=False)

    @functools.cached_property
    def _entrants(self) -> list[Entrant]:
        return self.job.entrants(self.result.file)

    def race(self) -> Race:
        self.job.progress("Timing again, for --min-speedup")
        try:
            return self.job.timer.race(self._entrants, sessions=SESSIONS)
        except RunFailed as failure:
            raise CheckFailed(f"The timing for --min-speedup failed: {failure}. Run it again.") from None

    def memory(self) -> Memory | None:
        self.job.progress("Measuring memory")
        try:
            peaks = self.job.original_peak_megabytes, self.job.timer.peak_megabytes(self._entrants[1])
        except RunFailed:
            return None
        return Memory(*peaks) if any(peaks) else None

    def profile(self, timing: Timing, nodes: int) -> Profile | None:
        latencies = timing.before_ms.median, timing.after_ms.median
        try:
            return Profile(*(_split(ms, self._profile(side, ms, nodes)) for side, ms in enumerate(latencies)))
        except RunFailed:
            return None

    def limit(self, timing: Timing, nodes: int) -> Limit | None:
        """The result's distance from the CPU's peak."""
        if self.job.provider is not None:
            return None
        try:
            return limit(self._profile(1, timing.after_ms.median, nodes), measure_peak(self.job.timer))
        except RunFailed:
            return None

    def _profile(self, side: int, milliseconds: float, nodes: int) -> list[NodeTime]:
        """The profile of the original (0) or of the result (1), from as many runs as are quick."""
        if side not in self._profiles:
            self.job.progress("Profiling")
            runs = min(
                _MOST_RUNS, _MOST_EVENTS // (nodes + 1), max(3, int(_PROFILE_MILLISECONDS / milliseconds))
            )
            self._profiles[side] = self.job.timer.profile(self._entrants[side], max(1, runs))
        return self._profiles[side]


def _split(milliseconds: float, profile: list[NodeTime]) -> dict[str, float]:
    """The latency, divided among the ops by their shares of a profile. The profiler slows each op."""
    times = by_op(profile)
    total = sum(times.values()) or 1.0
    return {op: milliseconds * time / total for op, time in times.items()}
