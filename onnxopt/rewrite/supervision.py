"""What keeps a user's rule from damaging a run: a time limit, and a look at what it returns.

A patch that is well formed but wrong is left to the check, which rolls it back.
"""

from __future__ import annotations

import bdb
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from onnx_ir import Graph, Value

from onnxopt.errors import OnnxoptError
from onnxopt.graph.nodes import kind, owner, reads, upstream
from onnxopt.graph.values import is_constant
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.journal import Refusal
from onnxopt.rewrite.patch import Declined, Outcome, Patch
from onnxopt.rewrite.rule import CUSTOM, Rule

# For one call of a rule's function.
MOST_SECONDS = 10.0


class Endless(OnnxoptError):
    """A user's rule did not come to an end. What it has done so far is void, so the run starts anew."""

    def __init__(self, fault: Refusal) -> None:
        super().__init__(f"The rule {fault.rule} failed at {fault.node}: {fault.reason}.")
        self.fault = fault


class _Overdue(BaseException):
    """A rule has run for too long. This is no Exception, so that the rule's own handlers let it through."""


def supervised(rule: Rule) -> Rule:
    """The rule as a member of the family `custom`. A patch that would corrupt the graph raises instead."""

    def function(g: Builder, /, **captures: Any) -> Outcome:
        try:
            with _time_limit(MOST_SECONDS):
                outcome = rule.function(g, **captures)
        except _Overdue:
            reason = f"one call took more than {MOST_SECONDS:g} s"
            raise Endless(Refusal(rule.name, g.place, reason)) from None
        except SystemExit as error:
            raise RuntimeError("it called sys.exit") from error
        if isinstance(outcome, Patch):
            _require_sound(outcome)
        elif outcome is not None and not isinstance(outcome, Declined):
            raise TypeError(
                f"it returned a {type(outcome).__name__}, and not g.replace(...), Declined or None"
            )
        return outcome

    return replace(rule, family=CUSTOM, function=function)


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise _Overdue if the block takes longer than this.

    Only the main thread gets signals, and an alarm that the program has set itself is left alone.
    """
    can_interrupt = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    if not can_interrupt or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return

    def interrupt(*_: object) -> None:
        # Someone who steps through the rule in a debugger may take all the time they like.
        if not isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
            raise _Overdue

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before or signal.SIG_DFL)


def _require_sound(patch: Patch) -> None:
    """Raises ValueError if the patch changes a type, or would leave the graph broken."""
    for old, new in patch.replacements.items():
        if old is new or old.graph is not patch.graph:
            raise ValueError(f"it replaces {old.name} by itself, or in another graph")
        if None not in (old.type, new.type) and old.type != new.type:
            raise ValueError(f"it changes the type of {old.name} from {old.type} to {new.type}")
    added = set(patch.nodes)
    read = [*patch.replacements.values(), *(value for node in patch.nodes for value in reads(node))]
    existing = [value for value in read if value.producer() not in added and not is_constant(value)]
    for value in existing:
        if not _is_visible(value, patch.graph):
            raise ValueError(f"it reads {value.name}, which is not in the graph")
    # What a single replaced node is computed from cannot close a cycle, so mostly no walk is needed.
    replaced = {value.producer() for value in patch.replacements}
    sources = upstream(patch.replacements, set(patch.consumed).__contains__) if len(replaced) == 1 else ()
    matched = {value for node in sources for value in reads(node)}
    strangers = [value for value in existing if value not in matched]
    for node in upstream(strangers, lambda node: node.graph is patch.graph):
        if not patch.replacements.keys().isdisjoint(reads(node)):
            raise ValueError(f"it reads the result of {node.name} ({kind(node)}), which would make a cycle")


def _is_visible(value: Value, graph: Graph) -> bool:
    while value.graph is not graph:
        if (holder := owner(graph)) is None or not isinstance(holder.graph, Graph):
            return False
        graph = holder.graph
    return True
