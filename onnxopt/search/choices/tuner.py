"""The stage that makes choices: by measuring, or from a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from onnxopt.graph.model import Model
from onnxopt.graph.values import name_of
from onnxopt.job import Job
from onnxopt.rewrite import Stage
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.journal import Finding
from onnxopt.runtime.process import Feed
from onnxopt.search.choices.candidates import UNTIMED
from onnxopt.search.choices.search import ChoiceSearch
from onnxopt.search.deadline import Deadline
from onnxopt.search.guard import branching
from onnxopt.search.guard.envelope import Guard
from onnxopt.search.passes import BEFORE_QUANTIZING, apply_choices, fuse, has_sites
from onnxopt.search.plan import Decision, Plan, chosen_variants
from onnxopt.search.variants import VariantBuilder

# The share of --tune that the choices get where int8 searches too.
TUNER_SHARE = 0.25


@dataclass(frozen=True)
class Choices:
    """The decisions as they were carried out in one model, which has yet to get its guard."""

    decisions: list[Decision]
    # Puts the guard into the model, once that is fused. It returns None if the guard is declined.
    add_guard: Callable[[], Guard | None] | None = None


class Tuner:
    """Decides the choices once, and applies them in every run of a job."""

    def __init__(self, job: Job, stored: Plan | None) -> None:
        self._job = job
        # None until they are made.
        self.decisions = None if stored is None else stored.decisions
        self.seconds = 0.0 if stored is None else stored.seconds
        self._guard = None if stored is None else stored.guard
        self.conditions = None if stored is None else stored.tuned_for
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
            job, rules = self._job, driver.rules_of(Stage.CHOICE)
            # If no rule matches, the model need not be run.
            if job.options.timing_decides and has_sites(driver, rules) and job.reference.trials:
                plan = ChoiceSearch(job, driver, deadline, self._cut).run()
                self.decisions, self._guard, self.conditions = plan.decisions, plan.guard, plan.tuned_for
                self.seconds = deadline.clock() - deadline.start
                job.progress("Rewriting")
        return self.decisions

    def choose_before_quantizing(self, driver: Driver) -> None:
        """Apply the choices whose Convs can be quantized in their turn. `choose` applies the others later."""
        decisions = self.decide(driver, self.deadline.next(TUNER_SHARE))
        guarded = () if self._guard is None else self._guard.choices
        early = [each for each in decisions if each.rule in BEFORE_QUANTIZING and each.id not in guarded]
        apply_choices(driver, chosen_variants(early))

    def choose(self, driver: Driver) -> Choices:
        """Apply the choices that fit the driver's model."""
        decisions = self.decide(driver, self.deadline.rest(at_least=TUNER_SHARE))
        untimed = sum(each.reason == UNTIMED for each in decisions)
        if untimed and self._job.options.timing_decides:
            text = (
                f"The time for tuning ran out with {untimed} choices untimed. A larger --tune may gain more."
            )
            driver.journal.tell(Finding("tuning", "time", text, is_headline=True))
        if self._guard is None:
            return Choices(_carry_out(decisions, driver))
        if branching.ID in driver.denied or branching.RULE in driver.denied:
            lost, reason = self._guard.choices, "its guard was rolled back"
            rest = [replace(d, chosen=None, reason=reason) if d.id in lost else d for d in decisions]
            return Choices(_carry_out(rest, driver))
        return self._carry_out_guarded(decisions, self._guard, driver)

    def _carry_out_guarded(self, decisions: list[Decision], guard: Guard, driver: Driver) -> Choices:
        # The plain branch is made from a copy of the model as it is now.
        variants, common_names = VariantBuilder(self._job, driver), set(map(name_of, driver.model.values()))
        done = _carry_out(decisions, driver)
        chosen = chosen_variants(done)
        if not (guarded := [each for each in guard.choices if each in chosen]):
            return Choices(done)
        guard = replace(guard, choices=guarded)

        def plain_model() -> Model:
            plain = variants.with_choices({site: v for site, v in chosen.items() if site not in guarded})
            fuse(plain)
            return plain.model

        def add_guard() -> Guard | None:
            return guard if branching.add_guard(driver, guard, plain_model, common_names) else None

        return Choices(done, add_guard)


def _carry_out(decisions: list[Decision], driver: Driver) -> list[Decision]:
    """Apply the chosen variants, and return the decisions as carried out."""
    apply_choices(driver, chosen_variants(decisions))
    return as_carried_out(decisions, driver)


def as_carried_out(decisions: list[Decision], driver: Driver) -> list[Decision]:
    """The decisions, with the reason for each variant that is not in the driver's model."""
    applied = {rewrite.id for rewrite in driver.journal.rewrites}
    return [
        each if each.chosen is None or each.id in applied else _not_applied(each, driver)
        for each in decisions
    ]


def _not_applied(decision: Decision, driver: Driver) -> Decision:
    """The decision, with the reason why its variant is not in the driver's model."""
    if decision.id in driver.denied or decision.rule in driver.denied:
        reason = "it was rolled back"
    elif (refusal := driver.journal.refusals.get(decision.id)) is not None:
        reason = refusal.reason
    else:
        reason = "its site or its variant is gone"
    return replace(decision, chosen=None, reason=reason)
