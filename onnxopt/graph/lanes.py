"""Along which axes an op works lane by lane: row by row, or channel by channel.

Slicing, tiling, padding or dropping lanes commutes with such an op, so every rule that moves one of those
through a graph asks here.
"""

from __future__ import annotations

from typing import TypeAlias

from onnx_ir import Node, Value

from onnxopt.graph.nodes import DYNAMIC, kind, operand, opset_of
from onnxopt.graph.ops import BROADCASTING, CONVOLUTIONS, GLOBAL_POOLS, POOLS, REDUCTIONS, SOFTMAXES, UNARY
from onnxopt.graph.values import dims, rank

# For each input, its axis that runs along the lanes, or None if all lanes share it. An axis whose size is
# symbolic, and is not the output's own symbol, may turn out to be 1 and be broadcast.
Lanes: TypeAlias = tuple[int | None, ...]


def lanes(node: Node, axis: int) -> Lanes | None:
    """How slice i of the first output, along `axis` (0 or more), comes from slice i of the inputs.

    None if slices are mixed, or if that is not known. An operand that spells out the output's dims, such as
    a Reshape's, is the caller's to rewrite.
    """
    op, count = kind(node), rank(node.outputs[0])
    if count is None or not 0 <= axis < count:
        return None

    def first_only(source: int) -> Lanes:
        return (source, *[None] * (len(node.inputs) - 1))

    if op in UNARY:
        return first_only(axis)
    if op in BROADCASTING:
        known = all(rank(value) is not None for value in node.inputs)
        return tuple(_aligned(value, axis - count) for value in node.inputs) if known else None
    if op == "BatchNormalization" and len(node.outputs) == 1 and not operand(node, "training_mode"):
        return (axis, *[0 if axis == 1 else None] * 4) if operand(node, "spatial", 1) else None
    if op in POOLS | GLOBAL_POOLS:
        return first_only(axis) if axis < 2 and len(node.outputs) == 1 else None
    if op in CONVOLUTIONS | {"ConvTranspose"}:
        return first_only(0) if axis == 0 and len(node.inputs) <= 3 else None
    if op in SOFTMAXES:
        along = operand(node, "axis") % count
        return first_only(axis) if axis < along or (axis > along and opset_of(node) >= 13) else None
    if op in REDUCTIONS:
        axes, source = operand(node, "axes"), rank(node.inputs[0])
        if not axes or axes is DYNAMIC or source is None:
            return None
        reduced = {each % source for each in axes}
        kept = [each for each in range(source) if each not in reduced or operand(node, "keepdims")]
        return None if kept[axis] in reduced else first_only(kept[axis])
    if op == "Transpose":
        return ((operand(node, "perm") or range(count - 1, -1, -1))[axis],)
    if op == "Concat":
        return None if operand(node, "axis") % count == axis else (axis,) * len(node.inputs)
    return None


def _aligned(value: Value | None, from_end: int) -> int | None:
    shape = dims(value) or ()
    return None if len(shape) < -from_end or shape[from_end] == 1 else len(shape) + from_end
