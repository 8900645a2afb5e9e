"""Tensors that are stacked only to be added up again, as where a network weighs several branches."""

from __future__ import annotations

import functools

from onnx_ir import Node, Value

from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import DYNAMIC, first_input, given_inputs, kind, operand
from onnxopt.graph.values import dims, is_float, only_reader, rank, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule

_MOST_PARTS = 4


@rule(op("ReduceSum", "x", name="node"), stage=Stage.RUNTIME)
@reorders()
def sum_of_stack(g: Builder, node: Node, x: Value) -> Outcome:
    """ReduceSum(Stack(a, b) · w) = a·w₀ + b·w₁ along the stack's axis, with or without the weights w."""
    axes, count = operand(node, "axes", []), rank(x)
    if axes is DYNAMIC or len(axes) != 1 or not count or operand(node, "keepdims") or not is_float(x):
        return None
    axis = axes[0] % count
    if (terms := _stacked(x, axis) or _weighted(g, x, axis)) is None:
        return None
    return g.replace(functools.reduce(lambda total, term: g.op("Add", total, term), terms))


def _stacked(stack: Value, axis: int) -> list[Value] | None:
    """The few tensors that the value stacks along a new axis."""
    concat, count = stack.producer(), rank(stack)
    if concat is None or kind(concat) != "Concat" or not count or operand(concat, "axis") % count != axis:
        return None
    sources = [part.producer() for part in given_inputs(concat)]
    new_axis = ([axis], [axis - count])
    parts = [
        first_input(n) for n in sources if n and kind(n) == "Unsqueeze" and operand(n, "axes") in new_axis
    ]
    return parts if 1 < len(parts) == len(sources) <= _MOST_PARTS else None


def _weighted(g: Builder, product: Value, axis: int) -> list[Value] | None:
    """The terms of a stack's product with a weight for each of its tensors."""
    mul = product.producer()
    if mul is None or kind(mul) != "Mul" or only_reader(product) is None:
        return None
    for stack, weights in (factors := given_inputs(mul), factors[::-1]):
        parts, shape = _stacked(stack, axis), dims(weights)
        if parts is None or shape is None or rank(stack) != rank(product):
            continue
        own_axis = axis - (rank(stack) or 0) + len(shape)
        if own_axis >= 0 and static_dim(weights, own_axis) == len(parts):
            g.consume(mul)
            return [
                g.op("Mul", part, g.op("Gather", weights, at, axis=own_axis)) for at, part in enumerate(parts)
            ]
    return None
