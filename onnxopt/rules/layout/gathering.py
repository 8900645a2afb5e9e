"""Several copies that only put tokens in another order, as one."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand, perm_of, upstream
from onnxopt.graph.ops import RESHAPING, VIEWS
from onnxopt.graph.shapes.symbols import product, quotient
from onnxopt.graph.slicing import indices, real_cuts
from onnxopt.graph.values import FLOAT, Array, Dim, is_pinned, readers, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule

_MOVES = VIEWS | {"Concat", "Slice", "Split"}
_MOST_NODES = 64
_MOST_TOKENS = 2**20
# A Gather copies token by token, which is slow for narrower ones.
_LEAST_WIDTH = 8


@rule(op(_MOVES - {"Split"}, name="last"), stage=Stage.CHOICE)
def gather_tokens(g: Builder, last: Node) -> Outcome:
    """Slices, Concats and Transposes that move whole tokens within each image = one Gather of the tokens.

    That covers the shifted windows and the merging of patches in a windowed transformer. All dims but the
    batch must be static.
    """
    result = last.outputs[0]
    if not _moves_tokens(last) or _serves_one_move(result):
        return None
    nodes, source = _moves_to(last)
    width = static_dim(source, -1) or 0
    if source is None or width < _LEAST_WIDTH or sum(kind(node) not in RESHAPING for node in nodes) < 2:
        return None
    batch = _dynamic_factor(known_dims(source)[0])
    values = (source, *(value for node in nodes for value in node.outputs))
    shapes = {value: shape for value in values if (shape := _in_tokens(value, batch, width))}
    if len(shapes) < len(values) or (count := math.prod(shapes[source])) > _MOST_TOKENS:
        return None
    # A Reshape to another number of elements still runs on an empty batch.
    views = (node for node in nodes if kind(node) in RESHAPING)
    if any(math.prod(shapes[first_input(node)]) != math.prod(shapes[node.outputs[0]]) for node in views):
        return None
    places = {source: np.arange(count, dtype=np.int32).reshape(shapes[source])}
    for node in nodes:
        places.update(zip(node.outputs, _moved(node, places, shapes), strict=True))
    tokens = g.op("Gather", reshape(g, source, (batch, count, width)), places[result].ravel(), axis=1)
    g.consume(*nodes)
    return g.replace(reshape(g, tokens, known_dims(result), at_hand=[source]))


def _data(node: Node) -> list[Value]:
    return given_inputs(node) if kind(node) == "Concat" else [first_input(node)]


def _moves_tokens(node: Node) -> bool:
    """Whether the node only moves data, and neither splits the last axis nor touches a dynamic first one."""
    if kind(node) not in _MOVES or node.outputs[0].dtype != FLOAT:
        return False
    shape = known_dims(node.outputs[0])
    if len(shape) < 2 or len(known_dims(node.inputs[0])) < 2:
        return False
    if kind(node) in RESHAPING:
        return True
    if kind(node) == "Transpose":
        touched = [axis for axis, source in enumerate(perm_of(node)) if axis != source]
    elif kind(node) == "Slice":
        cuts = real_cuts(node)
        if cuts is None or not all(
            indices(cut, known_dims(node.inputs[0])[axis]) for axis, cut in cuts.items()
        ):
            return False
        touched = list(cuts)
    else:
        touched = [operand(node, "axis") % len(shape)]
    keeps_tokens = len(shape) - 1 not in touched or kind(node) == "Concat"
    return keeps_tokens and (0 not in touched or static_dim(node.inputs[0], 0) is not None)


def _serves_one_move(value: Value) -> bool:
    """Whether a later node would take this value into its own Gather."""
    found = readers(value)
    return not is_pinned(value) and bool(found) and all(map(_moves_tokens, found))


def _moves_to(last: Node) -> tuple[list[Node], Value | None]:
    """The moves that serve only this one, producers first, and the one value that they read, if it is one."""
    inside, pending = {last}, _data(last)
    while pending and len(inside) < _MOST_NODES:
        node = pending.pop().producer()
        if node is None or node in inside or node.graph is not last.graph or not _moves_tokens(node):
            continue
        if all(not is_pinned(value) and inside.issuperset(readers(value)) for value in node.outputs):
            inside.add(node)
            pending += _data(node)
    sources = {value for node in inside for value in _data(node) if value.producer() not in inside}
    return upstream(last.outputs, inside.__contains__), sources.pop() if len(sources) == 1 else None


def _dynamic_factor(dim: Dim) -> Dim:
    """The dim without its constant factor, as N is for 64·N windows."""
    if isinstance(dim, int):
        return 1
    first, *others = dim.products
    return dim if others else product(factor for factor in first if not isinstance(factor, int))


def _in_tokens(value: Value, batch: Dim, width: int) -> tuple[int, ...] | None:
    """The value's dims for a batch of one, with the last counted in tokens, if they are all static."""
    first, *middle, last = known_dims(value)
    shape = (quotient(first, batch), *middle, quotient(last, width))
    numbers = tuple(dim for dim in shape if isinstance(dim, int) and dim)
    return numbers if numbers == shape else None


def _moved(node: Node, places: Mapping[Value, Array], shapes: Mapping[Value, tuple[int, ...]]) -> list[Array]:
    """For each result of the node, the place in the source of each of its tokens."""
    x = places[first_input(node)]
    if kind(node) == "Transpose":
        return [x.transpose(perm_of(node))]
    if kind(node) == "Concat":
        return [np.concatenate([places[value] for value in _data(node)], operand(node, "axis"))]
    if kind(node) == "Split":
        axis = operand(node, "axis")
        return np.split(x, np.cumsum([shapes[value][axis] for value in node.outputs[:-1]], dtype=int), axis)
    for axis, cut in (real_cuts(node) or {}).items() if kind(node) == "Slice" else ():
        x = x.take(indices(cut, x.shape[axis]) or [], axis)
    return [x.reshape(shapes[node.outputs[0]])]
