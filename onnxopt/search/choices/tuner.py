"""The stage that makes choices: by measuring, or from a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from onnxopt.job import Job
from onnxopt.rewrite import Stage
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.journal import Finding
from onnxopt.rewrite.site import Site
from onnxopt.runtime.process import Feed
from onnxopt.search.choices.candidates import UNTIMED
from onnxopt.search.choices.search import ChoiceSearch
from onnxopt.search.deadline import Deadline
from onnxopt.search.passes import apply_choices
from onnxopt.search.plan import Decision, Plan, chosen_variants

# The share of --tune that the choices get where int8 searches too.
TUNER_SHARE = 0.25


class Tuner:
    """Decides the choices once, and applies them in every run of a job."""

    def __init__(self, job: Job, stored: Plan | None) -> None:
        self._job = job
        # None until they are made.
        self.decisions = None if stored is None else stored.decisions
        self.seconds = 0.0 if stored is None else stored.seconds
        self._cut: Callable[[Feed], Feed] = dict

    def tune_on(self, cut: Callable[[Feed], Feed]) -> None:
        """Tune on what `cut` makes of each input, as the model will run on such pieces."""
        self._cut = cut

    @functools.cached_property
    def deadline(self) -> Deadline:
        """All of `--tune`, for every search of the job. It starts with the first that asks."""
        return Deadline(self._job.timer.now, self._job.timer.now(), self._job.options.tune_seconds)

    def decide(self, driver: Driver, deadline: Deadline) -> list[Decision]:
        """The decisions, which the first call makes for the driver's model. The model is left as it is."""
        if self.decisions is None:
            self.decisions = []
            if self._job.options.timing_decides and _has_choices(driver) and self._job.reference.trials:
                self.decisions = ChoiceSearch(self._job, driver, deadline, self._cut).run()
                self.seconds = deadline.clock() - deadline.start
        return self.decisions

    def choose(self, driver: Driver) -> list[Decision]:
        """Apply the choices that fit the driver's model, and return the decisions as carried out."""
        decisions = self.decide(driver, self.deadline.rest(at_least=TUNER_SHARE))
        untimed = sum(each.reason == UNTIMED for each in decisions)
        if untimed and self._job.options.timing_decides:
            text = (
                f"The time for tuning ran out with {untimed} choices untimed. A larger --tune may gain more."
            )
            driver.journal.tell(Finding("tuning", "time", text, is_headline=True))
        apply_choices(driver, chosen_variants(decisions))
        return as_carried_out(decisions, driver)


def as_carried_out(decisions: list[Decision], driver: Driver) -> list[Decision]:
    """The decisions, without the variants that are not in the driver's model."""
    applied = {rewrite.id for rewrite in driver.journal.rewrites}
    return [
        each if each.chosen is None or each.id in applied else _not_applied(each, driver)
        for each in decisions
    ]


def _has_choices(driver: Driver) -> bool:
    """Whether any choice rule matches. If none does, the model need not be run."""
    sites: list[Site] = []
    driver.run(Stage.CHOICE, choose=sites.append)
    return bool(sites)


def _not_applied(decision: Decision, driver: Driver) -> Decision:
    """The decision, with the reason why its variant is not in the driver's model."""
    if decision.id in driver.denied or decision.rule in driver.denied:
        reason = "it was rolled back"
    elif (refusal := driver.journal.refusals.get(decision.id)) is not None:
        reason = refusal.reason
    else:
        reason = "its site or its variant is gone"
    return replace(decision, chosen=None, reason=reason)
