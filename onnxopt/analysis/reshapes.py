"""Writing a Reshape to given dims, with a constant target wherever one will do."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Node, Value

from onnxopt.analysis.emptiness import reshape_to
from onnxopt.analysis.sizes import known_dims, shape_tensor
from onnxopt.graph.shapes.symbols import product, quotient
from onnxopt.graph.values import Dim, Dims, dims, is_float, set_dims
from onnxopt.rewrite import Builder


def reshape(
    g: Builder, x: Value, shape: Dims, like: Node | None = None, at_hand: Sequence[Value] = ()
) -> Value:
    """x with these dims. If the target must be computed, it is read off the inputs, x or those at hand."""
    if known_dims(x) == shape:
        return x
    if (target := _target(known_dims(x), shape, nonzero=1)) is not None:
        result = g.op("Reshape", x, shape_tensor(g, target), like=like, allowzero=None)
    else:
        result = reshape_to(g, x, shape_tensor(g, shape, [*at_hand, x]), like)
    set_dims(result, shape)
    return result


def constant_view(g: Builder, x: Value, wanted: Sequence[Dim], *, nonzero: Dim = 1) -> Value | None:
    """x under other dims, by at most one op whose other operands are constant, or None if there is none.

    A runtime cannot work out a −1 beside an empty dim, so one is put only beside the factors of `nonzero`.
    """
    source, result = dims(x), tuple(wanted)
    if source == result:
        return x
    if source is not None:
        if axes := _inserted_ones(source, result):
            return g.op("Unsqueeze", x, axes=axes)
        if axes := _inserted_ones(result, source):
            return g.op("Squeeze", x, axes=axes)
    if (target := _target(source or (), result, nonzero)) is not None:
        return g.op("Reshape", x, shape=target)
    # Before opset 9, Flatten takes only floats.
    if source is None or (g.opset < 9 and not is_float(x)):
        return None
    for axis in range(len(source) + 1):
        if result == (product(source[:axis]), product(source[axis:])):
            return g.op("Flatten", x, axis=axis)
    return None


def _inserted_ones(short: Dims, long: Dims) -> list[int]:
    """The axes of size 1 that turn the one into the other, if some do."""
    axes: list[int] = []
    for axis, dim in enumerate(long):
        if short[axis - len(axes) :][:1] != (dim,):
            axes.append(axis)
    return axes if len(short) + len(axes) == len(long) and all(long[axis] == 1 for axis in axes) else []


def _target(source: Dims, result: Dims, nonzero: Dim) -> list[int] | None:
    """A constant target for the Reshape, in which 0 copies a dim and −1 stands for what is left."""
    copied = {axis: dim for axis, dim in enumerate(result) if source[axis : axis + 1] == (dim,)}
    target = [
        dim if isinstance(dim, int) and dim else 0 if axis in copied else -1
        for axis, dim in enumerate(result)
    ]
    if -1 not in target:
        return target
    copies = product(result[axis] for axis, entry in enumerate(target) if entry == 0)
    return target if target.count(-1) == 1 and _never_empty(copies, nonzero) else None


def _never_empty(count: Dim, nonzero: Dim) -> bool:
    return count != 0 if isinstance(count, int) else quotient(nonzero, count) is not None
