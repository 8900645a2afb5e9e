"""Hard-sigmoid and hard-swish, found however their arithmetic is grouped."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import Affine, as_affine, chain_to
from onnxopt.analysis.clamp import as_clamp
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.values import FLOAT, is_constant, only_reader
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule

# A higher bound stands for none, as an old Clip's default does, and dividing by it would underflow.
_HIGHEST = 2.0**16
_SLOWER_ELSEWHERE = Declined(
    "OpenVINO runs x · HardSigmoid(x) at half the speed of this form. With --opset 14 it becomes HardSwish"
)


@rule(op({"Mul", "Div"}, name="node"), op("Clip", name="node"))
@reorders()
def hard_sigmoid(g: Builder, node: Node) -> Outcome:
    """Clip(a·x + b, 0, h) / h = HardSigmoid(x, alpha=a/h, beta=b/h)"""
    if kind(node) == "Clip" and not _scalar_chain_to(first_input(node)).nodes:
        return None
    clamped, factor = _unscaled(g, node.outputs[0])
    gate = _gate(g, clamped)
    if gate is None or np.float32(factor * gate[1]) != 1:
        return None
    x, reader = _gated(clamped), only_reader(node.outputs[0])
    is_swish = reader is not None and kind(reader) == "Mul" and x in reader.inputs
    return _SLOWER_ELSEWHERE if is_swish and not _fuses_swish(g) else g.replace(gate[0])


@rule(op({"Mul", "Div"}, name="node"))
@reorders()
def hard_swish(g: Builder, node: Node) -> Outcome:
    """x · Clip(x + 3, 0, 6) / 6 = x · HardSigmoid(x), in any grouping and with any bounds.

    This form needs no newer opset, and ONNX Runtime runs it inside the Conv before it. For the portable
    target it is only a step towards HardSwish, and so needs opset 14.
    """
    product, outer = _unscaled(g, node.outputs[0])
    mul = product.producer()
    if mul is None or kind(mul) != "Mul" or any(map(is_constant, mul.inputs)):
        return None
    left, right = given_inputs(mul)
    for other, clamped in ((left, right), (right, left)):
        if (gate := _gate(g, clamped)) is not None:
            x, inner = _unscaled(g, other) if only_reader(other) else (other, 1.0)
            if outer * inner == 1:
                return None
            if not _fuses_swish(g):
                return _SLOWER_ELSEWHERE
            g.consume(mul)
            rest = Affine(g.op("Mul", x, gate[0]), np.array(outer * inner * gate[1])).build(g)
            return None if rest is None else g.replace(rest)
    return None


def _fuses_swish(g: Builder) -> bool:
    """Whether the target runs x · HardSigmoid(x) as one step."""
    return g.target.runs(Stage.RUNTIME) or g.has("HardSwish")


def _gated(clamped: Value) -> Value | None:
    """The x in Clip(a·x + b)."""
    clamp = as_clamp(clamped.producer())
    return None if clamp is None else _scalar_chain_to(clamp.x).x


def _unscaled(g: Builder, value: Value) -> tuple[Value, float]:
    """x and k such that value = k·x."""
    affine = as_affine(value.producer())
    if affine is None or affine.shifts or affine.scale.size > 1:
        return value, 1.0
    g.consume(*affine.nodes)
    return affine.x, affine.scale.item()


def _gate(g: Builder, value: Value) -> tuple[Value, float] | None:
    """A new HardSigmoid and h such that value = h·HardSigmoid."""
    node = value.producer()
    clamp = as_clamp(node)
    if node is None or clamp is None or value.dtype != FLOAT or clamp.low != 0:
        return None
    if not 1 / _HIGHEST <= clamp.high <= _HIGHEST:
        return None
    chain = _scalar_chain_to(clamp.x)
    g.consume(*chain.nodes, node)
    alpha, beta = chain.scale.item() / clamp.high, chain.shift.item() / clamp.high
    return g.op("HardSigmoid", chain.x, alpha=alpha, beta=beta), clamp.high


def _scalar_chain_to(value: Value) -> Affine:
    chain = chain_to(value)
    return chain if only_reader(value) and chain.scale.size == chain.shift.size == 1 else Affine(value)
