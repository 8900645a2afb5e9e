"""Softmax over an axis other than the last, where ONNX Runtime transposes its data there and back."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import first_input, kind, operand, opset_of, perm_of
from onnxopt.graph.values import FLOAT, only_reader, rank, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule

_REDUCTIONS, _SLICES = "by reductions", "by slices"
_MOST_SLICES = 256


@rule(op({"Softmax", "LogSoftmax"}, "x", name="node"), stage=Stage.CHOICE, variants=(_REDUCTIONS, _SLICES))
@reorders()
def softmax_in_place(g: Builder, node: Node, x: Value, variant: str) -> Outcome:
    """Softmax(x) = exp(x − max x) / Σ exp(x − max x), over a middle axis, and LogSoftmax likewise.

    A Transpose before it moves behind it. A 1x1 Conv that only takes a few expected values, as the box
    decoder of a detector does, is applied before the division.
    """
    count = rank(x)
    if not count or x.dtype != FLOAT:
        return None
    axis, perm = operand(node, "axis") % count, tuple(range(count))
    if opset_of(node) < 13 and axis != count - 1:  # It spans all the axes from its own on.
        return None
    if (turn := x.producer()) is not None and kind(turn) == "Transpose" and only_reader(x) is node:
        x, perm = first_input(turn), perm_of(turn)
    length, source_axis = static_dim(x, perm[axis]), perm[axis]
    if source_axis == count - 1 or not length or (variant == _SLICES and length > _MOST_SLICES):
        return None

    def reduced(value: Value, op_type: str) -> Value:
        if variant == _REDUCTIONS:
            return g.op(f"Reduce{op_type}", value, axes=[source_axis])
        if op_type == "Sum" and source_axis == count - 2:
            return g.op("MatMul", np.ones((1, length), np.float32), value)
        return g.op(
            op_type, *g.node("Split", value, outputs=length, axis=source_axis, split=[1] * length).outputs
        )

    def restored(value: Value) -> Value:
        return value if perm == tuple(range(count)) else g.op("Transpose", value, perm=perm)

    shifted = g.op("Sub", x, reduced(x, "Max"))
    powers = g.op("Exp", shifted)
    if kind(node) == "LogSoftmax":
        return g.replace(restored(g.op("Sub", shifted, g.op("Log", reduced(powers, "Sum")))))
    if axis == 1 and source_axis == count - 2 and (layer := _expectation_after(node)):
        g.consume(node, layer.node)
        return g.replace_values({layer.node.outputs[0]: restored(_expected(g, layer, powers))})
    # The rule that recognizes a Softmax would take a Div for one.
    return g.replace(restored(g.op("Mul", powers, g.op("Reciprocal", reduced(powers, "Sum")))))


def _expectation_after(softmax: Node) -> Layer | None:
    """The pointwise Conv that alone reads the probabilities, if it leaves far fewer channels."""
    layer = as_layer(only_reader(softmax.outputs[0]))
    if layer is None or kind(layer.node) != "Conv" or not layer.is_pointwise:
        return None
    return layer if 4 * layer.out_channels <= layer.in_channels else None


def _expected(g: Builder, layer: Layer, powers: Value) -> Value:
    """The layer's result along the last axis but one, from probabilities that are not normalized."""
    # The probabilities sum to 1, so the bias is a part of each weight.
    weights = layer.weights()[0, :, :, 0] + layer.bias()[:, None]
    with_total = np.vstack([weights, np.ones(layer.in_channels)]).astype(np.float32)
    sums, axis = g.op("MatMul", with_total, powers), (rank(powers) or 0) - 2
    return g.op("Div", *g.node("Split", sums, outputs=2, axis=axis, split=[layer.out_channels, 1]).outputs)
