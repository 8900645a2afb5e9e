"""The two products of a long attention in int8, piece by piece so that its scores stay in the cache.

Both factors of each product are quantized at run time, so calibration serves only to estimate the error.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from onnx_ir import Node, Value

from onnxopt.graph.nodes import kind
from onnxopt.graph.values import Array, dims, is_constant, only_reader, static_dim
from onnxopt.rewrite import Builder
from onnxopt.rules.attention.structure import Attention, attention_at
from onnxopt.search.int8.calibration import Calibration
from onnxopt.search.int8.params import QuantParams
from onnxopt.search.int8.products import PRODUCT, quantized_by_row
from onnxopt.search.int8.rounding import PAIR_LIMIT
from onnxopt.search.int8.unit import Form, Inlet, ModelCopy, Unit, mean_square, some

# With fewer queries or keys, quantizing the factors costs what the products gain.
_LEAST_TOKENS = 256
# So many scores are made at a time, unless that takes more pieces than the most.
_CACHED_SCORES, _MOST_PIECES = 600_000, 32
_MEAN_STRIDE, _NO_END = 13, 2**31 - 1
# Keys and values keep to 7 bits, so that no pair of products can saturate.
_LARGEST_SIGNED, _LARGEST_UNSIGNED = PAIR_LIMIT // 2, 255
_TINY = 1e-20


def quantizable_attention(node: Node) -> Attention | None:
    """The attention around this Softmax, if it has no mask, and static heads, and may be long."""
    attention = attention_at(node) if kind(node) == "Softmax" else None
    if attention is None or attention.guard or attention.scores.masks or is_constant(attention.values):
        return None
    q, keys, values = (dims(value) or () for value in factors(attention))
    if len(q) != 4 or not q[1] == keys[1] == values[1]:
        return None
    if not all(isinstance(dim, int) and dim for dim in (q[1], q[3], values[3])):
        return None
    is_short = any(isinstance(dim, int) and dim < _LEAST_TOKENS for dim in (q[2], keys[3]))
    is_private = all(only_reader(each.outputs[0]) for each in attention.scores.nodes)
    return attention if is_private and not is_short and _heads(attention) <= _MOST_PIECES else None


def factors(attention: Attention) -> tuple[Value, Value, Value]:
    """The queries, the transposed keys and the values."""
    return attention.scores.q, attention.scores.keys, attention.values


def watched_in(attention: Attention) -> list[tuple[Value, int]]:
    """The values that calibration has to observe, each with the axis of its channels."""
    q, keys, values = factors(attention)
    return [(q, -1), (keys, -2), (values, -1), (attention.result, -1)]


def is_long(attention: Attention, calibration: Calibration) -> bool:
    """Whether calibration saw ordinary values in it, and enough tokens on the input that is timed."""
    q, _, values, _ = seen = [calibration.activations[key] for key in watched_in(attention)]
    if not all(each.is_usable for each in seen) or not calibration.excerpts.get(factors(attention)):
        return False
    return min(q.timed_shape[2], values.timed_shape[2]) >= _LEAST_TOKENS


class LongAttention(Unit):
    """One attention. Its scores can be int8 alone, or with the product by the values."""

    forms = (Form.ATTENTION, Form.SCORES)

    def __init__(self, attention: Attention, calibration: Calibration) -> None:
        super().__init__([[attention.mix, attention.scores.nodes[0]]])
        self._attention, self._excerpt = attention, calibration.excerpts[factors(attention)]
        seen = {value: calibration.activations[value, axis] for value, axis in watched_in(attention)}
        q, keys, _ = factors(attention)
        scores = (*seen[q].timed_shape[:3], seen[keys].timed_shape[3])
        self.shapes = {node.outputs[0]: scores for node in attention.nodes[:-1]}
        self.shapes |= {value: each.timed_shape for value, each in seen.items()}
        self.inlets = [Inlet(attention.mix, seen[attention.result].shapes)]
        self.power = mean_square(seen[attention.result].rows)
        # An orthogonal matrix that queries and keys share. It spreads a peak over all channels of a head.
        noise = np.random.default_rng(0).standard_normal((self.shapes[q][3],) * 2)
        self._rotation = np.linalg.qr(noise)[0].astype(np.float32)
        self._noise = functools.cache(self._simulate)

    def noise(self, form: Form) -> float:
        return self._noise(form)

    def _simulate(self, form: Form) -> float:
        """The mean square error on some queries of one sample, with the steps that `build` takes."""
        q, keys, values = self._excerpt
        q = some(q, axis=1) * np.float32(self._attention.scores.scale)
        exact = _softmax(q @ keys) @ values
        q = np.stack([QuantParams.spanning(head.min(), head.max()).snap(head) for head in q @ self._rotation])
        keys = _rounded(
            self._rotation.T @ (keys - keys[..., ::_MEAN_STRIDE].mean(2, keepdims=True)), 1, _LARGEST_SIGNED
        )
        weights = _softmax(q @ keys)
        if form is Form.SCORES:
            return mean_square(weights @ values - exact)
        mean = values[:, ::_MEAN_STRIDE].mean(1, keepdims=True)
        mixed = _rounded(weights, 2, _LARGEST_UNSIGNED) @ _rounded(values - mean, 1, _LARGEST_SIGNED)
        return mean_square(mixed + mean - exact)

    def build(self, g: Builder, copy: ModelCopy, group: int, form: Form) -> dict[Value, Value]:
        attention = self._in(copy)
        values = attention.values
        if form is Form.SCORES:
            return {attention.result: self._mixed(g, attention, values, functools.partial(g.op, "MatMul"))}
        # A weight that rounds to 0 then counts as if it were on the mean of the values.
        mean = _rough_mean(g, values, 2)
        integers, scale = _signed(g, g.op("Sub", values, mean))
        mixed = self._mixed(g, attention, integers, functools.partial(_integer_product, g))
        if static_dim(values, 2) is None:  # With no keys, the integer kernel leaves its result unwritten.
            mixed = g.op("Where", g.op("Greater", scale, _TINY), mixed, 0.0)
        return {attention.result: g.op("Add", g.op("Mul", mixed, scale), mean)}

    def _mixed(
        self, g: Builder, attention: Attention, values: Value, multiply: Callable[[Value, Value], Value]
    ) -> Value:
        """Softmax(scores) times the values. What all keys have in common does not change the Softmax."""
        q, keys, _ = factors(attention)
        q = g.op("MatMul", q, self._rotation * np.float32(attention.scores.scale))
        centred = g.op("Sub", keys, _rough_mean(g, keys, 3))
        integers, scale = _signed(g, g.op("MatMul", np.ascontiguousarray(self._rotation.T), centred))
        heads = []
        for own_q, own_keys, own_scale, own_values in _by_head(g, q, integers, scale, values):
            results = []
            for start, end in self._pieces():
                piece = g.op("Slice", own_q, starts=[start], ends=[end], axes=[2])
                unsigned, step, zero = g.node("DynamicQuantizeLinear", piece, outputs=3).outputs
                scores = g.op(PRODUCT, unsigned, own_keys, step, own_scale, zero)
                results.append(multiply(g.op("Softmax", scores, axis=3), own_values))
            heads.append(g.op("Concat", *results, axis=2))
        return g.op("Concat", *heads, axis=1)

    def _pieces(self) -> Iterator[tuple[int, int]]:
        """Ranges of queries whose scores fit the cache at the size that is timed. The last has no end."""
        _, _, queries, keys = self.input_shape
        count = min(math.ceil(queries * keys / _CACHED_SCORES), _MOST_PIECES // _heads(self._attention))
        return itertools.pairwise([*range(0, queries, math.ceil(queries / count)), _NO_END])

    @property
    def timed_nodes(self) -> Sequence[Node]:
        return self._attention.nodes

    def faster_in_fp32(self, g: Builder, copy: ModelCopy) -> list[dict[Value, Value]]:
        attention = self._in(copy)
        parts = _by_head(g, *factors(attention))
        heads = (attention.build(g, q, keys, values, None) for q, keys, values in parts)
        return [{attention.result: g.op("Concat", *heads, axis=1)}]

    def _in(self, copy: ModelCopy) -> Attention:
        attention = attention_at(copy.node(self._attention.softmax))
        assert attention is not None
        return attention


def _heads(attention: Attention) -> int:
    return static_dim(attention.scores.q, 1) or 0


def _by_head(g: Builder, *tensors: Value) -> Iterator[tuple[Value, ...]]:
    """For each head, its part of each tensor."""
    heads = static_dim(tensors[0], 1) or 0
    splits = (g.node("Split", x, outputs=heads, axis=1, split=[1] * heads) for x in tensors)
    return zip(*(split.outputs for split in splits), strict=True)


def _rough_mean(g: Builder, x: Value, axis: int) -> Value:
    """The mean of some of the tokens, which is as good a centre as that of all."""
    picked = g.op("Slice", x, starts=[0], ends=[_NO_END], axes=[axis], steps=[_MEAN_STRIDE])
    return g.op("ReduceMean", picked, axes=[axis])


def _integer_product(g: Builder, weights: Value, values: Value) -> Value:
    steps = _steps(g, weights, 3, _LARGEST_UNSIGNED)
    unsigned = quantized_by_row(g, weights, steps, QuantParams(1, 0))
    return g.op(PRODUCT, unsigned, values, steps, np.ones((), np.float32))


def _steps(g: Builder, sizes: Value, axis: int, largest: int) -> Value:
    return g.op("Max", g.op("Mul", g.op("ReduceMax", sizes, axes=[axis]), 1 / largest), _TINY)


def _signed(g: Builder, x: Value) -> tuple[Value, Value]:
    """The second factor of a product as integers, and the scale of each of its columns."""
    scale = _steps(g, g.op("Abs", x), 2, _LARGEST_SIGNED)
    unit = np.ones((), np.float32), np.zeros((), np.int8)
    return g.op("QuantizeLinear", g.op("Div", x, scale), *unit), scale


def _rounded(data: Array, axis: int, largest: int) -> Array:
    steps = np.maximum(np.abs(data).max(axis, keepdims=True) / largest, _TINY)
    return np.asarray(np.rint(data / steps) * steps)


def _softmax(scores: Array) -> Array:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))
