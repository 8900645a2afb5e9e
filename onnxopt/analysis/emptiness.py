"""Which dims cannot be 0, and Reshapes that are right where one can.

A rewrite need only be right on the inputs that the model accepts. So an op that rejects an empty axis, such
as a Conv or a pool, proves to everything behind it that the axis is not empty.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.nodes import given_inputs, kind, operand
from onnxopt.graph.ops import ALL_CONVOLUTIONS, GLOBAL_POOLS, POOLS
from onnxopt.graph.shapes.symbols import Dim, at_most, broadcast_sides, product, quotient
from onnxopt.graph.values import dims, elements, set_dims, static_dim
from onnxopt.graph.window import window
from onnxopt.rewrite import Builder

# How many values back the search for a proof goes.
_LOOKBACK = 64


def never_empty(value: Value, axes: Iterable[int]) -> bool:
    """Whether none of these axes of the value has the size 0 in a run that gets as far as the value."""
    shape = dims(value)
    return shape is not None and _are_positive([shape[axis] for axis in axes], value)


def demanded_by(nodes: Iterable[Node]) -> set[Dim]:
    """The dynamic sizes that these nodes demand to be positive."""
    return {size for node in nodes for size in _demands(node) if not isinstance(size, int)}


def leaves_pixels(pool: Node) -> bool:
    """Whether the pool's result has pixels. Unlike a Conv, it may make none of an image that is too small."""
    if kind(pool) in GLOBAL_POOLS:
        return True
    if (geometry := window(pool)) is None:  # It pads as much as it needs.
        return all(step == 1 for step in operand(pool, "dilations") or ())
    # ONNX Runtime keeps a first window that overhangs by less than a stride.
    axes = enumerate(zip(geometry.growth, geometry.strides, strict=True), start=2)
    return all(growth > -stride or static_dim(pool.outputs[0], axis) for axis, (growth, stride) in axes)


def proven_nonzero(node: Node) -> Dim:
    """The product of the dims beside a Reshape's −1, which cannot be 0 where that Reshape runs."""
    target, result = elements(node.inputs[1]) if kind(node) == "Reshape" else None, dims(node.outputs[0])
    # With allowzero, ONNX Runtime works a −1 out from the dims that are not 0.
    if target is None or result is None or -1 not in target or operand(node, "allowzero"):
        return 1
    return product(dim for dim, entry in zip(result, target, strict=True) if entry != -1) or 1


def reshape_to(g: Builder, x: Value, shape: Value, like: Node | None = None) -> Value:
    """x with the dims that `shape` holds, in which a 0 is a size and not a dim to copy."""
    if _copies_only_zeros(x, shape):
        return g.op("Reshape", x, shape, like=like, allowzero=None)
    if g.opset >= 14:
        return g.op("Reshape", x, shape, like=like, allowzero=1)
    # A Tile by 0 empties each axis from which the Reshape is going to copy.
    repeats = g.op("Cast", g.op("Cast", shape, to=ir.DataType.BOOL), to=ir.DataType.INT64)
    emptied = g.op("Tile", g.op("Reshape", x, _ones_then_the_rest(g, shape)), repeats)
    result = g.op("Reshape", emptied, shape, like=like, allowzero=None)
    sizes = [size for size in elements(shape) or () if size is not None]
    if len(sizes) == static_dim(shape, 0):
        set_dims(result, sizes)
    return result


def _ones_then_the_rest(g: Builder, shape: Value) -> Value:
    """The target [1, ..., 1, −1], as long as `shape`."""
    if count := static_dim(shape, 0):
        return g.constant(np.array([1] * (count - 1) + [-1], np.int64))
    ones = g.op("Expand", np.ones(1, np.int64), g.op("Sub", g.op("Shape", shape), [1]))
    return g.op("Concat", ones, np.array([-1], np.int64), axis=0)


def _copies_only_zeros(x: Value, shape: Value) -> bool:
    """Whether each entry of the shape is 0 only where the dim of x in its place is 0 too."""
    sizes, source = elements(shape), dims(x) or ()
    if sizes is None:
        return False
    doubtful = []
    for axis, size in enumerate(sizes):
        if size is None:
            return False
        own = source[axis] if axis < len(source) else 1
        if quotient(own, size) is None and not isinstance(quotient(size, own), int):
            doubtful.append(size)
    return 0 not in sizes and _are_positive(doubtful, x)


def _are_positive(sizes: Iterable[Dim], value: Value) -> bool:
    open_sizes = [size for size in sizes if not at_most(1, size)]
    known = _positive_before(value) if open_sizes else ()
    return all(_follows(size, known) for size in open_sizes)


def _positive_before(value: Value) -> set[Dim]:
    """The dynamic sizes that the nearest nodes before the value demand to be positive."""
    found: set[Dim] = set()
    pending = [value]
    for each in pending:
        if (node := each.producer()) is not None and len(pending) < _LOOKBACK:
            found |= demanded_by([node])
            pending += [v for v in given_inputs(node) if v.producer() is not None and v not in pending]
    return found


def _demands(node: Node) -> Iterable[Dim]:
    op, result = kind(node), dims(node.outputs[0]) or ()
    source = (dims(node.inputs[0]) if node.inputs else None) or ()
    if op in ALL_CONVOLUTIONS:
        return result[2:]
    if op in POOLS | GLOBAL_POOLS:
        return source[1:] + (result[2:] if leaves_pixels(node) else ())
    if op == "Pad" and operand(node, "mode") != "constant":
        grown = [(a, b) for a, b in zip(source, result, strict=False) if at_most(a + 1, b)]
        return [size for pair in grown for size in pair]
    return [proven_nonzero(node)]


def _follows(size: Dim, known: Collection[Dim]) -> bool:
    """Whether the size is positive, given that the known ones are."""
    if isinstance(size, int) or at_most(1, size):
        return at_most(1, size)
    if any(at_most(each, size) or quotient(each, size) is not None for each in known):
        return True
    if (sides := broadcast_sides(size)) != [size]:
        return all(_follows(side, known) for side in sides)
    rests = (quotient(size, each) for each in known)
    return any(rest is not None and _follows(rest, known) for rest in rests)
