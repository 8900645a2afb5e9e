"""MatMul, Gemm and 1x1 Conv as one kind of thing: a constant matrix that is applied at each position."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.layer import as_layer
from onnxopt.analysis.work import Shape
from onnxopt.graph.nodes import first_input, kind, operand, perm_of
from onnxopt.graph.values import FLOAT, Array, constant, is_constant, rank, size
from onnxopt.graph.window import window


@dataclass(frozen=True, eq=False)
class Linear:
    node: Node
    weight: Value
    # Whether axis 0 of the stored weight runs over the output channels.
    outputs_first: bool
    bias: Array

    @property
    def x(self) -> Value:
        return first_input(self.node)

    @property
    def is_conv(self) -> bool:
        return kind(self.node) == "Conv"

    @property
    def key(self) -> Hashable:
        """Equal for layers that apply the same stored matrix."""
        return self.weight, self.outputs_first, operand(self.node, "alpha", 1)

    @property
    def matrix(self) -> Array:
        """[output, input]"""
        stored, alpha = np.asarray(constant(self.weight)), operand(self.node, "alpha", 1)
        oriented = stored.reshape(stored.shape[:2]) if self.outputs_first else stored.T
        return oriented if alpha == 1 else oriented * np.float32(alpha)

    def result_shape(self, x: Shape) -> Shape:
        return (x[0], len(self.bias), *x[2:]) if self.is_conv else (*x[:-1], len(self.bias))


def as_linear(node: Node) -> Linear | None:
    """The node as such a layer, if it is one. A Gemm's bias must be the same for all rows."""
    if (layer := as_layer(node)) is None:
        return _with_transposed_weight(node)
    if kind(node) == "ConvTranspose" or (kind(node) == "Conv" and not _is_pointwise(node, layer.groups)):
        return None
    if math.prod(layer.bias().shape[:-1]) != 1:
        return None
    bias = np.broadcast_to(layer.bias().ravel(), layer.out_channels)
    return Linear(node, layer.weight, kind(node) == "Conv" or bool(operand(node, "transB")), bias)


def _is_pointwise(conv: Node, groups: int) -> bool:
    geometry = window(conv)
    if geometry is None or groups != 1 or any(geometry.pads):
        return False
    return set(geometry.kernel) == set(geometry.strides) == {1}


def _with_transposed_weight(node: Node) -> Linear | None:
    """MatMul(x, Transpose(w)), which is how a head reads the embedding table that it is tied to."""
    second = node.inputs[1] if kind(node) == "MatMul" else None
    transpose = None if second is None else second.producer()
    if transpose is None or kind(transpose) != "Transpose" or perm_of(transpose) != (1, 0):
        return None
    weight = first_input(transpose)
    if not (is_constant(weight) and weight.dtype == FLOAT and rank(weight) == 2 and size(weight)):
        return None
    return Linear(node, weight, True, np.zeros(len(np.asarray(constant(weight)))))
