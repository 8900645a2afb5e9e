"""Runs timed in turns, so that a drift in the machine's speed cancels."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

# The rounds that are wanted even if they take longer than was asked for, and those that are always run.
USUAL_ROUNDS, FEWEST_ROUNDS = 10, 4
MOST_OVERRUN = 2
# A shorter turn would mostly measure the refilling of the caches after the session before.
SHORTEST_TURN_SECONDS = 0.02


@dataclass(frozen=True)
class Ratio:
    median: float
    margin: float
    """Half the width of the median's 95% interval."""


def time_in_turns(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Seconds for each call, as a list of rounds for each. All have run once already."""

    def turn(index: int, runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            calls[index]()
        return (time.perf_counter() - start) / runs

    runs = [math.ceil(SHORTEST_TURN_SECONDS / turn(index, 1)) for index in range(len(calls))]
    columns: list[list[float]] = [[] for _ in calls]
    start = time.perf_counter()
    while _wants_more(len(columns[0]), (time.perf_counter() - start) / seconds):
        # A new order for each round, so that no call always follows the same other.
        for index in np.random.default_rng(len(columns[0])).permutation(len(calls)):
            columns[index].append(turn(index, runs[index]))
    return columns


def _wants_more(rounds: int, share_spent: float) -> bool:
    return rounds < FEWEST_ROUNDS or share_spent < (MOST_OVERRUN if rounds < USUAL_ROUNDS else 1)


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """The median of the ratios of turns from the same round."""
    ratios = np.divide(numerators, denominators)
    # The rank of a median is binomial, which gives an interval whatever the distribution of the ratios.
    spread = min(0.5, 1.96 * 0.5 / math.sqrt(len(ratios)))
    low, median, high = np.quantile(ratios, [0.5 - spread, 0.5, 0.5 + spread]).tolist()
    return Ratio(median, (high - low) / 2)
