from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.reshapes import constant_view
from onnxopt.analysis.selection import sliced
from onnxopt.graph.nodes import DYNAMIC, first_input, kind, operand
from onnxopt.graph.ops import RESHAPING
from onnxopt.graph.slicing import TO_THE_END, TO_THE_VERY_END, Cut, indices, real_cuts, span
from onnxopt.graph.values import SMALL, constant, dims, rank, readers, size, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, const, op, rule


def _fixed_cuts(node: Node) -> dict[int, Cut] | None:
    cuts = real_cuts(node)
    return cuts if cuts and all(cut.as_slice for cut in cuts.values()) else None


@rule(op("Slice", op("Slice", "x", name="inner"), name="outer"))
def merge_slices(g: Builder, outer: Node, inner: Node, x: Value) -> Outcome:
    """x[a][b] = x[c]"""
    cuts, later = _fixed_cuts(inner), _fixed_cuts(outer)
    if cuts is None or later is None:
        return None
    for axis, cut in later.items():
        both = _composed(cuts[axis], cut, static_dim(x, axis)) if axis in cuts else cut
        if both is None:
            return None
        cuts[axis] = both
    return g.replace(sliced(g, x, cuts))


def _composed(first: Cut, second: Cut, length: int | None) -> Cut | None:
    a, b = first.as_slice, second.as_slice
    assert a is not None and b is not None
    if length is None:
        if min(a.start, a.stop, b.start, b.stop, a.step, b.step) < 0:
            return None
        # The length only ever cuts the end short, so an endless axis stands for every one.
        length = TO_THE_VERY_END
    outer = indices(first, length)
    inner = None if outer is None else indices(second, len(outer))
    if outer is None or not inner:
        return None
    # A step that is never taken could overflow.
    step = outer.step * inner.step if len(inner) > 1 else 1
    end = outer[inner[-1]] + (1 if step > 0 else -1)
    return Cut(outer[inner[0]], -TO_THE_END if end < 0 else end, step)


@rule(op(RESHAPING, op("Slice", "x", name="cut"), name="node"))
def slice_into_gather(g: Builder, node: Node, cut: Node, x: Value) -> Outcome:
    """Squeeze(x[i : i + 1]) = Gather(x, i)"""
    part, source = span(cut), dims(x)
    if part is None or source is None or part.end - part.start != 1 or not isinstance(part.start, int):
        return None
    if dims(node.outputs[0]) != (*source[: part.axis], *source[part.axis + 1 :]):
        return None
    return g.replace(g.op("Gather", x, np.array(part.start, np.int64), axis=part.axis))


@rule(op("Slice", "x", name="node"), stage=Stage.RESTRUCTURE)
def slices_into_split(g: Builder, node: Node, x: Value) -> Outcome:
    """x[0:a], x[a:b], ..., x[z:] = Split(x)"""
    first = span(node)
    if first is None or first.start != 0 or (length := static_dim(x, first.axis)) is None:
        return None
    pieces = {
        part.start: (reader, part.end)
        for reader in readers(x)
        if kind(reader) == "Slice" and reader.graph is node.graph and first_input(reader) is x
        if (part := span(reader)) and part.axis == first.axis and part.start != part.end
    }
    row, edges = [node], [0, first.end]
    while edges[-1] != length and edges[-1] in pieces:
        reader, end = pieces[edges[-1]]
        row.append(reader)
        edges.append(end)
    if len(row) < 2 or edges[-1] != length:
        return None
    g.consume(*row)
    split = g.node("Split", x, outputs=len(row), axis=first.axis, split=np.diff(np.array(edges)).tolist())
    return g.replace_values({old.outputs[0]: new for old, new in zip(row, split.outputs, strict=True)})


@rule(op("Gather", op("Gather", "x", const("first"), name="inner"), const("second"), name="outer"))
def merge_gathers(g: Builder, outer: Node, inner: Node, x: Value, first: Value, second: Value) -> Outcome:
    """x[i][j] = x[i[j]]"""
    count, table, picks = rank(x), constant(first), constant(second)
    if not count or table is None or picks is None or not table.ndim:
        return None
    axis = operand(outer, "axis") % (count + table.ndim - 1) - operand(inner, "axis") % count
    if not 0 <= axis < table.ndim or np.any((picks < -table.shape[axis]) | (picks >= table.shape[axis])):
        return None
    return g.replace(g.op("Gather", x, np.asarray(table.take(picks, axis)), like=inner))


@rule(op("Gather", "x", const("picks"), name="node"))
def whole_gather(g: Builder, node: Node, x: Value, picks: Value) -> Outcome:
    """Gather(x, [0, 1, ..., n − 1]) = x, or a Reshape of x if the indices have another rank."""
    axis = operand(node, "axis")
    if (length := static_dim(x, axis)) is None or size(picks) != length or not 0 < length <= SMALL:
        return None
    array = constant(picks)
    if array is None or np.any(array.ravel() % length != np.arange(length)):
        return None
    view = constant_view(g, x, dims(node.outputs[0]) or ())
    return None if view is None else g.replace(view)


@rule(op("Pad", op("Pad", "x", name="inner"), name="outer"))
def merge_pads(g: Builder, outer: Node, inner: Node, x: Value) -> Outcome:
    """Pad(Pad(x, p), q) = Pad(x, p + q), where both add the same constant."""
    p, q = operand(inner, "pads"), operand(outer, "pads")
    settings = [
        [operand(n, "mode"), operand(n, "axes"), operand(n, "constant_value", 0)] for n in (inner, outer)
    ]
    if DYNAMIC in (p, q, *settings[0]) or settings[0] != settings[1] or settings[0][0] != "constant":
        return None
    if min(p + q, default=0) < 0:
        return None
    return g.replace(g.op("Pad", x, *inner.inputs[1:], like=inner, pads=np.add(p, q).tolist()))
