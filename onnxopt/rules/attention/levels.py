"""Which numbers an additive mask can hold."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from onnxopt.analysis.axis_flow import largest_index
from onnxopt.graph.nodes import fill_of, first_input, given_inputs, kind
from onnxopt.graph.ops import PICKING
from onnxopt.graph.values import FLOAT, SHAPE_TYPES, Array, constant, numpy_dtype, scalar, size

# Added to any score in float32, a number of this size leaves nothing of the score.
ABSORBING = 1e30
# And one of this size leaves nearly all its digits.
_HARMLESS = 128
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "And": np.logical_and}
_MASK_TYPES = (*SHAPE_TYPES, FLOAT)
_LARGEST_CONSTANT = 2**22
_MOST_PAIRS = 256
_DEEPEST = 10


def levels(value: Value, depth: int = _DEEPEST) -> Array | None:
    """Every number that a mask may hold, or None if that is not known."""
    found = _levels_by_op(value, depth)
    return np.array([False, True]) if found is None and value.dtype == ir.DataType.BOOL else found


def _levels_by_op(value: Value, depth: int) -> Array | None:
    node = value.producer()
    if node is None or not depth:
        array = constant(value) if (size(value) or 0) <= _LARGEST_CONSTANT else None
        return None if array is None else np.unique(array)
    if kind(node) in PICKING:
        return levels(first_input(node), depth - 1)
    if kind(node) == "Cast":
        # Other casts round or overflow, in ways that runtimes do not agree on.
        inner = levels(first_input(node), depth - 1)
        is_exact = inner is not None and value.dtype in _MASK_TYPES and np.isin(inner, (0, 1)).all()
        return inner.astype(numpy_dtype(value)) if inner is not None and is_exact else None
    if kind(node) == "GreaterOrEqual":
        is_sure = scalar(node.inputs[1]) == 0 and largest_index(first_input(node)) is not None
        return np.array([True]) if is_sure else None
    if kind(node) == "Where":
        test, *branches = (levels(source, depth - 1) for source in given_inputs(node))
        taken = [
            each for each, truth in zip(branches, (True, False), strict=True) if test is None or truth in test
        ]
        known = [each for each in taken if each is not None]
        return np.unique(np.concatenate(known)) if known and len(known) == len(taken) else None
    if kind(node) == "ConstantOfShape":
        return fill_of(node).ravel()
    if kind(node) == "Trilu":
        inner = levels(first_input(node), depth - 1)
        return None if inner is None else np.append(inner, np.float32(0))
    if kind(node) not in _ARITHMETIC:
        return None
    a, b = (levels(source, depth - 1) for source in given_inputs(node))
    if a is None or b is None or a.size * b.size > _MOST_PAIRS:
        return None
    with np.errstate(all="ignore"):
        return np.unique(_ARITHMETIC[kind(node)].outer(a, b))


def leave_every_row(masks: tuple[Value, ...]) -> bool:
    """Whether each row of the sum of the masks is sure to have a finite maximum."""
    if len(masks) == 1 and (array := constant(masks[0])) is not None and array.ndim:
        return bool(np.isfinite(array.max(axis=-1, initial=-np.inf)).all())
    found = [levels(mask) for mask in masks]
    furthest = sum(np.inf if each is None else float(np.abs(each).max(initial=0)) for each in found)
    return furthest <= float(np.finfo(np.float32).max)


def keeps_or_absorbs(mask: Value) -> bool:
    """Whether adding the mask leaves a score whole or leaves nothing of it. −10000 leaves a few digits."""
    if (found := levels(mask)) is not None:
        return bool(np.all((np.abs(found) <= _HARMLESS) | (np.abs(found) >= ABSORBING)))
    while (node := mask.producer()) is not None and kind(node) in PICKING:
        mask = first_input(node)
    if node is None or kind(node) != "Mul":
        return False
    a, b = given_inputs(node)
    return any(abs(scalar(huge) or 0) >= ABSORBING and _is_whole(other) for huge, other in ((a, b), (b, a)))


def _is_whole(value: Value, depth: int = _DEEPEST // 2) -> bool:
    node = value.producer()
    if node is None or not depth:
        return (number := scalar(value)) is not None and float(number).is_integer()
    if kind(node) == "Cast":
        source = first_input(node).dtype
        return source is not None and (source.is_integer() or source == ir.DataType.BOOL)
    if kind(node) in PICKING:
        return _is_whole(first_input(node), depth - 1)
    return kind(node) in _ARITHMETIC and all(_is_whole(source, depth - 1) for source in given_inputs(node))
