"""Applying choices. Tuning and the replay of a plan go the same way, so they give the same graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnxopt.rewrite import Rule, Stage
from onnxopt.rewrite.driver import Driver

# Each of these has a pass to itself, after the other choices, because it can build on what they made.
_LATE = ("fast_convolution", "conv_1d_as_2d")


def passes(driver: Driver) -> Iterator[list[Rule]]:
    choices = [rule for rule in driver.rules if rule.stage is Stage.CHOICE]
    yield [rule for rule in choices if rule.name not in _LATE]
    for name in _LATE:
        yield [rule for rule in choices if rule.name == name]


def apply_pass(driver: Driver, rules: list[Rule], chosen: Mapping[str, str]) -> None:
    """Apply the variants that are chosen by id, and tidy up round them."""
    before = len(driver.journal.rewrites)
    driver.run_rules(rules, lambda site: chosen.get(site.id))
    if len(driver.journal.rewrites) > before:
        driver.run(Stage.SIMPLIFY, Stage.RESTRUCTURE, Stage.RUNTIME)


def apply_all(driver: Driver, chosen: Mapping[str, str]) -> None:
    if chosen:
        for rules in passes(driver):
            apply_pass(driver, rules, chosen)
