"""Patterns: trees of ops with named captures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from onnx_ir import Graph, Node, Value

from onnxopt.graph.nodes import input_at, kind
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


@dataclass(frozen=True)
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


def matches(pattern: Op, node: Node, so_far: Match | None = None) -> Iterator[Match]:
    """Each way in which the pattern matches at the node."""
    match = so_far or Match({})
    if kind(node) not in pattern.kinds and ANY_OP not in pattern.kinds:
        return
    if pattern.name is not None:
        if match.captures.get(pattern.name, node) is not node:
            return
        match = Match({**match.captures, pattern.name: node}, match.inner)
    values = [input_at(node, index) for index in range(len(pattern.inputs))]
    yield from _all(pattern.inputs, values, match)
    if (
        values
        and kind(node) in COMMUTATIVE
        and len(node.inputs) == 2
        and node.inputs[0] is not node.inputs[1]
    ):
        yield from _all(pattern.inputs, list(reversed(node.inputs)), match)


def _all(patterns: tuple[Operand, ...], values: list[Value | None], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for extended in _one(patterns[0], values[0], match):
        yield from _all(patterns[1:], values[1:], extended)


def _one(pattern: Operand, value: Value | None, match: Match) -> Iterator[Match]:
    if pattern is None:
        yield match
    elif value is None:
        return
    elif isinstance(pattern, Op):
        node = value.producer()
        if node is not None and value is node.outputs[0]:
            yield from matches(
                pattern, node, match if pattern.shared else Match(match.captures, (*match.inner, node))
            )
    elif isinstance(pattern, str) or is_constant(value):
        name = pattern if isinstance(pattern, str) else pattern.name
        if match.captures.get(name, value) is value:
            yield Match({**match.captures, name: value}, match.inner)
