"""MatMulNBits nodes that the model came with. Their weights stay, and their activations become int8."""

from __future__ import annotations

from collections.abc import Hashable

from onnx_ir import Node, Value

from onnxopt.graph.nodes import first_input, given_inputs, kind, operand
from onnxopt.graph.values import is_constant
from onnxopt.rewrite import Builder
from onnxopt.search.int8.calibration import ActivationStats
from onnxopt.search.int8.rounding import round_blocks
from onnxopt.search.int8.unit import Form, Inlet, ModelCopy, Unit, mean_square, some

_INT8_LEVEL = 4


def computes_in_floats(node: Node) -> bool:
    """Whether the node is a MatMulNBits that expands its constant weights to floats in every run."""
    if kind(node) != "com.microsoft.MatMulNBits" or operand(node, "accuracy_level") == _INT8_LEVEL:
        return False
    return all(map(is_constant, given_inputs(node)[1:]))


class Prequantized(Unit):
    """One MatMulNBits, which `accuracy_level` can switch to its integer kernel."""

    forms = (Form.ACTIVATIONS,)

    def __init__(self, node: Node, seen: ActivationStats, made: ActivationStats) -> None:
        super().__init__([[node]])
        self.inlets = [Inlet(node, made.shapes)]
        self.shapes = {first_input(node): seen.timed_shape, node.outputs[0]: made.timed_shape}
        self.power = mean_square(made.rows)
        rows = some(seen.rows)
        rounded = round_blocks(rows, operand(node, "block_size")).values.reshape(len(rows), -1)
        self._noise = self.power * mean_square(rounded[:, : rows.shape[1]] - rows) / (mean_square(rows) or 1)

    @property
    def timing_key(self) -> Hashable:
        node = self.nodes[0]
        return super().timing_key, operand(node, "bits"), operand(node, "block_size"), len(node.inputs)

    def noise(self, form: Form) -> float:
        return self._noise

    def build(self, g: Builder, copy: ModelCopy, group: int, form: Form) -> dict[Value, Value]:
        node = copy.node(self.nodes[0])
        return {node.outputs[0]: g.op(kind(node), *node.inputs, like=node, accuracy_level=_INT8_LEVEL)}
