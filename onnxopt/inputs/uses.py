"""What a model does with the numbers in an input, which tells what they may be."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.nodes import input_at, kind, operand
from onnxopt.graph.ops import ELEMENTWISE, MEASURES, PICKING, RESHAPES
from onnxopt.graph.slicing import indices, slices
from onnxopt.graph.values import (
    SMALL,
    Dim,
    constant,
    dim_at,
    dims,
    is_constant,
    name_of,
    rank,
    readers,
    scalar,
    size,
    static_dim,
)

_ML, _MS = "ai.onnx.ml.", "com.microsoft."
_PICK_COLUMNS = f"{_ML}ArrayFeatureExtractor"
# They move the elements of their first input about, or of any.
_MOVING = PICKING | {"Cast", "Ceil", "Floor", "Round", "StringNormalizer", _PICK_COLUMNS, f"{_MS}Tokenizer"}
_JOINING = frozenset({"Concat", "Where"})
_ORDERINGS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
# By an op and one of its inputs, which holds indices: the input that they index, and along which axis.
_TABLES = {
    ("NegativeLogLikelihoodLoss", 1): (0, 1),
    ("RoiAlign", 2): (0, 0),
    ("RotaryEmbedding", 3): (1, 0),
    ("SoftmaxCrossEntropyLoss", 1): (0, 1),
    (_PICK_COLUMNS, 1): (0, -1),
    (f"{_MS}GroupQueryAttention", 9): (7, 0),
    (f"{_MS}RotaryEmbedding", 1): (2, 0),
    **{(f"{_MS}{q}EmbedLayerNormalization", 0): (2, 0) for q in ("", "Q")},
    **{(f"{_MS}{q}EmbedLayerNormalization", 1): (4, 0) for q in ("", "Q")},
    (f"{_MS}EmbedLayerNormalization", 8): (3, 0),
}
# Inputs of fused ops that are a mask or, with one axis, the length of each row.
_MASKS = {
    (f"{_MS}Attention", 3),
    (f"{_MS}EmbedLayerNormalization", 7),
    (f"{_MS}MultiHeadAttention", 4),
    (f"{_MS}QAttention", 5),
    (f"{_MS}QEmbedLayerNormalization", 7),
}
# The attributes that list what an op recognizes in its first input.
_VOCABULARIES = {
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
    f"{_ML}CategoryMapper": ("cats_strings", "cats_int64s"),
    f"{_ML}DictVectorizer": ("string_vocabulary", "int64_vocabulary"),
    f"{_ML}LabelEncoder": ("keys_strings", "classes_strings", "keys_int64s", "keys_floats"),
    f"{_ML}OneHotEncoder": ("cats_strings", "cats_int64s"),
}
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
# These hold sizes too, but cannot make a result larger.
_BOUNDS = {("Reshape", 1), ("Slice", 1), ("Slice", 2)}
_NUMERALS = ("0", "1", "2", "5", "12")
_MOST_STEPS = 32


class Read(NamedTuple):
    """A node that reads an input's elements, perhaps after they were moved about."""

    node: Node
    # At which of the node's inputs.
    place: int
    # Up to how much has been added to them.
    offset: int
    # Which of the input's columns they come from. None stands for all.
    columns: tuple[int, ...] | None


class Vocabulary(NamedTuple):
    """The only values that mean something in some columns of an input, or in all of them."""

    columns: tuple[int, ...] | None
    words: list[Any]


@dataclass
class Uses:
    # For each table that the numbers index, how many entries they can reach. None where that is unknown.
    tables: list[Dim | None] = field(default_factory=list)
    # The constants that they are tested against.
    compared: list[int] = field(default_factory=list)
    vocabularies: list[Vocabulary] = field(default_factory=list)
    # Where they are taken as sizes or scales.
    sizes: list[Read] = field(default_factory=list)
    is_mask: bool = False
    # Whether each number is the length of a row of another input, and the dims that it may be the length of.
    is_length: bool = False
    lengths: list[Dim] = field(default_factory=list)


