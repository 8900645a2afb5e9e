"""Made-up inputs that are valid: indices within their table, masks with real padding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.errors import BadInput
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.ops import RESHAPES
from onnxopt.graph.values import Array, constant, name_of, readers, static_dim
from onnxopt.runtime.sizes import Shapes

MOST_ELEMENTS = 2**28
_PASSES_ON = RESHAPES | {"Cast", "Concat", "Expand", "Slice", "Split", "Tile", "Transpose", "Where"}
_WORDS = np.array(["a", "b", "cat", "red", ""], object)


def generate(value: Value, shapes: Shapes, variant: int, *, positive: bool = False) -> Any:
    """Data for one input. Each variant gives other data, the same on every run."""
    name, shape = name_of(value), shapes[name_of(value)]
    if math.prod(shape) > MOST_ELEMENTS:
        raise BadInput(
            f"An input {name!r} of shape {list(shape)} has more than {MOST_ELEMENTS:,} elements, too many to "
            "make up. Give a smaller --shape or a --sample, or pass --no-verify --tune 0."
        )
    rng = np.random.default_rng([variant, *name.encode()])
    value_type = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    dtype = (value.dtype or ir.DataType.FLOAT).numpy()

    def tensor() -> Array:
        if dtype.kind == "O":
            return np.asarray(rng.choice(_WORDS, shape), object)
        if "mask" in name.lower() and shape:
            return _padding_mask(shape, variant).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(
                rng.random(shape) < 0.7 if math.prod(shape) > 1 else np.full(shape, variant % 2 == 0)
            )
        if dtype.kind in "iu":
            return np.asarray(_integers(value, shapes, rng, variant)).astype(dtype)
        return np.asarray(rng.uniform(0.1, 1, shape) if positive else rng.standard_normal(shape)).astype(
            dtype
        )

    return [tensor(), tensor()] if isinstance(value_type, ir.SequenceType) else tensor()


def _padding_mask(shape: tuple[int, ...], variant: int) -> Array:
    """Full at first, then padded on the right, then on the left, by another amount in each row."""
    length, rows = shape[-1], math.prod(shape[:-1])
    padding = (np.arange(rows) + 1) * length // (2 * rows + 1) if variant else np.zeros(rows)
    mask = np.arange(length) < length - padding[:, None]
    return np.asarray((mask[:, ::-1] if variant % 3 == 2 else mask).reshape(shape))


def _integers(value: Value, shapes: Shapes, rng: np.random.Generator, variant: int) -> Array:
    name, shape = name_of(value).lower(), shapes[name_of(value)]
    tables: list[int] = []
    compared: list[Array] = []
    for node, index in _uses_of_contents(value):
        if kind(node) in ("Gather", "GatherElements") and index == 1:
            tables.append(static_dim(node.inputs[0], operand(node, "axis")) or 1)
        elif kind(node) == "OneHot" and index == 0 and (depth := constant(node.inputs[1])) is not None:
            tables.append(int(depth.item()))
        elif kind(node) == "Equal" and (others := constant(node.inputs[1 - index])) is not None:
            compared.append(others.ravel())
    if tables:
        return rng.integers(0, min(tables), shape)
    if "len" in name and len(shape) <= 1:
        longest = next((other[1] for other in shapes.values() if len(other) > 1), 1)
        return np.maximum(1, longest - np.arange(math.prod(shape))).reshape(shape)
    if compared and (choices := np.concatenate(compared)).size:
        if math.prod(shape) == 1:  # A switch: the last variant takes the other branch, if the model lets it.
            return np.full(
                shape, choices[variant % choices.size] // (2 if variant == 2 == choices.size + 1 else 1)
            )
        return rng.choice(choices if choices.size > 2 else np.append(choices, [1, 2, 3]), shape)
    if value.dtype in (ir.DataType.UINT8, ir.DataType.INT8):
        return rng.integers(0, 256, shape)
    return rng.integers(1, 2 + 4 * (math.prod(shape) > 1) + variant, shape)


def _uses_of_contents(value: Value) -> Iterator[tuple[Node, int]]:
    """The nodes that read the value's elements, past any that only move them about."""
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        for node in readers(current):
            index = node.inputs.index(current)
            yield node, index
            if (kind(node) in _PASSES_ON and (index == 0 or kind(node) in ("Concat", "Where"))) or (
                kind(node),
                index,
            ) == ("Gather", 0):
                fresh = [output for output in node.outputs if output not in seen]
                seen.update(fresh)
                pending += fresh
