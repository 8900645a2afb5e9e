from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import as_biased
from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.values import FLOAT, name_of, only_reader, rank, readers, size, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, const, op, rule
from onnxopt.rules.attention.heads import BY_HEAD_TRANSPOSED, projection
from onnxopt.rules.attention.padding import is_wide, may_be_padded
from onnxopt.rules.attention.structure import attention_at

_IS_MERGED_BY_CHOICE = Mark[bool]("is merged by choice")
# One Split is not worth holding a copy of more weights than this.
_LARGEST_WEIGHT = 2**22
# A product with fewer columns than this wastes much of the kernel's width.
_LEAST_COLUMNS = 64


@rule(op("Split", "x", name="split"), stage=Stage.RESTRUCTURE)
def separate_projections(g: Builder, split: Node, x: Value) -> Outcome:
    """Split(x · [A B C] + b) = x·A + b₁, x·B + b₂, x·C + b₃, as for queries, keys and values, or a gated MLP.

    The Split's copy goes, and the rules for attention can spare the padding's keys and values.
    """
    biased, count = as_biased(x), rank(x)
    layer = as_layer((biased.x if biased else x).producer())
    if not g.target.runs(Stage.RUNTIME) or _IS_MERGED_BY_CHOICE.get(split) or not count:
        return None
    if layer is None or kind(layer.node) != "MatMul" or operand(split, "axis") % count != count - 1:
        return None
    widths = [static_dim(part, -1) or 0 for part in split.outputs]
    if not is_wide(layer) or sum(widths) != layer.out_channels:
        return None
    is_cheap = min(widths) >= _LEAST_COLUMNS and (size(layer.weight) or 0) <= _LARGEST_WEIGHT
    # A quantized layer has a fixed cost that the Split does not outweigh.
    if not (is_cheap and g.options.precision_spec.is_exact) and not _makes_padded_keys(g, split):
        return None
    edges = np.cumsum(widths[:-1])
    parts = [g.op("MatMul", layer.x, w) for w in np.split(layer.matrix(), edges, 1)]
    if biased is not None:
        parts = [g.op("Add", part, b) for part, b in zip(parts, np.split(biased.bias, edges), strict=True)]
    g.consume(layer.node)
    return g.replace(*parts)


def _makes_padded_keys(g: Builder, split: Node) -> bool:
    if _makes_padded_keys not in g.memo:
        found = filter(None, (attention_at(node) for node in g.graph if kind(node) == "Softmax"))
        padded = (each.scores for each in found if may_be_padded(g, each.scores.masks))
        g.memo[_makes_padded_keys] = {projection(scores.keys, BY_HEAD_TRANSPOSED) for scores in padded}
    return not g.memo[_makes_padded_keys].isdisjoint(split.outputs)


@rule(op({"MatMul", "Gemm"}, "x", const("w"), name="first"), stage=Stage.CHOICE)
def merge_sibling_matmuls(g: Builder, first: Node, x: Value, w: Value) -> Outcome:
    """x·A, x·B, x·C = Split(x · [A B C]), as for the queries, keys and values of one sequence."""
    if x.dtype != FLOAT or not (count := rank(x)) or _mergeable(first, x) is None:
        return None
    same = (node for node in readers(x) if kind(node) == kind(first) and node.graph is first.graph)
    layers = [layer for node in same if (layer := _mergeable(node, x))]
    # One proposal stands for them all.
    if len(layers) < 2 or first is not min((layer.node for layer in layers), key=name_of):
        return None
    matrices = [layer.matrix() for layer in layers]
    biases = (
        [np.concatenate([layer.bias() for layer in layers], dtype=np.float32)]
        if kind(first) == "Gemm"
        else []
    )
    whole = g.op(kind(first), x, np.concatenate(matrices, axis=1), *biases)
    widths = [layer.out_channels for layer in layers]
    split = g.node("Split", whole, outputs=len(layers), axis=count - 1, split=widths)
    _IS_MERGED_BY_CHOICE.set(split, True)
    g.consume(*(layer.node for layer in layers))
    return g.replace_values(
        {layer.node.outputs[0]: part for layer, part in zip(layers, split.outputs, strict=True)}
    )


def _mergeable(node: Node, x: Value) -> Layer | None:
    layer = as_layer(node)
    if layer is None or layer.x is not x or only_reader(layer.weight) is not node:
        return None
    return layer if not operand(node, "transA") and layer.bias().shape == (layer.out_channels,) else None
