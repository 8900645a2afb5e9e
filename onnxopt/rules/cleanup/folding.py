from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.nodes import given_inputs, kind, subgraphs
from onnxopt.graph.ops import QUANTIZERS, is_pure
from onnxopt.graph.values import SMALL, all_readers, is_constant, is_pinned, is_tensor, size, stored_bytes
from onnxopt.rewrite import ANY_OP, Builder, Declined, Outcome, op, rule

# About what the node itself takes in the file.
_NODE_BYTES = 256
_LARGEST_FOLD = 2**30
# Their size depends on the values, but is at most a small multiple of the input's.
_BOUNDED = frozenset({"Compress", "NonZero", "Unique"})


@rule(op(ANY_OP, name="node"))
def fold_constants(g: Builder, node: Node) -> Outcome:
    """An op on constants becomes its result, unless that would make the file larger.

    ONNX Runtime computes the result, so it is the one that the model had. Quantized weights stay quantized.
    """
    inputs, results = given_inputs(node), [value for value in node.outputs if value.name]
    if not inputs or not all(map(is_constant, inputs)) or not all(map(is_tensor, results)):
        return None
    if kind(node) in QUANTIZERS or subgraphs(node) or not is_pure(node):
        return None
    freed = _NODE_BYTES + sum(stored_bytes(value) for value in set(inputs) if _only_for(node, value))
    needed = [_bytes(value) for value in results]
    if None in needed and (kind(node) not in _BOUNDED or sum(map(stored_bytes, inputs)) > SMALL):
        return Declined("the size of the result is not known beforehand")
    if (total := sum(filter(None, needed))) > min(freed, _LARGEST_FOLD):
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


def _only_for(node: Node, value: Value) -> bool:
    return not is_pinned(value) and all(reader is node for reader in all_readers(value))


def _bytes(value: Value) -> int | None:
    count = size(value)
    if count is None or value.dtype is None:
        return None
    return count if value.dtype == ir.DataType.STRING else math.ceil(count * value.dtype.itemsize)
