from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Node, Value

from onnxopt.analysis.emptiness import proven_nonzero
from onnxopt.graph.shapes.symbols import Dim, product, quotient
from onnxopt.graph.values import Dims, dims, is_constant, is_float
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule


def reshaped(g: Builder, x: Value, wanted: Sequence[Dim], *, nonzero: Dim = 1) -> Value | None:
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
    """0 copies a dim of the source, and −1 stands for what is left."""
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


@rule(op("Reshape", "x", "target", name="node"))
def constant_reshape(g: Builder, node: Node, x: Value, target: Value) -> Outcome:
    """Reshape(x, [Shape(x)[0], Shape(x)[1], 12, 64]) = Reshape(x, [0, 0, 12, 64])

    Dynamic dims stay dynamic, and a batch that could be empty still can.
    """
    if is_constant(target) or (wanted := dims(node.outputs[0])) is None:
        return None
    result = reshaped(g, x, wanted, nonzero=proven_nonzero(node))
    return (
        Declined("no constant target gives these dims at every size") if result is None else g.replace(result)
    )


@rule(op("Expand", "x", "target", name="node"))
def constant_expand(g: Builder, node: Node, x: Value, target: Value) -> Outcome:
    """Expand(x, [Shape(x)[0], 8]) = Expand(x, [1, 8]), and an Expand that only adds axes is an Unsqueeze."""
    source, wanted = dims(x), dims(node.outputs[0])
    if source is None or wanted is None:
        return None
    padded = (1,) * (len(wanted) - len(source)) + source
    if padded == wanted:
        return g.replace(reshaped(g, x, wanted))
    needed = [1 if have == want else want for have, want in zip(padded, wanted, strict=True)]
    numbers = [dim for dim in needed if isinstance(dim, int)]
    return None if is_constant(target) or numbers != needed else g.replace(g.op("Expand", x, shape=numbers))
