"""The runtime's layer norms, with and without a residual or embeddings before them."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType, Node, Value

from onnxopt.analysis.normalizing import layer_norm, replace_layer_norm
from onnxopt.analysis.sizes import known_dims, size_of
from onnxopt.graph.nodes import first_input, input_at, operand
from onnxopt.graph.shapes.microsoft import RUNTIME_NORMS
from onnxopt.graph.values import static_dim
from onnxopt.rewrite import Builder, Declined, Outcome
from onnxopt.rules.standard.common import expands, needs_output, plus

# The default of the com.microsoft ops.
_EPSILON = 1e-12


@expands(*RUNTIME_NORMS)
def expand_layer_norm(g: Builder, node: Node) -> Outcome:
    """SimplifiedLayerNormalization(x, γ) = γ · x / √(mean(x²) + ε)

    LayerNormalization is written out too below opset 17, where only ONNX Runtime knows it.
    """
    return replace_layer_norm(g, node)


@expands("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def expand_skip_norm(g: Builder, node: Node) -> Outcome:
    """SkipLayerNormalization(x, skip, γ, β, b) = norm(x + skip + b, γ, β), and likewise for an RMS norm."""
    if needs_output(node, 1) or needs_output(node, 2):
        return Declined("its mean or its inverse deviation is read, which the runtime defines for training")
    if static_dim(node.inputs[0], -3) == 1 and known_dims(node.inputs[1])[:-2] not in ((), (1,)):
        return Declined("its skip input may have a larger batch, of which the kernel reads one row")
    is_centred = node.op_type == "SkipLayerNormalization"
    shift, bias = (input_at(node, 3), input_at(node, 4)) if is_centred else (None, input_at(node, 3))
    total = plus(g, plus(g, first_input(node), node.inputs[1]), bias)
    result = _over_last_axis(g, node, total, node.inputs[2], shift, is_centred=is_centred)
    return g.replace(result, None, None, total if needs_output(node, 3) else None)


@expands("com.microsoft.EmbedLayerNormalization")
def expand_embed_norm(g: Builder, node: Node) -> Outcome:
    """EmbedLayerNormalization(ids, ...) = norm(words[ids] + positions[0:length] + segments[segment ids])"""
    ids = first_input(node)
    segment_ids, words, positions, segments, scale, shift, mask, position_ids = (
        input_at(node, index) for index in range(1, 9)
    )
    if position_ids is None:
        placed = g.op("Slice", positions, [0], size_of(g, ids, [1]))
    else:
        placed = g.op("Gather", positions, position_ids)
    total = g.op("Add", g.op("Gather", words, ids), placed)
    if segment_ids is not None and segments is not None:
        total = g.op("Add", total, g.op("Gather", segments, segment_ids))
    return g.replace(
        _over_last_axis(g, node, total, scale, shift, is_centred=True),
        _lengths(g, ids, mask) if needs_output(node, 1) else None,
        total if needs_output(node, 2) else None,
    )


def _lengths(g: Builder, ids: Value, mask: Value | None) -> Value:
    """The number of ones in each row of the mask, or zeros if there is no mask."""
    if mask is None:
        return g.op("Expand", np.zeros(1, np.int32), size_of(g, ids, [0]))
    return g.op("ReduceSum", g.op("Cast", g.op("Equal", mask, 1), to=DataType.INT32), axes=[1], keepdims=0)


def _over_last_axis(
    g: Builder, node: Node, x: Value, scale: Value | None, shift: Value | None, *, is_centred: bool
) -> Value:
    assert scale is not None
    epsilon = operand(node, "epsilon", _EPSILON)
    if g.has(op_type := "LayerNormalization" if is_centred else "RMSNormalization"):
        return g.op(op_type, x, scale, shift, epsilon=epsilon)
    return layer_norm(g, x, scale, shift, [-1], epsilon, is_centred=is_centred).result
