"""Finding the size of the parts in which a model runs fastest."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from onnxopt.graph.io.source import Source
from onnxopt.job import Job
from onnxopt.rewrite import Stage
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.process import Feed, RunFailed, Runnable
from onnxopt.runtime.timing import NOISE, Race
from onnxopt.search.deadline import Deadline
from onnxopt.search.plan import ORIGINAL, Decision
from onnxopt.search.schedule.splits import Split
from onnxopt.search.threads import speedup_on_two_threads
from onnxopt.search.variants import VariantBuilder

_PLACE = "graph"
# A Loop makes a model harder to read and costs a little on a small input, so it must gain this much.
LEAST_GAIN = 1 + 2 * NOISE
# A gain this large comes from work that is left out, which holds on any number of threads.
_SAVES_WORK = 2.2
_RACE_SECONDS = 0.6
# An input that takes longer than this is thinned out, so that the other searches have time left.
_RUN_MILLISECONDS = 150


def site_id(split: Split) -> str:
    return f"{split.rule.name}@{_PLACE}"


def apply_split(driver: Driver, split: Split, variant: str) -> bool:
    """Wrap the driver's model in the split's Loop. Returns whether that was done."""
    split.attach(driver.model.graph)
    known = len(driver.journal.rewrites)
    driver.run_rules([split.rule], lambda site: variant if site.id == site_id(split) else None)
    return len(driver.journal.rewrites) > known


class SplitSearch:
    """Races whole models: first with two small sizes of part, and then with the neighbours of the best."""

    def __init__(
        self, job: Job, builder: VariantBuilder, split: Split, workload: Sequence[tuple[Feed, float]]
    ) -> None:
        self._job, self._builder, self._split, self._workload = job, builder, split, workload
        self._variants = split.variants([feed for feed, _ in workload])
        self._is_thinned = False
        self._files: dict[str, Source | None] = {}
        self._obstacle = "it leaves no layer to split"
        # For each variant that was raced, its mean time over the workload.
        self._milliseconds: dict[str, float] = {}

    def run(self, deadline: Deadline) -> Decision:
        try:
            with self._job.timer.keeping_sessions():
                chosen, reason = self._choose(deadline)
        except RunFailed as failure:
            chosen, reason = None, f"the model did not run while it was tuned: {failure}"
        if self._is_thinned:
            reason += ", timed on a part of the input"
        return Decision(
            site_id(self._split), self._split.rule.name, _PLACE, chosen, self._milliseconds, reason
        )

    def _choose(self, deadline: Deadline) -> tuple[str | None, str]:
        if not (first := [each for each in self._variants[:3:2] if self._model(each)]):
            return None, self._obstacle
        self._workload = [(self._affordable(feed), share) for feed, share in self._workload]
        self._variants = self._split.variants([feed for feed, _ in self._workload])
        self._milliseconds = self._race([ORIGINAL, *first])
        while not deadline.has_passed and (untried := self._untried_neighbours(best := self._ranking()[0])):
            times = self._race([best, *untried])
            self._milliseconds |= {
                each: self._milliseconds[best] * times[each] / times[best] for each in untried
            }
        most = self._milliseconds[ORIGINAL] / LEAST_GAIN
        if not (gaining := [each for each in self._ranking() if self._milliseconds[each] <= most]):
            return None, "no faster"
        for variant in gaining:
            if not self._loses_on_two_threads(variant):
                return variant, "faster"
        return None, "it loses on two threads"

    def _affordable(self, feed: Feed) -> Feed:
        """The input, or a part of it if a run would take long. One small part tells how long."""
        part = self._split.part(self._variants[0], feed)
        (model,) = filter(None, [self._model(ORIGINAL)])
        race = self._job.timer.race([(model, part)], seconds=0, rounds=(1, 1))
        estimate = race.milliseconds(0).median * _elements(feed) / max(_elements(part), 1)
        thinned = self._split.thinned(feed, _RUN_MILLISECONDS / max(estimate, _RUN_MILLISECONDS))
        self._is_thinned |= thinned is not feed
        return thinned

    def _ranking(self) -> list[str]:
        """The raced variants, best first. In a tie the larger parts win, which suit more threads."""
        raced = [each for each in self._variants if each in self._milliseconds]
        return sorted(
            raced, key=lambda each: self._milliseconds[each] * (1 - NOISE / 2) ** self._variants.index(each)
        )

    def _untried_neighbours(self, variant: str) -> list[str]:
        at = self._variants.index(variant)
        near = self._variants[max(at - 1, 0) : at + 2]
        return [each for each in near if each not in self._milliseconds and self._model(each)]

    def _loses_on_two_threads(self, variant: str) -> bool:
        """A small part gives threads little to share."""
        if self._milliseconds[ORIGINAL] > _SAVES_WORK * self._milliseconds[variant]:
            return False
        race = functools.partial(self._race_on, self._workload[0][0], [ORIGINAL, variant], threads=2)
        return (speedup_on_two_threads(self._job.timer, race, 1 / LEAST_GAIN) or 1) < 1 / LEAST_GAIN

    def _race(self, variants: Sequence[str]) -> dict[str, float]:
        """The mean time of a run of the workload, for each variant."""
        races = [(self._race_on(feed, variants), share) for feed, share in self._workload]
        return {
            each: sum(share * race.paired_milliseconds(index).median for race, share in races)
            for index, each in enumerate(variants)
        }

    def _race_on(self, feed: Feed, variants: Sequence[str], threads: int | None = None) -> Race:
        entrants = [(model, feed) for each in variants if (model := self._model(each))]
        return self._job.timer.race(entrants, threads=threads, seconds=_RACE_SECONDS, rounds=(2, 40))

    def _model(self, variant: str) -> Runnable | None:
        """The model as it would be written, but for the choices. None if the rule does not offer it."""
        if variant not in self._files:
            driver = self._builder.copy()
            driver.run(Stage.FUSE)
            is_built = variant == ORIGINAL or apply_split(driver, self._split, variant)
            driver.run(Stage.FINISH)
            self._files[variant] = self._job.on_disk(driver.model) if is_built else None
            if (refusal := driver.journal.refusals.get(site_id(self._split))) is not None:
                self._obstacle = refusal.reason
        file = self._files[variant]
        return None if file is None else self._builder.runnable(file)


def _elements(feed: Feed) -> int:
    return sum(data.size for data in feed.values() if isinstance(data, np.ndarray))
