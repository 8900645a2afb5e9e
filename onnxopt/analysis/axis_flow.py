"""Following one dynamic axis of the inputs forward, to see what would change if it were shorter."""

from __future__ import annotations

import abc
import enum
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from onnx_ir import Node, Value

from onnxopt.analysis.lanes import dims_operand
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.nodes import first_input, kind, nested, operand, reads, subgraphs
from onnxopt.graph.ops import MEASURES, VIEWS, is_foreign, is_random
from onnxopt.graph.shapes.symbols import Dim, depends_on
from onnxopt.graph.values import constant, dims, elements, scalar

T = TypeVar("T")
# They give each element of their input again, and no other.
REPEATING = VIEWS | {"Expand", "Identity"}


class Axisless(enum.Enum):
    """What is known of a value that does not have the axis in a way that can be followed."""

    # It would not change.
    SHARED = enum.auto()
    # A shape tensor. Each element is a known expression, or else would not change.
    SIZES = enum.auto()
    UNPROVEN = enum.auto()


@dataclass
class AxisFlow(abc.ABC, Generic[T]):
    """A forward analysis, in which a T tells how a value has the axis. It handles shape arithmetic itself."""

    length: Dim
    # It starts with what is known, such as the inputs that have the axis. Whatever is not here is shared.
    facts: dict[Value, T | Axisless]

    def run(self, nodes: Iterable[Node]) -> None:
        """Find the facts about the results of the nodes, which come producers first."""
        for node in nodes:
            for output, value in enumerate(node.outputs):
                if value not in self.facts:
                    self.facts[value] = self.visit(node, output) or Axisless.UNPROVEN

    def visit(self, node: Node, output: int) -> T | Axisless | None:
        given = {self.of(value) for value in reads(node)}
        if Axisless.UNPROVEN in given or is_foreign(node) or any(map(is_random, nested([node]))):
            return None
        if given <= {Axisless.SHARED}:
            return Axisless.SHARED
        # A Squeeze that names no axes would drop the axis where its length is 1.
        if subgraphs(node) or (kind(node) == "Squeeze" and not operand(node, "axes")):
            return None
        return self._shape_arithmetic(node, node.outputs[output]) or self.follow(node, output)

    @abc.abstractmethod
    def follow(self, node: Node, output: int) -> T | Axisless | None:
        """The fact about a result of a node that reads the axis or its length. None if nothing is proven."""

    def of(self, value: Value | None) -> T | Axisless:
        return Axisless.SHARED if value is None else self.facts.get(value, Axisless.SHARED)

    def varies(self, dim: Dim | None) -> bool:
        return dim is not None and depends_on(dim, self.length)

    def varying_axes(self, value: Value) -> list[int]:
        return [axis for axis, dim in enumerate(known_dims(value)) if self.varies(dim)]

    def input_facts(self, node: Node, axes: Collection[int]) -> list[T | Axisless]:
        """Those of the node's inputs. Sizes count as shared where they only set these axes of the result."""
        given = [self.of(value) for value in node.inputs]
        index = 1 if kind(node) == "Tile" else dims_operand(node)
        if index is not None and given[index] is Axisless.SIZES:
            entries = elements(node.inputs[index]) or ()
            places = enumerate(entries, len(known_dims(node.outputs[0])) - len(entries))
            if all(axis in axes for axis, entry in places if self.varies(entry)):
                given[index] = Axisless.SHARED
        return given

    def _shape_arithmetic(self, node: Node, result: Value) -> Axisless | None:
        held, given = elements(result), {self.of(value) for value in node.inputs}
        if held is None or not (kind(node) in MEASURES or given <= {Axisless.SHARED, Axisless.SIZES}):
            return None
        if None in held and kind(node) != "Concat":
            return None
        return Axisless.SIZES if any(map(self.varies, held)) else Axisless.SHARED


def largest_index(value: Value) -> Dim | None:
    """A bound on the elements of an integer tensor, if none of them is negative."""
    while (node := value.producer()) is not None and kind(node) in REPEATING:
        value = first_input(node)
    if node is None:
        array = constant(value)
        return None if array is None or array.min(initial=0) < 0 else int(array.max(initial=0))
    if kind(node) == "Range" and (scalar(node.inputs[0]), scalar(node.inputs[2])) == (0, 1):
        return known_dims(value)[0] - 1
    if kind(node) in ("ArgMax", "ArgMin") and (shape := dims(node.inputs[0])):
        length: Dim = shape[operand(node, "axis")]
        return length - 1
    return None
