from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.selection import sliced
from onnxopt.graph.nodes import DYNAMIC, first_input, given_inputs, input_at, kind, operand
from onnxopt.graph.slicing import Cut
from onnxopt.graph.values import is_pinned, is_tensor, only_reader, rank, readers, scalar, static_dim
from onnxopt.rewrite import Builder, Outcome, const, op, rule

_EDITS = ("SequenceInsert", "SequenceErase")
_LISTING = ("SequenceConstruct", "SequenceEmpty")
# A Split with more results than this would be larger than the sequence that it replaces.
_MOST_PIECES = 256


@rule(op("SequenceAt", op("SequenceConstruct", name="items", shared=True), const("position")))
def sequence_item(g: Builder, items: Node, position: Value) -> Outcome:
    """SequenceAt(SequenceConstruct(a, b), 1) = b"""
    index, count = scalar(position), len(items.inputs)
    return g.replace(items.inputs[index]) if index is not None and -count <= index < count else None


@rule(op("SequenceLength", op(_LISTING, name="items", shared=True)))
def sequence_length(g: Builder, items: Node) -> Outcome:
    """SequenceLength(SequenceConstruct(a, b)) = 2"""
    return g.replace(g.constant(np.array(len(items.inputs), np.int64)))


@rule(op(_EDITS, name="node"))
def sequence_edit(g: Builder, node: Node) -> Outcome:
    """SequenceInsert(SequenceConstruct(a), b) = SequenceConstruct(a, b), and SequenceErase likewise."""
    # A chain of edits is replayed from its end: link by link, it would take quadratic time.
    if not _is_fixed_edit(node) or _is_fixed_edit(only_reader(node.outputs[0])):
        return None
    edits = [node]
    while (source := first_input(edits[-1]).producer()) is not None and _is_fixed_edit(source):
        edits.append(source)
    if source is None or kind(source) not in _LISTING:
        return None
    values = given_inputs(source)
    for edit in reversed(edits):
        inserted = given_inputs(edit)[1:2] if kind(edit) == "SequenceInsert" else []
        last = len(values) - 1 + len(inserted)
        if not -len(values) <= (index := operand(edit, "position", last)) <= last:
            return None
        if inserted:
            values.insert(index, *inserted)
        else:
            del values[index]
    return g.replace(g.op("SequenceConstruct", *values)) if values else None


def _is_fixed_edit(node: Node | None) -> bool:
    return node is not None and kind(node) in _EDITS and isinstance(operand(node, "position", 0), int)


@rule(op("ConcatFromSequence", op("SequenceConstruct", name="items", shared=True), name="node"))
def sequence_concat(g: Builder, node: Node, items: Node) -> Outcome:
    """ConcatFromSequence(SequenceConstruct(a, b)) = Concat(a, b)"""
    values, axis = given_inputs(items), operand(node, "axis")
    if operand(node, "new_axis"):
        values = [g.op("Unsqueeze", value, axes=[axis]) for value in values]
    return g.replace(g.op("Concat", *values, axis=axis))


@rule(op("SplitToSequence", "x", name="node"))
def sequence_split(g: Builder, node: Node, x: Value) -> Outcome:
    """SplitToSequence(x) = SequenceConstruct(Split(x)), where that makes the sequence needless."""
    axis, sizes = operand(node, "axis"), operand(node, "split", 1)
    if isinstance(sizes, int) and sizes > 0 and (length := static_dim(x, axis)) is not None:
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)[: _MOST_PIECES + 1]]
    if not isinstance(sizes, list) or not 0 < len(sizes) <= _MOST_PIECES or _drops_axis(node):
        return None
    if is_pinned(node.outputs[0]) or not all(map(_takes_apart, readers(node.outputs[0]))):
        return None
    split = g.node("Split", x, outputs=len(sizes), axis=axis, split=sizes)
    return g.replace(g.op("SequenceConstruct", *split.outputs))


def _drops_axis(split: Node) -> bool:
    """The standard ignores keepdims if `split` is given. ONNX Runtime does so only if that is a vector."""
    return rank(input_at(split, 1)) != 1 and not operand(split, "keepdims")


def _takes_apart(node: Node) -> bool:
    if kind(node) == "SequenceAt":
        return operand(node, "position") is not DYNAMIC
    return kind(node) in ("SequenceLength", "ConcatFromSequence")


@rule(op("SequenceAt", op("SplitToSequence", "x", name="split", shared=True), "position"))
def sequence_piece(g: Builder, split: Node, x: Value, position: Value) -> Outcome:
    """SequenceAt(SplitToSequence(x), i) = x[i], or the i-th Slice of x, along an axis of any size."""
    axis, width, index = operand(split, "axis"), operand(split, "split", 1), scalar(position)
    if _drops_axis(split):
        is_row = input_at(split, 1) is None and rank(position) == 0
        return g.replace(g.op("Gather", x, position, axis=axis)) if is_row else None
    if not isinstance(width, int) or index is None or index < 0:
        return None
    return g.replace(sliced(g, x, {axis: Cut(index * width, (index + 1) * width, 1)}))


@rule(op({"OptionalHasElement", "OptionalGetElement"}, name="node"))
def known_optional(g: Builder, node: Node) -> Outcome:
    """OptionalGetElement(Optional(x)) = x, and OptionalHasElement(Optional(x)) = true."""
    held = input_at(node, 0)
    if held is not None and (wrapper := held.producer()) is not None and kind(wrapper) == "Optional":
        held = input_at(wrapper, 0)
    elif held is not None and not is_tensor(held):
        return None
    if kind(node) == "OptionalHasElement":
        return g.replace(g.constant(np.array(held is not None)))
    return None if held is None else g.replace(held)
