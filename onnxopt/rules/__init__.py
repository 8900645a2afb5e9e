"""The catalog: every rule in every folder here. Adding one takes no more than defining it."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Sequence

from onnxopt.errors import unknown_name
from onnxopt.rewrite import Rule


@functools.cache
def catalog() -> tuple[Rule, ...]:
    """In the order in which they are tried at a node: clean-up first, then by file and line."""
    modules = sorted(module.name for module in pkgutil.walk_packages(__path__, f"{__name__}."))
    found = [
        item
        for name in modules
        for item in vars(importlib.import_module(name)).values()
        if isinstance(item, Rule) and item.function.__module__ == name
    ]
    return tuple(sorted(found, key=lambda rule: rule.family != "cleanup"))


def select(rules: Sequence[Rule], only: Sequence[str], skip: Sequence[str]) -> list[Rule]:
    """`only` and `skip` name rules or families."""
    known = dict.fromkeys(name for rule in rules for name in (rule.family, rule.name))
    for name in (*only, *skip):
        if name not in known:
            raise unknown_name("rule or family", name, known)
    wanted = [rule for rule in rules if not only or rule.name in only or rule.family in only]
    return [rule for rule in wanted if rule.name not in skip and rule.family not in skip]
