"""Softmax(s · q·kᵀ + masks) · v, found by its dataflow."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from onnx_ir import Node, Value

from onnxopt.analysis.affine import as_scaling
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand
from onnxopt.graph.values import FLOAT, is_constant, only_reader, rank, readers, scalar
from onnxopt.rewrite import Builder

_MOST_STEPS = 4


@dataclass(frozen=True)
class Scores:
    """The scores of an attention: scale · MatMul(q, keys) + the masks.

    The keys are transposed: their last axis runs over the tokens.
    """

    q: Value
    keys: Value
    scale: float
    masks: tuple[Value, ...]
    # Producers first.
    nodes: tuple[Node, ...]

    def mask(self, g: Builder) -> Value | None:
        return functools.reduce(functools.partial(g.op, "Add"), self.masks) if self.masks else None

    def build(self, g: Builder, q: Value, keys: Value, mask: Value | None) -> Value:
        """Like these scores, for other operands."""
        scores = g.op("MatMul", q, keys)
        scores = scores if self.scale == 1 else g.op("Mul", scores, self.scale)
        return scores if mask is None else g.op("Add", scores, mask)


@dataclass(frozen=True)
class Attention:
    scores: Scores
    softmax: Node
    # The IsNaN and the Where that turn a fully masked row into zeros, or nothing.
    guard: tuple[Node, ...]
    # The MatMul by the values.
    mix: Node

    @property
    def values(self) -> Value:
        return given_inputs(self.mix)[1]

    @property
    def result(self) -> Value:
        return self.mix.outputs[0]

    @property
    def nodes(self) -> list[Node]:
        return [*self.scores.nodes, self.softmax, *self.guard, self.mix]

    def build(self, g: Builder, q: Value, keys: Value, values: Value, mask: Value | None) -> Value:
        """Like this attention without its guard, for other operands."""
        return g.op(
            "MatMul",
            g.op("Softmax", self.scores.build(g, q, keys, mask), axis=(rank(self.result) or 0) - 1),
            values,
        )


def scores_of(softmax: Node) -> Scores | None:
    count = rank(softmax.outputs[0])
    if not count or softmax.outputs[0].dtype != FLOAT or operand(softmax, "axis") % count != count - 1:
        return None
    return as_scores(first_input(softmax))


def as_scores(value: Value, steps: int = _MOST_STEPS) -> Scores | None:
    node = value.producer()
    if node is None or not steps:
        return None
    if kind(node) == "MatMul":
        q, keys = given_inputs(node)
        is_batched = (rank(q) or 0) >= 2 and rank(q) == rank(keys)
        return Scores(q, keys, 1.0, (), (node,)) if is_batched and not is_constant(keys) else None
    if kind(node) == "Add":
        for own, mask in (given_inputs(node), given_inputs(node)[::-1]):
            inner = as_scores(own, steps - 1)
            if inner is not None and rank(value) == rank(own):
                return replace(inner, masks=(*inner.masks, mask), nodes=(*inner.nodes, node))
    elif (scaling := as_scaling(node)) and (inner := as_scores(scaling.x, steps - 1)) and not inner.masks:
        return replace(inner, scale=inner.scale * scaling.scale.item(), nodes=(*inner.nodes, node))
    return None


def guard_of(softmax: Node) -> tuple[Node, ...]:
    """The nodes of Where(IsNaN(p), 0, p), if that is all that reads the probabilities p."""
    p = softmax.outputs[0]
    found = sorted(readers(p), key=kind)
    if [kind(node) for node in found] != ["IsNaN", "Where"]:
        return ()
    test, fill, otherwise = found[1].inputs
    is_guard = test is found[0].outputs[0] and scalar(fill) == 0 and otherwise is p
    return tuple(found) if is_guard and rank(found[1].outputs[0]) == rank(p) else ()


def attention_at(softmax: Node) -> Attention | None:
    if (scores := scores_of(softmax)) is None:
        return None
    guard = guard_of(softmax)
    p = (softmax, *guard)[-1].outputs[0]
    mix = only_reader(p)
    if mix is None or kind(mix) != "MatMul" or mix.inputs[1] is p or rank(mix.inputs[1]) != rank(p):
        return None
    return Attention(scores, softmax, guard, mix)
