"""The masks of the runtime's attention ops, as a term that is added to the scores."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType, Node, Value

from onnxopt.analysis.sizes import known_dims, size_of
from onnxopt.graph.nodes import operand
from onnxopt.graph.values import numpy_dtype, rank
from onnxopt.rewrite import Builder
from onnxopt.rules.standard.common import counting_to

_FILTER_VALUE = -10000.0


def additive_mask(
    g: Builder, node: Node, padding: Value | None, q: Value, keys: Value, past: Value | None
) -> Value | None:
    """The term for the node's padding mask and its causality, or None if it has neither.

    q, keys and past are [batch, head, token, depth], and the keys include those of the past.
    """
    dtype, is_causal = numpy_dtype(q), operand(node, "unidirectional") == 1
    if padding is None and not is_causal:
        return None
    lowest, zero = np.array(np.finfo(dtype).min, dtype), np.zeros((), dtype)
    mask = g.constant(zero)
    if padding is not None:
        fill = np.array(max(operand(node, "mask_filter_value", _FILTER_VALUE), float(lowest)), dtype)
        mask = g.op("Where", _is_padding(g, padding, q, keys), fill, zero)
    return g.op("Where", _is_future(g, q, keys, past), lowest, mask) if is_causal else mask


def _is_padding(g: Builder, padding: Value, q: Value, keys: Value) -> Value:
    """Whether each key is masked, as booleans that broadcast against the scores."""
    if rank(padding) == 1:
        return _is_outside(g, g.op("Cast", padding, to=DataType.INT64), q, keys)
    is_masked = g.op("Less", padding, 1)
    if rank(padding) == 2 and known_dims(padding)[1] != known_dims(keys)[2]:
        # The kernel ignores a mask that has one column for several keys.
        is_whole = g.op("Equal", size_of(g, padding, [1]), size_of(g, keys, [2]))
        is_masked = g.op("And", is_masked, is_whole)
    return g.op("Unsqueeze", is_masked, axes=[1, 2] if rank(padding) == 2 else [1])


def _is_outside(g: Builder, bounds: Value, q: Value, keys: Value) -> Value:
    """As `_is_padding`, for a vector of each row's end. If it is twice as long, each row's start follows."""
    places, batch = counting_to(g, size_of(g, keys, [2])), size_of(g, q, [0])

    def is_before(limits: Value) -> Value:
        return g.op("Less", places, g.op("Unsqueeze", limits, axes=[1, 2, 3]))

    if known_dims(bounds) == known_dims(q)[:1]:
        return g.op("Not", is_before(bounds))
    twice = g.op("Add", batch, batch)
    has_starts = g.op("Cast", g.op("Equal", g.op("Shape", bounds), twice), to=DataType.INT64)
    starts = g.op("Slice", g.op("Concat", bounds, bounds, axis=0), batch, twice)
    is_beyond = g.op("Not", is_before(g.op("Slice", bounds, [0], batch)))
    return g.op("Or", is_beyond, is_before(g.op("Mul", starts, has_starts)))


def _is_future(g: Builder, q: Value, keys: Value, past: Value | None) -> Value:
    """Whether each key comes after each query, as a matrix of booleans."""
    queries, earlier = size_of(g, q, [2]), 0 if past is None else known_dims(past)[2]
    rows = g.op("Unsqueeze", counting_to(g, queries), axes=[1])
    places = rows if past is None else g.op("Add", rows, size_of(g, past, [2]))
    is_future = g.op("Less", places, counting_to(g, size_of(g, keys, [2])))
    if earlier + known_dims(q)[2] == known_dims(keys)[2]:
        return is_future
    # The kernel lets the last query see every key, even if there are more new keys than queries.
    return g.op("And", is_future, g.op("Less", rows, g.op("Sub", queries, [1])))
