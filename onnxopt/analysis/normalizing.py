"""Layer and RMS norms as elementary ops, for the opsets that lack them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx_ir import Value

from onnxopt.graph.values import numpy_dtype, rank
from onnxopt.rewrite import Builder
from onnxopt.rewrite.builder import Unavailable


class Normalized(NamedTuple):
    unit: Value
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


def axes_from(x: Value, axis: int) -> list[int]:
    """All axes of x from this one on."""
    if axis < 0:
        return list(range(axis, 0))
    if (count := rank(x)) is None:
        raise Unavailable("the rank of its input is not known")
    return list(range(axis, count))


def cast(g: Builder, x: Value, like: Value) -> Value:
    """x in the type of `like`."""
    return x if x.dtype == like.dtype else g.op("Cast", x, to=like.dtype)
