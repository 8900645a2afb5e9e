from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.analysis.work import is_heavy
from onnxopt.graph.nodes import kind, owner, reads
from onnxopt.graph.ops import CONVOLUTIONS
from onnxopt.graph.values import dims, is_constant, rank, size
from onnxopt.rewrite import ANY_OP, Builder, Outcome, Stage, op, rule


@rule(op(ANY_OP, name="layer"), stage=Stage.FINISH)
def local_weights(g: Builder, layer: Node) -> Outcome:
    """Conv(x, W) = Conv(x, Reshape(W)), in a subgraph whose W is stored, or computed at load, outside it.

    ONNX Runtime gives its blocked layout only to a 2-D Conv whose weights belong to its own graph, and it
    packs those of a MatMul or another product only if they are at most one graph further out. It folds the
    Reshape at load, which makes them local, while the file still holds them once.
    """
    if (holder := owner(g.graph)) is None or not is_heavy(layer):
        return None
    may_be_blocked = kind(layer) in CONVOLUTIONS and rank(layer.inputs[1]) == 4
    near = (g.graph,) if may_be_blocked else (g.graph, holder.graph)

    def is_far(value: Value | None) -> bool:
        if value is None or not (size(value) and dims(value)):
            return False
        return all(value.graph is not graph for graph in near) and _is_known_at_load(value)

    x, *weights = layer.inputs
    if not any(map(is_far, weights)):
        return None
    local = (
        g.op("Reshape", w, shape=[int(dim) for dim in dims(w) or ()]) if is_far(w) else w for w in weights
    )
    copy = g.node(kind(layer), x, *local, like=layer)
    for old, new in zip(layer.outputs, copy.outputs, strict=True):
        if not old.name:  # An optional result that is left out stays so.
            new.name = ""
    return g.replace(*(value if value.name is None else None for value in copy.outputs))


def _is_known_at_load(value: Value, depth: int = 8) -> bool:
    if (node := value.producer()) is None or depth == 0:
        return is_constant(value)
    return all(_is_known_at_load(each, depth - 1) for each in reads(node))
