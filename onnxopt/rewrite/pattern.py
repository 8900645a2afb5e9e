"""Patterns: trees of ops with named captures."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx_ir import Graph, Node, Value

from onnxopt.graph.nodes import kind
from onnxopt.graph.ops import COMMUTATIVE
from onnxopt.graph.values import is_constant

ANY_OP = "*"


@dataclass(frozen=True)
class Const:
    name: str


@dataclass(frozen=True)
class Op:
    kinds: frozenset[str]
    inputs: tuple[Operand, ...]
    name: str | None
    shared: bool


Operand: TypeAlias = "Op | Const | str | None"


@dataclass(slots=True)
class Match:
    captures: dict[str, Graph | Node | Value]
    # The nodes below the root that must vanish for the rewrite to be worth it.
    inner: tuple[Node, ...] = ()


def op(kinds: str | Iterable[str], *inputs: Operand, name: str | None = None, shared: bool = False) -> Op:
    """A node of one of these kinds, whose leading inputs match `inputs`.

    A string captures any value, and must be the same value wherever it is repeated; None matches
    anything. Commutative ops match in either order. An inner node must have no other reader, unless
    it is `shared`.
    """
    return Op(frozenset([kinds] if isinstance(kinds, str) else kinds), inputs, name, shared)


def const(name: str) -> Const:
    """Captures a value that is constant."""
    return Const(name)


# In place of a pattern: the rule is called once for each graph, and captures it as `graph`.
WHOLE_GRAPH = op(())


def matches(pattern: Op, node: Node, so_far: Match | None = None) -> list[Match]:
    """Each way in which the pattern matches at the node."""
    op_kind = kind(node)
    if op_kind not in pattern.kinds and ANY_OP not in pattern.kinds:
        return []
    if so_far is None:
        found = [Match({} if pattern.name is None else {pattern.name: node})]
    else:
        found = [so_far] if pattern.name is None else _capture(pattern.name, node, so_far)
    if not pattern.inputs:
        return found
    values = node.inputs
    straight = _all(pattern.inputs, values, found)
    if op_kind in COMMUTATIVE and len(values) == 2 and values[0] is not values[1]:
        return straight + _all(pattern.inputs, values[::-1], found)
    return straight


def _all(patterns: tuple[Operand, ...], values: Sequence[Value | None], found: list[Match]) -> list[Match]:
    for index, pattern in enumerate(patterns):
        if pattern is not None:
            if index >= len(values) or (value := values[index]) is None:
                return []
            found = [extended for match in found for extended in _one(pattern, value, match)]
    return found


def _one(pattern: Op | Const | str, value: Value, match: Match) -> list[Match]:
    if isinstance(pattern, str):
        return _capture(pattern, value, match)
    if isinstance(pattern, Const):
        return _capture(pattern.name, value, match) if is_constant(value) else []
    node = value.producer()
    if node is None or value is not node.outputs[0]:
        return []
    return matches(pattern, node, match if pattern.shared else Match(match.captures, (*match.inner, node)))


def _capture(name: str, item: Node | Value, match: Match) -> list[Match]:
    is_free = match.captures.get(name, item) is item
    return [Match({**match.captures, name: item}, match.inner)] if is_free else []
