"""PyTorch exports an EmbeddingBag as a Loop over the bags, which hides the batch.

Its two exporters spell the Loop in different ways, so one trip is read symbolically instead of being matched.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.nodes import (
    first_input,
    given_inputs,
    input_at,
    kind,
    nested,
    operand,
    passed_on,
    subgraphs,
)
from onnxopt.graph.ops import RESHAPES
from onnxopt.graph.shapes.symbols import new_symbol
from onnxopt.graph.values import FLOAT, Dim, is_float, rank, scalar
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.batch.offsets import Bags, as_offsets, only_element
from onnxopt.rules.batch.tiles import batch_of

# A larger body is no bag, and this bounds the recursion through it.
_MOST_NODES = 48
_Found = TypeVar("_Found")


@rule(op("Loop", "limit", "goes_on", name="loop"), stage=Stage.RESTRUCTURE)
def stacked_bags_as_rows(g: Builder, loop: Node, limit: Value, goes_on: Value) -> Outcome:
    """Loop(Reduce(x[i·n : i·n + n])) = Reduce(Reshape(x, [-1, n])), with `--broadcast`."""
    body = subgraphs(loop)[0]
    if len(body.outputs) != 2 or len(loop.inputs) != 2 or not (trip := _trip(g, body, body.inputs[0], limit)):
        return None
    again = passed_on(body.outputs[0])
    if not scalar(goes_on) or not (again is body.inputs[1] or scalar(again)):
        return None
    return _replace(g, trip.pooled(body.outputs[1]), keepdims=0)


@rule(op("ConcatFromSequence", "results", name="concat"), stage=Stage.RESTRUCTURE)
def listed_bags_as_rows(g: Builder, concat: Node, results: Value) -> Outcome:
    """The same for `while i < bags: results.append(Reduce(x[i·n : i·n + n]))`, with `--broadcast`."""
    loop = results.producer()
    if loop is None or kind(loop) != "Loop" or (len(loop.inputs), len(loop.outputs)) != (4, 2):
        return None
    # The Loop carries the list and the counter, in either order.
    body, at = subgraphs(loop)[0], loop.outputs.index(results)
    empty, so_far, longer = loop.inputs[2 + at], body.inputs[2 + at], body.outputs[1 + at]
    first, counter, following = loop.inputs[3 - at], body.inputs[3 - at], body.outputs[2 - at]
    if (
        loop.inputs[0] is not None
        or scalar(first) != 0
        or empty is None
        or kind(empty.producer()) != "SequenceEmpty"
    ):
        return None
    test, insert = body.outputs[0].producer(), longer.producer()
    if test is None or insert is None or (kind(test), kind(insert)) != ("Less", "SequenceInsert"):
        return None
    if test.inputs[0] is not following or insert.inputs[0] is not so_far or input_at(insert, 2) is not None:
        return None
    # A Loop that makes no trip leaves nothing to concatenate, so its first condition is true.
    trip = _trip(g, body, counter, given_inputs(test)[1])
    if trip is None or trip.number(following) != trip.index + 1:
        return None
    is_plain = operand(concat, "axis") == 0 and not operand(concat, "new_axis")
    return _replace(g, trip.pooled(given_inputs(insert)[1]), keepdims=1) if is_plain else None


class _Pooled(NamedTuple):
    reduction: str
    # As [bag, position in the bag, ...].
    rows: Value
    keepdims: int


def _replace(g: Builder, pooled: _Pooled | None, keepdims: int) -> Outcome:
    if pooled is None or pooled.keepdims != keepdims:
        return None
    return g.replace(g.op(pooled.reduction, pooled.rows, axes=[1], keepdims=0))


def _trip(g: Builder, body: Graph, counter: Value, limit: Value) -> _Trip | None:
    """A trip of the Loop that stands for any, if the Loop makes one trip for each bag."""
    nodes = list(nested(body)) if batch_of(g) is not None else []
    for node in nodes if len(nodes) <= _MOST_NODES else ():
        if kind(node) in ("Gather", "Slice") and (offsets := as_offsets(first_input(node))):
            trips, listed = only_element(limit), known_dims(node.inputs[0])[0] + offsets.skipped - 1
            if trips is not None and trips in (offsets.bags.number, listed):
                return _Trip(g, offsets.bags, counter, trips, new_symbol())
    return None


@dataclass(frozen=True)
class _Trip:
    """What the values of the body are, in terms of the index of the bag."""

    g: Builder
    bags: Bags
    counter: Value
    # The number of bags, under the symbol by which inference knows it.
    trips: Dim
    index: Dim
    _views: dict[Value, Value] = field(default_factory=dict)

    def number(self, value: Value | None) -> Dim | None:
        node = None if value is None else value.producer()
        if value is self.counter:
            return self.index
        if value is None or node is None or value.graph is self.g.graph or kind(node) == "Shape":
            return self.bags.number if (held := only_element(value)) == self.trips else held
        if kind(node) in RESHAPES or (kind(node) == "Cast" and value.dtype == FLOAT):
            return self.number(node.inputs[0])
        if kind(node) in ("Gather", "Slice"):
            return self._offset(node)
        a, b = map(self.number, node.inputs) if kind(node) in ("Add", "Sub") else (None, None)
        return None if a is None or b is None else a + b if kind(node) == "Add" else a - b

    def _offset(self, node: Node) -> Dim | None:
        offsets, at = as_offsets(first_input(node)), self.number(input_at(node, 1))
        if offsets is None or offsets.bags != self.bags or at is None:
            return None
        is_single = kind(node) == "Gather" or self._cut(node) == (at, at + 1)
        is_within = at - self.index in (0, 1 - offsets.skipped)
        return (at + offsets.skipped) * self.bags.length if is_single and is_within else None

    def _cut(self, node: Node) -> tuple[Dim | None, Dim | None] | None:
        is_plain = operand(node, "axes") in (None, [0]) and operand(node, "steps") in (None, [1])
        return (self.number(input_at(node, 1)), self.number(input_at(node, 2))) if is_plain else None

    def rows(self, value: Value) -> Value | None:
        """The rows of all the bags, for a value that has a row for each member of one bag."""
        g, node, (number, length) = self.g, value.producer(), self.bags
        if node is None or value.graph is g.graph or not node.inputs:
            return None
        if kind(node) == "If":
            return self._either(node, _Trip.rows)
        x = first_input(node)
        if kind(node) == "Slice" and x.graph is g.graph and known_dims(x)[:1] == (number * length,):
            if self._cut(node) != (self.index * length, self.index * length + length):
                return None
            return self._views.setdefault(x, reshape(g, x, (number, length, *known_dims(x)[1:])))
        if kind(node) == "Gather" and x.graph is g.graph and operand(node, "axis") == 0:
            ids = self.rows(given_inputs(node)[1])
            return None if ids is None else g.op("Gather", x, ids)
        if kind(node) in RESHAPES and rank(x) == 1 and known_dims(value)[1:] == (1,):
            column = self.rows(x)
            return None if column is None else g.op("Unsqueeze", column, axes=[2])
        if kind(node) == "Mul":
            a, b = map(self.rows, given_inputs(node))
            return g.op("Mul", a, b) if a is not None and b is not None and rank(a) == rank(b) == 3 else None
        return None

    def pooled(self, value: Value) -> _Pooled | None:
        node = passed_on(value).producer()
        if node is None:
            return None
        if kind(node) == "If":
            return self._either(node, _Trip.pooled)
        if kind(node) == "Div" and is_float(value) and self.number(node.inputs[1]) == self.bags.length:
            total = self.pooled(first_input(node))
            is_mean = (
                total and total.reduction == "ReduceSum" and total.keepdims and rank(node.inputs[1]) in (0, 1)
            )
            return total._replace(reduction="ReduceMean") if total and is_mean else None
        if kind(node) not in ("ReduceMax", "ReduceMean", "ReduceSum") or operand(node, "axes") != [0]:
            return None
        rows = self.rows(first_input(node))
        return None if rows is None else _Pooled(kind(node), rows, operand(node, "keepdims"))

    def _either(self, node: Node, read: Callable[[_Trip, Value], _Found | None]) -> _Found | None:
        """The exporter asks whether the bag is empty, and whether it is the last."""
        then, otherwise = (node.attributes[name].value.outputs[0] for name in ("then_branch", "else_branch"))
        test = first_input(node).producer()
        if test is None or kind(test) not in ("Equal", "Greater") or len(node.outputs) > 1:
            return None
        a, b = map(self.number, test.inputs)
        if a is None or b is None:
            return None
        if kind(test) == "Greater":
            return read(self, then) if a - b == self.bags.length else None
        if self.bags.length in (a - b, b - a):
            return read(self, otherwise)
        if self.index not in (a, b):
            return None
        usual = read(self, otherwise)
        return usual if read(replace(self, index=a + b - self.index), then) == usual else None
