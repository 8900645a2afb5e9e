"""The dynamic dims of a model's inputs, and the part that each plays: batch, cache, tokens or free."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from onnx_ir import Value

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.shapes.evaluation import free_symbols
from onnxopt.graph.values import Dim, dims, name_of, readers
from onnxopt.inputs.constraints import Constraint
from onnxopt.inputs.uses import uses_of

Shapes: TypeAlias = dict[str, tuple[int, ...]]

# Exporters' names for a first axis that is no batch.
_SEQUENCE_LABEL = re.compile(r"seq|time|frame|len|token|node|point|^t$")


@dataclass(frozen=True)
class Axis:
    """A dynamic dim of an input."""

    input: str
    index: int
    rank: int = field(compare=False)
    # Its name in the file, if it has one.
    label: str = field(compare=False)
    # What shape inference knows it as.
    symbol: Dim | None = field(compare=False)

    @property
    def from_end(self) -> int:
        return self.rank - self.index

    def mentions(self, word: str) -> bool:
        return word in f"{self.input} {self.label}".lower()


Assignment: TypeAlias = dict[Axis, int]


class Axes:
    """A model's dynamic axes by their parts. It keeps no hold on the model, which may be rewritten."""

    def __init__(self, model: Model, constraints: Sequence[Constraint]) -> None:
        values = {name_of(value): value for value in model.required_inputs}
        fixed = _fixed_sizes(constraints, {(dims(value) or (0,))[0] for value in values.values()})
        self.declared = {name: _declared(value, fixed) for name, value in values.items()}
        self.all = [
            Axis(name, index, len(shape), dim, proven[index] if (proven := dims(values[name])) else None)
            for name, shape in self.declared.items()
            for index, dim in enumerate(shape)
            if isinstance(dim, str)
        ]
        # The symbols of the dims that are declared as dynamic, though the graph takes one size only.
        self.fixed = fixed
        self.batch = self._batch_axes(model, values, constraints)
        others = [axis for axis in self.all if axis not in self.batch]
        # A decoder's cache holds the tokens so far. Its mask covers those and the new ones.
        own = [axis for axis in others if not axis.mentions("encoder")]
        self.cache = [a for a in own if a.rank > 2 and _is_cache(a, values[a.input])]
        shared = {a.label for a in others if a.label and not a.mentions("mask") and a not in self.cache}
        masks = (a for a in own if "mask" in a.input.lower() and a.from_end == 1)
        self.context = [axis for axis in masks if self.cache and axis.label not in shared]
        self.free = [axis for axis in others if axis not in self.cache + self.context]
        self._token_input = self._find_token_input(values) if self.cache else None
        # The axes that count a decoder's new tokens.
        self.tokens = self._token_axes(values)

    def _batch_axes(
        self, model: Model, values: Mapping[str, Value], constraints: Sequence[Constraint]
    ) -> list[Axis]:
        uses = {name: uses_of(value) for name, value in values.items()}
        indexed = {dim for each in uses.values() for dim in each.tables if dim is not None}
        recurrent = (node for node in model.nodes() if kind(node) in ("GRU", "LSTM", "RNN"))
        steps = {shape[0] for n in recurrent if not operand(n, "layout") and (shape := dims(n.inputs[0]))}
        found = [axis for axis in self.all if "batch" in axis.label.lower() and axis.rank > 1]
        for axis in self.all:
            if axis.index or axis.rank == 1 or any(each.input == axis.input for each in found):
                continue
            second = [each for each in self.all if (each.input, each.index) == (axis.input, 1)]
            if axis.symbol in steps or _SEQUENCE_LABEL.search(axis.label.lower()):
                found += second if axis.rank > 2 or axis.symbol in steps else []
            elif axis.symbol not in indexed:  # As the nodes of a graph are by its edges.
                found.append(axis)
        symbols = {axis.symbol for axis in found}
        ties = [{each.left, each.right} for each in constraints if each.relation == "=="]
        found += [a for a in self.all if any(a.symbol in pair and pair & symbols for pair in ties)]
        labels = {axis.label for axis in found if axis.label}
        lengths = [axis for axis in self.all if axis.rank == 1 and uses[axis.input].is_length]
        return [axis for axis in self.all if axis in found + lengths or axis.label in labels]

    def _find_token_input(self, values: Mapping[str, Value]) -> str | None:
        special = {axis.input for axis in self.cache + self.context}
        names = [name for name, shape in self.declared.items() if len(shape) > 1 and name not in special]
        names = [name for name in names if not re.search("mask|encoder|cross", name.lower())]
        return min(names, key=lambda name: not _is_integer(values[name]), default=None)

    def _token_axes(self, values: Mapping[str, Value]) -> list[Axis]:
        first = next((a for a in self.free if (a.input, a.index) == (self._token_input, 1)), None)
        if first is None:
            return []
        if first.label:
            return [axis for axis in self.free if axis.label == first.label]
        alike = (a for a in self.free if _is_integer(values[a.input]) and not a.mentions("encoder"))
        return list(dict.fromkeys((first, *alike)))

    def peers(self, axis: Axis) -> list[Axis]:
        """The axis, and those that have its name or play its part."""
        role = next((group for group in (self.batch, self.cache, self.tokens) if axis in group), [axis])
        return [each for each in self.all if each in role or (axis.label and each.label == axis.label)]

    def sizes_in(self, shapes: Shapes) -> Assignment:
        """The size of each axis that these shapes have."""
        return {a: shapes[a.input][a.index] for a in self.all if len(shapes.get(a.input, ())) == a.rank}

    def shapes(self, sizes: Mapping[Axis, int]) -> Shapes:
        """The shapes of all inputs. An axis that has no size gets 1."""
        shapes = {
            name: [n if isinstance(n, int) else 1 for n in each] for name, each in self.declared.items()
        }
        for axis, size in sizes.items():
            shapes[axis.input][axis.index] = size
        return {name: tuple(shape) for name, shape in shapes.items()}

    def new_tokens(self, sizes: Mapping[Axis, int]) -> int:
        """How many tokens a decoder is given beside its cache."""
        return 1 if self._token_input is None else self.shapes(sizes)[self._token_input][1]

    def with_context(self, sizes: Assignment) -> Assignment:
        """The sizes, with a decoder's mask as long as its cache and its new tokens together."""
        if not self.context:
            return sizes
        return sizes | dict.fromkeys(self.context, sizes.get(self.cache[0], 1) + self.new_tokens(sizes))

    def phase(self, shapes: Shapes) -> Literal["prefill", "decoding step"] | None:
        """What a decoder does at these shapes. It is None for a model that has no cache."""
        if not self.cache:
            return None
        sizes = self.sizes_in(shapes)
        return "decoding step" if sizes.get(self.cache[0]) and self.new_tokens(sizes) == 1 else "prefill"

    def single_row(self, base: Shapes) -> Shapes:
        """The shapes with a batch of one."""
        return self._shrunk(base, self.batch, 1)

    def emptied(self, base: Shapes) -> Iterator[Shapes]:
        """The shapes with one dynamic dim of 0: first the batch, and then each other axis with its peers."""
        groups = [self.batch]
        for axis in self.free:
            peers = [a for a in self.free if (a.label or a.from_end) == (axis.label or axis.from_end)]
            groups += [peers] if peers not in groups else []
        # Two inputs may share a length under different names, or have different lengths under none.
        groups += [self.free] if self.free not in groups else []
        groups += [[axis] for axis in self.free if not axis.label and [axis] not in groups]
        for group in groups:
            if (shapes := self._shrunk(base, group, 0)) != base:
                yield shapes

    def _shrunk(self, base: Shapes, axes: Sequence[Axis], size: int) -> Shapes:
        shapes = {name: list(shape) for name, shape in base.items()}
        for axis in self.sizes_in(base).keys() & axes:
            shapes[axis.input][axis.index] = min(size, base[axis.input][axis.index])
        return {name: tuple(shape) for name, shape in shapes.items()}


