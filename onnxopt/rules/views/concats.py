from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import cast

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.selection import sliced
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand
from onnxopt.graph.shapes.symbols import Dim, at_most
from onnxopt.graph.slicing import TO_THE_VERY_END, Cut, Span, span
from onnxopt.graph.values import dims, only_reader, rank, scalar, size
from onnxopt.rewrite import Builder, Outcome, const, op, rule


def _axis(node: Node) -> int:
    """The axis of a Concat, a Split or a Gather, counted from the front where the rank is known."""
    axis: int = operand(node, "axis")
    return axis + (rank(node.inputs[0]) or 0) if axis < 0 else axis


def _edges(g: Builder, node: Node) -> list[Dim]:
    """Where each part of a Concat or a Split starts and the last one ends, or nothing if that is unknown."""
    if not g.memo.get(("edges", node)):
        parts, axis = node.outputs if kind(node) == "Split" else node.inputs, _axis(node)
        sizes = [shape[axis] for shape in map(dims, parts) if shape is not None]
        g.memo["edges", node] = [0, *itertools.accumulate(sizes)] if len(sizes) == len(parts) else []
    return cast(list[Dim], g.memo["edges", node])


def _part_with(edges: Sequence[Dim], start: Dim, end: Dim) -> int | None:
    """The index of the part that is sure to hold this stretch."""
    index = bisect.bisect_left(edges, True, lo=1, key=lambda edge: at_most(end, edge))
    return index - 1 if index < len(edges) and at_most(edges[index - 1], start) else None


def _joined(g: Builder, parts: Sequence[Value], like: Node) -> Value:
    return parts[0] if len(parts) == 1 else g.op("Concat", *parts, like=like)


@rule(op("Concat", name="node"))
def merge_concats(g: Builder, node: Node) -> Outcome:
    """Concat(Concat(a, b), c) = Concat(a, b, c)"""
    # Merging a long chain link by link would take quadratic time, so it is merged from its end.
    if _is_nested(node):
        return None
    parts, pending = [], given_inputs(node)[::-1]
    while pending:
        value = pending.pop()
        inner = value.producer()
        if inner is not None and _is_nested(inner):
            pending += given_inputs(inner)[::-1]
        else:
            parts.append(value)
    return None if parts == given_inputs(node) else g.replace(_joined(g, parts, node))


def _is_nested(node: Node) -> bool:
    """Whether the node is a Concat that is only a part of another."""
    outer = only_reader(node.outputs[0]) if kind(node) == "Concat" else None
    if outer is None or kind(outer) != "Concat":
        return False
    return _axis(outer) == _axis(node) and len(node.outputs[0].uses()) == 1


def _piece(g: Builder, value: Value) -> tuple[Value, Span] | None:
    """The tensor that a Slice or a Split took the value from, and which part of it that is."""
    node = value.producer()
    if node is None or kind(node) not in ("Slice", "Split"):
        return None
    if kind(node) == "Slice":
        part = span(node)
    else:
        edges, index = _edges(g, node), value.index() or 0
        part = Span(_axis(node), edges[index], edges[index + 1]) if edges else None
    return part and (first_input(node), part)


@rule(op("Concat", name="node"))
def rejoin_pieces(g: Builder, node: Node) -> Outcome:
    """Concat(x[a:b], x[b:c]) = x[a:c], and Concat(Split(x)) = x."""
    inputs, axis, start = given_inputs(node), _axis(node), 0
    pieces = [found if (found := _piece(g, value)) and found[1].axis == axis else None for value in inputs]
    parts: list[Value] = []
    for end, (piece, after) in enumerate(itertools.pairwise([*pieces, None]), start=1):
        if piece and after and piece[0] is after[0] and piece[1].end == after[1].start:
            continue
        whole = None
        if piece and (first := pieces[start]) and end - start > 1:
            whole = _stretch(g, piece[0], Span(axis, first[1].start, piece[1].end), inputs[start:end])
        parts += inputs[start:end] if whole is None else [whole]
        start = end
    return None if parts == inputs else g.replace(_joined(g, parts, node))


def _stretch(g: Builder, x: Value, part: Span, pieces: Sequence[Value]) -> Value | None:
    reaches_end = part.end == (dims(x) or ())[part.axis]
    if part.start == 0 and reaches_end:
        return x
    # A new Slice must make the old ones needless.
    if not all(kind(piece.producer()) == "Slice" and only_reader(piece) for piece in pieces):
        return None
    cut = Cut(part.start, TO_THE_VERY_END if reaches_end else part.end, 1)
    return sliced(g, x, {part.axis: cut}) if cut.as_slice else None


@rule(op({"Slice", "Split"}, op("Concat", name="concat", shared=True), name="node"))
def pieces_of_concat(g: Builder, node: Node, concat: Node) -> Outcome:
    """Concat(a, b)[the place of b] = b, and Split(Concat(a, b)) = a, b."""
    inputs, axis = given_inputs(concat), _axis(concat)
    edges, results = _edges(g, concat), []
    for value in node.outputs:
        piece = _piece(g, value)
        if piece is None or piece[1].axis != axis:
            return None
        _, start, end = piece[1]
        if (index := _part_with(edges, start, end)) is None:
            return None
        cut = Cut(start - edges[index], end - edges[index], 1)
        if (start, end) == (edges[index], edges[index + 1]):
            results.append(inputs[index])
        elif kind(node) == "Slice" and cut.as_slice:
            results.append(sliced(g, inputs[index], {axis: cut}))
        else:
            return None
    return g.replace(*results)


@rule(op("Gather", op("Concat", name="concat", shared=True), const("pick"), name="node"))
def gather_from_concat(g: Builder, node: Node, concat: Node, pick: Value) -> Outcome:
    """Gather(Concat(a, b), i) = Gather(b, i − len(a)), for one index that falls in b."""
    inputs, axis = given_inputs(concat), _axis(concat)
    edges = _edges(g, concat)
    if size(pick) != 1 or _axis(node) != axis or not edges:
        return None
    place = scalar(pick) + (edges[-1] if scalar(pick) < 0 else 0)
    if (part := _part_with(edges, place, place + 1)) is None:
        return None
    index = next((i for i in (place - edges[part], place - edges[part + 1]) if isinstance(i, int)), None)
    if index is None:
        return None
    return g.replace(g.op("Gather", inputs[part], np.full((1,) * (rank(pick) or 0), index), like=node))
