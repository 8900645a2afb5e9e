"""The stage that makes choices: by measuring, or from a plan."""

from __future__ import annotations

import hashlib
import time
from pathlib import Path

from onnxopt.errors import BadInput
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import given_inputs, kind
from onnxopt.graph.values import dims, is_constant
from onnxopt.job import Job
from onnxopt.rewrite import Stage
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.journal import Finding
from onnxopt.rewrite.site import Site
from onnxopt.search.choices.passes import apply_all
from onnxopt.search.choices.plan import UNTIMED, Tuning, read_plan
from onnxopt.search.choices.search import Search


class Tuner:
    def __init__(self, job: Job) -> None:
        self._job, self._is_settled = job, False
        self.tuning = None if job.options.plan is None else read_plan(Path(job.options.plan))

    def choose(self, driver: Driver) -> None:
        """The first call decides. Later ones, in runs that deny a rewrite, apply what still fits."""
        if not self._is_settled:
            self._is_settled = True
            if self.tuning is not None:
                self._check_plan(self.tuning, driver)
            elif self._job.options.timing_decides and _has_choices(driver) and self._job.reference.trials:
                started = time.monotonic()
                decisions = Search(self._job, driver).run()
                self.tuning = Tuning(fingerprint(driver.model), time.monotonic() - started, decisions)
            else:
                self.tuning = Tuning(fingerprint(driver.model), 0.0, [])
        assert self.tuning is not None
        if untimed := sum(each.reason == UNTIMED for each in self.tuning.decisions):
            text = (
                f"The time for tuning ran out with {untimed} choices untimed. A larger --tune may gain more."
            )
            driver.journal.tell(Finding("tuning", "time", text, is_headline=True))
        apply_all(driver, {each.id: each.chosen for each in self.tuning.decisions if each.chosen is not None})

    def _check_plan(self, plan: Tuning, driver: Driver) -> None:
        path, rules = self._job.options.plan, {rule.name: rule for rule in driver.rules}
        if plan.fingerprint != fingerprint(driver.model):
            raise BadInput(
                f"{path} was made for another model, with other options, or by another version of onnxopt. "
                "Run without --plan to tune this one."
            )
        for each in plan.decisions:
            if (
                each.chosen is not None
                and each.rule in rules
                and each.chosen not in (rules[each.rule].variants or ("",))
            ):
                raise BadInput(
                    f"{path} chooses {each.chosen!r}, which {each.rule} does not offer. Tune again."
                )


def _has_choices(driver: Driver) -> bool:
    """If no choice rule even matches, the model need not be run."""
    sites: list[Site] = []
    driver.run(Stage.CHOICE, choose=sites.append)
    return bool(sites)


def fingerprint(model: Model) -> str:
    """Of the graph and the dims of its weights. A plan holds for the same network, trained again."""
    digest = hashlib.sha256()
    for node in model.nodes():
        inputs = [dims(value) if is_constant(value) else value.name for value in given_inputs(node)]
        digest.update(repr((node.name, kind(node), inputs)).encode())
    return digest.hexdigest()[:32]
