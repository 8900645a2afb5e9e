"""Attention and MultiHeadAttention."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx_ir import Node, Value

from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import first_input, input_at, operand
from onnxopt.graph.values import is_float, rank, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome
from onnxopt.rules.standard.common import expands, needs_output, plus, split
from onnxopt.rules.standard.masks import additive_mask

_BY_HEAD = (0, 2, 1, 3)
_SHARES_BUFFER = Declined("it updates its cache in place")
_UNKNOWN_DIMS = Declined("the widths of its operands, or the rank of its mask, are not known")


class _Attended(NamedTuple):
    result: Value
    # Before the Softmax.
    scores: Value
    # With the cache before them, as [batch, head, token, depth].
    keys: Value
    values: Value


@expands("com.microsoft.Attention")
@reorders()
def expand_attention(g: Builder, node: Node) -> Outcome:
    """Attention(x, W, b, mask, past) = Softmax(s · q·kᵀ + mask) · v, where q, k, v = Split(x·W + b)."""
    weight, bias, padding, past, addend = (input_at(node, index) for index in range(1, 6))
    if operand(node, "past_present_share_buffer"):
        return _SHARES_BUFFER
    if operand(node, "do_rotary"):
        return Declined("the runtime's CPU kernel does not define do_rotary")
    widths = operand(node, "qkv_hidden_sizes") or [(static_dim(weight, 1) or 0) // 3] * 3
    if not all(widths) or not _is_known_mask(padding):
        return _UNKNOWN_DIMS
    projected = plus(g, g.op("MatMul", first_input(node), weight), bias)
    operands = [_by_head(g, node, part) for part in split(g, projected, widths, 2)]
    cache = [] if past is None else [g.op("Gather", past, index) for index in (0, 1)]
    found = _attend(g, node, operands, cache, padding, addend)
    stacked = (g.op("Unsqueeze", value, axes=[0]) for value in (found.keys, found.values))
    return g.replace(found.result, g.op("Concat", *stacked, axis=0) if needs_output(node, 1) else None)


@expands("com.microsoft.MultiHeadAttention")
@reorders()
def expand_multi_head_attention(g: Builder, node: Node) -> Outcome:
    """MultiHeadAttention(q, k, v, b, mask, attention_bias, past) = Softmax(s · q·kᵀ + masks) · v"""
    q = first_input(node)
    k, v, bias, padding, addend, *past = (input_at(node, index) for index in range(1, 8))
    if any(node.inputs[8:]):
        return _SHARES_BUFFER
    if k is None or v is None:
        return Declined("its operands are packed, which the runtime's CPU kernel does not take")
    is_split, heads = rank(k) == 4, operand(node, "num_heads")
    widths = [(static_dim(each, -1) or 0) * (heads if rank(each) == 4 else 1) for each in (q, k, v)]
    if not all(widths) or not is_float(q) or not _is_known_mask(padding):
        return _UNKNOWN_DIMS
    cache = [value for value in past if value is not None]
    if cache and (is_split or [bool(value.name) for value in node.outputs[1:3]] != [True, True]):
        return Declined("the runtime ignores the cache of such a node")
    biases = [None] * 3 if bias is None else split(g, bias, widths, 0)
    # Keys and values that are split into heads come from a cache, and so have had their biases.
    operands = [
        each if rank(each) == 4 else _by_head(g, node, plus(g, each, own))
        for each, own in zip((q, k, v), biases, strict=True)
    ]
    found = _attend(g, node, operands, cache, padding, addend)
    optional = enumerate((found.keys, found.values, found.scores), start=1)
    return g.replace(found.result, *(value if needs_output(node, at) else None for at, value in optional))


def _is_known_mask(padding: Value | None) -> bool:
    return padding is None or rank(padding) in (1, 2, 3)


def _by_head(g: Builder, node: Node, x: Value) -> Value:
    """[batch, token, width] as [batch, head, token, depth]."""
    heads = operand(node, "num_heads")
    apart = g.op("Reshape", x, shape=[0, 0, heads, (static_dim(x, 2) or 0) // heads])
    return g.op("Transpose", apart, perm=_BY_HEAD)


def _attend(
    g: Builder,
    node: Node,
    operands: list[Value],
    cache: list[Value],
    padding: Value | None,
    addend: Value | None,
) -> _Attended:
    """The attention of queries, keys and values that are split into heads."""
    q, keys, values = operands
    if cache:
        keys, values = (g.op("Concat", *pair, axis=2) for pair in zip(cache, (keys, values), strict=True))
    scale = operand(node, "scale") or 1 / math.sqrt(static_dim(q, 3) or 0)
    scores = g.op("Mul", g.op("MatMul", q, g.op("Transpose", keys, perm=(0, 1, 3, 2))), scale)
    mask = additive_mask(g, node, padding, q, keys, cache[0] if cache else None)
    if mask is not None or addend is not None:
        scores = g.op("Add", scores, plus(g, addend, mask))
    mixed = g.op("Transpose", g.op("MatMul", g.op("Softmax", scores, axis=3), values), perm=_BY_HEAD)
    width = operand(node, "num_heads") * static_dim(values, 3)
    return _Attended(g.op("Reshape", mixed, shape=[0, 0, width]), scores, keys, values)
