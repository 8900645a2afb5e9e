from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.values import FLOAT, name_of, only_reader, rank, readers
from onnxopt.rewrite import Builder, Outcome, Stage, const, op, rule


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
    parts = g.node("Split", whole, outputs=len(layers), axis=count - 1, split=widths).outputs
    g.consume(*(layer.node for layer in layers))
    return g.replace_values({layer.node.outputs[0]: part for layer, part in zip(layers, parts, strict=True)})


def _mergeable(node: Node, x: Value) -> Layer | None:
    layer = as_layer(node)
    if layer is None or layer.x is not x or only_reader(layer.weight) is not node:
        return None
    return layer if not operand(node, "transA") and layer.bias().shape == (layer.out_channels,) else None
