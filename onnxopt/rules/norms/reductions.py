"""Reductions and squares for which ONNX Runtime visits one element after another.

Its vectorized kernels take plain sums and maxima over the last axes. Over middle axes they do so only if the
axes before those hold two rows or more, which a batch of 1 does not.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.algebra import ALGEBRAIC, onward
from onnxopt.analysis.emptiness import never_empty
from onnxopt.analysis.moments import reduced_axes
from onnxopt.analysis.nesting import if_else, is_fallback
from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.rounding import SEVERE, Sink, magnified
from onnxopt.analysis.sizes import known_dims, size_of, usual_size
from onnxopt.graph.nodes import first_input, kind, operand, perm_of
from onnxopt.graph.ops import VIEWS
from onnxopt.graph.shapes.symbols import product
from onnxopt.graph.values import FLOAT, Dims, rank, readers, scalar
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, const, op, rule

# Fewer numbers take less time than calling several kernels does.
_LEAST_SIZE = 4096
# A shorter row does not fill a vector.
_SHORTEST_ROW = 16
_OF_SQUARES = frozenset({"ReduceL2", "ReduceSumSquare"})


class _Parts(NamedTuple):
    """The dims of a reduction's input: before, along and after the axes that it reduces."""

    outer: Dims
    reduced: Dims
    inner: Dims


def _parts_of(node: Node) -> _Parts | None:
    """None unless it reduces one run of axes of many float32 numbers."""
    x, axes = first_input(node), reduced_axes(node)
    if x.dtype != FLOAT or axes is None or axes[-1] - axes[0] >= len(axes):
        return None
    shape = known_dims(x)
    parts = _Parts(shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :])
    return parts if usual_size(shape[1:]) >= _LEAST_SIZE else None


def _is_slow_in_the_middle(parts: _Parts) -> bool:
    may_be_one_row = all(dim == 1 or not isinstance(dim, int) for dim in parts.outer)
    return bool(parts.outer) and may_be_one_row and usual_size(parts.inner) >= _SHORTEST_ROW


def _is_square(node: Node) -> bool:
    if kind(node) == "Pow":
        return bool(scalar(node.inputs[1]) == 2)
    return kind(node) == "Mul" and node.inputs[0] is node.inputs[1]


def _magnified(g: Builder, node: Node) -> Declined | None:
    """Why the sum must keep its order, if there is a reason.

    A sum of squares is off by a share of itself, which no root or division magnifies. That no longer holds
    behind a difference, such as E[x²] − E[x]², whichever of its terms has changed.
    """
    source = first_input(node).producer()
    is_of_squares = kind(node) in _OF_SQUARES or (source is not None and _is_square(source))
    differences = (value for value in onward(node, ALGEBRAIC | VIEWS) if kind(value.producer()) == "Sub")
    return magnified(g, node.outputs, Sink.STEP if is_of_squares else SEVERE) or magnified(g, differences)


@rule(op(_OF_SQUARES, "x", name="node"), stage=Stage.FINISH)
def sum_of_squares(g: Builder, node: Node, x: Value) -> Outcome:
    """ReduceSumSquare(x) = ReduceSum(x · x), and ReduceL2 is the root of that."""
    parts = _parts_of(node)
    if parts is None or usual_size(parts.inner or parts.reduced) < _SHORTEST_ROW:
        return None
    if objection := _magnified(g, node):
        return objection
    axes, keeps_dims, turn = reduced_axes(node) or (), operand(node, "keepdims"), x.producer()
    if turn is not None and kind(turn) == "Transpose" and keeps_dims:
        # The runtime would move the sum before the Transpose, where `sum_as_product` could not see it.
        source, perm = first_input(turn), perm_of(turn)
        total = g.op("ReduceSum", g.op("Mul", source, source), axes=[perm[axis] for axis in axes])
        total = g.op("Transpose", total, perm=perm)
    else:
        total = g.op("ReduceSum", g.op("Mul", x, x), axes=axes, keepdims=keeps_dims)
    return g.replace(g.op("Sqrt", total) if kind(node) == "ReduceL2" else total)


