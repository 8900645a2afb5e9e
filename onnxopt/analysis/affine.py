"""scale · x + shift, however it is spelled: Mul, Div, Add and Sub by constants, and BatchNormalization."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.activations import is_part_of_activation
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand
from onnxopt.graph.values import (
    FLOAT,
    Array,
    broadcasts_into,
    constant,
    dims,
    is_constant,
    is_float,
    numpy_dtype,
    only_reader,
    rank,
    size,
)
from onnxopt.rewrite import Builder

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
AFFINE = ARITHMETIC | {"BatchNormalization"}
# A larger shift masks or rounds on purpose, and regrouping the sum would undo that.
_LARGEST_SHIFT = 2.0**13
# float16 has so few digits that a sum with more than this in it loses the small terms.
_LARGEST_HALF_SHIFT = 16
# (x − c)·s is exact near c, and x·s − c·s is off by a rounding error of c·s. This keeps that below 1e-5.
_LARGEST_CENTRE = 255
# If a larger factor is moved, the values in between could overflow or vanish where they did not.
_LARGEST_FACTOR = 2.0**12
_LONGEST_CHAIN = 8
_LARGEST_CONSTANT = 2**16


@dataclass(frozen=True)
class Affine:
    """The function scale · x + shift, and the nodes that compute it.

    `scale` and `shift` are float64, and broadcast against x without enlarging it.
    """

    x: Value
    scale: Array = field(default_factory=lambda: np.ones(()))
    shift: Array = field(default_factory=lambda: np.zeros(()))
    # From the first to the last.
    nodes: tuple[Node, ...] = ()

    @property
    def scales(self) -> bool:
        return bool(np.any(self.scale != 1))

    @property
    def shifts(self) -> bool:
        return bool(np.any(self.shift != 0))

    def along(self, axis: int, count: int) -> tuple[Array, Array] | None:
        """Scale and shift as `count` numbers each, if they vary only along this axis, which is negative."""
        for array in (self.scale, self.shift):
            if array.size != 1 and (array.ndim < -axis or not array.size == array.shape[axis] == count):
                return None
        return np.broadcast_to(self.scale.ravel(), count), np.broadcast_to(self.shift.ravel(), count)

    def then(self, later: Affine) -> Affine:
        shift = self.shift * later.scale + later.shift
        return Affine(self.x, self.scale * later.scale, shift, self.nodes + later.nodes)

    def build(self, g: Builder) -> Value | None:
        """As at most one Mul and one Add, or None if the constants do not fit the type of x."""
        result = self.x
        for op_type, neutral, array in (("Mul", 1, self.scale), ("Add", 0, self.shift)):
            if (narrow := narrowed(array, self.x)) is None:
                return None
            if np.any(narrow != neutral):
                result = g.op(op_type, result, narrow)
        return result


def narrowed(array: Array, like: Value) -> Array | None:
    """The float64 array in the type of `like`, or None if it would overflow or vanish there."""
    limits = np.finfo(numpy_dtype(like))
    largest = max(array.max(initial=0), -array.min(initial=0))
    if largest != 0 and not float(limits.tiny) / float(limits.eps) ** 0.5 < largest <= float(limits.max):
        return None
    return np.asarray(array).astype(limits.dtype)


def swamps(shift: Array, like: Value, most: float = _LARGEST_SHIFT) -> bool:
    """Whether a sum in the type of `like` would lose too many digits if this shift had to cancel in it."""
    limit = min(most, _LARGEST_HALF_SHIFT) if numpy_dtype(like) == np.float16 else most
    return not np.abs(shift).max() <= limit


def as_affine(node: Node | None) -> Affine | None:
    """The node as a scale and a shift. One inside a spelled-out activation is none, so no rule takes it."""
    if node is None or kind(node) not in AFFINE or not is_float(node.outputs[0]):
        return None
    with np.errstate(all="ignore"):
        found = _batchnorm(node) if kind(node) == "BatchNormalization" else _arithmetic(node)
    if found is None or not (np.isfinite(found.scale).all() and np.isfinite(found.shift).all()):
        return None
    return None if is_part_of_activation(node) else found


def chain_to(value: Value) -> Affine:
    """The run of affine nodes that computes the value, which may be empty.

    The run goes back as long as nothing else reads the values inside it.
    """
    chain = Affine(value)
    while len(chain.nodes) < _LONGEST_CHAIN and (not chain.nodes or only_reader(chain.x)):
        earlier = as_affine(chain.x.producer())
        if earlier is None or not _compose_compactly(earlier, chain):
            break
        longer = earlier.then(chain)
        # In (1 − mask)·−1e9 + bias, one shift of −1e9 + bias would lose the bias.
        if chain.nodes and swamps(longer.shift, value):
            break
        if chain.nodes and swamps(earlier.shift * chain.scale, value, _LARGEST_CENTRE):
            break
        chain = longer
    return chain


def _compose_compactly(a: Affine, b: Affine) -> bool:
    """A row and a column would multiply out to a matrix."""
    arrays = (a.scale, a.shift, b.scale, b.shift)
    return np.broadcast(*arrays).size <= max(array.size for array in arrays)


def _arithmetic(node: Node) -> Affine | None:
    left, right = node.inputs
    x, c = (left, right) if is_constant(right) else (right, left)
    if x is None or c is None or is_constant(x) or not 0 < (size(c) or 0) <= _LARGEST_CONSTANT:
        return None
    array = constant(c)
    if array is None or not broadcasts_into(array.shape, dims(x)):
        return None
    wide, one, zero = array.astype(np.float64), np.ones(()), np.zeros(())
    match kind(node):
        case "Mul":
            scale, shift = wide, zero
        case "Div" if x is left:
            scale, shift = one / wide, zero
        case "Add":
            scale, shift = one, wide
        case "Sub":
            scale, shift = (one, -wide) if x is left else (-one, wide)
        case _:
            return None
    if np.abs(shift).max() > _LARGEST_SHIFT:
        return None
    return Affine(x, np.asarray(scale), np.asarray(shift), (node,))


def _batchnorm(node: Node) -> Affine | None:
    x, arrays = first_input(node), [constant(value) for value in node.inputs[1:]]
    is_training = len(node.outputs) > 1 or operand(node, "training_mode")
    if is_training or not operand(node, "spatial", 1) or (rank(x) or 0) < 2:
        return None
    vectors = [array.astype(np.float64) for array in arrays if array is not None]
    if len(vectors) != 4:
        return None
    gamma, beta, mean, variance = (vector.reshape(-1, *[1] * ((rank(x) or 0) - 2)) for vector in vectors)
    scale = gamma / np.sqrt(variance + operand(node, "epsilon"))
    return Affine(x, scale, beta - mean * scale, (node,))


def as_scaling(node: Node | None) -> Affine | None:
    """A Mul or Div of float32 by one moderate number."""
    found = as_affine(node) if kind(node) in ("Mul", "Div") else None
    if found is None or found.scale.size != 1 or found.x.dtype != FLOAT:
        return None
    return found if 1 / _LARGEST_FACTOR <= abs(found.scale.item()) <= _LARGEST_FACTOR else None


class Biased(NamedTuple):
    """The sum of x and a constant row."""

    add: Node
    x: Value
    # One number for each column.
    bias: Array


def as_biased(value: Value) -> Biased | None:
    node, shape = value.producer(), dims(value)
    if node is None or kind(node) != "Add" or not shape:
        return None
    x, bias = sorted(given_inputs(node), key=is_constant)
    is_row = (dims(bias) or ())[-1:] == shape[-1:] and size(bias) == shape[-1]
    array = constant(bias) if is_row and dims(x) == shape else None
    return None if array is None else Biased(node, x, array.ravel())
