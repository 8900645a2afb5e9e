"""One layer that computes the queries, keys and values together, to be taken apart after a Transpose."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import as_biased
from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.sizes import known_dims, measured_by
from onnxopt.graph.nodes import first_input, kind, operand, perm_of
from onnxopt.graph.ops import RESHAPING
from onnxopt.graph.shapes.symbols import product
from onnxopt.graph.slicing import span
from onnxopt.graph.values import FLOAT, Array, only_reader, rank, readers, scalar, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, const, op, rule

# A product with fewer columns than this wastes much of the kernel's width.
_LEAST_COLUMNS = 16


class _Stretch(NamedTuple):
    """A stretch of an axis that some node takes."""

    value: Value
    axis: int
    start: int
    end: int
    # Whether the axis is gone from the value.
    is_squeezed: bool = False


@rule(op("MatMul", None, const("w"), name="node"), stage=Stage.RUNTIME)
def unpack_projection(g: Builder, node: Node, w: Value) -> Outcome:
    """Split(Transpose(Reshape(x · [A B C] + b))) = Transpose(Reshape(x · A + a)), and likewise for B and C.

    The Split's copy goes, and the rules for attention can fold each part's scale and bias.
    """
    layer = as_layer(node)
    if layer is None or w.dtype != FLOAT:
        return None
    biased = as_biased(after.outputs[0]) if (after := only_reader(node.outputs[0])) else None
    add = [biased.add] if biased else []
    split = only_reader([node, *add][-1].outputs[0])
    if split is None or kind(split) != "Reshape" or not rank(split.outputs[0]):
        return None
    turn = only_reader(split.outputs[0])
    chain = [split, turn] if turn is not None and kind(turn) == "Transpose" else [split]
    shape = known_dims(split.outputs[0])
    perm = perm_of(chain[1]) if chain[1:] else tuple(range(len(shape)))
    first = next((at for at in range(len(shape)) if product(shape[at:]) == layer.out_channels), len(shape))
    parts = _parts_of(chain[-1].outputs[0])
    if len(parts) < 2 or (axis := perm[parts[0].axis]) < first:
        return None
    columns = np.arange(layer.out_channels).reshape([int(dim) for dim in shape[first:]])
    taken = [columns.take(range(part.start, part.end), axis - first) for part in parts]
    if min(each.size for each in taken) < _LEAST_COLUMNS:
        return None
    at_hand, replacements = measured_by(chain), {}
    for part, own in zip(parts, taken, strict=True):
        result = _columns(g, layer, None if biased is None else biased.bias, own.ravel())
        kept = [at for at in range(len(shape)) if at != axis or not part.is_squeezed]
        result = reshape(g, result, tuple((*shape[:first], *own.shape)[at] for at in kept), at_hand=at_hand)
        order = [kept.index(at) for at in perm if at in kept]
        replacements[part.value] = result if order == sorted(order) else g.op("Transpose", result, perm=order)
    g.consume(node, *add, *chain)
    return g.replace_values(replacements)


def _columns(g: Builder, layer: Layer, bias: Array | None, columns: Array) -> Value:
    result = g.op("MatMul", layer.x, layer.matrix()[:, columns])
    return result if bias is None else g.op("Add", result, bias[columns])


def _parts_of(value: Value) -> list[_Stretch]:
    """What the readers take of the value, if they take stretches of one axis that do not overlap."""
    if any(node.graph is not value.graph or first_input(node) is not value for node in readers(value)):
        return []
    found = [_taken_by(node) for node in readers(value)]
    parts = sorted((part for each in found for part in each), key=lambda part: part.start)
    if not all(found) or len({part.axis for part in parts}) != 1:
        return []
    return parts if all(a.end <= b.start for a, b in itertools.pairwise(parts)) else []


def _taken_by(node: Node) -> list[_Stretch]:
    if kind(node) == "Slice":
        taken = span(node)
        if taken is None or not (isinstance(taken.start, int) and isinstance(taken.end, int)):
            return []
        return [_squeezed(_Stretch(node.outputs[0], taken.axis, taken.start, taken.end))]
    if kind(node) not in ("Gather", "Split"):
        return []
    axis = operand(node, "axis") % (rank(node.inputs[0]) or 1)
    if kind(node) == "Gather":
        index, length = scalar(node.inputs[1]), static_dim(node.inputs[0], axis) or 0
        if index is None or rank(node.inputs[1]) != 0 or not -length <= index < length:
            return []
        return [_Stretch(node.outputs[0], axis, index % length, index % length + 1, is_squeezed=True)]
    lengths = [static_dim(value, axis) or 0 for value in node.outputs]
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [_squeezed(_Stretch(value, axis, *pair)) for value, pair in zip(node.outputs, edges, strict=True)]


def _squeezed(part: _Stretch) -> _Stretch:
    """The part behind the Squeeze that drops its axis, if that is its only reader."""
    node, shape = only_reader(part.value), known_dims(part.value)
    without = (*shape[: part.axis], *shape[part.axis + 1 :])
    if node is None or kind(node) not in RESHAPING or known_dims(node.outputs[0]) != without:
        return part
    return part._replace(value=node.outputs[0], is_squeezed=True) if part.end - part.start == 1 else part
