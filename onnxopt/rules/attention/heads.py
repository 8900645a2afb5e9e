"""The views that split a projection into heads, and those that join them again."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.rearrangement import as_rearrangement
from onnxopt.analysis.reshapes import constant_view, reshape
from onnxopt.analysis.sizes import SizeUnavailable, known_dims, measured_by, size_of
from onnxopt.graph.nodes import first_input, kind, operand, perm_of
from onnxopt.graph.ops import RESHAPES, VIEWS
from onnxopt.graph.values import dims, only_reader, rank
from onnxopt.rewrite import Builder

# Orders of the axes [batch, token, head, depth].
BY_HEAD = (0, 2, 1, 3)
BY_HEAD_TRANSPOSED = (0, 2, 3, 1)
LAST_TWO_SWAPPED = (0, 1, 3, 2)
_TOKENS_FIRST = (1, 0, 2, 3)
# The orders that FusedMatMul reads from [token, batch, head, depth], and whether it swaps the last two axes.
_STRIDED = {(1, 2, 0, 3): False, (1, 2, 3, 0): True}


def untransposed(value: Value) -> tuple[Value, tuple[int, ...]]:
    """What the value is a transposition of, and in which order it has the axes of that."""
    order = tuple(range(rank(value) or 0))
    while (node := value.producer()) is not None and kind(node) == "Transpose" and order:
        perm = perm_of(node)
        value, order = first_input(node), tuple(perm[axis] for axis in order)
    return value, order


def transposed(g: Builder, value: Value, perm: Sequence[int]) -> Value:
    """The value in this order of axes, by at most one Transpose in place of those that made it."""
    source, order = untransposed(value)
    whole = [order[axis] for axis in perm]
    return source if whole == sorted(whole) else g.op("Transpose", source, perm=whole)


def projection(value: Value, order: tuple[int, ...]) -> Value | None:
    """The [batch, token, width] that was split into heads, and put in this order, to give the value."""
    split, found = untransposed(value)
    node = split.producer()
    if node is None or kind(node) not in RESHAPES or found != order:
        return None
    return first_input(node) if _joins_heads(split, first_input(node)) else None


def joining(result: Value) -> list[Node]:
    """The Transpose and the Reshape that put [batch, head, token, depth] back together, or nothing."""
    turn = only_reader(result)
    if turn is None or kind(turn) != "Transpose" or tuple(operand(turn, "perm", ())) != BY_HEAD:
        return []
    join = only_reader(turn.outputs[0])
    is_join = join is not None and kind(join) in RESHAPES and _joins_heads(turn.outputs[0], join.outputs[0])
    return [turn, join] if join is not None and is_join else []


def _joins_heads(split: Value, whole: Value) -> bool:
    shape = dims(split) or ()
    is_static = len(shape) == 4 and all(isinstance(dim, int) and dim for dim in shape[2:])
    return is_static and dims(whole) == (*shape[:2], shape[2] * shape[3])


def strided_product(g: Builder, a: Value, b: Value, like: Node | None = None) -> Value | None:
    """MatMul(a, b) by a kernel that steps over heads, or None if neither factor is a copy that this saves."""
    factors: list[Value] = []
    flags: dict[str, Any] = {}
    for side, factor in zip("AB", (a, b), strict=True):
        source, order = untransposed(factor)
        if order in (BY_HEAD, BY_HEAD_TRANSPOSED) and only_reader(factor):
            source, order = _tokens_first(g, source), with_tokens_first(order)
        elif order not in _STRIDED:
            source, order = _stacked_by_token(g, factor) or (source, order)
        if order in _STRIDED:
            flags |= {f"transBatch{side}": 1, f"trans{side}": int(_STRIDED[order])}
        factors.append(source if order in _STRIDED else factor)
    return g.op("com.microsoft.FusedMatMul", *factors, like=like, **flags) if flags else None


def _stacked_by_token(g: Builder, factor: Value) -> tuple[Value, tuple[int, ...]] | None:
    """The factor as a Transpose of [token, batch, head, depth], if Reshapes and Transposes make it of that.

    torch.nn.MultiheadAttention has its tokens first, and stacks the heads into the batch.
    """
    chain: list[Node] = []
    value = factor
    while (node := value.producer()) is not None and kind(node) in VIEWS and only_reader(value):
        chain.insert(0, node)
        value = first_input(node)
    batch, heads, rows, columns = known_dims(factor)
    for found in filter(None, (as_rearrangement(chain[start:]) for start in range(len(chain)))):
        if (found.sizes, found.perm) == ((rows, batch * heads, columns), (1, 0, 2)):
            shape, order = (rows, batch, heads, columns), with_tokens_first(BY_HEAD)
        elif (found.sizes, found.perm) == ((columns, batch * heads * rows), (1, 0)):
            shape, order = (columns, batch, heads, rows), with_tokens_first(BY_HEAD_TRANSPOSED)
        else:
            continue
        with contextlib.suppress(SizeUnavailable):
            return reshape(g, found.source, shape, at_hand=measured_by(chain)), order
    return None


def with_tokens_first(order: Sequence[int]) -> tuple[int, ...]:
    """The same order of the axes, counted in [token, batch, head, depth]."""
    return tuple(_TOKENS_FIRST[axis] for axis in order)


def _tokens_first(g: Builder, split: Value) -> Value:
    batch, tokens, *rest = known_dims(split)
    view = constant_view(g, split, (tokens, batch, *rest)) if 1 in (batch, tokens) else None
    return view or g.op("Transpose", split, perm=_TOKENS_FIRST)


def rebuilt(g: Builder, nodes: Sequence[Node], changes: Mapping[Value, Value]) -> Value:
    """The result of copies of the nodes, which read other values. The nodes themselves must go."""
    made: dict[Value | None, Value] = dict(changes.items())
    for node in nodes:
        made[node.outputs[0]] = g.op(kind(node), *(made.get(v, v) for v in node.inputs), like=node)
    g.consume(*nodes)
    return made[nodes[-1].outputs[0]]


def between(source: Value, value: Value) -> list[Node]:
    """The nodes that lead from the one to the other by their first inputs, producers first."""
    nodes = []
    while value is not source and (node := value.producer()) is not None:
        nodes.append(node)
        value = first_input(node)
    return nodes[::-1]


def spread(g: Builder, value: Value, like: Mapping[int, tuple[Value, int]], least_rank: int = 0) -> Value:
    """The value, broadcast so that each of these axes matches the given axis of another. All are negative."""
    shape = dims(value) or ()
    sizes = {
        axis: size_of(g, other, [(rank(other) or 0) + place])
        for axis, (other, place) in like.items()
        if known_dims(other)[place] != (shape[axis] if len(shape) >= -axis else 1)
    }
    count = max(least_rank, -min(like))
    if not sizes and len(shape) >= count:
        return value
    target = g.op("Concat", *(sizes.get(axis, np.ones(1, np.int64)) for axis in range(-count, 0)), axis=0)
    return g.op("Expand", value, target)
