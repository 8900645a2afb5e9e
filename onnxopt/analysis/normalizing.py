"""Layer and RMS norms as elementary ops, for the opsets that lack them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType, Node, Value

from onnxopt.graph.nodes import given_inputs, operand
from onnxopt.graph.values import FLOAT, numpy_dtype, rank
from onnxopt.rewrite import Builder, Patch
from onnxopt.rewrite.builder import Unavailable


class Normalized(NamedTuple):
    result: Value
    # None for an RMS norm.
    mean: Value | None
    # √(variance + ε)
    spread: Value


def normalized(g: Builder, x: Value, axes: Sequence[int], epsilon: float, *, is_centred: bool) -> Normalized:
    """(x − mean) / √(variance + ε) over the axes, in PyTorch's spelling, which runtimes fuse."""
    if (count := rank(x)) is not None:
        axes = [axis % count - (count if g.opset >= 11 else 0) for axis in axes]
    elif g.opset < 11 and min(axes) < 0:
        raise Unavailable("a negative axis needs a known rank at this opset")
    mean = g.op("ReduceMean", x, axes=axes) if is_centred else None
    centred = x if mean is None else g.op("Sub", x, mean)
    variance = g.op("ReduceMean", g.op("Pow", centred, np.array(2, numpy_dtype(x))), axes=axes)
    spread = g.op("Sqrt", g.op("Add", variance, epsilon))
    return Normalized(g.op("Div", centred, spread), mean, spread)


def layer_norm(
    g: Builder,
    x: Value,
    scale: Value,
    shift: Value | None,
    axes: Sequence[int],
    epsilon: float,
    *,
    is_centred: bool,
) -> Normalized:
    """As `normalized`, with a scale and a shift. The statistics of a narrow type are taken in float32."""
    wide = x if x.dtype in (FLOAT, DataType.DOUBLE) else g.op("Cast", x, to=FLOAT)
    unit, mean, spread = normalized(g, wide, axes, epsilon, is_centred=is_centred)
    scaled = g.op("Mul", cast(g, unit, like=scale), scale)
    return Normalized(scaled if shift is None else g.op("Add", scaled, shift), mean, spread)


def replace_layer_norm(g: Builder, node: Node) -> Patch:
    """The patch that writes a LayerNormalization or a SimplifiedLayerNormalization in elementary ops."""
    x, scale, *bias = given_inputs(node)
    axes, epsilon = axes_from(x, operand(node, "axis", -1)), operand(node, "epsilon", 1e-5)
    is_centred = node.op_type == "LayerNormalization"
    result, mean, spread = layer_norm(
        g, x, scale, next(iter(bias), None), axes, epsilon, is_centred=is_centred
    )
    statistics = [value for value in (mean, g.op("Reciprocal", spread)) if value is not None]
    pairs = zip(statistics, node.outputs[1:], strict=False)
    return g.replace(result, *(cast(g, new, like=old) if old.name else None for new, old in pairs))


def axes_from(x: Value, axis: int) -> list[int]:
    """All axes of x from this one on."""
    if axis < 0:
        return list(range(axis, 0))
    if (count := rank(x)) is None:
        raise Unavailable("the rank of its input is not known")
    return list(range(axis, count))


def cast(g: Builder, x: Value, like: Value) -> Value:
    """x in the type of `like`."""
    return x if like.dtype in (None, x.dtype) else g.op("Cast", x, to=like.dtype)
