"""The stage that splits a model's input. It is decided first and carried out last.

So the searches in between see a model without a Loop, and tune it for the size of one part.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from onnxopt.job import Job
from onnxopt.rewrite import Builder, Stage
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.journal import Finding
from onnxopt.runtime.process import Feed
from onnxopt.search.choices.tuner import as_carried_out
from onnxopt.search.deadline import Deadline
from onnxopt.search.plan import ORIGINAL, Decision, Plan
from onnxopt.search.schedule.search import LEAST_GAIN, SplitSearch, apply_split, site_id
from onnxopt.search.schedule.splits import SPLITS, Split
from onnxopt.search.variants import VariantBuilder

# The share of --tune after which no further size of part is tried.
_SHARE = 0.35


def separated(plan: Plan | None) -> tuple[list[Decision] | None, Plan | None]:
    """A stored plan's decisions on splits, and the plan without them."""
    if plan is None:
        return None, None
    own = [each for each in plan.decisions if any(each.rule == split.rule.name for split in SPLITS)]
    return own, replace(plan, decisions=[each for each in plan.decisions if each not in own])


class Scheduler:
    """Decides the splits once, and applies them in every run of a job."""

    def __init__(self, job: Job, stored: Sequence[Decision] | None) -> None:
        self._job = job
        # By id. None until they are made.
        self._decisions = None if stored is None else {each.id: each for each in stored}
        self._splits: list[Split] = []
        # How much of `--tune` had passed when the last decision was made.
        self.seconds = 0.0

    def study(self, driver: Driver) -> None:
        """Prove what can be split, while the model is simplified and still plain."""
        self._splits, rules = [], driver.rules_of(Stage.SCHEDULE)
        is_wanted = self._job.options.timing_decides if self._decisions is None else bool(self._decisions)
        for kind in SPLITS:
            if is_wanted and kind.rule in rules:
                g = Builder(driver.context, driver.model.graph, None)
                self._splits += filter(None, [kind.prove(g)])
                g.release()

    def decide(self, driver: Driver, deadline: Deadline) -> None:
        """The first call measures each split on what the ones before it leave of the workload."""
        if self._decisions is not None:
            return
        self._decisions = {}
        builder = functools.cache(lambda: VariantBuilder(self._job, driver))
        for split in self._splits:
            workload = [(self.part(size.feed), size.share) for size in self._job.workload.sizes]
            if workload and split.variants([feed for feed, _ in workload]):
                self._job.progress(f"Tuning: {split.rule.name.replace('_', ' ')}")
                search = SplitSearch(self._job, builder(), split, workload)
                self._decisions[site_id(split)] = search.run(deadline.first(_SHARE))
                self.seconds = deadline.clock() - deadline.start

    @property
    def splits_input(self) -> bool:
        """Whether `apply` has a Loop to put on."""
        return bool(self._chosen())

    def part(self, feed: Feed) -> Feed:
        """What the model inside the Loops sees of an input, in a typical trip."""
        for split, variant in self._chosen():
            feed = split.part(variant, feed)
        return feed

    def apply(self, driver: Driver) -> list[Decision]:
        """Wrap the driver's model in the Loops that were chosen, and return the decisions as carried out."""
        decisions = dict(self._decisions or {})
        for split, chosen in reversed(self._chosen()):
            decision = decisions[site_id(split)]
            # A guard that came after the decision may stand in the way of one variant only.
            for variant in (chosen, *_runners_up(decision, split)):
                if apply_split(driver, split, variant):
                    decisions[decision.id] = replace(decision, chosen=variant)
                    text, data = split.describe(variant), {"variant": variant}
                    driver.journal.tell(Finding("schedule", split.rule.name, text, data, is_headline=True))
                    break
        return as_carried_out(list(decisions.values()), driver)

    def _chosen(self) -> list[tuple[Split, str]]:
        decisions = ((split, (self._decisions or {}).get(site_id(split))) for split in self._splits)
        # A stored plan may name a variant that the rule no longer has.
        return [
            (split, d.chosen) for split, d in decisions if d and d.chosen and d.chosen in split.rule.variants
        ]


def _runners_up(decision: Decision, split: Split) -> list[str]:
    """The other variants that measured a gain, best first."""
    times = decision.milliseconds
    others = (each for each in split.rule.variants if each in times and each != decision.chosen)
    gaining = (each for each in others if times[each] * LEAST_GAIN <= times.get(ORIGINAL, 0))
    return sorted(gaining, key=times.__getitem__)
