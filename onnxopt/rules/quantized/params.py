"""The integer type, scale and zero point of a QuantizeLinear or a DequantizeLinear in a model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType, Node

from onnxopt.graph.nodes import first_input, input_at, kind, operand
from onnxopt.graph.ops import QUANTIZE
from onnxopt.graph.values import FLOAT, Array, constant, rank

# Float32 holds each of their steps with bits to spare.
_INTEGERS = (DataType.UINT8, DataType.INT8, DataType.UINT16, DataType.INT16)
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-30, 1e30


@dataclass(frozen=True, eq=False)
class QdqParams:
    """scale · (q − zero), for each q of an integer type."""

    dtype: DataType
    scale: Array
    zero: Array
    # None if there is one scale for the whole tensor.
    axis: int | None

    @property
    def steps(self) -> tuple[Array, Array]:
        """The least and the greatest q − zero."""
        limits = np.iinfo(self.dtype.numpy())
        return limits.min - self.zero, limits.max - self.zero

    def is_same(self, other: QdqParams) -> bool:
        arrays = ((self.scale, other.scale), (self.zero, other.zero))
        return (self.dtype, self.axis) == (other.dtype, other.axis) and all(
            np.array_equal(*a) for a in arrays
        )


def qdq_params(node: Node) -> QdqParams | None:
    """The node's parameters, if they are constant, have no blocks, and map float32 to small integers."""
    ends = (first_input(node), node.outputs[0])
    real, integer = ends if kind(node) in QUANTIZE else reversed(ends)
    scale, given = constant(node.inputs[1]), input_at(node, 2)
    if scale is None or scale.dtype != np.float32 or real.dtype != FLOAT or operand(node, "precision"):
        return None
    zero = np.zeros(scale.shape) if given is None else constant(given)
    if zero is None or integer.dtype not in _INTEGERS or operand(node, "block_size"):
        return None
    if not np.all((scale > _SMALLEST_SCALE) & (scale < _LARGEST_SCALE)):
        return None
    axis, count = operand(node, "axis", 1), rank(real)
    along = None if scale.size == 1 else axis % count if count else axis
    return QdqParams(integer.dtype, scale.ravel(), zero.ravel().astype(np.float32), along)
