"""What a model does with the numbers in an input, which tells what they may be."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.nodes import input_at, kind, operand
from onnxopt.graph.ops import ELEMENTWISE, MEASURES, PICKING, RESHAPES
from onnxopt.graph.values import SMALL, constant, name_of, readers, scalar, size, static_dim

# They move the elements of their first input about, or of any.
_MOVING = PICKING | {"Cast"}
_JOINING = frozenset({"Concat", "Where"})
# The inputs of an op whose numbers set how large its result is.
_SIZE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Tile": (1,),
    "Upsample": (1,),
}
_MOST_STEPS_TO_A_BRANCH = 16


@dataclass
class Uses:
    # For each table that the numbers index, how many entries they can reach.
    tables: list[int] = field(default_factory=list)
    # The constants that they are tested against.
    compared: list[int] = field(default_factory=list)
    is_mask: bool = False


def uses_of(value: Value) -> Uses:
    uses = Uses(is_mask="mask" in name_of(value).lower())
    is_integer = value.dtype is not None and value.dtype.is_integer()
    for node, index, offset in _readers_of_contents(value) if is_integer else ():
        match kind(node), index:
            case "Gather" | "GatherElements" | "ScatterElements", 1:
                uses.tables.append((static_dim(node.inputs[0], operand(node, "axis")) or 1) - offset)
            case "GatherND" | "ScatterND", 1:
                start = operand(node, "batch_dims", 0)
                axes = range(start, start + (static_dim(node.inputs[1], -1) or 1))
                uses.tables += [(static_dim(node.inputs[0], axis) or 1) - offset for axis in axes]
            case "OneHot", 0:
                uses.tables.append(int(scalar(node.inputs[1]) or 1) - offset)
            case "Equal", _:
                uses.compared += [number - offset for number in _numbers(node.inputs[1 - index])]
            case "Sub", 1:
                uses.is_mask |= scalar(node.inputs[0]) == 1
            case "Cast", _:
                uses.is_mask |= operand(node, "to") == ir.DataType.BOOL
    return uses


def switch_settings(value: Value) -> list[int]:
    """For one number that decides an If: those that the model names, and then one that it does not."""
    if size(value) != 1 or value.dtype is None or value.dtype.is_floating_point() or not _decides(value):
        return []
    named = list(dict.fromkeys(uses_of(value).compared))
    if value.dtype == ir.DataType.BOOL or not named:
        return [1, 0]
    # Half of a sample rate is a sample rate too.
    return [*named, next(n for n in (min(named) // 2, max(named) + 1) if n not in named)]


def decides_a_size(value: Value) -> bool:
    """Whether the numbers in the value set the size of a result or the length of a loop.

    Large ones could then take any amount of memory or time.
    """
    reached, pending = {value}, [value]
    for current in pending:
        for node in readers(current):
            if any(input_at(node, index) is current for index in _SIZE_OPERANDS.get(kind(node), ())):
                return True
            if kind(node) not in MEASURES:
                pending += [output for output in node.outputs if output not in reached]
                reached.update(node.outputs)
    return False


def _decides(value: Value) -> bool:
    reached = [value]
    for current in reached:
        for node in readers(current):
            if kind(node) == "If":
                return True
            if kind(node) in ELEMENTWISE | RESHAPES and len(reached) < _MOST_STEPS_TO_A_BRANCH:
                reached += node.outputs
    return False


def _readers_of_contents(value: Value) -> Iterator[tuple[Node, int, int]]:
    """The nodes that read the value's elements, at which input, and with up to how much added to them."""
    offsets, pending = {value: 0}, [value]
    for current in pending:
        for node in readers(current):
            index, offset = node.inputs.index(current), offsets[current]
            yield node, index, offset
            added = _numbers(node.inputs[1 - index]) if kind(node) == "Add" else []
            if added or kind(node) in _JOINING or (kind(node) in _MOVING and index == 0):
                fresh = [output for output in node.outputs if output not in offsets]
                offsets |= dict.fromkeys(fresh, offset + max(added, default=0))
                pending += fresh


def _numbers(value: Value | None) -> list[int]:
    """The whole numbers in a small constant, even if a Cast or an Unsqueeze has yet to be folded."""
    while value is not None and (node := value.producer()) is not None and kind(node) in RESHAPES | {"Cast"}:
        value = node.inputs[0]
    array = constant(value) if value is not None and (size(value) or 0) <= SMALL else None
    numbers = [] if array is None or array.dtype.kind not in "iuf" else array.ravel().tolist()
    return [int(number) for number in numbers if float(number).is_integer()]
