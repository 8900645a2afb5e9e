"""min(max(x, low), high), however it is spelled, and the bounds that a value is known to keep."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.nodes import DYNAMIC, first_input, given_inputs, kind, operand
from onnxopt.graph.ops import MAX_POOLS, PICKING
from onnxopt.graph.values import FLOAT, broadcasts_into, dims, is_constant, scalar
from onnxopt.rewrite import Builder

CLAMPS = frozenset({"Relu", "Clip", "Min", "Max"})

_UNBOUNDED = (-math.inf, math.inf)
_RANGES = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), (0.0, 1.0)),
    **dict.fromkeys(("Exp", "Softplus", "Sqrt"), (0.0, math.inf)),
    **dict.fromkeys(("Tanh", "Softsign", "Sin", "Cos", "Erf"), (-1.0, 1.0)),
}
_APPROXIMATED = frozenset({"Cos", "Erf", "Sigmoid", "Sin", "Softmax", "Softsign", "Tanh"})
# What ONNX Runtime's Clip takes from opset 12, besides float.
_CLIP_TYPES = {"DOUBLE", "FLOAT16", "INT8", "UINT8", "INT32", "UINT32", "INT64", "UINT64"}


@dataclass(frozen=True)
class Clamp:
    x: Value
    low: float
    high: float

    def __call__(self, number: float) -> float:
        return min(max(number, self.low), self.high)

    def contains(self, low: float, high: float) -> bool:
        return self.low <= low and high <= self.high

    @property
    def is_relu(self) -> bool:
        return (self.low, self.high) == (0, math.inf)

    def build(self, g: Builder) -> Value | None:
        """As one node, or None if runtimes have none for the type of x."""
        if self.is_relu and self.x.dtype in (FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16):
            return g.op("Relu", self.x)
        if self.x.dtype != FLOAT and (g.opset < 12 or str(self.x.dtype) not in _CLIP_TYPES):
            return None
        low, high = (
            None if bound == absent else bound
            for bound, absent in zip((self.low, self.high), _UNBOUNDED, strict=True)
        )
        return g.op("Clip", self.x, min=low, max=high)


def as_clamp(node: Node | None) -> Clamp | None:
    if node is None or kind(node) not in CLAMPS:
        return None
    x, (low, high) = first_input(node), _UNBOUNDED
    if kind(node) == "Relu":
        low = 0
    elif kind(node) == "Clip":
        low, high = (_number(operand(node, name, absent)) for name, absent in (("min", low), ("max", high)))
    elif len(node.inputs) == 2:
        x, c = sorted(given_inputs(node), key=is_constant)
        bound = _number(scalar(c)) if broadcasts_into(dims(c) or (), dims(x)) else math.nan
        low, high = (bound, high) if kind(node) == "Max" else (low, bound)
    else:
        return None
    # Where the bounds cross, the upper one wins.
    return None if math.isnan(low) or math.isnan(high) else Clamp(x, min(low, high), high)


def _number(bound: object) -> float:
    if isinstance(bound, list) and len(bound) == 1:
        bound = bound[0]
    return bound if bound is not DYNAMIC and isinstance(bound, int | float) else math.nan


def bounds(value: Value, depth: int = 6, *, slack: float = 0.0) -> tuple[float, float]:
    """The least and the greatest that the value's elements can be, looking this far back.

    `slack` is how far a runtime's approximation of a function such as Tanh may pass its true range.
    """
    node = value.producer()
    if node is None or depth == 0 or (value.index() and kind(node) != "Split"):
        return _UNBOUNDED
    if clamp := as_clamp(node):
        low, high = bounds(clamp.x, depth - 1, slack=slack)
        return clamp(low), clamp(high)
    if kind(node) in PICKING | MAX_POOLS:
        return bounds(first_input(node), depth - 1, slack=slack)
    if kind(node) == "Concat" and len(node.inputs) <= 8:
        parts = [bounds(part, depth // 2, slack=slack) for part in given_inputs(node)]
        return min(low for low, _ in parts), max(high for _, high in parts)
    if kind(node) in ("AveragePool", "GlobalAveragePool"):
        low, _ = bounds(first_input(node), depth - 1, slack=slack)
        return (0, math.inf) if low >= 0 else _UNBOUNDED
    if kind(node) == "Abs" and value.dtype is not None and value.dtype.is_floating_point():
        return 0, math.inf
    low, high = _RANGES.get(kind(node), _UNBOUNDED)
    return (low - slack, high + slack) if kind(node) in _APPROXIMATED else (low, high)
