from __future__ import annotations

import math

from onnx_ir import Node, Value

from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import given_inputs, kind
from onnxopt.graph.values import FLOAT, dims, only_reader, rank, scalar
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rules.attention.levels import ABSORBING, leave_every_row, levels
from onnxopt.rules.attention.structure import as_scores, attention_at, guard_of, scores_of

_GUARD = op("Where", op("IsNaN", op("Softmax", name="softmax", shared=True)))


@rule(op("Add", "scores", "mask", name="add"))
def open_mask(g: Builder, add: Node, scores: Value, mask: Value) -> Outcome:
    """scores + mask = scores, for a mask of zeros, as exporters compute one where the model is given none."""
    if as_scores(scores) is None or (found := levels(mask)) is None or found.any():
        return None
    if dims(add.outputs[0]) != dims(scores):
        return Declined("the mask may broadcast the scores")
    return g.replace(scores)


@rule(_GUARD)
def idle_nan_guard(g: Builder, softmax: Node) -> Outcome:
    """Where(IsNaN(p), 0, p) = p, for the probabilities of an attention whose mask cannot hide a whole row."""
    if not guard_of(softmax) or (scores := scores_of(softmax)) is None:
        return None
    if not leave_every_row(scores.masks):
        return Declined("the mask may hide a whole row")
    return g.replace(softmax.outputs[0])


@rule(_GUARD, stage=Stage.RUNTIME)
@reorders()
def nan_guard_from_mask(g: Builder, softmax: Node) -> Outcome:
    """Where(IsNaN(p), 0, p) · v = (p′ · v) · open, where a row is open if its mask has a finite maximum.

    p′ is computed with the mask of the other rows set to 0. All layers share the work on the mask, and each
    is left with one Mul in place of two passes over its scores.
    """
    attention = attention_at(softmax)
    if attention is None or not attention.guard or (mask := attention.scores.mask(g)) is None:
        return None
    if not (count := rank(mask)):
        return None
    is_open = g.op("Less", g.op("Abs", g.op("ReduceMax", mask, axes=[count - 1])), math.inf)
    scores = attention.scores
    result = attention.build(g, scores.q, scores.keys, attention.values, g.op("Where", is_open, mask, 0.0))
    g.consume(*attention.nodes)
    return g.replace_values({attention.result: g.op("Mul", result, g.op("Cast", is_open, to=FLOAT))})


@rule(op("Where", "hidden", name="node"), stage=Stage.RUNTIME)
def additive_mask(g: Builder, node: Node, hidden: Value) -> Outcome:
    """Where(c, −∞, scores) = scores + Where(c, −∞, 0), as also for the lowest float32.

    All layers share the new Where, and an Add runs several times as fast.
    """
    reader, branches = only_reader(node.outputs[0]), given_inputs(node)[1:]
    if kind(reader) not in ("Softmax", "Add") or node.outputs[0].dtype != FLOAT:
        return None
    for scores, fill in (branches, branches[::-1]):
        found = as_scores(scores) if (scalar(fill) or 0) <= -ABSORBING else None
        # Under another mask, the sum of the two could overflow.
        if found is not None and not found.masks:
            mask = g.op("Where", hidden, *(0.0 if branch is scores else fill for branch in branches))
            return g.replace(g.op("Add", scores, mask))
    return None
