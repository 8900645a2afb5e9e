"""Turning a model that arrives in fp16 into fp32, which is what the int8 kernels read and write."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType, Graph, Node, Value

from onnxopt.analysis.work import is_heavy
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand, subgraphs
from onnxopt.graph.ops import is_foreign
from onnxopt.graph.values import FLOAT, constant, is_constant, is_pinned, is_tensor, readers
from onnxopt.rewrite import ANY_OP, WHOLE_GRAPH, Builder, Outcome, Stage, op, rule

_HALF = DataType.FLOAT16


def has_half_layers(model: Model) -> bool:
    return any(is_heavy(node) and _is_half(node.inputs[0]) for node in model.nodes())


@rule(WHOLE_GRAPH, stage=Stage.CONVERT)
def widen_weights(g: Builder, graph: Graph) -> Outcome:
    """w = Cast(float(w), to=fp16), in the graph that holds w, so that branches go on sharing it."""
    weights = (v for v in graph.initializers.values() if _is_half(v) and is_constant(v) and not is_pinned(v))
    casts = {
        old: g.op("Cast", np.asarray(constant(old), np.float32), to=_HALF) for old in weights if readers(old)
    }
    return g.replace_values(casts, note=f"{len(casts):,} weights") if casts else None


@rule(op(ANY_OP, name="node"), stage=Stage.CONVERT)
def widen(g: Builder, node: Node) -> Outcome:
    """f(x) ≈ Cast(f(float(x)), to=fp16). Between two such nodes the Casts go, as they do on an x86 CPU."""
    if not any(map(_is_half, node.inputs)) or subgraphs(node) or is_foreign(node) or kind(node) == "BitCast":
        return None
    if kind(node) == "Cast":
        if (source := _narrowed_from(first_input(node))) is None:
            return None
        return g.replace(source if operand(node, "to") == FLOAT else g.op("Cast", source, like=node))
    if not all(is_tensor(value) for value in (*given_inputs(node), *node.outputs) if value.name):
        return None
    wide = g.node(kind(node), *(_widened(g, value) for value in node.inputs), like=node)
    results = {old: new for old, new in zip(node.outputs, wide.outputs, strict=True) if old.name}
    if any(new.dtype != (FLOAT if _is_half(old) else old.dtype) for old, new in results.items()):
        return None
    g.consume(node)
    return g.replace_values(
        {old: g.op("Cast", new, to=_HALF) if _is_half(old) else new for old, new in results.items()}
    )


def _is_half(value: Value | None) -> bool:
    return value is not None and is_tensor(value) and value.dtype == _HALF


def _narrowed_from(value: Value) -> Value | None:
    """The fp32 value that a Cast made this one from, if there is one."""
    cast = value.producer()
    if cast is None or kind(cast) != "Cast" or first_input(cast).dtype != FLOAT:
        return None
    return first_input(cast)


def _widened(g: Builder, value: Value | None) -> Value | None:
    if value is None or not _is_half(value):
        return value
    return _narrowed_from(value) or g.op("Cast", value, to=FLOAT)
