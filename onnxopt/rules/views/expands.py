from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.graph.nodes import fill_of, first_input, given_inputs, kind
from onnxopt.graph.ops import BROADCASTING
from onnxopt.graph.shapes.formulas import broadcast_dims
from onnxopt.graph.values import dims, elements
from onnxopt.rewrite import Builder, Outcome, const, op, rule


@rule(op(BROADCASTING - {"PRelu"} | {"Expand"}, name="node"))
def implicit_broadcast(g: Builder, node: Node) -> Outcome:
    """f(Expand(x), y) = f(x, y), where f broadcasts x to the same dims anyway.

    A ConstantOfShape is the Expand of a scalar.
    """
    inputs, wanted = given_inputs(node), dims(node.outputs[0])
    # Before opset 8, the ops with any number of inputs do not broadcast.
    if wanted is None or g.opset < 8:
        return None
    for index, value in enumerate(inputs[:1] if kind(node) == "Expand" else inputs):
        if (small := _unexpanded(g, value)) is None:
            continue
        shorter = [*inputs[:index], small, *inputs[index + 1 :]]
        shapes = [dims(small), elements(inputs[1])] if kind(node) == "Expand" else map(dims, shorter)
        if broadcast_dims(shapes) == list(wanted):
            return g.replace(g.op(kind(node), *shorter, like=node))
    return None


def _unexpanded(g: Builder, value: Value) -> Value | None:
    node = value.producer()
    if node is None or kind(node) not in ("Expand", "ConstantOfShape"):
        return None
    return first_input(node) if kind(node) == "Expand" else g.constant(fill_of(node))


@rule(op("Expand", op("Expand", "x", const("first")), const("second")))
def merge_expands(g: Builder, x: Value, first: Value, second: Value) -> Outcome:
    """Expand(Expand(x, a), b) = Expand(x, a broadcast against b)"""
    target = broadcast_dims([elements(first), elements(second)])
    return None if target is None else g.replace(g.op("Expand", x, shape=target))
