from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.analysis.affine import as_biased
from onnxopt.analysis.layer import as_layer
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import FLOAT, Array, rank, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rules.attention.heads import (
    BY_HEAD,
    BY_HEAD_TRANSPOSED,
    between,
    projection,
)

# With fewer tokens or narrower heads, too little is saved to pay for the extra nodes.
_FEWEST_TOKENS = 8
_LEAST_DEPTH = 8


@rule(op("MatMul", "row", op("Transpose", name="turn"), name="product"), stage=Stage.RUNTIME)
@reorders()
def project_the_single_query(g: Builder, product: Node, row: Value, turn: Node) -> Outcome:
    """q · (x·W)ᵀ = (q·Wᵀ) · xᵀ and p · (x·W) = (p·x) · W, head by head, where there is one query.

    The keys and the values of the other tokens are then never computed. A classifier's last layer is such a
    place, once its Gather has been hoisted.
    """
    if rank(row) != 4 or static_dim(row, 2) != 1 or row.dtype != FLOAT:
        return None
    keys = projection(turn.outputs[0], BY_HEAD_TRANSPOSED)
    if (projected := keys or projection(turn.outputs[0], BY_HEAD)) is None:
        return None
    biased = as_biased(projected)
    unbiased = biased.x if biased else projected
    layer, heads = as_layer(unbiased.producer()), static_dim(turn.outputs[0], 1)
    if layer is None or kind(layer.node) != "MatMul" or not heads or static_dim(row, 1) != heads:
        return None
    depth = layer.out_channels // heads
    if depth < _LEAST_DEPTH or (static_dim(layer.x, 1) or _FEWEST_TOKENS) < _FEWEST_TOKENS:
        return Declined("there are too few tokens, or the heads are too narrow, for that to pay")
    g.consume(layer.node, *between(projected, turn.outputs[0]))
    weights = layer.matrix().reshape(-1, heads, depth)
    offsets = None if biased is None else biased.bias.reshape(heads, 1, depth)
    rows = g.op("Squeeze", row, axes=[2])
    if keys is not None:
        wide = _by_head(g, rows, weights.transpose(1, 2, 0))
        result = g.op("MatMul", wide, g.op("Transpose", layer.x, perm=(0, 2, 1)))
        shift = None if offsets is None else g.op("MatMul", row, offsets.swapaxes(1, 2))
    else:
        result = _by_head(g, g.op("MatMul", rows, layer.x), weights.swapaxes(0, 1))
        shift = None if offsets is None else g.op("Mul", g.op("ReduceSum", row, axes=[3]), offsets)
    result = g.op("Unsqueeze", result, axes=[2])
    return g.replace(result if shift is None else g.op("Add", result, shift))


def _by_head(g: Builder, rows: Value, weights: Array) -> Value:
    """The product [batch, head, m] · [head, m, n], as one MatMul for each head whatever the batch."""
    return g.op("Transpose", g.op("MatMul", g.op("Transpose", rows, perm=(1, 0, 2)), weights), perm=(1, 0, 2))
