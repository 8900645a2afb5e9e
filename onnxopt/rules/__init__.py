"""The catalog of built-in rules, and their order."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence

from onnxopt.errors import unknown_name
from onnxopt.rewrite import Rule

# Each family's modules. At a node, rules are tried in this order, and within a module from top to bottom.
ORDER = {
    "cleanup": ("dead", "duplicates", "folding", "noops"),
    "activation": ("clamps", "fuse", "hard", "slow"),
    "attention": (
        "biases",
        "fused",
        "grouped",
        "masks",
        "padding",
        "rotary",
        "siblings",
        "single_query",
        "skip",
        "stacked",
        "strided",
        "trimming",
    ),
    "batch": ("bags", "meet", "sink"),
    "blocked": ("pools", "repairs"),
    "control": ("inlining", "ranks", "sequences", "subgraphs", "weights"),
    "conv": (
        "branches",
        "fast",
        "flat",
        "gates",
        "groups",
        "linear",
        "lookup",
        "padding",
        "phases",
        "resizes",
        "shuffles",
        "slices",
        "taps",
        "upsampling",
    ),
    "fusion": ("pad", "scale_and_shift"),
    "hoisting": ("hoist",),
    "layout": (
        "shuffles",
        "transposes",
        "rearranging",
        "gathering",
        "columns",
        "short_rows",
        "norms",
        "softmax",
    ),
    "matmul": ("compose", "einsum", "flattening", "gemm", "packed", "pointwise", "scales"),
    "norms": ("affines", "centring", "reductions"),
    "pruning": ("zeros",),
    "quantized": ("activations", "pad", "redundant"),
    "recognition": ("activations", "norms", "softmax"),
    "schedule": ("pieces", "strips"),
    "shapes": ("arithmetic", "demands", "targets"),
    "standard": ("attention", "gelus", "layers", "norms", "rotary"),
    "views": ("casts", "concats", "expands", "reshapes", "slices", "stacks"),
}


@functools.cache
def catalog() -> tuple[Rule, ...]:
    """Every built-in rule, in the order in which they are tried at a node."""
    modules = [f"{__name__}.{family}.{module}" for family, names in ORDER.items() for module in names]
    return tuple(
        item
        for name in modules
        for item in vars(importlib.import_module(name)).values()
        if isinstance(item, Rule) and item.function.__module__ == name
    )


def select(rules: Sequence[Rule], only: Sequence[str], skip: Sequence[str]) -> list[Rule]:
    """The rules that `only` and `skip` leave. Both name rules or families."""
    known = dict.fromkeys(name for rule in rules for name in (rule.family, rule.name))
    for name in (*only, *skip):
        if name not in known:
            raise unknown_name("rule or family", name, known)
    wanted = [rule for rule in rules if not only or rule.name in only or rule.family in only]
    return [rule for rule in wanted if rule.name not in skip and rule.family not in skip]
