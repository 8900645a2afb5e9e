"""Turning dims into nodes: the shape tensors that hold them at run time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import Node, Value

from onnxopt.graph.nodes import first_input, given_inputs, kind, operand, upstream
from onnxopt.graph.ops import MEASURES
from onnxopt.graph.shapes.symbols import Dim, Symbolic, quotient
from onnxopt.graph.values import Dims, dims, is_float, is_pinned, rank, readers, static_dim
from onnxopt.rewrite import Builder
from onnxopt.rewrite.builder import Unavailable

_USUAL_LENGTH = 64


class SizeUnavailable(Unavailable):
    """A size is needed at run time, and no value at hand has it as a dim."""


class Origin(NamedTuple):
    """Where a size can be read: from an axis of the value, or, with no axis, as the value's one element."""

    value: Value
    axis: int | None


def known_dims(value: Value | None) -> Dims:
    """The proven dims, which are empty if the rank is unknown."""
    return dims(value) or ()


def usual_size(shape: Dims) -> int:
    """The number of elements, if each dynamic dim has a usual length."""
    return math.prod(dim if isinstance(dim, int) else _USUAL_LENGTH for dim in shape)


def origins_in(values: Iterable[Value]) -> dict[Dim, Origin]:
    """For each dynamic dim of the values, the first axis that has it."""
    found: dict[Dim, Origin] = {}
    for value in values:
        for axis, dim in enumerate(known_dims(value)):
            if isinstance(dim, Symbolic):
                found.setdefault(dim, Origin(value, axis))
    return found


def shape_tensor(g: Builder, sizes: Sequence[Dim], at_hand: Sequence[Value] = ()) -> Value:
    """These sizes as a vector. Symbols are read off the graph's inputs, or else the values at hand."""
    return SizeWriter(g).tensor(sizes, origins_in([*g.graph.inputs, *at_hand]))


def size_of(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The dims of x along these axes, as a vector: a constant where they are all static."""
    return SizeWriter(g).read(x, axes)


class SizeWriter:
    """Writes shape tensors, and no op or constant twice."""

    def __init__(self, g: Builder) -> None:
        self._g = g
        self._written: dict[Hashable, Value] = {}

    def read(self, x: Value, axes: Sequence[int], *, is_scalar: bool = False) -> Value:
        """The dims of x along these axes."""
        static = [size for axis in axes if (size := static_dim(x, axis)) is not None]
        if len(static) == len(axes):
            return self._constant(static, is_scalar)
        if not is_scalar and list(axes) == list(range(rank(x) or 0)):
            return self.op("Shape", x)
        return self.op("Gather", self.op("Shape", x), self._constant(axes, is_scalar))

    def tensor(
        self, sizes: Sequence[Dim], origins: Mapping[Dim, Origin], *, is_scalar: bool = False
    ) -> Value:
        """The sizes, computed from those in `origins`. Raises SizeUnavailable if they do not suffice."""

        def source(size: Dim) -> Hashable:
            """A key that neighbours share if they can be read by one Gather, or be one constant."""
            origin = origins.get(size)
            return origin.value if origin and origin.axis is not None else isinstance(size, int) or object()

        runs = [list(run) for _, run in itertools.groupby(sizes, source)] or [[]]
        parts = [self._run(run, origins, is_scalar) for run in runs]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def op(self, op_type: str, *inputs: Value, **operands: Any) -> Value:
        """As `Builder.op`, but an op that was written before is reused."""
        key = (op_type, inputs, *operands.values())
        if key not in self._written:
            self._written[key] = self._g.op(op_type, *inputs, **operands)
        return self._written[key]

    def _run(self, sizes: Sequence[Dim], origins: Mapping[Dim, Origin], is_scalar: bool) -> Value:
        """The tensor for a run of numbers, for dims of one value, or for a single size of any other kind."""
        if not sizes or isinstance(first := sizes[0], int):
            return self._constant([int(size) for size in sizes], is_scalar)
        if first not in origins:
            terms = [
                self._reduced("Mul", (self._run([factor], origins, is_scalar) for factor in factors))
                for factors in _sum_of_products(first, origins)
            ]
            return self._reduced("Add", terms)
        value, axis = origins[first]
        if axis is not None:
            return self.read(value, [origins[size].axis or 0 for size in sizes], is_scalar=is_scalar)
        if (rank(value) == 0) == is_scalar:
            return value
        return self.op("Squeeze" if is_scalar else "Unsqueeze", value, axes=(0,))

    def _reduced(self, op_type: str, values: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(self.op, op_type), values)

    def _constant(self, numbers: Sequence[int], is_scalar: bool) -> Value:
        key = numbers[0] if is_scalar else tuple(numbers)
        if key not in self._written:
            self._written[key] = self._g.constant(np.array(key, np.int64))
        return self._written[key]


def _sum_of_products(size: Symbolic, origins: Mapping[Dim, Origin]) -> list[list[Dim]]:
    """The size in terms of its symbols if they all have an origin, or else as a multiple of one that has."""
    if all(atom in origins for atom in size.atoms):
        return size.products
    for known in origins:
        if (rest := quotient(size, known)) is not None:
            return [[known, rest]]
    raise SizeUnavailable("it needs a size that no value holds")


def measured_by(nodes: Iterable[Node]) -> list[Value]:
    """The values off which the nodes' later inputs, such as the target of a Reshape, are read."""
    settings = [value for node in nodes for value in node.inputs[1:] if value is not None]
    arithmetic = upstream(settings, lambda node: kind(node) not in MEASURES and not is_float(node.outputs[0]))
    sources = (
        value.producer() for value in (*settings, *(v for node in arithmetic for v in given_inputs(node)))
    )
    return [first_input(node) for node in dict.fromkeys(sources) if node and kind(node) in MEASURES]


def only_data_reader(value: Value) -> Node | None:
    """The one node that needs the value's elements, if nothing else does. Shape nodes may read it too."""
    found = [node for node in readers(value) if kind(node) != "Shape" or node.graph is not value.graph]
    return found[0] if len(found) == 1 and not is_pinned(value) and found[0].graph is value.graph else None


def remeasured(g: Builder, value: Value, at_hand: Sequence[Value]) -> dict[Value, Value]:
    """Replacements for the results of the value's Shape nodes, so that the value itself can go."""
    shapes = (node for node in readers(value) if kind(node) == "Shape")
    return {
        node.outputs[0]: shape_tensor(
            g, known_dims(value)[operand(node, "start") : operand(node, "end")], at_hand
        )
        for node in shapes
    }


def remeasured_along(g: Builder, chain: Sequence[Node]) -> dict[Value, Value]:
    """As `remeasured`, for the results of a chain of nodes, each from what comes before it."""
    results, found = {node.outputs[0] for node in chain}, {}
    for count, node in enumerate(chain, start=1):
        at_hand = [value for value in measured_by(chain[:count]) if value not in results]
        found.update(remeasured(g, node.outputs[0], [*at_hand, first_input(chain[0])]))
    return found
