"""Following a set of lanes through a graph, Reshapes included, and redoing its nodes on fewer of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from onnx_ir import Node, Value

from onnxopt.analysis.lanes import dims_operand, lanes
from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.sizes import known_dims, shape_tensor
from onnxopt.analysis.subaxis import SubAxis
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.ops import RESHAPES
from onnxopt.graph.values import Dim, Dims, set_dims
from onnxopt.rewrite import Builder

# For each input of a node, where it has the lanes, or None if they all share it.
Sources: TypeAlias = list[SubAxis | None]


def sources(node: Node, sub_axis: SubAxis, output: int = 0) -> Sources | None:
    """As `lanes`, for a sub_axis of an output. An input may still prove to be shorter, and be broadcast."""
    if (axes := lanes(node, sub_axis.axis, output)) is not None:
        return [None if axis is None else replace(sub_axis, axis=axis) for axis in axes]
    if kind(node) not in RESHAPES:
        return None
    source = sub_axis.reshaped(known_dims(node.outputs[0]), known_dims(node.inputs[0]))
    return None if source is None else [source, *[None] * (len(node.inputs) - 1)]


def spans(sub_axis: SubAxis, value: Value | None) -> bool:
    """Whether the value is proven to have all of the sub_axis's lanes."""
    return known_dims(value)[sub_axis.axis : sub_axis.axis + 1] == (sub_axis.length,)


def rebuild(
    g: Builder, node: Node, inputs: Sequence[Value | None], shapes: Sequence[Dims | None]
) -> list[Value]:
    """The node's results on inputs with other numbers of lanes, which gives them these dims."""
    index, shape, given = dims_operand(node), shapes[0] or (), list(inputs)
    # A Squeeze that names no axes would take a single lane for one of its own.
    if kind(node) == "Reshape" or (kind(node) == "Squeeze" and not operand(node, "axes")):
        assert given[0] is not None
        return [reshape(g, given[0], shape, node if kind(node) == "Reshape" else None)]
    if index is not None:
        if kind(node) == "Expand":
            own = (*[1] * len(shape), *known_dims(given[0]))[-len(shape) :]
            shape = tuple(1 if dim == there else dim for dim, there in zip(shape, own, strict=True))
        given[index] = shape_tensor(g, shape, [value for value in given[:index] if value is not None])
    results = list(g.node(kind(node), *given, like=node).outputs)
    for old, new, proven in zip(node.outputs, results, shapes, strict=True):
        new.type = old.type
        set_dims(new, proven)
        if not old.name:
            new.name = ""
    return results


def on_axis(g: Builder, x: Value, sub_axis: SubAxis, count: Dim, act: Callable[[Value, int], Value]) -> Value:
    """Have `act` leave `count` lanes of x. It is given a view in which they have an axis to themselves."""
    shape, axis = known_dims(x), sub_axis.axis
    if sub_axis.is_whole_axis:
        result = act(x, axis)
    else:
        before, after = (*shape[:axis], sub_axis.outer), (sub_axis.inner, *shape[axis + 1 :])
        apart = act(reshape(g, x, (*before, sub_axis.count, *after)), axis + 1)
        set_dims(apart, (*before, count, *after))
        result = reshape(g, apart, sub_axis.within(shape, count))
    set_dims(result, sub_axis.within(shape, count))
    return result
