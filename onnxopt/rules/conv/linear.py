"""Regrouping linear layers."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import readers
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import as_convolution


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
@reorders()
def compose_convs(g: Builder, inner: Node, outer: Node) -> Outcome:
    """Conv(Conv(x, a), b) = Conv(x, b·a), where b is 1x1 and the product is less work than the two."""
    first, second = as_convolution(inner), as_convolution(outer)
    if first is None or second is None or not second.is_pointwise:
        return None
    a, b = first.weights(), second.layer.weights()[0, :, :, 0]
    if len(b) * a[0].size > a.size + b.size:
        return None
    weights = np.tensordot(b, a.astype(np.float64), 1).astype(np.float32)
    bias = (b @ first.layer.bias() + second.layer.bias()).astype(np.float32)
    return g.replace(g.op("Conv", first.x, weights, bias, like=inner))
