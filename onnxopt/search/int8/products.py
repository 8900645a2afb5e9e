"""The nodes that quantize the input of a dense layer, and multiply it by int8 weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from onnxopt.graph.values import Array, rank
from onnxopt.rewrite import Builder
from onnxopt.search.int8.params import QuantParams, stored_as
from onnxopt.search.int8.unit import Form

PRODUCT = "com.microsoft.MatMulIntegerToFloat"
_TINY = 1e-12
# Before this opset, Reshape cannot give an empty tensor its shape back.
_ALLOWZERO_OPSET = 14


def token_steps(rows: Array, zero: int) -> Array:
    """The scale of each row, as `quantized` computes it in a form with a scale per token."""
    up, down = rows.max(1, keepdims=True) / (255 - zero), rows.min(1, keepdims=True) / -zero
    return np.asarray(np.maximum(np.maximum(up, down), _TINY))


def quantized(g: Builder, x: Value, form: Form, params: QuantParams) -> Sequence[Value | Array]:
    """The integers of x, their scale and their zero point."""
    if form is Form.STATIC:
        return params.quantize(g, x), *params.operands
    if not form.is_per_token:
        return g.node("DynamicQuantizeLinear", x, outputs=3).outputs
    # Older runtimes reduce an empty tensor wrongly along a negative axis.
    last = [(rank(x) or 0) - 1]
    up = g.op("Mul", g.op("ReduceMax", x, axes=last), 1 / (255 - params.zero))
    down = g.op("Mul", g.op("ReduceMin", x, axes=last), -1 / params.zero)
    steps = g.op("Max", up, down, _TINY)
    return quantized_by_row(g, x, steps, params), steps, params.operands[1]


def quantized_by_row(g: Builder, x: Value, steps: Value, params: QuantParams) -> Value:
    """The integers of x / steps. As a matrix with a scale for each row, that takes one pass and not two."""
    if g.opset < _ALLOWZERO_OPSET:
        return params.quantize(g, g.op("Div", x, steps))
    scales = g.op("Reshape", steps, [-1])
    zeros = g.op("Expand", params.operands[1], g.op("Shape", scales))
    integers = g.op("QuantizeLinear", g.op("Flatten", x, axis=(rank(x) or 0) - 1), scales, zeros, axis=0)
    return g.op("Reshape", integers, g.op("Shape", x), allowzero=1)


def product(
    g: Builder, operands: Sequence[Value | Array], form: Form, weights: Value, scale: Array, bias: Array
) -> Value:
    """The layer's result in floats, from what `quantized` gave and weights of [input, output]."""
    integers, step, zero = operands
    if form is Form.STATIC:
        result = g.op("MatMul", g.op("DequantizeLinear", *operands), stored_as(g, weights, scale, axis=1))
        return g.op("Add", result, bias)
    if form.is_per_token:  # The kernel would scale its own bias by the tokens' steps too.
        return g.op("Add", g.op(PRODUCT, integers, weights, step, scale, zero), bias)
    return g.op(PRODUCT, integers, weights, step, scale, zero, None, bias)