def uses_of(value: Value) -> Uses:
    """What the model does with the elements of an input."""
    name = name_of(value).lower()
    uses = Uses(is_mask="mask" in name)
    is_integer = value.dtype is not None and value.dtype.is_integer()
    for read in _reads(value):
        uses.tables += [None if rows is None else rows - read.offset for rows in _table_sizes(read)]
        if words := _vocabulary(read, value):
            uses.vocabularies.append(Vocabulary(read.columns, words))
        if read.place in _SIZE_OPERANDS.get(op := kind(read.node), ()) or (op, read.place) in _BOUNDS:
            uses.sizes.append(read)
        if is_integer:
            _note_integer_use(read, uses)
    is_one_per_row = rank(value) in (0, 1) or (rank(value) == 2 and static_dim(value, 1) == 1)
    if is_integer and is_one_per_row and not uses.tables:
        uses.is_length = "len" in name or bool(uses.lengths) or _is_compared_with_positions(value)
    return uses


def _table_sizes(read: Read) -> list[Dim | None]:
    node, op = read.node, kind(read.node)
    match op, read.place:
        case "Gather" | "GatherElements" | "ScatterElements", 1:
            return [dim_at(node.inputs[0], operand(node, "axis"))]
        case "com.microsoft.GatherBlockQuantized", 1:
            return [dim_at(node.inputs[0], operand(node, "gather_axis", 0))]
        case "GatherND" | "ScatterND", 1:
            start, count = operand(node, "batch_dims", 0), static_dim(node.inputs[1], -1) or 1
            return [dim_at(node.inputs[0], axis) for axis in range(start, start + count)]
        case "OneHot", 0:
            return [int(scalar(node.inputs[1]) or 1)]
    if (op, read.place) in _TABLES:
        table, axis = _TABLES[op, read.place]
        return [dim_at(input_at(node, table), axis)]
    return []


def _vocabulary(read: Read, value: Value) -> list[Any]:
    node, is_text = read.node, value.dtype == ir.DataType.STRING
    if is_text and kind(node) == "Equal":
        words = constant(node.inputs[1 - read.place])
        return [] if words is None else [*(word.decode() for word in words.flat), "other"]
    if is_text and kind(node) == "Cast" and operand(node, "to") != ir.DataType.STRING:
        return list(_NUMERALS)
    names = _VOCABULARIES.get(kind(node), ())
    # A map has no type here, and only one of its op's lists is there.
    fitting = (name for name in names if value.dtype is None or is_text == name.endswith("_strings"))
    return next((list(words) for name in fitting if (words := operand(node, name))), [])


def _note_integer_use(read: Read, uses: Uses) -> None:
    node, op = read.node, kind(read.node)
    other = input_at(node, 1 - read.place) if read.place < 2 else None
    match op, read.place:
        case "Equal", _:
            uses.compared += [number - read.offset for number in _numbers(other)]
        case "Sub", 1:
            uses.is_mask |= scalar(other) == 1
        case "Cast", _:
            uses.is_mask |= operand(node, "to") == ir.DataType.BOOL
        case "GRU" | "LSTM" | "RNN", 4:
            uses.lengths += filter(None, [dim_at(node.inputs[0], operand(node, "layout", 0))])
        case "ReverseSequence", 1:
            uses.lengths += filter(None, [dim_at(other, operand(node, "time_axis"))])
    if (op, read.place) in _MASKS and rank(node.inputs[read.place]) == 1:
        uses.lengths += filter(None, [dim_at(node.inputs[0], 1)])
    elif (op, read.place) in _MASKS:
        uses.is_mask = True
    elif op in _ORDERINGS and _holds_positions(other):
        uses.lengths += dims(other) or ()


def _holds_positions(value: Value | None) -> bool:
    """Whether the value counts 0, 1, 2 and so on along an axis."""
    while value is not None and (node := value.producer()) is not None and kind(node) in _MOVING:
        value = node.inputs[0]
    if value is not None and kind(value.producer()) == "Range":
        return True
    numbers = constant(value)
    return numbers is not None and numbers.size > 2 and numbers.ravel()[:3].tolist() == [0, 1, 2]


def _is_compared_with_positions(value: Value) -> bool:
    """Whether a mask is made of the numbers after some arithmetic, as it is behind a strided layer."""
    nodes = _downstream(value, lambda node: kind(node) in ELEMENTWISE | PICKING, _MOST_STEPS)
    return any(kind(node) in _ORDERINGS and any(map(_holds_positions, node.inputs)) for node in nodes)


