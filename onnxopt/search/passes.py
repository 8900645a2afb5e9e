"""Applying choices. Tuning and the replay of a plan go the same way, so they give the same graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from onnxopt.rewrite import Rule, Stage
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.site import Site

_SPREADING, _OTHERS = "(rules that spread)", "(other rules)"
# The passes, by the name of their rule. A later one builds on what the earlier ones made. The number is the
# share of the time for timing candidates by which the pass is to end.
_PASSES = {
    "pad_channels": 0.2,
    _OTHERS: 0.35,
    "linear_layers_with_bias": 0.5,
    "norm_in_place": 0.55,
    "conv_1d_as_2d": 0.65,
    "taps_before_resize": 0.75,
    _SPREADING: 1.0,
}
# The choices that make Convs of Convs, so that int8 gains on top of what they gain.
BEFORE_QUANTIZING = frozenset(
    {"compose_convs", "merge_narrow_groups", "pad_channels", "pointwise_conv_before_resize"}
)


def passes(driver: Driver) -> Iterator[tuple[list[Rule], float]]:
    """The choice rules of each pass, and the share of the time by which it is to end."""
    choices = driver.rules_of(Stage.CHOICE)
    for name, end in _PASSES.items():
        yield [rule for rule in choices if _pass_of(rule) == name], end


def _pass_of(rule: Rule) -> str:
    if rule.name in _PASSES:
        return rule.name
    return _SPREADING if rule.spreads else _OTHERS


def has_sites(driver: Driver, rules: Sequence[Rule]) -> bool:
    """Whether the pattern of any of these choice rules matches in the driver's model."""
    sites: list[Site] = []
    driver.run_rules(rules, sites.append)
    return bool(sites)


def apply_pass(driver: Driver, rules: list[Rule], chosen: Mapping[str, str]) -> None:
    """Apply the variants that are chosen by id, and tidy up round them."""

    def choose(site: Site) -> str | None:
        # A stored plan may name a variant that the rule no longer has.
        variant = chosen.get(site.id)
        return variant if variant in (site.rule.variants or ("",)) else None

    driver.run_and_tidy(rules, Stage.SIMPLIFY, Stage.RESTRUCTURE, Stage.RUNTIME, choose=choose)


def apply_choices(driver: Driver, chosen: Mapping[str, str]) -> None:
    """Apply the variants that are chosen by id, pass by pass. One whose site is gone is left out."""
    if chosen:
        for rules, _ in passes(driver):
            apply_pass(driver, rules, chosen)


def fuse(driver: Driver) -> None:
    """Write the runtime's fused ops. A fused Conv can bring the blocked layout to nodes that had none."""
    driver.run_and_tidy(driver.rules_of(Stage.RUNTIME, Stage.FUSE), Stage.SIMPLIFY)
