"""Applying choices. Tuning and the replay of a plan go the same way, so they give the same graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnxopt.rewrite import Rule, Stage
from onnxopt.rewrite.driver import Driver

# A later pass builds on what the earlier ones made. None stands for every choice that is not named. The
# number is the share of the time for timing candidates by which the pass is to end.
_PASSES = (("pad_channels", 0.2), (None, 0.4), ("fast_convolution", 0.85), ("conv_1d_as_2d", 1.0))


def passes(driver: Driver) -> Iterator[tuple[list[Rule], float]]:
    choices = driver.rules_of(Stage.CHOICE)
    named = dict(_PASSES)
    for name, end in _PASSES:
        yield (
            [rule for rule in choices if rule.name == name or (name is None and rule.name not in named)],
            end,
        )


def apply_pass(driver: Driver, rules: list[Rule], chosen: Mapping[str, str]) -> None:
    """Apply the variants that are chosen by id, and tidy up round them."""
    stages = Stage.SIMPLIFY, Stage.RESTRUCTURE, Stage.RUNTIME
    driver.run_and_tidy(rules, *stages, choose=lambda site: chosen.get(site.id))


def apply_all(driver: Driver, chosen: Mapping[str, str]) -> None:
    if chosen:
        for rules, _ in passes(driver):
            apply_pass(driver, rules, chosen)


def fuse(driver: Driver) -> None:
    """What follows the choices. A fused Conv can bring the blocked layout to nodes that had none."""
    driver.run_and_tidy(driver.rules_of(Stage.RUNTIME, Stage.FUSE), Stage.SIMPLIFY)
