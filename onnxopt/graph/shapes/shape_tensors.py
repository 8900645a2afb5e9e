"""The contents of shape tensors: NumPy moves the elements about, and each is a number or a symbol."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.nodes import fill_of, first_input, given_inputs, kind, operand
from onnxopt.graph.ops import RESHAPES
from onnxopt.graph.shapes.facts import Misfit
from onnxopt.graph.shapes.symbols import Dim, at_most, is_unwieldy, maximum, minimum, product, quotient
from onnxopt.graph.slicing import indices, slices
from onnxopt.graph.values import SHAPE_SIZED, SHAPE_TYPES, Array, contents, dims, size


def _less(a: Dim, b: Dim) -> bool | None:
    return True if at_most(a + 1, b) else False if at_most(b, a) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


def _divide(a: Dim, b: Dim) -> Dim | None:
    """The result of an integer Div, which rounds towards zero."""
    if (exact := quotient(a, b)) is not None or not isinstance(b, int) or b <= 0:
        return exact
    return a // b if at_most(0, a) else -(-a // b) if at_most(a, 0) else None


def _remainder(a: Dim, b: Dim) -> Dim | None:
    return a - a // b * b if isinstance(b, int) and b > 0 and at_most(0, a) else None


_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _divide,
    "Mod": _remainder,
    "Abs": lambda a: a if at_most(0, a) else -a if at_most(a, 0) else None,
    "Min": lambda a, b: minimum(a, b) if at_most(0, a) and at_most(0, b) else None,
    "Max": lambda a, b: maximum(a, b) if at_most(0, a) or at_most(0, b) else None,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
    "Not": operator.not_,
    "And": operator.and_,
    "Or": operator.or_,
}
# These need no contents of their inputs.
_FROM_DIMS = {"ConstantOfShape", "Shape", "Size"}
_OTHERS = {"Cast", "Concat", "Expand", "Gather", "Range", "ReduceProd", "Slice", "Split"}
_TRACKED = {*_ARITHMETIC, *RESHAPES, *_FROM_DIMS, *_OTHERS, "Transpose", "Where"}
# An expression with such a number in it is no size but, say, a hash, and may well overflow.
_HUGE_COEFFICIENTS = {ir.DataType.INT32: 2**24, ir.DataType.INT64: 2**33}


def computed_contents(node: Node) -> list[Array]:
    """The contents of the node's outputs, or nothing if they are unknown. Their dims must be up to date."""
    if kind(node) not in _TRACKED or not all(map(_is_shape_like, node.outputs)):
        return []
    if kind(node) not in _FROM_DIMS and not all(map(_is_shape_like, given_inputs(node))):
        return []
    if kind(node) == "Split":
        axis = operand(node, "axis")
        edges = np.cumsum([_shape(value)[axis] for value in node.outputs[:-1]], dtype=int)
        found = np.split(_held(first_input(node)), edges, axis)
    else:
        found = [_compute(node)]
    if found[0] is None:
        return []
    arrays = [_as_type(array, value) for array, value in zip(found, node.outputs, strict=True)]
    return (
        arrays if any(array.size == 0 or any(x is not None for x in array.flat) for array in arrays) else []
    )


def _is_shape_like(value: Value) -> bool:
    count = size(value) if value.dtype in SHAPE_TYPES else None
    return count is not None and count <= SHAPE_SIZED


def _shape(value: Value) -> tuple[int, ...]:
    return cast(tuple[int, ...], dims(value))


def _held(value: Value) -> Array:
    array = contents(value)
    return np.full(_shape(value), None) if array is None else array


def _compute(node: Node) -> Any:
    op, shape = kind(node), _shape(node.outputs[0])
    if op in ("Shape", "Size"):
        if (source := dims(node.inputs[0])) is None:
            return None
        return product(source) if op == "Size" else source[operand(node, "start") : operand(node, "end")]
    if op == "ConstantOfShape":
        return np.full(shape, fill_of(node).item(), object)
    x, *rest = map(_held, given_inputs(node))
    if op in ("Min", "Max"):
        return functools.reduce(_elementwise(_ARITHMETIC[op], 2), rest, x)
    if op in _ARITHMETIC:
        return _elementwise(_ARITHMETIC[op], 1 + len(rest))(x, *rest)
    match op:
        case "Concat":
            return np.concatenate([x, *rest], operand(node, "axis"))
        case "Gather":
            return _gathered(x, rest[0], operand(node, "axis"))
        case "Slice":
            return _sliced(node, x)
        case "Transpose":
            return x.transpose(operand(node, "perm"))
        case "Expand":
            return np.broadcast_to(x, shape)
        case "Where":
            return np.frompyfunc(lambda c, a, b: a if c or a == b else None if c is None else b, 3, 1)(
                x, *rest
            )
        case "Range":
            start, step = x.item(), rest[1].item()
            return None if None in (start, step) else [start + index * step for index in range(shape[0])]
        case "ReduceProd":
            return product(x.flat) if size(node.outputs[0]) == 1 and None not in list(x.flat) else None
    return x


def _elementwise(function: Callable[..., Dim | None], count: int) -> Any:
    return np.frompyfunc(lambda *items: None if None in items else function(*items), count, 1)


def _gathered(x: Array, picks: Array, axis: int) -> Array | None:
    if not all(isinstance(pick, int) for pick in picks.flat):
        return None
    if not all(-x.shape[axis] <= pick < x.shape[axis] for pick in picks.flat):
        raise Misfit
    return np.asarray(np.take(x, picks.astype(np.int64), axis), object)


def _sliced(node: Node, x: Array) -> Array | None:
    if (cuts := slices(node)) is None:
        return None
    for axis, cut in cuts.items():
        if (taken := indices(cut, x.shape[axis])) is None:
            return None
        x = x.take(np.array(taken, int), axis)
    return x


def _as_type(found: Any, value: Value) -> Array:
    """A fresh array with the value's dims. A number that would overflow its type is not known."""
    assert value.dtype is not None
    is_boolean, limit = value.dtype == ir.DataType.BOOL, 2 ** (value.dtype.bitwidth - 1)
    huge = _HUGE_COEFFICIENTS.get(value.dtype, 0)

    def converted(item: Dim | None) -> Dim | None:
        if item is None or is_unwieldy(item):
            return None
        if is_boolean:
            return None if (is_zero := _equal(item, 0)) is None else not is_zero
        if isinstance(item, int):
            return int(item) if -limit <= item < limit else None
        return item if max(map(abs, item.terms.values())) < huge else None

    return np.array([converted(item) for item in np.array(found, object).flat], object).reshape(_shape(value))
