"""A one-hot code times a matrix, which some exporters write for an embedding."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.layer import as_layer
from onnxopt.graph.nodes import operand
from onnxopt.graph.values import constant, rank, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, const, op, rule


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
    """The patch that replaces the MatMul by a Gather of its weights' rows.

    Negative ids from `lowest` on count from the end. Ids out of range are sent to an added row of zeros.
    """
    table = constant(matmul.inputs[1])
    assert table is not None
    count = len(table)
    valid = g.op("And", g.op("Greater", ids, lowest - 1), g.op("Less", ids, count))
    if lowest < 0:
        ids = g.op("Where", g.op("Less", ids, 0), g.op("Add", ids, count), ids)
    return g.replace(g.op("Gather", np.pad(table, [(0, 1), (0, 0)]), g.op("Where", valid, ids, count)))
