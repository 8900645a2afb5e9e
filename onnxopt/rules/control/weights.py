from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.graph.nodes import kind
from onnxopt.graph.ops import CONVOLUTIONS
from onnxopt.graph.values import dims, is_constant, size
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule


@rule(op(CONVOLUTIONS, name="conv"), stage=Stage.FINISH)
def local_weights(g: Builder, conv: Node) -> Outcome:
    """Conv(x, W) = Conv(x, Reshape(W)), in a subgraph whose W is stored outside it.

    ONNX Runtime gives its blocked layout only to a Conv whose weights belong to the Conv's own graph. It
    folds the Reshape at load, which makes them so, while the file still holds them once.
    """

    def is_outer(value: Value | None) -> bool:
        return value is not None and is_constant(value) and value.graph is not g.graph and bool(size(value))

    x, *weights = conv.inputs
    if not any(map(is_outer, weights)):
        return None
    local = (
        g.op("Reshape", w, shape=[int(dim) for dim in dims(w) or ()]) if is_outer(w) else w for w in weights
    )
    return g.replace(g.op(kind(conv), x, *local, like=conv))
