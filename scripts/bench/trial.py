"""The errors and times of one model's contenders, each loaded once.

It runs in a process of its own, which a faulty model may crash, and in OpenVINO's environment if need be.
"""

import math
import pickle
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from scripts.bench.errors import Metric, worst_output
from scripts.bench.sessions import Run, RuntimeName, load, open_session, runner
from scripts.bench.timing import time_in_turns
from scripts.feeds import Feed, load_feed


@dataclass(frozen=True)
class Trial:
    entrants: dict[str, tuple[Path, RuntimeName]]
    """By the contender's name. The first is the original."""
    threads: int
    metric: Metric
    checked: dict[str, list[Path]]
    """Named sets of inputs, on which the error is taken against the original with optimizations off."""
    timed: list[dict[str, Path]]
    """Inputs by the name of their size. The sizes of one dict take turns with each other."""
    seconds: float
    longest_run: float
    """After the first, a size is left out if one run of the original would take longer than this."""


@dataclass
class Outcome:
    """What one contender did. Errors are by the name of a set or size, and the rounds' times by size."""

    failure: str | None = None
    errors: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, list[float]] = field(default_factory=dict)


class _Runner:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.outcomes = {name: Outcome() for name in trial.entrants}
        self.runs: dict[str, Run] = {}
        # The original's seconds for each element of the input that was timed first.
        self.pace: float | None = None
        for name, (path, runtime) in trial.entrants.items():
            try:
                self.runs[name] = load(path, runtime, trial.threads)
            except Exception as error:  # the runtimes' exceptions share no narrower base
                self.outcomes[name].failure = f"does not load: {error}"
        self.original, (self.original_path, _) = next(iter(trial.entrants.items()))

    def check(self) -> None:
        if self.trial.checked:
            reference = runner(open_session(self.original_path, self.trial.threads, optimized=False))
        for label, paths in self.trial.checked.items():
            feeds = list(map(load_feed, paths))
            self._compare(label, feeds, list(map(reference, feeds)), list(self.runs))

    def time(self, sizes: dict[str, Path]) -> None:
        calls = {}
        for size, path in sizes.items():
            feed = load_feed(path)
            if self._warm_up(size, feed):
                ran = [name for name in self.runs if size not in self._failed_sizes(name)]
                calls |= {(name, size): partial(self.runs[name], feed) for name in ran}
        if calls:
            columns = time_in_turns(list(calls.values()), self.trial.seconds)
            for (name, size), column in zip(calls, columns, strict=True):
                self.outcomes[name].seconds[size] = column

    def _warm_up(self, size: str, feed: Feed) -> bool:
        """Run each model once, comparing it with the original. False if the size is left out."""
        elements = max(data.size for data in feed.values())
        if self.pace is not None and self.pace * elements > self.trial.longest_run:
            return False
        start = time.perf_counter()
        expected = self.runs[self.original](feed)
        self.pace = self.pace or (time.perf_counter() - start) / elements
        names = [name for name in self.runs if name != self.original]
        self._compare(size, [feed], [expected], names)
        return True

    def _compare(
        self, label: str, feeds: list[Feed], expected: list[list[np.ndarray]], names: list[str]
    ) -> None:
        for name in names:
            outcome = self.outcomes[name]
            try:
                actual = [[np.array(output) for output in self.runs[name](feed)] for feed in feeds]
            except Exception as error:
                outcome.failure = outcome.failure or f"does not run at the size '{label}': {error}"
                outcome.errors[label] = math.nan
            else:
                worst = outcome.errors.setdefault(label, worst_output(self.trial.metric, expected, actual))
                # After giving a stale result for a new size, OpenVINO skips most of the model at any size.
                if math.isinf(worst):
                    self.runs[name] = load(*self.trial.entrants[name], self.trial.threads)

    def _failed_sizes(self, name: str) -> list[str]:
        return [label for label, error in self.outcomes[name].errors.items() if math.isnan(error)]


def run(trial: Trial) -> dict[str, Outcome]:
    state = _Runner(trial)
    state.check()
    for sizes in trial.timed:
        state.time(sizes)
    return state.outcomes


if __name__ == "__main__":
    from scripts.bench import trial as module  # under its own name, so that the outcomes can be unpickled

    Path(sys.argv[1]).write_bytes(pickle.dumps(module.run(pickle.load(sys.stdin.buffer))))
