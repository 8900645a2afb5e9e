from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from onnx_ir import Node, Value

from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import given_inputs, kind
from onnxopt.graph.values import dims, only_reader, rank, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rules.attention.heads import (
    BY_HEAD,
    BY_HEAD_TRANSPOSED,
    LAST_TWO_SWAPPED,
    joining,
    projection,
    spread,
    transposed,
)
from onnxopt.rules.attention.structure import Attention, attention_at

_ONE_OP, _HEAD_BY_HEAD = "one op", "head by head"
# Scores of fewer elements than this stay in the cache anyway.
_CACHED_SCORES = 2**20
_MOST_HEADS = 32


@rule(op("Softmax", name="softmax"), stage=Stage.CHOICE, variants=(_ONE_OP, _HEAD_BY_HEAD))
@reorders()
def fused_attention(g: Builder, softmax: Node, variant: str) -> Outcome:
    """Softmax(s · q·kᵀ + mask) · v = MultiHeadAttention(q, k, v, attention_bias=mask)

    Keys and values may come from another sequence or from a cache. The mask is added as it was, so causal
    masks, padding on either side and fully masked rows keep their results. The other variant computes one
    head after another, so that the scores of a long sequence stay in the cache.
    """
    attention = attention_at(softmax)
    if attention is None or attention.guard or rank(attention.result) not in (3, 4):
        return None
    operands = (attention.scores.q, attention.scores.keys, attention.values, attention.result)
    q, keys, values, result = (dims(value) or () for value in operands)
    if not q[:-2] == keys[:-2] == values[:-2] or result[:-1] != q[:-1]:
        return Declined("the queries, keys, values and mask are not proven to agree in their dims")
    if not all(isinstance(dim, int) and dim for dim in (*q[1:-2], q[-1], values[-1])):
        return Declined("the number of heads or their depth is not static")
    g.consume(*attention.nodes)
    if variant == _HEAD_BY_HEAD:
        return _head_by_head(g, attention)
    # The mask could broadcast a single key.
    if keys[-1] not in (values[-2], (dims(softmax.outputs[0]) or ())[-1]):
        all_keys = spread(g, attention.scores.keys, {-1: (attention.values, -2)})
        attention = replace(attention, scores=replace(attention.scores, keys=all_keys))
    return _one_op(g, attention) if len(q) == 4 else _one_head(g, attention)


def _call(g: Builder, attention: Attention, inputs: list[Value], heads: int, mask: Value | None) -> Value:
    scores = attention.scores
    if mask is not None:
        # The kernel broadcasts a mask along the batch and the heads only.
        mask = spread(g, mask, {-2: (scores.q, -2), -1: (attention.values, -2)}, least_rank=4)
    return g.op(
        "com.microsoft.MultiHeadAttention", *inputs, None, None, mask, num_heads=heads, scale=scores.scale
    )


def _one_head(g: Builder, attention: Attention) -> Outcome:
    """Where the heads are part of the batch, as in torch.nn.MultiheadAttention."""
    scores, mask = attention.scores, attention.scores.mask(g)
    if mask is not None and rank(mask) == 3:
        mask = g.op("Unsqueeze", mask, axes=[1])
    inputs = [scores.q, transposed(g, scores.keys, (0, 2, 1)), attention.values]
    return g.replace_values({attention.result: _call(g, attention, inputs, 1, mask)})


def _one_op(g: Builder, attention: Attention) -> Outcome:
    scores, heads = attention.scores, static_dim(attention.result, 1) or 0
    operands = ((scores.q, BY_HEAD), (scores.keys, BY_HEAD_TRANSPOSED), (attention.values, BY_HEAD))
    inputs = [_joined(g, value, order) for value, order in operands]
    is_cached = projection(*operands[1]) is None or projection(*operands[2]) is None
    # The kernel also takes keys and values as a cache holds them, but only if they are of one depth.
    if is_cached and static_dim(scores.q, 3) == static_dim(attention.values, 3):
        inputs[1:] = transposed(g, scores.keys, LAST_TWO_SWAPPED), attention.values
    result = _call(g, attention, inputs, heads, scores.mask(g))
    gated, gate = _gate(attention.result)
    if not (tail := joining(gated)):
        split = g.op("Reshape", result, shape=[0, 0, heads, static_dim(attention.result, 3) or 0])
        return g.replace_values({attention.result: g.op("Transpose", split, perm=BY_HEAD)})
    if gate is not None:
        result = g.op("Mul", result, g.op("Squeeze", gate, axes=[1]) if rank(gate) == 4 else gate)
    g.consume(*tail)
    return g.replace_values({tail[-1].outputs[0]: result})


def _joined(g: Builder, value: Value, order: tuple[int, ...]) -> Value:
    """As [batch, token, width]."""
    if (whole := projection(value, order)) is not None:
        return whole
    split = transposed(g, value, [order.index(axis) for axis in range(4)])
    return g.op("Reshape", split, shape=[0, 0, math.prod(static_dim(split, axis) or 0 for axis in (2, 3))])


def _gate(result: Value) -> tuple[Value, Value | None]:
    """The result after the factor that a guard against NaN has left for each row, and that factor."""
    mul = only_reader(result)
    if mul is None or kind(mul) != "Mul" or dims(mul.outputs[0]) != dims(result):
        return result, None
    gate = next((value for value in given_inputs(mul) if value is not result), result)
    shape = (1, 1, 1, *(dims(gate) or ()))
    return (mul.outputs[0], gate) if shape[-1] == shape[-3] == 1 else (result, None)


def _head_by_head(g: Builder, attention: Attention) -> Outcome:
    scores, heads = attention.scores, static_dim(attention.result, 1) or 0
    if rank(attention.result) != 4 or not 1 < heads <= _MOST_HEADS:
        return None
    if (
        heads * (static_dim(scores.q, 2) or math.inf) * (static_dim(scores.keys, 3) or math.inf)
        < _CACHED_SCORES
    ):
        return None

    def split(value: Value | None) -> Sequence[Value | None]:
        if value is None or (rank(value) or 0) < 3 or static_dim(value, -3) == 1:
            return [value] * heads
        return g.node("Split", value, outputs=heads, axis=(rank(value) or 0) - 3, split=[1] * heads).outputs

    mask = scores.mask(g)
    if mask is not None and (rank(mask) or 0) >= 3 and static_dim(mask, -3) is None:
        return Declined("the mask may or may not differ from head to head")
    parts = zip(*map(split, (scores.q, scores.keys, attention.values, mask)), strict=True)
    return g.replace_values(
        {attention.result: g.op("Concat", *(attention.build(g, *p) for p in parts), axis=1)}
    )
