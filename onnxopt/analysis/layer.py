"""Conv, ConvTranspose, Gemm and MatMul with constant weights, as one kind of thing: a linear layer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import narrowed, swamps
from onnxopt.graph.nodes import first_input, input_at, kind, operand
from onnxopt.graph.ops import LAYERS
from onnxopt.graph.values import Array, constant, dims, is_constant, is_float, rank
from onnxopt.graph.window import window
from onnxopt.rewrite import Builder, Declined

# Where x is near −c, the terms of W·x + W·c cancel and leave their rounding errors. Terms up to this size
# leave less than 1e-5.
_LARGEST_CANCELLING_SUM = 32
# Pixels spread about as widely as their mean is large, so a larger sum comes with larger results.
LARGEST_PIXEL = 256
_LARGEST_PIXEL_SUM = 2048


@dataclass(frozen=True)
class Layer:
    node: Node
    weight: Value
    stored_shape: tuple[int, ...]

    @property
    def x(self) -> Value:
        return first_input(self.node)

    @property
    def groups(self) -> int:
        return int(operand(self.node, "group", 1))

    @property
    def _outputs_first(self) -> bool:
        """Whether axis 0 of the stored weight runs over the output channels, or over the input's."""
        return kind(self.node) == "Conv" or bool(operand(self.node, "transB"))

    @property
    def in_channels(self) -> int:
        return self.stored_shape[1] * self.groups if self._outputs_first else self.stored_shape[0]

    @property
    def out_channels(self) -> int:
        return self.stored_shape[0] if self._outputs_first else self.stored_shape[1] * self.groups

    @property
    def out_axis(self) -> int:
        """The channel axis of the result, counted from the end."""
        return 1 - len(self.stored_shape)

    @property
    def in_axis(self) -> int:
        return -2 if operand(self.node, "transA") else self.out_axis

    @property
    def sees_only_its_input(self) -> bool:
        """Whether every output element is a sum over the whole kernel, with no padding under it."""
        if kind(self.node) != "Conv":
            return kind(self.node) != "ConvTranspose"
        geometry = window(self.node)
        return geometry is not None and not any(geometry.pads)

    @property
    def is_pointwise(self) -> bool:
        """Whether it maps each pixel or row by itself, with one dense matrix."""
        if kind(self.node) != "Conv":
            return kind(self.node) != "ConvTranspose"
        geometry = window(self.node)
        is_dense = self.groups == 1 and self.sees_only_its_input
        return is_dense and geometry is not None and {*geometry.kernel, *geometry.strides} == {1}

    def weights(self) -> Array:
        """The weights in float64, as [group, output channel, input channel, kernel position]."""
        stored = constant(self.weight)
        assert stored is not None
        first, second = self.stored_shape[:2]
        grouped = stored.reshape(self.groups, first // self.groups, second, -1).astype(np.float64)
        if (alpha := operand(self.node, "alpha", 1)) != 1:
            grouped *= alpha
        return grouped if self._outputs_first else grouped.swapaxes(1, 2)

    def matrix(self) -> Array:
        """The weights of a Gemm or a MatMul in their own type, as [input, output]."""
        stored, alpha = np.asarray(constant(self.weight)), operand(self.node, "alpha", 1)
        oriented = stored.T if self._outputs_first else stored
        return oriented if alpha == 1 else oriented * alpha

    def bias(self) -> Array:
        """The bias in float64. A Gemm's may have any shape that broadcasts."""
        stored = constant(input_at(self.node, 2))
        if stored is None:
            return np.zeros(self.out_channels)
        return np.asarray(stored.astype(np.float64) * operand(self.node, "beta", 1))

    def objection_to_shift(self, shift: Array) -> Declined | None:
        """Why a shift of the layer's input cannot go into its bias, if there is a reason."""
        if not self.sees_only_its_input:
            return Declined("the shift would reach the layer's padding too")
        terms = self.weights() * shift
        # Partial sums grow as a random walk does, or straight towards the total.
        sums = np.maximum(np.sqrt(np.square(terms).sum(axis=(2, 3))), np.abs(terms.sum(axis=(2, 3))))
        reads_pixels = rank(self.x) == 4 and kind(self.node) == "Conv" and self.in_channels in (1, 3)
        most = _LARGEST_PIXEL_SUM if reads_pixels and (shift <= 0).all() else _LARGEST_CANCELLING_SUM
        if swamps(shift, self.x, LARGEST_PIXEL) or swamps(sums, self.x, most):
            return Declined("so large a shift would cost precision")
        return None

    def rebuild(self, g: Builder, x: Value, weights: Array | None, bias: Array) -> Value | None:
        """The same layer with other numbers, or None if they do not fit its type. None keeps the weights."""
        op_type, settings = kind(self.node), {}
        w: Value | Array | None = self.weight
        if weights is not None:
            stored = weights if self._outputs_first else weights.swapaxes(1, 2)
            w = narrowed(stored.reshape(-1, stored.shape[2], *self.stored_shape[2:]), self.weight)
        b = narrowed(bias, self.weight)
        if w is None or b is None:
            return None
        if op_type == "Gemm":
            settings = {"beta": None} if weights is None else {"alpha": None, "beta": None}
        elif not b.any():
            return g.op(op_type, x, w, like=self.node)
        elif op_type == "MatMul" and rank(x) != 2:
            return g.op("Add", g.op("MatMul", x, w, like=self.node), b)
        return g.op("Gemm" if op_type == "MatMul" else op_type, x, w, b, like=self.node, **settings)


def as_layer(node: Node | None) -> Layer | None:
    if node is None or kind(node) not in LAYERS:
        return None
    weight, bias = node.inputs[1], input_at(node, 2)
    if weight is None or not (
        is_constant(weight) and is_float(weight) and (bias is None or is_constant(bias))
    ):
        return None
    shape = tuple(map(int, dims(weight) or ()))
    if 0 in shape or (len(shape) != 2 and kind(node) in ("Gemm", "MatMul")):
        return None
    return Layer(node, weight, shape)