def _fixed_sizes(constraints: Sequence[Constraint], leading: set[Dim]) -> dict[Dim, int]:
    """The dims that must have one size. A batch of 1 broadcasts with any other, and so stays dynamic."""
    fixed: dict[Dim, int] = {}
    for each in constraints:
        for dim, size in ((each.left, each.right), (each.right, each.left)):
            is_binding = each.relation == "==" or (each.relation == "broadcasts with" and dim not in leading)
            if is_binding and isinstance(size, int) and free_symbols(dim) == {dim}:
                fixed.setdefault(dim, size)
    return fixed


def _declared(value: Value, fixed: Mapping[Dim, int]) -> list[int | str]:
    """An input's dims: a number, or else a name, which may be empty. An unknown rank counts as 2."""
    if value.shape is None:
        return [] if value.type is None else ["", ""]
    declared: list[int | str] = []
    for stated, proven in zip(value.shape, dims(value) or [-1] * len(value.shape), strict=True):
        if isinstance(stated, int) and stated >= 0:
            declared.append(stated)
        else:
            label = getattr(stated, "value", None) or ""
            declared.append(fixed.get(proven, "" if label == "?" else label))
    return declared


def _is_integer(value: Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()


def _is_cache(axis: Axis, value: Value) -> bool:
    """Whether the model hands the input back, longer along this axis."""
    if axis.mentions("mask"):
        return False
    if "past" in axis.label.lower() or (axis.mentions("past") and axis.from_end == 2 and axis.rank > 3):
        return True
    return any(
        kind(node) == "Concat"
        and node.inputs[0] is value
        and operand(node, "axis") % axis.rank == axis.index
        and node.outputs[0].is_graph_output()
        for node in readers(value)
    )
