"""Whether what was tuned on one thread holds on two. A model cannot test how many threads it has."""

from __future__ import annotations

from collections.abc import Callable

from onnxopt.runtime.timer import Timer, usable_cores
from onnxopt.runtime.timing import Race

# A short burst of other work can spoil one race on two threads, so a loss must show each time.
_RACES_TO_SHOW_A_LOSS = 2


def speedup_on_two_threads(timer: Timer, race: Callable[[], Race], least: float) -> float | None:
    """The speed-up of the second model in a race on two threads. One below `least` has been seen twice.

    It is None if the job runs on more threads anyway, or if this machine cannot tell.
    """
    if timer.threads != 1 or usable_cores() < 2:
        return None
    for _ in range(_RACES_TO_SHOW_A_LOSS):
        times = race()
        speedup = times.speedup(1)
        if times.is_disturbed or (speedup.median < least and speedup.high >= 1):
            return None
        if speedup.median >= least:
            break
    return speedup.median
