"""One interleaved run of an original and its results."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession

from scripts.bench.sessions import fitted, open_session
from scripts.feeds import load_feed

WARM_UP_RUNS = 3
FEWEST_ROUNDS = 10
# A shorter turn would mostly measure the refilling of the caches after the session before.
SHORTEST_TURN_SECONDS = 0.02


@dataclass(frozen=True)
class Timing:
    seconds: float
    speedup: float
    margin: float
    """Half the width of the speed-up's 95% interval."""


def time_interleaved(paths: list[Path], sample: Path, threads: int, seconds: float) -> list[Timing]:
    """Time each model against the first, for about `seconds` in all."""
    sessions = [open_session(path, threads) for path in paths]
    feeds = {session: fitted(session, load_feed(sample)) for session in sessions}

    def turn(session: InferenceSession, runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            session.run(None, feeds[session])
        return (time.perf_counter() - start) / runs

    for session in sessions:
        turn(session, WARM_UP_RUNS)
    runs = math.ceil(SHORTEST_TURN_SECONDS / turn(sessions[0], WARM_UP_RUNS))

    rounds: list[np.ndarray] = []
    deadline = time.perf_counter() + seconds
    # Stop after a whole rotation, so that every session has had every place equally often.
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < deadline or len(rounds) % len(sessions):
        times = np.empty(len(sessions))
        for index in np.roll(np.arange(len(sessions)), len(rounds)):
            times[index] = turn(sessions[index], runs)
        rounds.append(times)
    columns = np.transpose(rounds)
    return [_summarize(columns[0], times) for times in columns]


def _summarize(original: np.ndarray, times: np.ndarray) -> Timing:
    ratios = original / times
    # The rank of a median is binomial, which gives an interval whatever the distribution of the ratios.
    spread = 1.96 * 0.5 / math.sqrt(len(ratios))
    low, median, high = np.quantile(ratios, [0.5 - spread, 0.5, 0.5 + spread]).tolist()
    return Timing(float(np.median(times)), median, (high - low) / 2)
