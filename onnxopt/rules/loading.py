"""Finding the rules that a user has written."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

from onnxopt.errors import BadInput
from onnxopt.rewrite import Rule, Stage
from onnxopt.rewrite.rule import CUSTOM
from onnxopt.rewrite.supervision import supervised
from onnxopt.rules import catalog

# A rule, or a module with rules in it: the module itself, its name, or the path of its .py file.
RuleSource: TypeAlias = Rule | ModuleType | str | os.PathLike[str]
RuleSources: TypeAlias = RuleSource | Iterable[RuleSource]


def custom_rules(given: RuleSources) -> list[Rule]:
    """The user's rules in the order given, ready to run before the built-in ones. Raises BadInput."""
    sources: Iterable[object] = [given]
    if isinstance(given, Iterable) and not isinstance(given, str):
        sources = given
    built_in = catalog()
    rules = [
        r for r in dict.fromkeys(r for source in sources for r in _rules_in(source)) if r not in built_in
    ]
    reserved = {CUSTOM, *(name for each in built_in for name in (each.name, each.family))}
    seen: set[str] = set()
    for each in rules:
        if each.name in reserved or each.name in seen:
            other = "a built-in rule or family" if each.name in reserved else "another of your rules"
            raise BadInput(f"The rule {each.name!r} has the name of {other}. Rename its function.")
        if each.stage is Stage.CONVERT:
            raise BadInput(
                f"The rule {each.name!r} has Stage.CONVERT, which only --precision uses, so it would never "
                "run. Give it another stage."
            )
        seen.add(each.name)
    return [supervised(each) for each in rules]


def _rules_in(source: object) -> list[Rule]:
    if isinstance(source, Rule):
        return [source]
    if isinstance(source, ModuleType):
        label, names = source.__name__, dict(vars(source))
    elif isinstance(source, str | os.PathLike):
        label = os.fspath(source)
        names = dict(_names_in(label))
    else:
        raise BadInput(
            f"{source!r} is no rule. Give functions that are decorated with onnxopt.custom.rule, or the "
            "modules that hold them."
        )
    if not (rules := [item for item in names.values() if isinstance(item, Rule) and item not in catalog()]):
        raise BadInput(f"{label} holds no rules. Decorate each with onnxopt.custom.rule.")
    return rules


def _names_in(module: str) -> Mapping[str, object]:
    """The globals of a module, which may import from its own folder or, if named, from the current one."""
    is_file = module.endswith(".py")
    if is_file and not Path(module).is_file():
        raise BadInput(f"There is no file {module} to take rules from. Check the path.")
    folder = str(Path(module).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        if is_file:
            return runpy.run_path(module, run_name=Path(module).stem)
        return vars(importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise BadInput(f"The rules in {module} cannot be loaded: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