@rule(op({"ReduceMean", "ReduceSum"}, "x", name="node"), stage=Stage.FINISH)
def sum_as_product(g: Builder, node: Node, x: Value) -> Outcome:
    """ReduceSum(x) = MatMul([1 … 1], x) over middle axes, and ReduceMean likewise.

    That is ten times as fast or more at a batch of 1.
    """
    parts = _parts_of(node)
    if parts is None or not _is_slow_in_the_middle(parts):
        return None
    if kind(node) == "ReduceMean" and not never_empty(x, reduced_axes(node) or ()):
        return None
    if objection := _magnified(g, node):
        return objection
    count = product(parts.reduced)
    rows = reshape(g, x, (*parts.outer, count, product(parts.inner)))
    if isinstance(count, int):
        total = g.op("MatMul", np.ones((1, count), np.float32), rows)
        divisor = g.constant(np.array(count, np.float32))
    else:
        length = size_of(g, rows, [len(parts.outer)])
        ones = g.op("Expand", np.ones((1, 1), np.float32), length)
        total, divisor = g.op("MatMul", ones, rows), g.op("Cast", length, to=FLOAT)
    result = g.op("Div", total, divisor) if kind(node) == "ReduceMean" else total
    return g.replace(reshape(g, result, known_dims(node.outputs[0]), at_hand=[x]))


@rule(op({"ReduceMean", "ReduceSum"}, "x", name="node"), stage=Stage.FINISH)
def sum_in_order(g: Builder, node: Node, x: Value) -> Outcome:
    """ReduceSum(x) = the last row of CumSum(x), over middle axes at a batch of 1, and ReduceMean likewise.

    Both add one row after another, so this serves where a later op would magnify any other rounding. A larger
    batch keeps the reduction, which is fast there and has another order.
    """
    parts = _parts_of(node)
    if parts is None or not _is_slow_in_the_middle(parts) or is_fallback(node) or not _magnified(g, node):
        return None
    if not isinstance(count := product(parts.reduced), int) or not count:
        return None
    axis = len(parts.outer)

    def in_order() -> list[Value]:
        rows = reshape(g, x, (*parts.outer, count, product(parts.inner)))
        total = g.op("Gather", g.op("CumSum", rows, np.array(axis)), [-1], axis=axis)
        result = g.op("Div", total, count) if kind(node) == "ReduceMean" else total
        return [reshape(g, result, known_dims(node.outputs[0]), at_hand=[x])]

    if product(parts.outer) == 1:
        return g.replace(*in_order())
    is_one_row = g.op("Equal", g.op("ReduceProd", size_of(g, x, range(axis)), keepdims=0), 1)
    return g.replace(*if_else(g, is_one_row, in_order, lambda: [g.op(kind(node), *node.inputs, like=node)]))


@rule(op({"ReduceMax", "ReduceMin"}, "x", name="node"), stage=Stage.FINISH)
def extreme_by_halves(g: Builder, node: Node, x: Value) -> Outcome:
    """ReduceMax(x) = Max(ReduceMax(one half), ReduceMax(the other)) over middle axes, and ReduceMin likewise.

    The halves are two rows of one reduction, which therefore gets the vectorized kernel.
    """
    parts = _parts_of(node)
    if parts is None or not _is_slow_in_the_middle(parts):
        return None
    count, axis = product(parts.reduced), len(parts.outer)
    if not isinstance(count, int) or count % 2 or count < 4:
        return None
    halves = reshape(g, x, (*parts.outer, 2, count // 2, product(parts.inner)))
    both = g.op(kind(node), halves, axes=[axis + 1], keepdims=0)
    pair = g.node("Split", both, outputs=2, axis=axis, split=[1, 1]).outputs
    result = g.op(kind(node).removeprefix("Reduce"), *pair)
    return g.replace(reshape(g, result, known_dims(node.outputs[0]), at_hand=[x]))


@rule(op("Pow", "x", const("exponent"), name="node"), stage=Stage.FINISH)
def square_as_product(g: Builder, node: Node, x: Value, exponent: Value) -> Outcome:
    """Pow(x, 2) = x · x, except in a norm over the last axes, which the runtime fuses only with its Pow."""
    if x.dtype != FLOAT or scalar(exponent) != 2 or (rank(exponent) or 0) > (rank(x) or 0):
        return None
    means = (reduced_axes(reader) for reader in readers(node.outputs[0]) if kind(reader) == "ReduceMean")
    is_in_norm = any(axes is None or axes[-1] + 1 == rank(x) for axes in means)
    return None if is_in_norm else g.replace(g.op("Mul", x, x, like=node))
