"""Regions of Convs that hand integers to each other, and the passthrough ops between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.activations import GATES, as_gated
from onnxopt.analysis.affine import as_affine
from onnxopt.analysis.clamp import as_clamp
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand
from onnxopt.graph.partition import Partition
from onnxopt.graph.values import FLOAT, broadcasts_into, dims, is_constant, is_pinned, only_reader, readers
from onnxopt.search.int8.channels_last import along_channels
from onnxopt.search.int8.unit import Form

CONVS = frozenset({"Conv", "ConvTranspose"})
# Their results are elements of their input, and so stay on its scale and zero point.
SAME_PARAMS = frozenset({"MaxPool", "Reshape", "Resize", "Split", "Squeeze", "Transpose", "Unsqueeze"})
_COMBINING = frozenset({"Add", "Concat", "Mul"})
# They can run on integers, so a region need not end at them.
_PASSTHROUGH = SAME_PARAMS | _COMBINING | {"AveragePool", "GlobalAveragePool", "LeakyRelu", "PRelu"}
_ACTIVATIONS = frozenset({"Gelu", "HardSwish", "Sigmoid", "com.microsoft.Gelu", "com.microsoft.QuickGelu"})
# The channels cannot be equalized through these, so a region with them is faster but less accurate.
_ONLY_THROUGHOUT = _ACTIVATIONS | {"Mul", "Split"}
# Below these, x · gate(x) is within 0.003 of zero.
_SILU_FLOOR, _GELU_FLOOR = -8.0, -3.5
_ACTIVATION_OVERHEAD, _OVERHEADS = 0.6, {"Add": 0.2, "LeakyRelu": 0.7}


class Line(NamedTuple):
    """slope · x + shift, with a positive slope."""

    x: Value
    slope: float
    shift: float


def as_line(node: Node) -> Line | None:
    """The node as a line: a scale and shift that all channels share, or a HardSigmoid before it clips."""
    line = None
    if kind(node) == "HardSigmoid":
        line = Line(first_input(node), operand(node, "alpha"), operand(node, "beta"))
    elif (affine := as_affine(node)) is not None and dims(affine.x) == dims(node.outputs[0]) is not None:
        slopes, shifts = np.unique(affine.scale), np.unique(affine.shift)
        line = Line(affine.x, slopes.item(), shifts.item()) if slopes.size == shifts.size == 1 else None
    return line if line is not None and line.slope > 0 and line.x.dtype == FLOAT else None


def hard_gate(node: Node) -> Line | None:
    """The line in x · clip(line, 0, 1), for a HardSwish or for the HardSigmoid of a spelled-out one."""
    if kind(node) == "HardSwish":
        return Line(first_input(node), 1 / 6, 0.5)
    product = only_reader(node.outputs[0]) if kind(node) == "HardSigmoid" else None
    is_gate = product is not None and kind(product) == "Mul" and first_input(node) in product.inputs
    return as_line(node) if is_gate else None


@dataclass(frozen=True, eq=False)
class RegionOp:
    """A Conv or a passthrough op, with the Relu or Clip after it, which quantization does for nothing.

    A spelled-out activation function is one op, at the node of its gate. A Split has one for each result.
    """

    node: Node
    inputs: tuple[Value, ...]
    result: Value
    # The node with the rest of its activation function, in order.
    nodes: Sequence[Node]
    # The bounds that the range of the result's integers has to enforce.
    low: float = -math.inf
    high: float = math.inf
    # The op gives the same for any input below this.
    floor: float = -math.inf

    @classmethod
    def at(cls, node: Node, output: int = 0) -> RegionOp:
        if (activation := cls._activation(node)) is not None:
            return activation
        inputs = tuple(given_inputs(node)) if kind(node) in _COMBINING else (first_input(node),)
        if (affine := as_line(node) or along_channels(node)) is not None:
            inputs = (affine.x,)
        low, high = (0.0, 1.0) if kind(node) == "HardSigmoid" else (-math.inf, math.inf)
        reader = None if kind(node) in SAME_PARAMS else only_reader(node.outputs[0])
        if reader is not None and (clamp := as_clamp(reader)) is not None and clamp.low == 0 < clamp.high:
            return cls(node, inputs, reader.outputs[0], [node], 0.0, min(clamp.high, high))
        return cls(node, inputs, node.outputs[output], [node], low, high)

    @classmethod
    def _activation(cls, node: Node) -> RegionOp | None:
        """The op of x · gate(x), however it is spelled."""
        if (line := hard_gate(node)) is not None:
            nodes = [node] if kind(node) == "HardSwish" else [node, *readers(node.outputs[0])]
            return cls(node, (line.x,), nodes[-1].outputs[0], nodes, floor=-line.shift / line.slope)
        if kind(node) in ("Gelu", "com.microsoft.Gelu"):
            return cls(node, (first_input(node),), node.outputs[0], [node], floor=_GELU_FLOOR)
        gated = as_gated(node) if kind(node) in GATES else None
        if gated is None or not gated.is_sealed or (kind(node) == "Sigmoid" and gated.slope <= 0):
            return None
        floor = _SILU_FLOOR / gated.slope if kind(node) == "Sigmoid" else _GELU_FLOOR
        return cls(node, (gated.x,), gated.result, gated.nodes, floor=floor)

    @property
    def values(self) -> tuple[Value, ...]:
        return *self.inputs, self.result

    @functools.cached_property
    def overhead(self) -> float:
        """What an element costs more than in fp32, where the Conv before takes the op in, in region edges."""
        return _ACTIVATION_OVERHEAD if self.floor > -math.inf else _OVERHEADS.get(kind(self.node), 0)

    @property
    def is_conv(self) -> bool:
        return self.node.op_type in CONVS


@dataclass(frozen=True)
class Region:
    """Connected ops that run on integers."""

    ops: list[RegionOp]
    # The values that are converted on the way in or out.
    edges: list[Value]


def find_region_ops(nodes: Sequence[Node], convs: Collection[Node], form: Form) -> list[RegionOp]:
    """The ops, made of these nodes alone, that could be in a region of this static form, in their order."""
    allowed = set(nodes)
    ops = [
        RegionOp.at(node, output)
        for node in nodes
        if node in convs or _passes_integers(node, form)
        for output in range(len(node.outputs))
    ]
    return active_ops([op for op in ops if allowed.issuperset(op.nodes)], convs)


def _passes_integers(node: Node, form: Form) -> bool:
    op = kind(node)
    if any(value.dtype != FLOAT for value in node.outputs):
        return False
    if as_line(node) or along_channels(node) or (op in GATES and len(RegionOp.at(node).nodes) > 1):
        return form is Form.STATIC_THROUGHOUT
    if op not in _PASSTHROUGH | _ACTIVATIONS or (op in _ONLY_THROUGHOUT and form is Form.STATIC):
        return False
    if op == "Resize":
        fills = operand(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return operand(node, "mode") == "nearest" and not fills
    if op == "PRelu":
        x, slope = given_inputs(node)
        return is_constant(slope) and broadcasts_into(dims(slope) or (), dims(x))
    return True


def active_ops(ops: Sequence[RegionOp], convs: Collection[Node]) -> list[RegionOp]:
    """These Convs, and the ops that lie on a way from one to another with integers all along."""
    chosen = [op for op in ops if op.node in convs]
    available = {value for op in chosen for value in op.values}
    fed = []
    for op in ops:
        if op.node in convs or (not op.is_conv and available.issuperset(op.inputs)):
            fed.append(op)
            available.add(op.result)
    wanted: set[Value] = set()
    active = []
    for op in reversed(fed):
        if op.is_conv or op.result in wanted:
            active.append(op)
            wanted.update(op.inputs)
    return active[::-1]


class Regions:
    """Finds the regions that any set of quantized Convs would form."""

    def __init__(self, ops: Sequence[RegionOp]) -> None:
        self.ops = ops
        self._readers = {op.result: readers(op.result) for op in ops}

    def of(self, convs: Collection[Node]) -> list[Region]:
        active = active_ops(self.ops, convs)
        nodes = {node for op in active for node in op.nodes}
        return [Region(ops, self._edges(ops, nodes)) for ops in connected(active)]

    def _edges(self, ops: Sequence[RegionOp], active: set[Node]) -> list[Value]:
        made = dict.fromkeys(op.result for op in ops)
        entries = dict.fromkeys(value for op in ops for value in op.inputs if value not in made)
        return [*entries, *(v for v in made if is_pinned(v) or not active.issuperset(self._readers[v]))]


def connected(ops: Sequence[RegionOp]) -> Iterable[list[RegionOp]]:
    """The ops in groups, where those of a group are linked by values."""
    sets = Partition[Value]()
    for op in ops:
        for value in op.inputs:
            sets.join(value, op.result)
    groups: dict[Value, list[RegionOp]] = {}
    for op in ops:
        groups.setdefault(sets.leader(op.result), []).append(op)
    return groups.values()
