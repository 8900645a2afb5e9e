"""Broadcasts whose last axis has one element. ONNX Runtime then pays the cost of a row for each number."""

from __future__ import annotations

import itertools

from onnx_ir import Node, Value

from onnxopt.analysis.activations import is_part_of_activation
from onnxopt.analysis.blocked import comes_from_conv
from onnxopt.analysis.sizes import known_dims, usual_size
from onnxopt.graph.nodes import given_inputs, kind
from onnxopt.graph.values import FLOAT, Array, constant, rank, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule

# Fewer numbers take less time than calling the other kernels does.
_LEAST_SIZE = 768
_MOST_COPIES = 4


@rule(op({"Add", "Div", "Max", "Min", "Mul", "Sub"}, name="node"), stage=Stage.FINISH)
def broadcast_without_last_axis(g: Builder, node: Node) -> Outcome:
    """a + b = Unsqueeze(Squeeze(a) + Squeeze(b)), for a broadcast whose last axes have a size of 1."""
    result, operands = node.outputs[0], given_inputs(node)
    shape = known_dims(result)
    ones = sum(1 for _ in itertools.takewhile(lambda dim: dim == 1, reversed(shape)))
    if result.dtype != FLOAT or not ones or usual_size(shape[1:]) < _LEAST_SIZE:
        return None
    if any(rank(value) is None for value in operands) or all(known_dims(v) == shape for v in operands):
        return None
    # The runtime fuses those into a norm, an activation or a Conv, but only as they are.
    is_fused = any(kind(value.producer()) == "ReduceMean" or comes_from_conv(value) for value in operands)
    if is_fused or is_part_of_activation(node):
        return None
    squeezed = g.op(kind(node), *(_squeezed(g, value, ones) for value in operands), like=node)
    return g.replace(g.op("Unsqueeze", squeezed, axes=range(len(shape) - ones, len(shape))))


def _squeezed(g: Builder, value: Value, ones: int) -> Value | Array:
    count = rank(value) or 0
    axes = tuple(range(max(count - ones, 0), count))
    if not axes:
        return value
    array = constant(value)
    return g.op("Squeeze", value, axes=axes) if array is None else array.squeeze(axes)


@rule(op("Expand", "x", name="node"), stage=Stage.FINISH)
def repeat_by_concat(g: Builder, node: Node, x: Value) -> Outcome:
    """Expand(x, [..., 2]) = Concat(x, x), along a last axis of size 1, as for repeat_interleave."""
    source, result = known_dims(x), known_dims(node.outputs[0])
    copies = static_dim(node.outputs[0], -1) or 0
    if source != (*result[:-1], 1) or not 1 < copies <= _MOST_COPIES or usual_size(source) < _LEAST_SIZE:
        return None
    return g.replace(g.op("Concat", *[x] * copies, axis=len(source) - 1))
