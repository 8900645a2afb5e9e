"""Which patterns are worth trying at a node. Most are ruled out by its kind and those of its producers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from onnx_ir import Node, Value

from onnxopt.graph.nodes import kind
from onnxopt.graph.ops import COMMUTATIVE
from onnxopt.graph.values import is_constant
from onnxopt.rewrite.pattern import ANY_OP, WHOLE_GRAPH, Const, Op, Operand
from onnxopt.rewrite.rule import Rule

# The node's kind, and then where each of its first inputs comes from.
_Outline: TypeAlias = tuple[str, ...]
_INPUTS = 3
_CONSTANT, _OTHER = "(constant)", "(other)"


class Index:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.graph_rules = [rule for rule in rules if WHOLE_GRAPH in rule.patterns]
        self._entries = [(rule, pattern) for rule in rules for pattern in rule.patterns]
        self._by_kind: dict[str, list[tuple[Rule, Op]]] = {}
        self._by_outline: dict[_Outline, list[tuple[Rule, Op]]] = {}

    def at(self, node: Node) -> list[tuple[Rule, Op]]:
        """The rules and patterns that may match at the node, in the order of the rules."""
        root = kind(node)
        if (entries := self._by_kind.get(root)) is None:
            entries = self._by_kind[root] = [entry for entry in self._entries if _admits(entry[1], root)]
        if not entries:
            return entries
        outline = (root, *map(_origin, node.inputs[:_INPUTS]))
        if (found := self._by_outline.get(outline)) is None:
            orders = [outline[1:], outline[:0:-1]] if root in COMMUTATIVE else [outline[1:]]
            found = self._by_outline[outline] = [
                (rule, pattern)
                for rule, pattern in entries
                if any(all(map(_admits, pattern.inputs, origins)) for origins in orders)
            ]
        return found


def _origin(value: Value | None) -> str:
    node = None if value is None else value.producer()
    return kind(node) if node is not None else _CONSTANT if is_constant(value) else _OTHER


def _admits(pattern: Operand, origin: str) -> bool:
    if isinstance(pattern, Op):
        return origin in pattern.kinds or ANY_OP in pattern.kinds
    return origin == _CONSTANT or not isinstance(pattern, Const)
