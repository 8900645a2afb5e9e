"""Made-up inputs that are valid: indices within their table, masks with real padding."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from onnxopt.errors import BadInput
from onnxopt.graph.values import Array, name_of
from onnxopt.inputs.sizes import Shapes
from onnxopt.inputs.uses import Uses, switch_settings, uses_of

MOST_ELEMENTS = 2**28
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
    dtype, uses = (value.dtype or ir.DataType.FLOAT).numpy(), uses_of(value)

    def numbers() -> Any:
        if dtype.kind == "O":
            return rng.choice(_WORDS, shape)
        if settings := switch_settings(value):
            return np.full(shape, settings[0])
        if uses.is_mask and shape and not uses.tables:
            return _padding_mask(shape, variant)
        if dtype.kind == "b":
            return rng.random(shape) < 0.7 if math.prod(shape) > 1 else np.full(shape, variant % 2 == 0)
        if dtype.kind in "iu":
            return _integers(value, uses, shapes, rng, variant)
        return rng.uniform(0.1, 1, shape) if positive else rng.standard_normal(shape)

    def tensor() -> Array:
        return np.asarray(numbers()).astype(dtype)

    return [tensor(), tensor()] if isinstance(value_type, ir.SequenceType) else tensor()


def _padding_mask(shape: tuple[int, ...], variant: int) -> Array:
    """Full at first, then padded on the right, then on the left, by another amount in each row."""
    length, rows = shape[-1], math.prod(shape[:-1])
    padding = (np.arange(rows) + 1) * length // (rows + 1) if variant else np.zeros(rows)
    mask = np.arange(length) < length - padding[:, None]
    return np.asarray((mask[:, ::-1] if variant % 3 == 2 else mask).reshape(shape))


def _integers(value: Value, uses: Uses, shapes: Shapes, rng: np.random.Generator, variant: int) -> Any:
    name, shape = name_of(value), shapes[name_of(value)]
    if uses.tables:
        count = max(1, min(uses.tables))
        indices = rng.integers(0, count, shape)
        # A model that makes its own mask does so by looking for the padding token.
        pad = next((number for number in uses.compared if 0 <= number < count), None)
        return indices if pad is None or not shape else np.where(_padding_mask(shape, variant), indices, pad)
    if "len" in name.lower() and len(shape) <= 1:
        longest = next((other[1] for other in shapes.values() if len(other) > 1), 1)
        return np.maximum(1, longest - np.arange(math.prod(shape))).reshape(shape)
    if uses.compared and math.prod(shape) == 1:
        return np.full(shape, uses.compared[variant % len(uses.compared)])
    if uses.compared:
        return rng.choice(uses.compared + [1, 2, 3] * (len(uses.compared) <= 2), shape)
    if value.dtype in (ir.DataType.UINT8, ir.DataType.INT8):
        return rng.integers(0, 256, shape)
    return rng.integers(1, 2 + 4 * (math.prod(shape) > 1) + variant, shape)
