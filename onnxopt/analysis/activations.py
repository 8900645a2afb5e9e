"""Gelu, its tanh form and x · Sigmoid(α·x), found by what their arithmetic computes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.algebra import ALGEBRAIC, Formula, is_sealed, monomial, onward
from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.values import is_constant, is_float, numpy_dtype, only_reader, rank
from onnxopt.rewrite import Builder

GATES = frozenset({"Erf", "Sigmoid", "Tanh"})
CUBIC = 0.044715
TANH_SLOPE = math.sqrt(2 / math.pi)
_MOST_ARGUMENTS = 6
# How many nodes are searched, on each side of a node, for the gate of its activation.
_REACH = 8


@dataclass(frozen=True)
class Gated:
    """An activation of the form factor · x · gate(x), where the gate rises from 0 to 1."""

    # The Erf, Sigmoid or Tanh.
    core: Node
    x: Value
    result: Value
    factor: float
    # Of the core's argument.
    slope: float
    nodes: list[Node]

    @property
    def is_sealed(self) -> bool:
        return is_sealed(self.nodes, self.result)

    @property
    def can_be_fused(self) -> bool:
        """Whether ONNX Runtime's kernel for it would run. FastGelu refuses a scalar."""
        return kind(self.core) != "Tanh" or rank(self.x) != 0


def as_gated(core: Node) -> Gated | None:
    """The activation round the node, without any scaling that merely follows it.

    One whose inner values nothing else reads is preferred.
    """
    found = _readings(core) if is_float(core.outputs[0]) else ()
    return min(found, key=lambda each: (not each.is_sealed, each.factor != 1, len(each.nodes)), default=None)


def is_part_of_activation(node: Node | None) -> bool:
    """Whether the node is arithmetic inside a spelled-out activation, which runtimes fuse only whole."""
    if node is None or kind(node) not in ALGEBRAIC:
        return False
    found = map(as_gated, _gates_near(node))
    return any(each is not None and node in each.nodes and each.is_sealed for each in found)


def _gates_near(node: Node) -> list[Node]:
    """The gates that the node leads to, comes from, or is multiplied with."""
    below = [node]
    for each in below:
        if kind(each) in ALGEBRAIC and len(below) < _REACH and (reader := only_reader(each.outputs[0])):
            below.append(reader)
    above = [each for each in below[:2] if kind(each) in ALGEBRAIC]
    for each in above:
        if kind(each) in ALGEBRAIC and len(above) < _REACH:
            above += [source for v in given_inputs(each) if (source := v.producer()) and source not in above]
    return [each for each in (below[-1], *above) if kind(each) in GATES]


def _readings(core: Node) -> Iterator[Gated]:
    results, gate = onward(core), core.outputs[0]
    for x in _arguments(core) if results else ():
        if only_reader(x) is not None:
            continue
        formula = Formula(x, core)
        if (slope := _slope(formula)) is None:
            continue
        for result in results:
            if (whole := formula.read(result)) is None:
                continue
            if kind(core) == "Sigmoid":
                factor = (whole.scalars(monomial(x, gate)) or [0.0])[0]
            else:
                # Erf and Tanh are odd: JAX writes 1 − erf(−u).
                plain, gated = whole.scalars(monomial(x), monomial(x, gate)) or (0.0, 0.0)
                factor = 2 * plain if gated == math.copysign(1, slope) * plain else 0.0
            if factor:
                yield Gated(core, x, result, factor, slope, formula.nodes(result))


def _arguments(core: Node) -> list[Value]:
    """The values that might be x, the nearest first."""
    found = [first_input(core)]
    for value in found:
        node = value.producer()
        if node is not None and kind(node) in ALGEBRAIC and len(found) < _MOST_ARGUMENTS:
            found += [v for v in dict.fromkeys(given_inputs(node)) if not is_constant(v) and v not in found]
    return found


def _slope(formula: Formula) -> float | None:
    """The coefficient of x in the core's argument, if that argument is the activation's."""
    x, core, argument = formula.x, kind(formula.core), formula.read(first_input(formula.core))
    terms = [monomial(x), monomial(x, x, x)] if core == "Tanh" else [monomial(x)]
    if argument is None or (found := argument.scalars(*terms)) is None:
        return None
    wanted = {"Erf": [math.sqrt(0.5)], "Tanh": [TANH_SLOPE, TANH_SLOPE * CUBIC]}.get(core, [abs(found[0])])
    sign = math.copysign(1, found[0])
    return found[0] if all(agree(sign * a, b, x) for a, b in zip(found, wanted, strict=True)) else None


def agree(a: float, b: float, like: Value) -> bool:
    """Whether two constants agree to the six digits that exporters write, or to all that the type holds."""
    tolerance = {2: 2e-3, 4: 3e-6}.get(numpy_dtype(like).itemsize, 1e-14)
    return math.isclose(a, b, rel_tol=tolerance)


def spelled_out(g: Builder, x: Value, gate: str, slope: float) -> Value:
    """The activation whose gate is one of GATES, as PyTorch exports it. Only a Sigmoid has a free slope."""
    if gate == "Sigmoid":
        return g.op("Mul", x, g.op("Sigmoid", x if slope == 1 else g.op("Mul", x, slope)))
    if gate == "Erf":
        rising = g.op("Erf", g.op("Div", x, math.sqrt(2)))
        return g.op("Mul", g.op("Mul", x, g.op("Add", rising, 1.0)), 0.5)
    cube = g.op("Pow", x, np.array(3, numpy_dtype(x)))
    rising = g.op("Tanh", g.op("Mul", g.op("Add", x, g.op("Mul", cube, CUBIC)), TANH_SLOPE))
    return g.op("Mul", g.op("Mul", x, 0.5), g.op("Add", rising, 1.0))
