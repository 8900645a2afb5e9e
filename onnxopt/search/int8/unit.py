"""Units, which are what one choice is made for, and the forms that they can take."""

from __future__ import annotations

import abc
import enum
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.work import Shape
from onnxopt.graph.marks import SHARED
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import input_at, owner
from onnxopt.graph.values import Array, graph_of, name_of, new_constant
from onnxopt.rewrite import Builder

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
    ROTATED_BLOCKS = "rotated, block-wise MatMulNBits"
    INT4_32 = "4 bits in blocks of 32"
    INT4_64 = "4 bits in blocks of 64"
    STATIC = "static"
    STATIC_THROUGHOUT = "static, through activation functions too"
    ROWS = "a table with a scale per row"
    ATTENTION = "both products of an attention"
    SCORES = "the scores of an attention"
    ACTIVATIONS = "MatMulNBits with int8 activations"

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def is_per_token(self) -> bool:
        return self in (Form.PER_TOKEN, Form.ROTATED_PER_TOKEN)

    @property
    def rotates(self) -> bool:
        return self in (Form.ROTATED, Form.ROTATED_PER_TOKEN, Form.ROTATED_BLOCKS)

    @property
    def is_static(self) -> bool:
        return self in (Form.STATIC, Form.STATIC_THROUGHOUT)

    @property
    def is_blockwise(self) -> bool:
        return self in (Form.BLOCKS, Form.ROTATED_BLOCKS) or self in INT4_BLOCKS

    @property
    def bytes_per_weight(self) -> float:
        """What a weight takes in the file. A block of 4-bit ones has a scale and a 4-bit zero point."""
        return 0.5 + 4.5 / INT4_BLOCKS[self] if self in INT4_BLOCKS else 1


# The 4-bit forms, with the weights in each block.
INT4_BLOCKS = {Form.INT4_32: 32, Form.INT4_64: 64}


@dataclass(frozen=True, eq=False)
class Inlet:
    """A place where noise can stand in for the rounding errors of a unit."""

    node: Node
    # Of the tensor that takes the noise, on each calibration sample. None where the node did not run.
    shapes: Sequence[Shape | None]
    # The axis of its channels, counted from the end.
    axis: int = -1
    # The mean square of its noise, as a multiple of the unit's. It may have one for each channel.
    gain: float | Array = 1.0
    # Whether the noise goes into the node's first input, and not into its result.
    is_input: bool = False
    # The part of the noise that is the same at all positions, as a share of the rest's amplitude.
    coherent: float = 0.2


class ModelCopy:
    """A copy of the calibrated model, into which units are being built."""

    def __init__(self, model: Model) -> None:
        self._nodes = {name_of(node): node for node in model.nodes()}
        self._constants: dict[int, tuple[Array, Value]] = {}

    def node(self, calibrated: Node) -> Node:
        """This copy's counterpart of a node."""
        return self._nodes[name_of(calibrated)]

    def constant(self, array: Array) -> Value:
        """The one constant for this array object. It lies in the main graph, where any branch can read it."""
        if id(array) not in self._constants:
            SHARED.set(value := new_constant(array), True)
            self._constants[id(array)] = array, value
        return self._constants[id(array)][1]


class Unit(abc.ABC):
    """Nodes that are quantized together, in one form."""

    forms: Sequence[Form]
    # The mean square of the tensors that `noise` is measured on.
    power: float
    inlets: Sequence[Inlet]
    # The shapes of what the first group reads and makes, on the input that is timed. Its input comes first.
    shapes: Mapping[Value, Shape]
    # The fp32 weights that quantizing it takes out of the file, and the narrow ones that replace them.
    weights_before = 0
    weights_after = 0
    # How many of its groups run on the input that is timed.
    repeats = 1
    holds_table = False

    def __init__(self, groups: Sequence[Sequence[Node]]) -> None:
        # One patch replaces the nodes of a group, which lie in one graph.
        self.groups = groups
        self.nodes = [node for group in groups for node in group]
        self.name = name_of(self.nodes[0])

    @abc.abstractmethod
    def noise(self, form: Form) -> float:
        """The mean square of the error that the form causes."""

    @abc.abstractmethod
    def build(self, g: Builder, copy: ModelCopy, group: int, form: Form) -> dict[Value, Value]:
        """The replacements for one group of nodes, in a copy of the model."""

    def build_for_timing(self, g: Builder, copy: ModelCopy, form: Form) -> dict[Value, Value]:
        """Replacements for the first group that run as fast as the real ones, with any weights."""
        return self.build(g, copy, 0, form)

    @property
    def timed_nodes(self) -> Sequence[Node]:
        """The first group, with what has to be cut out with it. A weight may come through a Transpose."""
        weights = (input_at(node, 1) for node in self.groups[0])
        producers = (weight.producer() for weight in weights if weight is not None)
        return [*self.groups[0], *(node for node in producers if node is not None)]

    def faster_in_fp32(self, g: Builder, copy: ModelCopy) -> list[dict[Value, Value]]:
        """Exact replacements for the first group that the tuner may choose, and that a form has to beat."""
        return []

    def data_for_timing(self, value: Value) -> Array:
        """An input of the cut-out first group. One that the unit does not know stands for its own input."""
        return np.random.default_rng(0).random(self.shapes.get(value, self.input_shape), np.float32)

    @property
    def input_shape(self) -> Shape:
        return next(iter(self.shapes.values()))

    @property
    def timing_key(self) -> Hashable:
        """A key that is equal for units whose first groups take the same time."""
        return type(self), tuple(self.shapes.values()), tuple(self.forms)

    def saved_bytes(self, form: Form) -> float:
        return 4 * self.weights_before - form.bytes_per_weight * self.weights_after


# A unit that is left out stays in fp32.
Assignment: TypeAlias = dict[Unit, Form]


def forms_by_layer(assignment: Assignment) -> dict[str, str]:
    """The assignment as a plan holds it: the key of each layer's form, by the name of its node."""
    return {name_of(node): form.key for unit, form in assignment.items() for node in unit.nodes}


def holders(node: Node) -> list[Node]:
    """The nodes in whose subgraphs this one lies, the innermost first."""
    holder = owner(graph_of(node))
    return [] if holder is None else [holder, *holders(holder)]


def some(array: Array, axis: int = 0) -> Array:
    """Up to SOME slices of the array, evenly spaced along the axis."""
    picks = np.linspace(0, array.shape[axis] - 1, min(SOME, array.shape[axis])).astype(int)
    return array[(slice(None),) * axis + (picks,)]  # `take` would first copy a transposed matrix whole.


def slices(matrix: Array, elements: int = 2**23) -> list[slice]:
    """Ranges of rows that are small enough to work on at once."""
    step = max(1, elements // matrix.shape[1])
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def mean_square(array: Array) -> float:
    return float(np.square(array).mean())
