"""Integer outputs that are made straight from floats, and that narrower numbers may flip on a near tie."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import first_input, kind, operand
from onnxopt.graph.ops import RESHAPES, SELECTIONS
from onnxopt.graph.values import Array, is_float, name_of


@dataclass(frozen=True)
class Discretization:
    """How an integer output comes about: as positions among some scores, or by rounding."""

    # The name of the floats that it is made from.
    scores: str
    # The axis of the positions, or None for a rounding.
    axis: int | None

    def as_floats(self, labels: Array, scores: Array) -> Array | None:
        """What the labels stand for: the scores at those positions, or the rounded numbers themselves."""
        if self.axis is None:
            return labels.astype(np.float64)
        shape = list(scores.shape)
        length, shape[self.axis] = shape[self.axis], 1
        if not labels.size or labels.size % math.prod(shape) or labels.min() < 0 or labels.max() >= length:
            return None
        shape[self.axis] = -1
        return np.take_along_axis(scores, labels.astype(np.int64).reshape(shape), self.axis)


def decisions(model: Model) -> dict[str, Discretization]:
    """By the name of the output."""
    integers = (value for value in model.graph.outputs if value.dtype and value.dtype.is_integer())
    return {name_of(value): found for value in integers if (found := _decision(value)) is not None}


def _decision(value: Value) -> Discretization | None:
    while (node := value.producer()) is not None and kind(node) in RESHAPES | SELECTIONS | {"Cast"}:
        value = first_input(node)
        if is_float(value):
            axis = operand(node, "axis") if kind(node) in SELECTIONS else None
            return Discretization(name_of(value), axis)
        if kind(node) in SELECTIONS:
            break
    return None
