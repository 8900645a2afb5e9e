"""Regions of Convs that hand integers to each other, and the ops between them that can ride along."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.clamp import as_clamp
from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.partition import Partition
from onnxopt.graph.values import FLOAT, is_pinned, only_reader, readers

# Their results are elements of their input, and so stay on its grid.
SAME_GRID = frozenset({"MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
_COMPUTING = frozenset({"Add", "AveragePool", "Concat", "GlobalAveragePool"})


@dataclass(frozen=True, eq=False)
class Step:
    """A node, with the Relu or Clip after it, which a grid that starts at zero does for nothing."""

    node: Node
    inputs: tuple[Value, ...]
    result: Value
    ceiling: float

    @classmethod
    def at(cls, node: Node) -> Step:
        inputs = tuple(given_inputs(node)) if kind(node) in _COMPUTING else (first_input(node),)
        reader = None if kind(node) in SAME_GRID else only_reader(node.outputs[0])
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
    steps: list[Step]
    # The values that are converted on the way in or out.
    edges: list[Value]


def find_steps(graph: Graph, convs: Collection[Node], kept: Collection[Node]) -> list[Step]:
    """All that could be in a region, in the order of the graph."""
    riders = SAME_GRID | _COMPUTING
    steps = [
        Step.at(node)
        for node in graph
        if node in convs
        or (
            kind(node) in riders
            and node not in kept
            and len(node.outputs) == 1
            and node.outputs[0].dtype == FLOAT
        )
    ]
    return riding(steps, convs)


def riding(steps: Sequence[Step], convs: Collection[Node]) -> list[Step]:
    """These Convs, and the steps that lie on a way from one to another with integers all along."""
    chosen = [step for step in steps if step.node in convs]
    available = {value for step in chosen for value in step.values}
    fed = []
    for step in steps:
        if step.node in convs or (not step.is_conv and available.issuperset(step.inputs)):
            fed.append(step)
            available.add(step.result)
    wanted: set[Value] = set()
    active = []
    for step in reversed(fed):
        if step.is_conv or step.result in wanted:
            active.append(step)
            wanted.update(step.inputs)
    return active[::-1]


class Regions:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self._readers = {step.result: readers(step.result) for step in steps}

    def of(self, convs: Collection[Node]) -> list[Region]:
        active = riding(self.steps, convs)
        nodes = {step.node for step in active}
        return [Region(steps, self._edges(steps, nodes)) for steps in connected(active)]

    def _edges(self, steps: Sequence[Step], active: set[Node]) -> list[Value]:
        made = dict.fromkeys(step.result for step in steps)
        entries = dict.fromkeys(value for step in steps for value in step.inputs if value not in made)
        return [*entries, *(v for v in made if is_pinned(v) or not active.issuperset(self._readers[v]))]


def connected(steps: Sequence[Step]) -> Iterable[list[Step]]:
    sets = Partition[Value]()

    for step in steps:
        for value in step.inputs:
            sets.join(value, step.result)
    groups: dict[Value, list[Step]] = {}
    for step in steps:
        groups.setdefault(sets.leader(step.result), []).append(step)
    return groups.values()
