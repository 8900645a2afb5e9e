from __future__ import annotations

from typing import TypeAlias

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import Affine, as_scaling, narrowed
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import given_inputs, kind, operand
from onnxopt.graph.ops import PICKING
from onnxopt.graph.values import (
    SMALL,
    Array,
    constant,
    is_constant,
    is_pinned,
    only_reader,
    rank,
    readers,
    size,
    static_dim,
)
from onnxopt.rewrite import Builder, Outcome, op, rule

# The way by which a factor gets from a value up into weights: for each node, producers first, the places
# of the inputs that must be scaled for its result to be.
Route: TypeAlias = dict[Node, range]

# f(s·x) = s·f(x), in the first input.
_LINEAR = PICKING | {"Neg"}
_DEEPEST = 11
# One Mul is not worth holding a copy of more elements than this.
_LARGEST_WEIGHT = 2**24


@rule(op({"Mul", "Div"}, name="node"))
@reorders()
def scale_into_weights(g: Builder, node: Node) -> Outcome:
    """s · f(W·x + b) = f((s·W)·x + s·b), where f reshapes, transposes, splits, rotates or multiplies.

    That takes the 1/√d of attention into the weights of its queries.
    """
    scaling = as_scaling(node)
    if scaling is None or (rank(scaling.x) or 0) < 2:  # A vector may hold sizes, which must stay exact.
        return None
    reader = only_reader(node.outputs[0])
    if kind(reader) == "MatMul" and reader and all(as_scaling(v.producer()) for v in given_inputs(reader)):
        return None  # The two are merged first, so that only one matrix is rewritten.
    if (absorbed := _absorbed(g, scaling.x, scaling.scale)) is None:
        return None
    result, bystanders = absorbed
    g.consume(node)
    return g.replace_values({node.outputs[0]: result, **bystanders})


@rule(op("MatMul", "a", "b", name="product"))
@reorders()
def scale_across_matmul(g: Builder, product: Node, a: Value, b: Value) -> Outcome:
    """MatMul(a, s·b) = MatMul(s·a, b), where a has a scale already, or weights that can take it."""
    for own, other in ((b, a), (a, b)):
        scaling, twin = as_scaling(own.producer()), as_scaling(other.producer())
        if scaling is None or a is b or not only_reader(a) is only_reader(b) is product:
            continue
        if twin is None:
            scaled, bystanders = _absorbed(g, other, scaling.scale) or (None, {})
        else:
            scaled, bystanders = Affine(twin.x, twin.scale * scaling.scale.item()).build(g), {}
            g.consume(*twin.nodes)
        if scaled is None or bystanders:  # Among them may be what the other operand comes from.
            return None
        g.consume(*scaling.nodes)
        return g.replace(
            g.op("MatMul", *((scaled, scaling.x) if own is b else (scaling.x, scaled)), like=product)
        )
    return None


def _absorbed(g: Builder, x: Value, factor: Array) -> tuple[Value, dict[Value, Value]] | None:
    """The product factor · x by the ops that made x, and the new other parts of a Split on the way."""
    route = _route(x, {}, _DEEPEST) if only_reader(x) else None
    if not route or (factors := _factors(route, x, factor.item())) is None:
        return None
    made: dict[Value, Value] = {}
    for node, places in route.items():
        inputs: list[Value | Array | None] = list(node.inputs)
        for index in places:
            source = given_inputs(node)[index]
            array = constant(source)
            inputs[index] = made[source] if array is None else narrowed(array * factors[node], x)
            if inputs[index] is None:
                return None
        made.update(zip(node.outputs, g.node(kind(node), *inputs, like=node).outputs, strict=True))
    g.consume(*route)
    scaled = {x, *(node.inputs[index] for node, places in route.items() for index in places)}
    return made[x], {old: new for old, new in made.items() if old not in scaled}


def _route(value: Value, so_far: Route, depth: int) -> Route | None:
    node = value.producer()
    if node is None:
        count = size(value) or 0
        is_own = count <= SMALL or (count <= _LARGEST_WEIGHT and only_reader(value) is not None)
        return so_far if is_constant(value) and is_own else None
    if node in so_far:
        return so_far
    for places in _ways(node) if depth else ():
        route: Route | None = so_far
        for index in places:
            route = None if route is None else _route(given_inputs(node)[index], route, depth - 1)
        if route is not None:
            return {**route, node: places}
    return None


def _ways(node: Node) -> list[range]:
    count = len(given_inputs(node))
    match kind(node):
        case "Add" | "Sub" | "Concat":
            return [range(count)]
        case "Conv" | "ConvTranspose" | "Gemm":
            return [range(1, count)]
        case "MatMul":
            return sorted((range(1), range(1, 2)), key=lambda way: not is_constant(node.inputs[way[0]]))
        case "Mul":
            return [range(index, index + 1) for index in (0, 1) if not is_constant(node.inputs[index])]
    return [range(1)] if kind(node) in _LINEAR else []


def _factors(route: Route, x: Value, factor: float) -> dict[Node, Array] | None:
    """What each node's inputs are scaled by, or None if the rest of the graph would notice."""
    wanted: dict[Value, Array] = {x: np.array(factor, np.float32)}
    found: dict[Node, Array] = {}
    for node, places in reversed(route.items()):
        parts = [wanted.get(value) for value in node.outputs]
        if any(part is not None and part.ndim for part in parts) and not _keeps_columns(node, places):
            return None
        if len(parts) == 1 or all(part is not None for part in parts):
            found[node] = wanted[node.outputs[0]]
        elif (columns := _by_column(node, parts)) is not None:
            found[node] = columns
        else:
            return None
        for source in (given_inputs(node)[index] for index in places):
            if not is_constant(source) and not np.array_equal(
                wanted.setdefault(source, found[node]), found[node]
            ):
                return None
    for value in wanted.keys() - {x}:
        uses = [(reader, i) for reader in readers(value) for i, v in enumerate(reader.inputs) if v is value]
        if is_pinned(value) or any(index not in route.get(reader, ()) for reader, index in uses):
            return None
    return found


def _by_column(split: Node, parts: list[Array | None]) -> Array | None:
    """A factor for each column of a Split's input, where only some of its parts are scaled."""
    count, widths = rank(split.inputs[0]), [static_dim(value, -1) or 0 for value in split.outputs]
    if not count or operand(split, "axis") % count != count - 1 or 0 in widths:
        return None
    return np.repeat(np.array([1 if part is None else part for part in parts], np.float32), widths)


def _keeps_columns(node: Node, places: range) -> bool:
    """Whether the node is a layer or its bias, in which each column can have a factor of its own."""
    width = static_dim(node.outputs[0], -1)
    if kind(node) == "MatMul":
        return 0 not in places and is_constant(node.inputs[1]) and rank(node.inputs[1]) == 2
    return kind(node) == "Add" and all(static_dim(value, -1) == width for value in node.inputs)
