"""Regrouping linear layers."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.values import constant, dims, rank, readers, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, const, op, rule
from onnxopt.rules.conv.common import Convolution, as_convolution, size_of
from onnxopt.rules.layer import as_layer


@rule(op("Conv", "x", name="node"), stage=Stage.CHOICE)
def merge_sibling_convs(g: Builder, node: Node, x: Value) -> Outcome:
    """Conv(x, a) and Conv(x, b) = Split(Conv(x, [a; b])), where they have the same window."""
    first = as_convolution(node)
    found = (as_convolution(r) for r in readers(x) if kind(r) == "Conv" and r.graph is node.graph)
    siblings = [conv for conv in found if conv and first and conv.x is x and conv.window == first.window]
    if len(siblings) < 2 or siblings[0].layer.node is not node:
        return None
    weights = np.concatenate([conv.weights() for conv in siblings])
    bias = np.concatenate([conv.layer.bias() for conv in siblings]).astype(np.float32)
    merged = g.op("Conv", x, weights, bias, like=node)
    counts = [conv.layer.out_channels for conv in siblings]
    parts = g.node("Split", merged, outputs=len(counts), axis=1, split=counts).outputs
    g.consume(*(conv.layer.node for conv in siblings))
    return g.replace_values(
        {conv.layer.node.outputs[0]: part for conv, part in zip(siblings, parts, strict=True)}
    )


@rule(op("Conv", op("Conv", name="inner"), name="outer"), stage=Stage.CHOICE)
def compose_convs(g: Builder, inner: Node, outer: Node) -> Outcome:
    """Conv(Conv(x, a), b) = Conv(x, b·a), where b is 1x1 and the product is less work than the two."""
    first, second = as_convolution(inner), as_convolution(outer)
    if first is None or second is None or not _is_pointwise(second):
        return None
    a, b = first.weights(), second.layer.weights()[0, :, :, 0]
    if len(b) * a[0].size > a.size + b.size:
        return None
    weights = np.tensordot(b, a.astype(np.float64), 1).astype(np.float32)
    bias = (b @ first.layer.bias() + second.layer.bias()).astype(np.float32)
    return g.replace(g.op("Conv", first.x, weights, bias, like=inner))


@rule(op("Conv", op("Mul", "x", "gate"), name="node"), stage=Stage.CHOICE)
def gate_into_weights(g: Builder, node: Node, x: Value, gate: Value) -> Outcome:
    """W·(g ⊙ x) = (W ⊙ g)·x, for a 1x1 Conv after the Mul of a squeeze-and-excite block."""
    conv = as_convolution(node)
    if conv is None or not _is_pointwise(conv) or rank(x) != conv.axes + 2:
        return None
    inputs, outputs = conv.layer.in_channels, conv.layer.out_channels
    if (
        (dims(gate) or ())[1:] != (inputs, *[1] * conv.axes)
        or static_dim(x, 1) != inputs
        or dims(x) == dims(gate)
    ):
        return None
    weights = g.op("Mul", conv.weights().reshape(outputs, inputs), g.op("Reshape", gate, [0, 1, inputs]))
    size = size_of(g, x, range(2, conv.axes + 2))
    pixels = g.op("Reshape", x, g.op("Concat", [0, 0], g.op("ReduceProd", size), axis=0))
    result = g.op("MatMul", weights, pixels)
    if (bias := conv.bias()) is not None:
        result = g.op("Add", result, bias[:, None])
    return g.replace(g.op("Reshape", result, g.op("Concat", [0, 0], size, axis=0)))


def _is_pointwise(conv: Convolution) -> bool:
    return {*conv.window.kernel, *conv.window.strides} == {1} and not any(conv.window.pads)


@rule(op("MatMul", op("Cast", op("Equal", "ids", const("classes"))), name="node"), stage=Stage.CHOICE)
def comparison_as_lookup(g: Builder, node: Node, ids: Value, classes: Value) -> Outcome:
    """Cast(ids = [0, 1, ..., n − 1])·W = Gather(W, ids), with zeros for an id that is out of range."""
    layer, numbers = as_layer(node), constant(classes)
    if (
        layer is None
        or numbers is None
        or numbers.dtype not in (np.int32, np.int64)
        or static_dim(ids, -1) != 1
    ):
        return None
    counts = numbers.ndim <= (rank(ids) or 0) and np.array_equal(
        numbers, np.arange(layer.in_channels).reshape(*[1] * (numbers.ndim - 1), -1)
    )
    return _lookup(g, node, g.op("Squeeze", ids, axes=[(rank(ids) or 0) - 1]), lowest=0) if counts else None


@rule(op("MatMul", op("OneHot", "ids", name="hot"), name="node"), stage=Stage.CHOICE)
def one_hot_as_lookup(g: Builder, node: Node, hot: Node, ids: Value) -> Outcome:
    """OneHot(ids)·W = Gather(W, ids), with zeros for an id that is out of range."""
    layer = as_layer(node)
    if (
        layer is None
        or g.opset < 11
        or str(ids.dtype) not in ("INT32", "INT64")
        or operand(hot, "values") != [0, 1]
    ):
        return None
    return (
        _lookup(g, node, ids, lowest=-layer.in_channels) if operand(hot, "axis") in (-1, rank(ids)) else None
    )


def _lookup(g: Builder, matmul: Node, ids: Value, lowest: int) -> Outcome:
    """Ids from `lowest` count from the end, as Gather's do. The others are sent to an added row of zeros."""
    table = constant(matmul.inputs[1])
    assert table is not None
    count = len(table)
    valid = g.op("And", g.op("Greater", ids, lowest - 1), g.op("Less", ids, count))
    if lowest < 0:
        ids = g.op("Where", g.op("Less", ids, 0), g.op("Add", ids, count), ids)
    return g.replace(g.op("Gather", np.pad(table, [(0, 1), (0, 0)]), g.op("Where", valid, ids, count)))
