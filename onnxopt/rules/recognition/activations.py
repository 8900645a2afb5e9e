from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.graph.nodes import first_input, given_inputs, kind, operand
from onnxopt.graph.values import FLOAT, is_constant, is_float, numpy_dtype, rank, scalar
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rules.recognition.algebra import ALGEBRAIC, Formula, is_sealed, monomial, onward

_CUBIC = 0.044715
_TANH_SLOPE = math.sqrt(2 / math.pi)
_NODES_IN_TORCH = {"Erf": 5, "Tanh": 8}
_MOST_ARGUMENTS = 6


@dataclass(frozen=True)
class Gated:
    """result = factor · x · gate(x), where the gate rises from 0 to 1."""

    x: Value
    result: Value
    factor: float
    # Of a Sigmoid's argument.
    slope: float
    nodes: list[Node]

    def replace(self, g: Builder, activation: Value) -> Outcome:
        g.consume(*self.nodes)
        scaled = activation if self.factor == 1 else g.op("Mul", activation, self.factor)
        return g.replace_values({self.result: scaled})


@rule(op({"Erf", "Tanh"}, op(ALGEBRAIC, shared=True), name="core"))
def gelu(g: Builder, core: Node) -> Outcome:
    """x/2 · (1 + erf(x/√2)) = Gelu(x), in any grouping, and likewise its approximation by tanh.

    Below opset 20, a longer spelling becomes PyTorch's, which is the one that runtimes fuse.
    """
    if (found := _as_gated(core)) is None:
        return None
    x = found.x
    if g.has("Gelu") and x.dtype == FLOAT:
        return found.replace(g, g.op("Gelu", x, approximate="tanh" if kind(core) == "Tanh" else None))
    if len(found.nodes) <= _NODES_IN_TORCH[kind(core)] + (found.factor != 1):
        return None
    if kind(core) == "Erf":
        gate = g.op("Erf", g.op("Div", x, math.sqrt(2)))
        return found.replace(g, g.op("Mul", g.op("Mul", x, g.op("Add", gate, 1.0)), 0.5))
    cube = g.op("Pow", x, np.array(3, numpy_dtype(x)))
    gate = g.op("Tanh", g.op("Mul", g.op("Add", x, g.op("Mul", cube, _CUBIC)), _TANH_SLOPE))
    return found.replace(g, g.op("Mul", g.op("Mul", x, 0.5), g.op("Add", gate, 1.0)))


@rule(op("Div", "x", op("Add", op("Exp", op("Neg", "x")), "one")))
def silu_as_quotient(g: Builder, x: Value, one: Value) -> Outcome:
    """x / (1 + exp(−x)) = x · Sigmoid(x)"""
    if scalar(one) != 1 or (rank(one) or 0) > (rank(x) or 0):
        return None
    return g.replace(g.op("Mul", x, g.op("Sigmoid", x)))


@rule(op("Mul", "x", op("HardSigmoid", "x", name="gate")))
def hard_swish_op(g: Builder, x: Value, gate: Node) -> Outcome:
    """x · HardSigmoid(x, alpha=1/6, beta=1/2) = HardSwish(x), from opset 14 and for the portable target."""
    if not g.has("HardSwish") or x.dtype != FLOAT:
        return None
    if not (_agree(operand(gate, "alpha"), 1 / 6, x) and operand(gate, "beta") == 0.5):
        return None
    return g.replace(g.op("HardSwish", x))


@rule(op({"Erf", "Tanh", "Sigmoid"}, name="core"), stage=Stage.FUSE)
def runtime_gelu(g: Builder, core: Node) -> Outcome:
    """Gelu, its tanh form and x · Sigmoid(α·x) = ONNX Runtime's Gelu, FastGelu and QuickGelu."""
    if (found := _as_gated(core)) is None:
        return None
    if found.x.dtype != FLOAT or not rank(found.x):
        return Declined("the runtime's kernel takes float32 of a known rank only")
    if kind(core) == "Sigmoid":
        return found.replace(g, g.op("com.microsoft.QuickGelu", found.x, alpha=found.slope))
    return found.replace(g, g.op(f"com.microsoft.{'Gelu' if kind(core) == 'Erf' else 'FastGelu'}", found.x))


def _as_gated(core: Node) -> Gated | None:
    """The longest stretch around the node that is such an activation, if possible one that can go whole."""
    found = list(_readings(core)) if is_float(core.outputs[0]) else []
    return max(found, key=lambda each: is_sealed(each.nodes, each.result), default=None)


def _readings(core: Node) -> Iterator[Gated]:
    results, gate = onward(core), core.outputs[0]
    for x in _arguments(core) if results else ():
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
                yield Gated(x, result, factor, slope, formula.nodes(result))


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
    terms = [monomial(x), monomial(x, x, x)][: 1 + (core == "Tanh")]
    if argument is None or (found := argument.scalars(*terms)) is None:
        return None
    wanted = {"Erf": [math.sqrt(0.5)], "Tanh": [_TANH_SLOPE, _TANH_SLOPE * _CUBIC]}.get(core, [abs(found[0])])
    sign = math.copysign(1, found[0])
    return found[0] if all(_agree(sign * a, b, x) for a, b in zip(found, wanted, strict=True)) else None


def _agree(a: float, b: float, like: Value) -> bool:
    """To six digits, which is how such constants are written, or as far as the type holds them."""
    tolerance = {2: 2e-3, 4: 3e-6}.get(numpy_dtype(like).itemsize, 1e-14)
    return math.isclose(a, b, rel_tol=tolerance)
