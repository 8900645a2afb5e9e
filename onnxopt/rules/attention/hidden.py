"""Telling at run time, from a mask, which lanes of a sum or a Softmax add nothing."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from onnx_ir import DataType, Node, Value

from onnxopt.analysis.batch import is_layer
from onnxopt.analysis.lanes import lanes
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand, reads, upstream
from onnxopt.graph.ops import RESHAPING
from onnxopt.graph.slicing import TO_THE_END
from onnxopt.graph.values import FLOAT, is_float, rank, scalar, size, static_dim
from onnxopt.rewrite import Builder
from onnxopt.rules.attention.levels import ABSORBING, levels

# How many nodes back the search for a mask goes.
_DEEPEST = 6
# Even when it is scaled, a number below this cannot make up for a mask.
_LARGEST_BIAS = 1e20


def hidden_keys(g: Builder, mask: Value) -> Value:
    """Where an additive mask leaves nothing of a score. In a fully masked row that is nowhere."""
    largest = g.op("ReduceMax", mask, axes=[(rank(mask) or 0) - 1])
    return g.op("Less", mask, g.op("Sub", largest, ABSORBING))


def end_of_needed(g: Builder, is_hidden: Value, axis: int) -> Value:
    """Where the lanes of a negative axis end that are not hidden throughout, as a vector of one int32.

    It is at least 1, and endless if the last lane is needed, as the axis may be broadcast.
    """
    shape = g.op("Shape", is_hidden)
    length = g.op("Cast", g.op("Gather", shape, (rank(is_hidden) or 0) + axis), to=DataType.INT32)
    ends = g.op("Concat", g.op("Range", 1, length, 1), [TO_THE_END], axis=0)
    if axis < -1:
        ends = g.op("Unsqueeze", ends, axes=range(1, -axis))
    wanted = g.op("Reshape", g.op("Where", is_hidden, 1, ends), [-1])
    return g.op("ReduceMax", g.op("Concat", wanted, [1], axis=0))


@dataclass(frozen=True)
class MaskedScores:
    """The masks before a Softmax over the last axis."""

    added: tuple[Value, ...] = ()
    # The condition of a Where, and what that adds in effect where it is true and where it is false.
    selected: tuple[Value, float, float] | None = None

    @property
    def values(self) -> tuple[Value, ...]:
        return self.added if self.selected is None else (*self.added, self.selected[0])

    def end(self, g: Builder, copies: Mapping[Value, Value]) -> Value:
        terms = [copies[value] for value in self.added]
        if self.selected is not None:
            condition, *fills = self.selected
            terms.append(g.op("Where", copies[condition], *fills))
        return end_of_needed(g, hidden_keys(g, functools.reduce(functools.partial(g.op, "Add"), terms)), -1)


@dataclass(frozen=True)
class Zeros:
    """A factor or a condition that makes lanes of a negative axis zero."""

    gate: Value
    axis: int
    # Whether that happens where it is true, and not where it is false or 0.
    is_inverted: bool = False

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.gate,)

    def end(self, g: Builder, copies: Mapping[Value, Value]) -> Value:
        is_set = g.op("Cast", copies[self.gate], to=DataType.BOOL)
        return end_of_needed(g, is_set if self.is_inverted else g.op("Not", is_set), self.axis)


Hiding: TypeAlias = MaskedScores | Zeros


def masks_of(softmax: Node, cheap: Collection[Value]) -> MaskedScores | None:
    """The masks of a Softmax over the last axis, as far as they are among the `cheap` values."""
    scores, count = first_input(softmax), rank(softmax.outputs[0])
    if not count or scores.dtype != FLOAT or operand(softmax, "axis") % count != count - 1:
        return None
    added: list[Value] = []
    selected = None
    while (node := scores.producer()) is not None and kind(node) == "Add":
        scores, mask = sorted(given_inputs(node), key=cheap.__contains__)
        if mask not in cheap or not rank(mask):
            return None
        added.append(mask)
    if node is not None and kind(node) == "Where" and node.inputs[0] in cheap and rank(node.inputs[0]):
        a, b = (scalar(value) or 0.0 for value in node.inputs[1:])
        if min(a, b) <= -ABSORBING and max(a, b) == 0:
            selected, scores = (first_input(node), a, b), given_inputs(node)[1 if b else 2]
    if not (added or selected) or _may_be_masked(scores, cheap):
        return None
    return MaskedScores(tuple(added), selected)


def _may_be_masked(scores: Value, cheap: Collection[Value]) -> bool:
    """Whether a further mask may have reached the scores since their last layer.

    It could hide the keys that the known masks leave open, and the row would then attend to the padding.
    """
    sources = [scores]
    for node in upstream([scores], lambda node: not is_layer(node) and node.outputs[0] not in cheap):
        is_scaling = kind(node) in ("Mul", "Div")
        sources += (value for value in reads(node) if not (is_scaling and size(value) == 1))
    found = (levels(value) for value in sources if value in cheap and is_float(value))
    return any(each is None or float(np.abs(each).max(initial=0)) >= _LARGEST_BIAS for each in found)


def zeros_of(value: Value, axis: int, cheap: Collection[Value], depth: int = _DEEPEST) -> Hiding | None:
    """What tells, from `cheap` values alone, that lanes of the value along a negative axis are zero."""
    node = value.producer()
    if (rank(value) or 0) < -axis or static_dim(value, axis) == 1 or not depth:
        return None
    if node is not None and kind(node) in ("Cast", "Expand", "Identity"):
        return zeros_of(first_input(node), axis, cheap, depth - 1)
    if value in cheap:
        return Zeros(value, axis)
    if node is None:
        return None
    if (
        kind(node) in RESHAPING
        and (source := lanes(node, (rank(value) or 0) + axis))
        and source[0] is not None
    ):
        return zeros_of(first_input(node), source[0] - (rank(node.inputs[0]) or 0), cheap, depth - 1)
    if kind(node) == "Softmax":
        return masks_of(node, cheap) if axis == -1 else None
    if kind(node) == "Mul":
        factors = sorted(given_inputs(node), key=lambda factor: factor not in cheap)
        return next(filter(None, (zeros_of(factor, axis, cheap, depth - 1) for factor in factors)), None)
    if kind(node) != "Where":
        return None
    condition, *branches = given_inputs(node)
    for filled, kept in (branches, branches[::-1]):
        if scalar(filled) == 0 and condition in cheap and (rank(condition) or 0) >= -axis:
            return Zeros(condition, axis, is_inverted=filled is branches[0])
        if scalar(filled) == 0:
            return zeros_of(kept, axis, cheap, depth - 1)
    return None
