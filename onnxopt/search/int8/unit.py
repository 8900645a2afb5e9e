"""What one choice is made for: a Conv, or the dense layers that read one value."""

from __future__ import annotations

import abc
import enum
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.layer import Layer
from onnxopt.analysis.work import Shape
from onnxopt.graph.values import Array, name_of
from onnxopt.rewrite import Builder
from onnxopt.search.int8.calibration import ActivationStats

# Errors are estimated on this many positions and output channels.
SOME = 128


class Form(enum.StrEnum):
    """A way to quantize a layer. The value describes it, and `key` names it in a plan."""

    PER_TENSOR = "dynamic, a scale per tensor"
    SMOOTHED = "dynamic, smoothed, a scale per tensor"
    PER_TOKEN = "dynamic, smoothed, a scale per token"
    ROTATED = "dynamic, smoothed and rotated, a scale per tensor"
    ROTATED_PER_TOKEN = "dynamic, smoothed and rotated, a scale per token"
    BLOCKS = "block-wise MatMulNBits"
    STATIC = "static"

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def is_per_token(self) -> bool:
        return self in (Form.PER_TOKEN, Form.ROTATED_PER_TOKEN)

    @property
    def rotates(self) -> bool:
        return self in (Form.ROTATED, Form.ROTATED_PER_TOKEN)


class Unit(abc.ABC):
    """Layers that are quantized together, in one form, with what calibration saw of their input."""

    forms: Sequence[Form]
    # The mean square of the layers' results.
    power: float

    def __init__(self, layers: Sequence[Layer], seen: ActivationStats) -> None:
        self.layers, self.seen = layers, seen
        self.name = name_of(layers[0].node)

    @abc.abstractmethod
    def noise(self, form: Form) -> float:
        """The mean square of the error that the form causes in the layers' results."""

    @abc.abstractmethod
    def result_shape(self, layer: Layer, sample: int) -> Shape: ...

    @abc.abstractmethod
    def build(self, g: Builder, layers: Sequence[Layer], form: Form) -> dict[Value, Value]:
        """The replacements for `layers`, which are this unit's in some copy of the model."""

    def build_for_timing(self, g: Builder, form: Form) -> dict[Value, Value]:
        """Replacements for the unit's own layers that run as fast as the real ones, with any weights."""
        return self.build(g, self.layers, form)

    def shape_of(self, value: Value) -> Shape:
        """The shape of the layers' input, or of a weight or a result of theirs, on the first sample."""
        for layer in self.layers:
            if value is layer.node.outputs[0]:
                return self.result_shape(layer, 0)
            if value is layer.node.inputs[1]:
                return layer.stored_shape
        return self.seen.shapes[0]


# A unit that is left out stays in fp32.
Assignment: TypeAlias = dict[Unit, Form]


def forms_by_layer(assignment: Assignment) -> dict[str, str]:
    """The assignment as a plan holds it: the key of each layer's form, by the name of its node."""
    return {name_of(layer.node): form.key for unit, form in assignment.items() for layer in unit.layers}


def some(array: Array, axis: int = 0) -> Array:
    """Up to SOME slices of the array, evenly spaced along the axis."""
    picks = np.linspace(0, array.shape[axis] - 1, min(SOME, array.shape[axis])).astype(int)
    return array[(slice(None),) * axis + (picks,)]  # `take` would first copy a transposed matrix whole.
