"""`--min-speedup`, judged so that a noisy machine does not fail a model that is fast enough."""

from __future__ import annotations

from collections.abc import Callable

from onnxopt.errors import CheckFailed
from onnxopt.report import words
from onnxopt.report.data import Gate, Timing
from onnxopt.report.public import Report
from onnxopt.runtime.timing import NOISE, Race

# Each in fresh sessions, whose memory lies elsewhere.
_RACES = 3


class GateFailed(CheckFailed):
    """The result is right but not fast enough. The reports were written, and the model was not."""

    def __init__(self, report: Report) -> None:
        assert report.gate is not None
        super().__init__(f"The model was not written: {report.gate.reason}.")
        self.report = report


def judge(least: float, timing: Timing | None, race_again: Callable[[], Race]) -> tuple[Gate, Timing | None]:
    """Fail only where the speed-up is shown to fall short. Returns the timing that the verdict rests on."""
    if timing is None:
        reason = "--min-speedup needs a timing, and the model does not run (try --sample or --custom-ops)"
        return Gate(least, False, reason), None
    if timing.speedup.low < least:
        pooled = Race.pooled([race_again() for _ in range(_RACES)])
        timing = Timing.of(pooled, timing.shapes)
    speedup = timing.speedup
    passed = speedup.high * (1 + NOISE) >= least
    relation = "reaches" if speedup.median >= least else "is within noise of" if passed else "falls short of"
    measured = f"{speedup.median:.2f}x ({words.interval(speedup)})"
    return Gate(least, passed, f"{measured} {relation} --min-speedup {least:g}"), timing
