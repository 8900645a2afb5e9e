"""Following a set of lanes through a graph, Reshapes included, and redoing its nodes on fewer of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.emptiness import reshape_to
from onnxopt.analysis.lanes import dims_operand, lanes
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.ops import RESHAPES
from onnxopt.graph.shapes.symbols import product, quotient
from onnxopt.graph.values import Dim, Dims, dims, set_dims
from onnxopt.rewrite import Builder


class Unspellable(Exception):
    """A size is needed at run time, and no value at hand has it as a dim."""


@dataclass(frozen=True)
class Stripe:
    """Lanes that are a factor of an axis, whose length is outer · count · inner.

    In [sequence, batch · heads, width] the batch is Stripe(axis=1, count=batch, inner=heads).
    """

    axis: int
    count: Dim
    outer: Dim = 1
    inner: Dim = 1

    @property
    def length(self) -> Dim:
        return self.outer * self.count * self.inner

    @property
    def is_whole_axis(self) -> bool:
        return self.outer == self.inner == 1

    def within(self, shape: Dims, count: Dim) -> Dims:
        """The dims that `shape` would have with `count` lanes."""
        return (*shape[: self.axis], self.outer * count * self.inner, *shape[self.axis + 1 :])

    def reshaped(self, before: Dims, after: Dims) -> Stripe | None:
        """Where the lanes are after a Reshape, unless it spreads them over several axes."""
        above, below = (
            product(before[: self.axis]) * self.outer,
            self.inner * product(before[self.axis + 1 :]),
        )
        for axis, length in enumerate(after):
            if (both := quotient(length, self.count)) is None:
                continue
            # Either side proves it, and the other may hold a size that nothing is known about.
            inner = quotient(below, product(after[axis + 1 :]))
            if inner is not None and (outer := quotient(both, inner)) is not None:
                return Stripe(axis, self.count, outer, inner)
            outer = quotient(above, product(after[:axis]))
            if outer is not None and (inner := quotient(both, outer)) is not None:
                return Stripe(axis, self.count, outer, inner)
        return None


# For each input of a node, where it has the lanes, or None if they all share it.
Sources: TypeAlias = list[Stripe | None]


def known_dims(value: Value | None) -> Dims:
    return dims(value) or ()


def sources(node: Node, stripe: Stripe, output: int = 0) -> Sources | None:
    """As `lanes`, for a stripe of an output. An input may still prove to be shorter, and be broadcast."""
    if (axes := lanes(node, stripe.axis, output)) is not None:
        return [None if axis is None else replace(stripe, axis=axis) for axis in axes]
    if kind(node) not in RESHAPES:
        return None
    source = stripe.reshaped(known_dims(node.outputs[0]), known_dims(node.inputs[0]))
    return None if source is None else [source, *[None] * (len(node.inputs) - 1)]


def spans(stripe: Stripe, value: Value | None) -> bool:
    """Whether the value is proven to have all of the stripe's lanes."""
    return known_dims(value)[stripe.axis : stripe.axis + 1] == (stripe.length,)


def redo(
    g: Builder, node: Node, inputs: Sequence[Value | None], shapes: Sequence[Dims | None]
) -> list[Value]:
    """The node's results on inputs with other numbers of lanes, which gives them these dims."""
    index, shape, given = dims_operand(node), shapes[0] or (), list(inputs)
    # A Squeeze that names no axes would take a single lane for one of its own.
    if kind(node) == "Reshape" or (kind(node) == "Squeeze" and not operand(node, "axes")):
        assert given[0] is not None
        return [reshape(g, given[0], shape, node if kind(node) == "Reshape" else None)]
    if index is not None:
        if kind(node) == "Expand":
            own = (*[1] * len(shape), *known_dims(given[0]))[-len(shape) :]
            shape = tuple(1 if dim == there else dim for dim, there in zip(shape, own, strict=True))
        given[index] = shape_tensor(g, shape, [value for value in given[:index] if value is not None])
    results = list(g.node(kind(node), *given, like=node).outputs)
    for old, new, proven in zip(node.outputs, results, shapes, strict=True):
        new.type = old.type
        set_dims(new, proven)
        if not old.name:
            new.name = ""
    return results


def on_axis(g: Builder, x: Value, stripe: Stripe, count: Dim, act: Callable[[Value, int], Value]) -> Value:
    """Have `act` leave `count` lanes of x. It is given a view in which they have an axis to themselves."""
    shape, axis = known_dims(x), stripe.axis
    if stripe.is_whole_axis:
        result = act(x, axis)
    else:
        before, after = (*shape[:axis], stripe.outer), (stripe.inner, *shape[axis + 1 :])
        apart = act(reshape(g, x, (*before, stripe.count, *after)), axis + 1)
        set_dims(apart, (*before, count, *after))
        result = reshape(g, apart, stripe.within(shape, count))
    set_dims(result, stripe.within(shape, count))
    return result


def reshape(g: Builder, x: Value, shape: Dims, like: Node | None = None) -> Value:
    """x with these dims, by a constant target where one will do."""
    own = known_dims(x)
    if own == shape:
        return x
    target = [0 if not isinstance(d, int) and own[at : at + 1] == (d,) else d for at, d in enumerate(shape)]
    # A −1 cannot be resolved in an empty tensor, so it stands only beside numbers.
    symbolic = [at for at, dim in enumerate(shape) if not isinstance(dim, int)]
    if len(symbolic) == 1 and target[symbolic[0]] != 0:
        target[symbolic[0]] = -1
    if all(isinstance(entry, int) for entry in target):
        result = g.op("Reshape", x, shape_tensor(g, target), like=like, allowzero=None)
    else:
        result = reshape_to(g, x, shape_tensor(g, shape, [x]), like)
    set_dims(result, shape)
    return result


def shape_tensor(g: Builder, shape: Sequence[Dim], at_hand: Sequence[Value] = ()) -> Value:
    """These sizes as a vector. Symbols are read off the graph's inputs, or else the values at hand."""
    if all(isinstance(dim, int) for dim in shape):
        return g.constant(np.array(shape, np.int64))
    holders = [*g.graph.inputs, *at_hand]
    parts = [_size(g, dim, holders) for dim in shape]
    return parts[0] if len(parts) == 1 else g.op("Concat", *parts, axis=0)


def _size(g: Builder, size: Dim, holders: Sequence[Value]) -> Value:
    """A product of dims and a number."""
    places = {
        dim: (value, axis)
        for value in reversed(holders)
        for axis, dim in enumerate(known_dims(value))
        if not isinstance(dim, int)
    }
    factors: list[Value] = []
    while not isinstance(size, int):
        dim = size if size in places else next((d for d in places if quotient(size, d) is not None), None)
        if dim is None or (rest := quotient(size, dim)) is None:
            raise Unspellable
        value, axis = places[dim]
        factors.append(g.op("Gather", g.op("Shape", value), [axis]))
        size = rest
    if size != 1 or not factors:
        factors.append(g.constant(np.array([size], np.int64)))
    return functools.reduce(lambda a, b: g.op("Mul", a, b), factors)
