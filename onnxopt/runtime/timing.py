"""Latency, measured in turns so that the machine's moods hit every model alike."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from onnxopt.runtime.process import LOAD_SECONDS, Feed, Runnable, Runtime

# Two sessions of one model differ by about this much, through where their memory happens to lie.
NOISE = 0.02


@dataclass(frozen=True)
class Estimate:
    """A median with its 95% confidence interval."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Estimate:
        """The interval comes from order statistics, and so assumes no distribution."""
        ordered = sorted(samples)
        margin = max(0, math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2 - 0.5))
        return cls(statistics.median(ordered), ordered[margin], ordered[-1 - margin])


@dataclass(frozen=True)
class Race:
    # Seconds per run: a row for each round, a column for each model.
    rounds: list[list[float]]
    load_seconds: list[float]
    # What each model gave, if that was asked for.
    outputs: list[Feed]

    def milliseconds(self, model: int) -> Estimate:
        return Estimate.of([1000 * times[model] for times in self.rounds])

    def speedup(self, model: int, over: int = 0) -> Estimate:
        return Estimate.of([times[over] / times[model] for times in self.rounds])


def outcome(speedup: Estimate) -> Literal["faster", "slower", "no change"]:
    if speedup.low > 1 and speedup.median > 1 + NOISE:
        return "faster"
    return "slower" if speedup.high < 1 and speedup.median < 1 - NOISE else "no change"


def race(
    runtime: Runtime,
    entrants: Sequence[tuple[Runnable, Feed]],
    threads: int | None,
    *,
    seconds: float = 2.0,
    rounds: tuple[int, int] = (7, 200),
    outputs: bool = False,
) -> Race:
    """Time models at the runtime's default level, for between `rounds[0]` and `rounds[1]` rounds."""
    with contextlib.ExitStack() as stack:
        # A model that enters with several inputs is loaded once.
        distinct = {id(model): model for model, _ in entrants}
        loaded = {
            key: stack.enter_context(runtime.session(model, optimized=True, threads=threads))
            for key, model in distinct.items()
        }
        sessions = [loaded[id(model)] for model, _ in entrants]
        keys, feeds = [session.key for session in sessions], [feed for _, feed in entrants]
        times, results = runtime.call(
            "race", keys, feeds, seconds, *rounds, outputs, timeout=LOAD_SECONDS + seconds
        )
        return Race(times, [session.load_seconds for session in sessions], results)
