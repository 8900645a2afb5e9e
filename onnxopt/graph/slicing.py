"""The geometry of a Slice."""

from __future__ import annotations

from typing import NamedTuple

from onnx_ir import Node

from onnxopt.graph.nodes import DYNAMIC, operand, symbolic_operand
from onnxopt.graph.shapes.symbols import Dim, at_most, function_of, minimum
from onnxopt.graph.values import dims, rank

# Exporters write "to the end" as the largest int32 or int64.
TO_THE_END, TO_THE_VERY_END = 2**31 - 1, 2**63 - 1
# JAX writes it as this. No dynamic dim is taken to be as large.
_ENDLESS = 10**9


class Cut(NamedTuple):
    """What is taken of one axis, as the node states it. None is a number that is not known."""

    start: Dim | None
    end: Dim | None
    step: int

    @property
    def as_slice(self) -> slice | None:
        """The Python slice that takes the same elements, if the bounds are numbers."""
        if not (isinstance(self.start, int) and isinstance(self.end, int)):
            return None
        # Going backwards, ONNX Runtime reads the largest integers as "past the first element".
        return None if self.step < 0 and self.end >= TO_THE_END else slice(*self)


class Span(NamedTuple):
    """An unbroken stretch of one axis, within its length."""

    axis: int
    start: Dim
    end: Dim


def slices(node: Node) -> dict[int, Cut] | None:
    """The cuts by axis, or None if the axes or the steps are not known."""
    starts, ends = symbolic_operand(node, "starts"), symbolic_operand(node, "ends")
    axes, steps, count = operand(node, "axes"), operand(node, "steps"), rank(node.inputs[0])
    if DYNAMIC in (starts, ends, axes, steps):
        return None
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if (count is None and min(axes, default=0) < 0) or 0 in steps:
        return None
    cuts = zip(axes, map(Cut, starts, ends, steps), strict=False)
    return {axis + (count or 0) if axis < 0 else axis: cut for axis, cut in cuts}


def real_cuts(node: Node) -> dict[int, Cut] | None:
    """As `slices`, without the axes that are taken whole."""
    cuts, shape = slices(node), dims(node.inputs[0])
    if cuts is None:
        return None
    return {axis: cut for axis, cut in cuts.items() if not _takes_all(cut, shape[axis] if shape else None)}


def _takes_all(cut: Cut, length: Dim | None) -> bool:
    if length is None:
        return cut.step == 1 and cut.start == 0 and isinstance(cut.end, int) and cut.end >= TO_THE_END
    return cut.step == 1 and sliced_length(cut, length) == length


def span(node: Node) -> Span | None:
    """What a Slice takes, if that is one stretch of one axis."""
    cuts, shape = real_cuts(node), dims(node.inputs[0])
    if cuts is None or shape is None or len(cuts) != 1:
        return None
    ((axis, (start, end, step)),) = cuts.items()
    start, end = (None if bound is None else position(bound, shape[axis]) for bound in (start, end))
    if step != 1 or start is None or end is None or not _is_size(end - start, shape[axis]):
        return None
    return Span(axis, start, end)


def indices(cut: Cut, length: Dim) -> range | None:
    """The positions that are taken, if they are the same in every run."""
    taken = cut.as_slice
    if taken is None or not isinstance(length, int):
        return None
    # Where Python would take nothing, ONNX moves a start that is before the first element onto it.
    return range(length)[slice(max(taken.start, -length), taken.stop, taken.step)]


def sliced_length(cut: Cut, length: Dim) -> Dim | None:
    if cut.start is None or cut.end is None:
        return None
    if (taken := indices(cut, length)) is not None:
        return len(taken)
    if cut.step == -1 and cut.start == -1 and at_most(cut.end, -_ENDLESS):
        return length
    start, end = position(cut.start, length), position(cut.end, length)
    if cut.step > 0 and start is not None and end is not None and _is_size(end - start, length):
        return (end - start + cut.step - 1) // cut.step
    return function_of("slice", length, *cut)


def position(bound: Dim, length: Dim) -> Dim | None:
    """Where a bound of a forward Slice lands, between 0 and the length."""
    if isinstance(bound, int) and isinstance(length, int):
        return slice(bound, None).indices(length)[0]
    if bound == length or (isinstance(bound, int) and bound >= _ENDLESS):
        return length
    if _is_size(bound, length):
        return bound if _is_size(length - bound, length) else minimum(bound, length)
    return length + bound if at_most(bound, -1) and at_most(0, length + bound) else None


def _is_size(number: Dim, length: Dim) -> bool:
    """Whether the number is never negative, given that `length` is not: 2n − 1 ≥ 0 proves n − 1 ≥ 0."""
    return at_most(0, number) or at_most(length, number) or at_most(length - 1, 2 * number)
