"""Whole models, each with a set of choices, and their races on the workload."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.values import name_of
from onnxopt.job import Job
from onnxopt.rewrite import Stage
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.process import Feed, Runnable
from onnxopt.runtime.timing import Race
from onnxopt.search.choices.candidates import Candidate, best_variants
from onnxopt.search.deadline import Deadline
from onnxopt.search.guard.branching import add_guard
from onnxopt.search.guard.envelope import Guard
from onnxopt.search.passes import fuse
from onnxopt.search.variants import VariantBuilder

_LEAST_ROUNDS, _ENOUGH_ROUNDS, _MOST_ROUNDS = 3, 15, 60
_SECONDS_PER_MODEL, _MOST_SECONDS_PER_MODEL = 0.3, 0.7


class TunedModels:
    """Builds the model with each set of choices once. The inputs come with their shares of the runs."""

    def __init__(self, job: Job, driver: Driver, feeds: Sequence[tuple[Feed, float]]) -> None:
        self._job, self._feeds = job, feeds
        self.variants = VariantBuilder(job, driver)
        self._common_names = set(map(name_of, driver.model.values()))
        # A scratch file lasts as long as its Source does.
        self._files: list[Source] = []
        self._built: dict[frozenset[Candidate], tuple[Driver, Runnable]] = {}
        # How long the last build of some choices took.
        self.build_seconds = 0.0

    def adopt(self, choices: Collection[Candidate], driver: Driver) -> None:
        """Take over a copy of the model to which the choices have been applied."""
        fuse(driver)
        self._built[frozenset(choices)] = driver, self._runnable(driver)

    def with_choices(self, choices: Collection[Candidate]) -> Runnable:
        if (key := frozenset(choices)) not in self._built:
            started = self._job.timer.now()
            self.adopt(choices, self.variants.with_choices(best_variants(choices)))
            if choices:
                self.build_seconds = self._job.timer.now() - started
        return self._built[key][1]

    def guarded(self, choices: Collection[Candidate], guard: Guard) -> Runnable | None:
        """The model with the choices and the guard, or None if no guard can be put in."""
        fallback = [each for each in choices if each.id not in guard.choices]
        self.with_choices(choices)
        # The guard changes this copy, so it cannot serve again.
        driver, _ = self._built.pop(frozenset(choices))

        def plain_model() -> Model:
            self.with_choices(fallback)
            return self._built[frozenset(fallback)][0].model

        return self._runnable(driver) if add_guard(driver, guard, plain_model, self._common_names) else None

    def race(self, models: Sequence[Runnable], deadline: Deadline, threads: int | None = None) -> Race:
        """The times of an average run of the workload, with a column for each model.

        A slow model gets more than the least number of rounds only as far as the deadline allows.
        """
        entrants = [(model, feed) for feed, _ in self._feeds for model in models]
        race = functools.partial(self._job.timer.race, entrants, threads=threads)
        times = race(seconds=_SECONDS_PER_MODEL * len(models), rounds=(_LEAST_ROUNDS, _MOST_ROUNDS))
        if (missing := _ENOUGH_ROUNDS - len(times.rounds)) > 0 and deadline.seconds_left > 0:
            seconds = min(deadline.seconds_left, _MOST_SECONDS_PER_MODEL * len(models))
            more = race(seconds=seconds, rounds=(1, missing))
            times = replace(times, rounds=times.rounds + more.rounds)
        return times.weighted([share for _, share in self._feeds])

    def _runnable(self, driver: Driver) -> Runnable:
        driver.run(Stage.FINISH)
        self._files.append(self._job.on_disk(driver.model))
        return self.variants.runnable(self._files[-1])