def switch_settings(value: Value) -> list[int]:
    """For one number that decides an If: the values that the model names, and then one that it does not."""
    if (
        size(value) != 1
        or value.dtype is None
        or not (value.dtype.is_integer() or value.dtype.name == "BOOL")
    ):
        return []
    nodes = _downstream(value, lambda node: kind(node) in ELEMENTWISE | RESHAPES, _MOST_STEPS // 2)
    if not any(kind(node) == "If" for node in nodes):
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
    reached = {value}
    nodes = list(_downstream(value, lambda node: kind(node) not in MEASURES))
    reached.update(output for node in nodes if kind(node) not in MEASURES for output in node.outputs)
    return any(input_at(node, i) in reached for node in nodes for i in _SIZE_OPERANDS.get(kind(node), ()))


def sets_an_image_size(value: Value) -> bool:
    """Whether the numbers, perhaps scaled by constants, are the size that a Resize gives its result."""

    def keeps_meaning(node: Node) -> bool:
        is_by_a_constant = kind(node) in ELEMENTWISE and any(map(is_constant, node.inputs))
        return is_by_a_constant or kind(node) in _MOVING | _JOINING

    nodes = list(_downstream(value, keeps_meaning, _MOST_STEPS))
    reached = {value, *(output for node in nodes if keeps_meaning(node) for output in node.outputs)}
    return any(kind(node) == "Resize" and input_at(node, 3) in reached for node in nodes)


def _downstream(value: Value, through: Callable[[Node], bool], limit: int | None = None) -> Iterator[Node]:
    """The readers of the value and, past the nodes that `through` accepts, of up to `limit` values more."""
    reached, pending = {value}, [value]
    for current in pending:
        for node in readers(current):
            yield node
            if through(node) and (limit is None or len(reached) < limit):
                pending += [output for output in node.outputs if output not in reached]
                reached.update(node.outputs)


def _reads(value: Value) -> Iterator[Read]:
    """Each node that reads the value's elements."""
    found: dict[Value, tuple[int, tuple[int, ...] | None]] = {value: (0, None)}
    pending = [value]
    for current in pending:
        offset, columns = found[current]
        for node in readers(current):
            op, place = kind(node), node.inputs.index(current)
            yield Read(node, place, offset, columns)
            shifts = _numbers(node.inputs[1 - place]) if op == "Add" or (op, place) == ("Sub", 0) else []
            if shifts or op in _JOINING or (op in _MOVING and place == 0):
                added = -min(shifts) if op == "Sub" else max(shifts, default=0)
                for output in (output for output in node.outputs if output not in found):
                    is_whole = columns is None and dims(current) == dims(value)
                    found[output] = offset + max(added, 0), _columns(node, output) if is_whole else columns
                    pending.append(output)


def _columns(node: Node, result: Value) -> tuple[int, ...] | None:
    """The places along the last axis that a node picks for one of its results, if it picks some."""
    last, width = (rank(node.inputs[0]) or 0) - 1, static_dim(node.inputs[0], -1)
    is_along_last = operand(node, "axis", -1) in (-1, last)
    if width is None:
        return None
    if kind(node) in ("Gather", _PICK_COLUMNS) and is_along_last:
        return tuple(index for index in _numbers(node.inputs[1]) if -width <= index < width) or None
    if kind(node) == "Split" and is_along_last:
        widths = [static_dim(value, -1) or 0 for value in node.outputs[: node.outputs.index(result) + 1]]
        return tuple(range(sum(widths[:-1]), sum(widths))) or None
    if kind(node) == "Slice" and (cut := (slices(node) or {}).get(last)) is not None:
        return tuple(indices(cut, width) or ()) or None
    return None


def _numbers(value: Value | None) -> list[int]:
    """The whole numbers in a small constant, even if a Cast or an Unsqueeze has yet to be folded."""
    while value is not None and (node := value.producer()) is not None and kind(node) in RESHAPES | {"Cast"}:
        value = node.inputs[0]
    array = constant(value) if value is not None and (size(value) or 0) <= SMALL else None
    numbers = [] if array is None or array.dtype.kind not in "iuf" else array.ravel().tolist()
    return [int(number) for number in numbers if float(number).is_integer()]
