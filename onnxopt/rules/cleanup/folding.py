from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.nodes import given_inputs, kind, subgraphs, upstream
from onnxopt.graph.ops import QUANTIZERS, is_pure
from onnxopt.graph.values import SMALL, decided, dims, is_constant, is_tensor, size, stored_bytes
from onnxopt.rewrite import ANY_OP, Builder, Declined, Outcome, Patch, op, rule
from onnxopt.rewrite.guards import NODE_BYTES, removal

_LARGEST_FOLD, _LARGEST_VECTOR = 2**30, 2**13
# How far back a fold looks through nodes whose own results were too large to store.
_DEEPEST_CONE = 16
# Their size depends on the values, but is at most a small multiple of the input's.
_BOUNDED = frozenset({"Compress", "NonZero", "Unique"})


@rule(op(ANY_OP, name="node"))
def fold_constants(g: Builder, node: Node) -> Outcome:
    """An op on constants becomes its result, unless that would make the file larger.

    So does a chain of ops that is large in the middle and small at its end, a function of a short vector
    that has other readers, and the Shape of static dims.
    ONNX Runtime computes all but small integers, so the result is the one that the model had. Quantized
    weights stay quantized.
    """
    results = [value for value in node.outputs if value.name]
    known = {value: array for value in results if (array := decided(value)) is not None}
    if known and len(known) == len(results):
        return g.replace(*(g.constant(known[value]) if value.name else None for value in node.outputs))
    if (depth := _depth(g, node)) is None or not all(map(is_tensor, results)):
        return None
    cone = upstream(results, lambda _: True)
    needed = [_bytes(value) for value in results]
    is_bounded = kind(node) in _BOUNDED and sum(_bytes(value) or 0 for value in given_inputs(node)) <= SMALL
    if None in needed and not is_bounded:
        return Declined("the size of the result is not known beforehand")
    if sum(_bytes(value) or 0 for link in cone for value in link.outputs) > _LARGEST_FOLD:
        return Declined("it would take too much memory")
    freed = max(_freed(g, node), _shared_vector_bytes(node))
    if (total := sum(filter(None, needed))) > freed:
        g.memo["cone", node] = depth
        return Declined(f"the result would take {total:,} bytes in the file")
    arrays = g.evaluate(*results)
    if arrays is None or not all(isinstance(array, np.ndarray) for array in arrays):
        return Declined("ONNX Runtime cannot compute it")
    folded = {value: g.constant(array) for value, array in zip(results, arrays, strict=True)}
    if any(new.dtype != old.dtype for old, new in folded.items()):
        return Declined("ONNX Runtime cannot return this type")
    if (total := sum(map(stored_bytes, folded.values()))) > freed:
        return Declined(f"the result would take {total:,} bytes in the file")
    return g.replace(*map(folded.get, node.outputs))


def _depth(g: Builder, node: Node) -> int | None:
    """The longest way from the node back to constants, if it depends on nothing else and may be folded."""
    depth = 0
    for value in given_inputs(node):
        if (before := 0 if is_constant(value) else g.memo.get(("cone", value.producer()))) is None:
            return None
        depth = max(depth, before + 1)
    if not 0 < depth <= _DEEPEST_CONE or kind(node) in QUANTIZERS or subgraphs(node) or not is_pure(node):
        return None
    return depth


def _freed(g: Builder, node: Node) -> int:
    removed = removal(Patch(g.graph, [], dict.fromkeys(node.outputs, Value()), [node]))
    return NODE_BYTES * len(removed.nodes) + sum(map(stored_bytes, removed.constants))


def _shared_vector_bytes(node: Node) -> int:
    """The size of the node's largest constant vector. A function of one is worth storing beside it."""
    vectors = (v for v in given_inputs(node) if is_constant(v) and size(v) in (dims(v) or ()))
    return max((count for count in map(stored_bytes, vectors) if count <= _LARGEST_VECTOR), default=0)


def _bytes(value: Value) -> int | None:
    count = size(value)
    if count is None or value.dtype is None:
        return None
    return count if value.dtype == ir.DataType.STRING else math.ceil(count * value.dtype.itemsize)
