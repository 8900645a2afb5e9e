"""Regions of Convs that hand integers to each other, and the passthrough ops between them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.clamp import as_clamp
from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.partition import Partition
from onnxopt.graph.values import FLOAT, is_pinned, only_reader, readers

# Their results are elements of their input, and so stay on its scale and zero point.
SAME_PARAMS = frozenset({"MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
_COMPUTING = frozenset({"Add", "AveragePool", "Concat", "GlobalAveragePool"})
# They can run on integers, so a region need not end at them.
_PASSTHROUGH = SAME_PARAMS | _COMPUTING


@dataclass(frozen=True, eq=False)
class RegionOp:
    """A Conv or a passthrough op, with the Relu or Clip after it, which quantization does for nothing."""

    node: Node
    inputs: tuple[Value, ...]
    result: Value
    ceiling: float

    @classmethod
    def at(cls, node: Node) -> RegionOp:
        inputs = tuple(given_inputs(node)) if kind(node) in _COMPUTING else (first_input(node),)
        reader = None if kind(node) in SAME_PARAMS else only_reader(node.outputs[0])
        if reader is not None and (clamp := as_clamp(reader)) is not None and clamp.low == 0 < clamp.high:
            return cls(node, inputs, reader.outputs[0], clamp.high)
        return cls(node, inputs, node.outputs[0], float("inf"))

    @property
    def values(self) -> tuple[Value, ...]:
        return *self.inputs, self.result

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"


@dataclass(frozen=True)
class Region:
    """Connected ops that run on integers."""

    ops: list[RegionOp]
    # The values that are converted on the way in or out.
    edges: list[Value]


def find_region_ops(graph: Graph, convs: Collection[Node], kept: Collection[Node]) -> list[RegionOp]:
    """All the ops that could be in a region, in the order of the graph."""
    ops = [
        RegionOp.at(node)
        for node in graph
        if node in convs
        or (
            kind(node) in _PASSTHROUGH
            and node not in kept
            and len(node.outputs) == 1
            and node.outputs[0].dtype == FLOAT
        )
    ]
    return active_ops(ops, convs)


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
        nodes = {op.node for op in active}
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
