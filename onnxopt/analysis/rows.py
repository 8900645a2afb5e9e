"""Proving that the rows of a batch are independent.

A value has independent rows if row i of it depends on row i of the inputs alone: not on other rows, not on
i, and not on the size of the batch. Such a value can be computed from any part of the batch.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnx_ir import DataType, Node, Value

from onnxopt.analysis.axis_flow import REPEATING, AxisFlow, Axisless, largest_index
from onnxopt.analysis.lanes import lanes
from onnxopt.analysis.sizes import known_dims
from onnxopt.analysis.subaxis import SubAxis
from onnxopt.graph.nodes import (
    DYNAMIC,
    given_inputs,
    input_at,
    kind,
    operand,
    symbolic_operand,
)
from onnxopt.graph.ops import QUANTIZED_UNARY, RESHAPES
from onnxopt.graph.shapes.symbols import Dim, at_most, quotient
from onnxopt.graph.values import elements, rank, size, static_dim


@dataclass(frozen=True)
class RowIndex:
    """Row i holds step · i, plus something independent that lies in 0 … spread."""

    rows: SubAxis
    step: Dim = 1
    spread: Dim = 0


@dataclass(frozen=True)
class Coordinates:
    """Indices for a GatherND: in row i the first of each is i, and the others are independent."""

    rows: SubAxis


# A SubAxis tells where a value has its independent rows.
_Rows: TypeAlias = SubAxis | RowIndex | Coordinates
Fact: TypeAlias = _Rows | Axisless

# Fused and quantized ops that work row by row along their first axis, with the inputs that have the rows.
_BY_ROW = {
    "Attention": (0, 1, 2, 4, 5, 6),
    "ConvInteger": (0,),
    "GridSample": (0, 1),
    "QLinearConv": (0,),
    "RotaryEmbedding": (0, 3),
    "com.microsoft.Attention": (0, 3, 4),
    "com.microsoft.EmbedLayerNormalization": (0, 1, 7),
    "com.microsoft.MatMulNBits": (0,),
    "com.microsoft.MultiHeadAttention": (0, 1, 2, 4, 6, 7),
    "com.microsoft.QLinearAveragePool": (0,),
    "com.microsoft.QLinearGlobalAveragePool": (0,),
    "com.microsoft.SkipLayerNormalization": (0, 1),
    "com.microsoft.SkipSimplifiedLayerNormalization": (0, 1),
    **dict.fromkeys(QUANTIZED_UNARY, (0,)),
}
# Their inputs that either have the rows or are broadcast along them, each with its full rank.
_BROADCAST_BY_ROW = {
    "Attention": {3: 4},
    "com.microsoft.Attention": {5: 4},
    "com.microsoft.EmbedLayerNormalization": {8: 2},
    "com.microsoft.MultiHeadAttention": {5: 4},
}


def independent_rows(nodes: Iterable[Node], inputs: Mapping[Value, int], batch: Dim) -> dict[Value, SubAxis]:
    """The values that have independent rows, given the axis along which some values have `batch` rows.

    The nodes come producers first. Any other value that they read is taken to be the same for every batch.
    """
    analysis = _Analysis(batch, {value: SubAxis(axis, batch) for value, axis in inputs.items()})
    analysis.run(nodes)
    return {value: fact for value, fact in analysis.facts.items() if isinstance(fact, SubAxis)}


class _Analysis(AxisFlow[_Rows]):
    def follow(self, node: Node, output: int) -> Fact | None:
        axes = self.varying_axes(node.outputs[output])
        if len(axes) != 1:
            return None
        if kind(node) == "Range":
            is_plain = [elements(value) for value in node.inputs] == [[0], [self.length], [1]]
            return RowIndex(SubAxis(0, self.length)) if is_plain else None
        given = self.input_facts(node, axes)
        if any(isinstance(fact, RowIndex | Coordinates) for fact in given):
            return self._indexed(node, axes[0], given)
        return self._passed_on(node, output, axes[0], given)

    def _passed_on(self, node: Node, output: int, axis: int, given: Sequence[Fact]) -> SubAxis | None:
        """The rows of a result that has the batch at this axis, if the node keeps them apart."""
        shape = known_dims(node.outputs[output])
        if kind(node) in RESHAPES:
            return self._reshaped(node, axis, given)
        if (axes := _row_axes(node, axis, output)) is None:
            return None
        found = set()
        for fact, at in zip(given, axes, strict=True):
            if isinstance(fact, SubAxis) and fact.axis == at:
                found.add(replace(fact, axis=axis))
            elif at is not None or fact is not Axisless.SHARED:
                return None
        if not found and (inner := quotient(shape[axis], self.length)) is not None and not self.varies(inner):
            return SubAxis(axis, self.length, inner=inner)  # It repeats something shared.
        return found.pop() if len(found) == 1 and next(iter(found)).length == shape[axis] else None

    def _reshaped(self, node: Node, axis: int, given: Sequence[Fact]) -> SubAxis | None:
        rows, *others = given
        if not isinstance(rows, SubAxis) or any(fact is not Axisless.SHARED for fact in others):
            return None
        found = next(rows.placements(known_dims(node.inputs[0]), known_dims(node.outputs[0]), [axis]), None)
        return None if found is None or self.varies(found.outer * found.inner) else found

    def _indexed(self, node: Node, axis: int, given: Sequence[Fact]) -> Fact | None:
        """Follows x[arange(batch), j], as exporters spell it, to the Gather in which i cancels out."""
        if kind(node) in ("Gather", "GatherND"):
            return _own_rows(node, axis, *given)
        indices = [(at, fact) for at, fact in enumerate(given) if isinstance(fact, RowIndex | Coordinates)]
        (position, index), *more = indices
        if more or not isinstance(index, RowIndex):
            return None
        rows = self._passed_on(node, 0, axis, [index.rows if fact is index else fact for fact in given])
        if rows is None or node.outputs[0].dtype != DataType.INT64:
            return None
        if kind(node) in REPEATING:
            return replace(index, rows=rows)
        if kind(node) == "Concat":
            is_last = operand(node, "axis") in (-1, len(known_dims(node.outputs[0])) - 1)
            is_first = position == 0 and static_dim(node.inputs[0], -1) == 1
            return (
                Coordinates(rows) if is_last and is_first and (index.step, index.spread) == (1, 0) else None
            )
        if kind(node) not in ("Add", "Mul"):
            return None
        other = given_inputs(node)[1 - position]
        if kind(node) == "Add":
            largest = largest_index(other)
            return None if largest is None else RowIndex(rows, index.step, index.spread + largest)
        factor = (elements(other) or [None])[0] if size(other) == 1 else None
        if factor is None or not at_most(0, factor):
            return None
        return RowIndex(rows, index.step * factor, index.spread * factor)


def _own_rows(node: Node, axis: int, data: Fact, indices: Fact) -> SubAxis | None:
    """The rows of a Gather or a GatherND in which each row of the indices points into that of the data."""
    if not isinstance(data, SubAxis) or data.axis != 0 or data.outer != 1:
        return None
    if isinstance(indices, Coordinates) and kind(node) == "GatherND":
        is_own = data.is_whole_axis and not operand(node, "batch_dims")
    elif isinstance(indices, RowIndex) and kind(node) == "Gather":
        is_inside = indices.step == data.inner and at_most(indices.spread + 1, data.inner)
        is_own = is_inside and operand(node, "axis") == 0
    else:
        return None
    return indices.rows if is_own and indices.rows.axis == axis else None


def _row_axes(node: Node, axis: int, output: int) -> Sequence[int | None] | None:
    """As `lanes`, also for ops that no rule moves anything through, and that need only be run as they are."""
    if (axes := lanes(node, axis, output)) is not None:
        return axes
    first_only = [axis, *[None] * (len(node.inputs) - 1)]
    if kind(node) == "Tile":
        # Where the repeats set the batch, each row is a whole copy of the input.
        if static_dim(node.inputs[0], axis) is not None:
            return [None, None]
        return first_only if (elements(node.inputs[1]) or ())[axis : axis + 1] == [1] else None
    if kind(node) == "Pad" and not operand(node, "axes"):
        pads = symbolic_operand(node, "pads")
        return first_only if pads is not DYNAMIC and pads[axis :: len(pads) // 2] == [0, 0] else None
    if axis != 0:
        return None
    if kind(node) == "GatherND":
        return [0 if operand(node, "batch_dims") else None, 0]
    if kind(node) in ("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul"):
        return _along_first_axis(node, (), dict.fromkeys((0, 3), rank(node.outputs[0]) or 0))
    if kind(node) == "com.microsoft.FusedConv":
        return _along_first_axis(node, (0, 3), {})
    # Without position ids, the tables of a RotaryEmbedding have the rows.
    if kind(node) not in _BY_ROW or (kind(node) == "RotaryEmbedding" and input_at(node, 3) is None):
        return None
    if (rank(node.inputs[0]) or 0) < 2:
        return None
    return _along_first_axis(node, _BY_ROW[kind(node)], _BROADCAST_BY_ROW.get(kind(node), {}))


def _along_first_axis(node: Node, by_row: Sequence[int], broadcast: Mapping[int, int]) -> list[int | None]:
    def has_rows(index: int, value: Value) -> bool:
        if index not in broadcast:
            return index in by_row
        count = rank(value)
        return count is None or (count >= broadcast[index] and static_dim(value, 0) != 1)

    return [0 if v is not None and has_rows(index, v) else None for index, v in enumerate(node.inputs)]
