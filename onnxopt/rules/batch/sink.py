"""Moving the Tiles down, past all the work that the batch shares."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.analysis.lanes import dims_operand
from onnxopt.analysis.propagation import rebuild, sources, spans
from onnxopt.analysis.sizes import SizeUnavailable, known_dims, shape_tensor
from onnxopt.analysis.subaxis import SubAxis
from onnxopt.graph.nodes import kind, upstream
from onnxopt.graph.ops import MOVES, RESHAPES
from onnxopt.graph.values import constant, is_constant, is_pinned, readers
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Outcome, Patch, Stage, op, rule
from onnxopt.rules.batch.account import account
from onnxopt.rules.batch.tiles import Repeated, as_repeated, batch_of, restored

# How far back a value is traced to prove that it was spread over the batch, as a first state is.
_DEEPEST_SPREAD = 12


@rule(WHOLE_GRAPH, stage=Stage.RESTRUCTURE)
def sink_tile(g: Builder, graph: Graph) -> Outcome:
    """f(Tile(x)) = Tile(f(x)), for all the ops f that work row by row on inputs named by `--broadcast`.

    The batch is followed through Transposes, and through Reshapes that merge it with other axes. An op that
    mixes rows or draws random numbers stops it.
    """
    if batch_of(g) is None:
        return None
    nodes, shared = upstream(graph.outputs, lambda node: node.graph is graph), _SharedWork(g)
    for node in nodes:
        shared.visit(node)
    if not any(map(shared.is_gain, shared.nodes)):
        g.tell(account(g, nodes))
        return None
    return shared.patch()


@rule(op("ConstantOfShape", name="node"), stage=Stage.RUNTIME)
def compute_constants_once(g: Builder, node: Node) -> Outcome:
    """f(ConstantOfShape([N, H, W])) = Tile(f(ConstantOfShape([1, H, W]))), for ops f that work row by row.

    Where only the batch is dynamic, the runtime can then compute f when it loads the model. Position
    encodings that are made from a mask of ones are such an f.
    """
    filled = node.outputs[0]
    batch, *rest = known_dims(filled) or (1,)
    if isinstance(batch, int) or not all(isinstance(dim, int) for dim in rest) or not _can_tile(filled):
        return None
    shared = _SharedWork(g)
    one_row = g.op("ConstantOfShape", shape_tensor(g, [1, *rest]), like=node)
    shared.add_repeated(filled, Repeated(one_row, SubAxis(0, batch)))
    # A node that reads anything else would not be constant.
    for later in upstream(g.graph.outputs, lambda each: each.graph is g.graph):
        data = [value for at, value in enumerate(later.inputs) if value and at != dims_operand(later)]
        if all(value in shared.repeated or is_constant(value) for value in data):
            shared.visit(later)
    work = sum(kind(each) not in MOVES | {"Cast"} for each in shared.nodes)
    return shared.patch() if work > len(shared.needed()) else None


class _SharedWork:
    """Builds the graph that computes one lane of each value whose lanes are all alike."""

    def __init__(self, g: Builder) -> None:
        self.g = g
        self.repeated: dict[Value, Repeated] = {}
        # Those that have been redone on one lane.
        self.nodes: dict[Node, None] = {}
        self._whole: dict[Value, Value] = {}
        self._spread: dict[tuple[Value, SubAxis], Value | None] = {}

    def add_repeated(self, value: Value, repeated: Repeated) -> None:
        """Start from a value of the graph whose lanes are known to be alike."""
        self.repeated[value], self._whole[value] = repeated, value

    def needed(self) -> list[Value]:
        """The results of the shared nodes that the rest of the graph reads."""
        results = (value for node in self.nodes for value in node.outputs if value in self.repeated)
        return [v for v in results if is_pinned(v) or any(reader not in self.nodes for reader in readers(v))]

    def patch(self) -> Patch:
        return self.g.replace_values({value: self.whole(value) for value in self.needed()})

    def visit(self, node: Node) -> None:
        if (seed := as_repeated(self.g, node.outputs[0])) is not None and node.inputs[0] not in self.repeated:
            self.add_repeated(node.outputs[0], seed)
            return
        if seed is not None or not any(value in self.repeated for value in node.inputs):
            return
        sub_axes = [self._sub_axis_of(node, index) for index in range(len(node.outputs))]
        results = (
            self._rebuild(node, sub_axes, _DEEPEST_SPREAD) if all(map(_can_tile, node.outputs)) else None
        )
        if results is None:
            return
        self.nodes[node] = None
        for old, new, sub_axis in zip(node.outputs, results, sub_axes, strict=True):
            if sub_axis is not None:
                self.repeated[old] = Repeated(new, sub_axis)

    def is_gain(self, node: Node) -> bool:
        """Whether passing the node helps.

        Restoring the batch would undo a Reshape that buries it in an axis.
        """
        result = self.repeated.get(node.outputs[0])
        return kind(node) not in RESHAPES or result is None or result.sub_axis.outer == 1

    def whole(self, value: Value) -> Value:
        if value in self.repeated and value not in self._whole:
            self._whole[value] = restored(self.g, self.repeated[value])
        return self._whole.get(value, value)

    def _sub_axis_of(self, node: Node, output: int) -> SubAxis | None:
        """Where an output has the lanes of a repeated input."""
        result = node.outputs[output]
        for index, value in enumerate(node.inputs):
            if value is None or value not in self.repeated:
                continue
            own = self.repeated[value].sub_axis
            for sub_axis in _places(node, own, result):
                if (
                    spans(sub_axis, result)
                    and (found := sources(node, sub_axis, output))
                    and found[index] == own
                ):
                    return sub_axis
        return None

    def _rebuild(self, node: Node, sub_axes: list[SubAxis | None], depth: int) -> list[Value] | None:
        """The node's results on one lane, if every input that has lanes has them all alike."""
        outputs = list(zip(node.outputs, sub_axes, strict=True))
        found = [
            sub_axis and sources(node, sub_axis, at) for at, (v, sub_axis) in enumerate(outputs) if v.name
        ]
        if not found or not found[0] or any(other != found[0] for other in found):
            return None
        inputs: list[Value | None] = []
        for index, (value, sub_axis) in enumerate(zip(node.inputs, found[0], strict=True)):
            if value is None or index == dims_operand(node):
                inputs.append(None)
            elif (
                once := self.whole(value) if sub_axis is None else self._once(value, sub_axis, depth)
            ) is None:
                return None
            else:
                inputs.append(once)
        shapes = [None if sub_axis is None else sub_axis.within(known_dims(v), 1) for v, sub_axis in outputs]
        try:
            return rebuild(self.g, node, inputs, shapes)
        except SizeUnavailable:
            return None

    def _once(self, value: Value, sub_axis: SubAxis, depth: int) -> Value | None:
        """One lane of a value, if it is repeated, or was spread over the batch by the model itself."""
        if value in self.repeated:
            return self.repeated[value].once if self.repeated[value].sub_axis == sub_axis else None
        if (value, sub_axis) not in self._spread:
            self._spread[value, sub_axis] = self._unspread(value, sub_axis, depth)
        return self._spread[value, sub_axis]

    def _unspread(self, value: Value, sub_axis: SubAxis, depth: int) -> Value | None:
        node = value.producer()
        if not spans(sub_axis, value):
            return None
        if is_constant(value):
            return self._one_lane_of_constant(value, sub_axis)
        if node is None or not depth or (len(node.outputs) > 1 and kind(node) != "Split"):
            return None
        results = self._rebuild(node, [sub_axis] * len(node.outputs), depth - 1)
        return None if results is None else results[node.outputs.index(value)]

    def _one_lane_of_constant(self, value: Value, sub_axis: SubAxis) -> Value | None:
        array = constant(value)
        assert array is not None
        blocks = array.reshape(
            math.prod(array.shape[: sub_axis.axis]) * int(sub_axis.outer), int(sub_axis.count), -1
        )
        if not np.array_equal(blocks, np.broadcast_to(blocks[:, :1], blocks.shape)):
            return None
        return self.g.constant(blocks[:, 0].reshape([int(dim) for dim in sub_axis.within(array.shape, 1)]))


def _places(node: Node, sub_axis: SubAxis, result: Value) -> Iterator[SubAxis]:
    """Where a result might have the lanes that an input has at `sub_axis`."""
    if kind(node) in RESHAPES and (
        moved := sub_axis.reshaped(known_dims(node.inputs[0]), known_dims(result))
    ):
        yield moved
    for axis in range(len(known_dims(result))):
        yield replace(sub_axis, axis=axis)


def _can_tile(value: Value) -> bool:
    """Whether ONNX Runtime has a Tile for the value's type. It has none for bfloat16 and narrower ones."""
    return not value.name or (value.dtype is not None and value.dtype < ir.DataType.BFLOAT16)
