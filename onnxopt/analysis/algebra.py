"""A few nodes of arithmetic, multiplied out, so that every spelling of a formula looks the same."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import Node, Value

from onnxopt.graph.nodes import given_inputs, kind, upstream
from onnxopt.graph.values import (
    broadcasts_into,
    constant,
    dims,
    is_constant,
    is_pinned,
    readers,
    scalar,
    size,
)

ALGEBRAIC = frozenset({"Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal"})
# Each variable with its power.
Monomial: TypeAlias = frozenset[tuple[Hashable, int]]

_DEEPEST = 16
_MOST_TERMS = 8
_LARGEST_CONSTANT = 2**16
_FURTHEST = 10


def monomial(*variables: Hashable) -> Monomial:
    return frozenset((variable, variables.count(variable)) for variable in variables)


def times(a: Monomial, b: Monomial) -> Monomial:
    powers = dict(a)
    for variable, power in b:
        powers[variable] = powers.get(variable, 0) + power
    return frozenset(powers.items())


ONE = monomial()


class Unreadable(Exception):
    """The nodes are no small polynomial in the given variables."""


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of values, each with a coefficient.

    Coefficients are floats or float64 arrays. Terms that cancel stay, as x − x and x / x may be NaN.
    """

    terms: dict[Monomial, Any]

    @classmethod
    def of(cls, terms: Iterable[tuple[Monomial, Any]]) -> Polynomial:
        merged: dict[Monomial, Any] = {}
        for term, coefficient in terms:
            merged[term] = merged[term] + coefficient if term in merged else coefficient
        if len(merged) > _MOST_TERMS:
            raise Unreadable
        return cls(merged)

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial.of([*self.terms.items(), *other.terms.items()])

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial.of(
            (times(a, b), c * d) for a, c in self.terms.items() for b, d in other.terms.items()
        )

    def __neg__(self) -> Polynomial:
        return Polynomial({term: -coefficient for term, coefficient in self.terms.items()})

    def __pow__(self, exponent: float | None) -> Polynomial:
        if exponent in (2, 3):
            return self * self if exponent == 2 else self * self * self
        (term, coefficient), *others = self.terms.items()
        if exponent != -1 or others or not np.all(coefficient):
            raise Unreadable
        return Polynomial({frozenset((variable, -power) for variable, power in term): 1 / coefficient})

    def scalars(self, *terms: Monomial) -> list[float] | None:
        """The coefficients of these terms, if there are no others and each is one number."""
        if self.terms.keys() != set(terms) or not all(isinstance(c, float) for c in self.terms.values()):
            return None
        return [self.terms[term] for term in terms]


class Formula:
    """Reads values as polynomials in x and in the result of one node, such as an Erf or a Sqrt."""

    def __init__(self, x: Value, core: Node) -> None:
        self.x, self.core = x, core
        self._known = {value: Polynomial({monomial(value): 1.0}) for value in (x, core.outputs[0])}
        self._vector: tuple[int, ...] = ()

    def read(self, value: Value) -> Polynomial | None:
        try:
            return self._expand(value, _DEEPEST)
        except Unreadable:
            return None

    def nodes(self, result: Value) -> list[Node]:
        """The nodes that lead from x to a result that has been read."""

        def is_inside(node: Node) -> bool:
            return node.outputs[0] in self._known and node is not self.x.producer()

        return upstream([result], is_inside)

    def _expand(self, value: Value, depth: int) -> Polynomial:
        if value not in self._known:
            node = value.producer()
            if node is not None and depth:
                self._known[value] = self._node(node, depth - 1)
            else:
                self._known[value] = Polynomial({ONE: self._coefficient(value)})
        return self._known[value]

    def _node(self, node: Node, depth: int) -> Polynomial:
        if kind(node) not in ALGEBRAIC:
            raise Unreadable
        a, *rest = (self._expand(value, depth) for value in given_inputs(node))
        match kind(node):
            case "Add":
                return a + rest[0]
            case "Sub":
                return a + -rest[0]
            case "Mul":
                return a * rest[0]
            case "Div":
                return a * rest[0] ** -1
            case "Neg":
                return -a
            case "Pow":
                exponent: float | None = scalar(node.inputs[1])
                return a**exponent
        return a**-1

    def _coefficient(self, value: Value) -> Any:
        array = (
            constant(value) if is_constant(value) and 0 < (size(value) or 0) <= _LARGEST_CONSTANT else None
        )
        if array is None or not broadcasts_into(array.shape, dims(self.x)):
            raise Unreadable
        if array.size == 1 and math.isfinite(number := float(array.item())):
            return number
        # A row and a column would multiply out to a matrix.
        joint = np.broadcast_shapes(self._vector, array.shape)
        if math.prod(joint) > max(array.size, math.prod(self._vector)) or not np.isfinite(array).all():
            raise Unreadable
        self._vector = joint
        return array.astype(np.float64)


def onward(node: Node, through: Collection[str] = ALGEBRAIC) -> list[Value]:
    """The results of the first few nodes after this one, the furthest first."""
    found = [node.outputs[0]]
    for value in found:
        later = (n.outputs[0] for n in readers(value) if kind(n) in through and n.graph is node.graph)
        found += [result for result in later if result not in found][: _FURTHEST + 1 - len(found)]
    return found[:0:-1]


def is_sealed(nodes: Collection[Node], result: Value) -> bool:
    """Whether the result is all that the rest of the graph needs from these nodes."""
    inner = (node.outputs[0] for node in nodes if node.outputs[0] is not result)
    return all(not is_pinned(value) and all(r in nodes for r in readers(value)) for value in inner)
