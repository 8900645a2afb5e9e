"""Latency, measured in turns so that the machine's moods hit every model alike."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxopt.runtime.process import LOAD_SECONDS, Feed, Runnable, Runtime, Session

# Two sessions of one model differ by this much or more, through where their memory happens to lie.
NOISE = 0.02
# For a figure that is reported. The range of six medians is a 95% interval for the true one.
SESSIONS = 6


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
    """The times of some models that ran in turns."""

    # Seconds per run: a row for each round, a column for each model.
    rounds: list[list[float]]
    load_seconds: list[float]
    # What each model gave, if that was asked for.
    outputs: list[Feed]
    # The rounds at which the models got fresh sessions.
    starts: Sequence[int] = (0,)
    # Whether other programs took the cores from the models' threads throughout.
    is_disturbed: bool = False

    @classmethod
    def pooled(cls, races: Sequence[Race]) -> Race:
        """Races of the same models as one."""
        offsets = itertools.accumulate((len(race.rounds) for race in races[:-1]), initial=0)
        return cls(
            [times for race in races for times in race.rounds],
            [statistics.median(column) for column in zip(*(r.load_seconds for r in races), strict=True)],
            races[0].outputs,
            [offset + start for offset, race in zip(offsets, races, strict=True) for start in race.starts],
            2 * sum(race.is_disturbed for race in races) > len(races),
        )

    def by_input(self, count: int) -> list[Race]:
        """One race for each of `count` inputs. All models entered with the first, then with the next."""
        width = len(self.load_seconds) // count
        parts = (slice(start, start + width) for start in range(0, count * width, width))
        return [
            replace(self, rounds=[times[part] for times in self.rounds], load_seconds=self.load_seconds[part])
            for part in parts
        ]

    def weighted(self, shares: Sequence[float]) -> Race:
        """The race of the mean times over inputs with these shares, which entered as `by_input` says."""
        races = self.by_input(len(shares))
        means = sum(share * np.array(race.rounds) for share, race in zip(shares, races, strict=True))
        return replace(races[0], rounds=np.asarray(means).tolist())

    def milliseconds(self, model: int) -> Estimate:
        return Estimate.of([1000 * times[model] for times in self.rounds])

    def paired_milliseconds(self, model: int) -> Estimate:
        """A model's latency while the first runs at its median, so that their ratio is the speed-up.

        Two medians that are taken apart may come from rounds in which the machine ran at different speeds.
        """
        own = self.milliseconds(model)
        factor = self.milliseconds(0).median / self.speedup(model).median / own.median
        return Estimate(factor * own.median, factor * own.low, factor * own.high)

    def speedup(self, model: int, over: int = 0) -> Estimate:
        """The median of the rounds' ratios. Its interval covers the spread of rounds and of sessions."""
        ratios = [times[over] / times[model] for times in self.rounds]
        rounds = Estimate.of(ratios)
        bounds = itertools.pairwise([*self.starts, len(ratios)])
        sessions = Estimate.of([statistics.median(ratios[start:end]) for start, end in bounds])
        least = 1 if model == over else 1 + NOISE
        return Estimate(
            rounds.median,
            min(rounds.low, sessions.low, rounds.median / least),
            max(rounds.high, sessions.high, rounds.median * least),
        )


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
    sessions: int = 1,
    open_session: Callable[[Runnable], AbstractContextManager[Session]] | None = None,
) -> Race:
    """Time models at the runtime's default level, for between `rounds[0]` and `rounds[1]` rounds.

    The time is split among up to `sessions` sessions of each model, as far as loading them is quick.
    `open_session` may hand out sessions that are loaded already.
    """
    open_session = open_session or functools.partial(runtime.session, optimized=True, threads=threads)
    races: list[Race] = []
    least, most = rounds
    started = time.monotonic()
    # Earlier sessions stay open, or the next would get the very same memory.
    with contextlib.ExitStack() as stack:
        for turn in range(sessions):
            # A model that enters with several inputs is loaded once.
            distinct = {id(model): model for model, _ in (reversed(entrants) if turn % 2 else entrants)}
            loaded = {key: stack.enter_context(open_session(model)) for key, model in distinct.items()}
            opened = [loaded[id(model)] for model, _ in entrants]
            keys, feeds = [session.key for session in opened], [feed for _, feed in entrants]
            load_seconds = [session.load_seconds for session in opened]
            is_last = sum(load_seconds) > seconds / 2
            share = seconds if is_last and not races else seconds / sessions
            times, results, is_disturbed = runtime.call(
                "race", keys, feeds, share, least, most, outputs, timeout=LOAD_SECONDS + 2 * seconds
            )
            races.append(Race(times, load_seconds, results, is_disturbed=is_disturbed))
            if is_last or (time.monotonic() - started) * (1 + 1 / len(races)) > 2 * seconds:
                break
    return Race.pooled(races)
