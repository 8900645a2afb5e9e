"""Regrouping linear layers."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import narrowed
from onnxopt.analysis.emptiness import leaves_pixels
from onnxopt.analysis.padding import counts_zeros
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import readers
from onnxopt.graph.window import window
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import as_convolution
from onnxopt.rules.conv.slices import is_as_fast_in_parts


@rule(op("Conv", "x", name="node"), stage=Stage.CHOICE)
def merge_sibling_convs(g: Builder, node: Node, x: Value) -> Outcome:
    """Conv(x, a) and Conv(x, b) = Split(Conv(x, [a; b])), where they have the same window."""
    first = as_convolution(node)
    found = (as_convolution(r) for r in readers(x) if kind(r) == "Conv" and r.graph is node.graph)
    siblings = [conv for conv in found if conv and first and conv.x is x and conv.window == first.window]
    if len(siblings) < 2 or siblings[0].layer.node is not node:
        return None
    counts = [conv.layer.out_channels for conv in siblings]
    if is_as_fast_in_parts(g, siblings[0], counts):
        return None
    weights = np.concatenate([conv.weights() for conv in siblings])
    bias = np.concatenate([conv.layer.bias() for conv in siblings]).astype(np.float32)
    merged = g.op("Conv", x, weights, bias, like=node)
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
    weights = narrowed(np.tensordot(b, a.astype(np.float64), 1), first.x)
    bias = narrowed(b @ first.layer.bias() + second.layer.bias(), first.x)
    if weights is None or bias is None:
        return None
    return g.replace(g.op("Conv", first.x, weights, bias, like=inner))


@rule(op({"AveragePool", "GlobalAveragePool"}, op("Conv", name="node"), name="pool"), stage=Stage.RUNTIME)
@reorders()
def average_before_conv(g: Builder, node: Node, pool: Node) -> Outcome:
    """AveragePool(Conv(x)) = Conv(AveragePool(x)), for a 1x1 Conv and a pool that shrinks the image."""
    conv = as_convolution(node)
    if conv is None or not conv.is_pointwise or conv.layer.out_channels < g.target.channel_block:
        return None
    if kind(pool) == "AveragePool":
        geometry = window(pool)
        if geometry is None or max(geometry.strides) == 1 or max(geometry.dilations) > 1:
            return None
        if not leaves_pixels(pool):  # The Conv would reject an empty image.
            return None
        # Zeros that count would thin the bias out.
        if counts_zeros(pool, geometry) and conv.layer.bias().any():
            return None
    return g.replace(g.op("Conv", g.op(kind(pool), conv.x, like=pool), *node.inputs[1:], like=node))
