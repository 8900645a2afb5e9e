"""The inner values that tell more than a model's outputs do."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx.helper import make_node
from onnx.numpy_helper import from_array
from onnx_ir import Node, Value

from onnxopt.graph.calls import draws_noise
from onnxopt.graph.marks import EXPOSED
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import first_input, given_inputs, input_at, kind, nested, operand, reads
from onnxopt.graph.ops import DISCONTINUOUS, MEASURES, PICKING
from onnxopt.graph.values import FLOAT, is_constant, is_float, name_of
from onnxopt.runtime.loading import Probes

# The saturating ops that an output is joined from, in order. "" stands for a piece that has none.
Saturation: TypeAlias = tuple[str, ...]

_MOST_DECIDING = 16
_MOST_STEPS = 32
_FUSED = ("com.microsoft.FusedConv", "com.microsoft.FusedGemm")
_SATURATING = ("Sigmoid", "HardSigmoid", "Tanh")
_MOVING = PICKING | {"Cast", "Concat"}


def before_saturation(output: str) -> str:
    """The name of an output's probe."""
    return f"{output} (before it saturates)"


def probed_value(name: str) -> str:
    """The output that a probe stands before. Any other name stands for itself."""
    return name.removesuffix(before_saturation(""))


def find_probes(
    model: Model, deciding: Collection[str], like: Mapping[str, Saturation] | None = None
) -> Probes:
    """The values before each output's saturation, and those of the `deciding` values that the model has.

    `like` is `saturations` of another model. Only an output that saturates in the same way is then probed,
    as a Sigmoid and a Softmax of two classes give equal outputs from unequal values.
    """
    tails = {name_of(value): Unsaturated(value) for value in model.graph.outputs}
    probed = {
        n: tail for n, tail in tails.items() if tail.nodes and (like is None or like.get(n) == tail.ops)
    }
    nodes = [node for tail in probed.values() for node in tail.nodes]
    outputs = list(map(before_saturation, probed))
    # These were inner values of the file.
    outputs += [name_of(value) for value in model.graph.outputs if EXPOSED.get(value)]
    inner = (value for node in model.graph for value in node.outputs if not value.is_graph_output())
    outputs += [name_of(value) for value in inner if value.name in deciding]
    return Probes(tuple(nodes), tuple(dict.fromkeys(outputs)), draws_noise(model, model.graph))


def saturations(model: Model) -> dict[str, Saturation]:
    """How each output saturates."""
    return {name_of(value): Unsaturated(value).ops for value in model.graph.outputs}


class Unsaturated:
    """A copy of an output's last nodes, without the Sigmoid or Softmax that flattens every difference."""

    def __init__(self, output: Value) -> None:
        self._name = before_saturation(name_of(output))
        self._copies: dict[Value, str] = {}
        self._ops: list[str] = []
        # Empty if nothing saturates.
        self.nodes: list[onnx.NodeProto] = []
        if (result := self._copy(output, _MOST_STEPS)) != output.name:
            self.nodes.append(make_node("Identity", [result], [self._name]))
        self.ops: Saturation = tuple(op for op, _ in itertools.groupby(self._ops))

    def _copy(self, value: Value, steps: int) -> str:
        """The name of the value's unsaturated form, which is its own if it has none."""
        if value not in self._copies:
            node = value.producer()
            if node is not None and steps and kind(node) in _MOVING:
                copy = self._moved(node, value, steps)
            else:
                op, copy = ("", None) if node is None else self._without_saturation(node)
                self._ops.append(op)
            self._copies[value] = copy or name_of(value)
        return self._copies[value]

    def _moved(self, node: Node, result: Value, steps: int) -> str | None:
        copy = ir.serde.serialize_node(node)
        data = given_inputs(node) if kind(node) == "Concat" else [first_input(node)]
        sources = [self._copy(value, steps - 1) for value in data]
        if sources == copy.input[: len(data)]:
            return None
        copy.input[: len(data)] = sources
        return self._add(copy)[node.outputs.index(result)]

    def _without_saturation(self, node: Node) -> tuple[str, str | None]:
        """The op that saturates, and the value before it. Logits that differ by a constant mean the same."""
        if kind(node) == "Softmax":
            copy = ir.serde.serialize_node(node)
            copy.op_type = "LogSoftmax"
            return "Softmax", self._add(copy)[0]
        if kind(node) == "Div" and (exp := first_input(node).producer()) and kind(exp) == "Exp":
            total = self._op("Log", name_of(given_inputs(node)[1]))
            return "Softmax", self._op("Sub", name_of(first_input(exp)), total)
        if (op := kind(node)) in _SATURATING:
            x, line = name_of(first_input(node)), [operand(node, "alpha"), operand(node, "beta")]
        elif op in _FUSED and (op := operand(node, "activation")) in _SATURATING:
            x = self._unfused(node)
            line = [operand(node, "activation_alpha", 0.2), operand(node, "activation_beta", 0.5)]
            line = operand(node, "activation_params", line)
        else:
            return "", None
        if op == "HardSigmoid":  # A scale or a shift may be folded into it.
            dtype = (node.outputs[0].dtype or FLOAT).numpy()
            alpha, beta = (self._op("Constant", value=from_array(np.array(n, dtype))) for n in line)
            x = self._op("Add", self._op("Mul", x, alpha), beta)
        return op, x

    def _unfused(self, node: Node) -> str:
        fused = ir.serde.serialize_node(node)
        copy = make_node(node.op_type.removeprefix("Fused"), fused.input[:3], [""])
        copy.attribute.extend(each for each in fused.attribute if "activation" not in each.name)
        result, summand = self._add(copy)[0], input_at(node, 3)
        return result if summand is None else self._op("Add", result, name_of(summand))

    def _op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self._add(make_node(op_type, inputs, [""], **attributes))[0]

    def _add(self, node: onnx.NodeProto) -> list[str]:
        node.name = f"{self._name} step {len(self.nodes)}"
        node.output[:] = [f"{node.name}.{index}" for index in range(len(node.output))]
        self.nodes.append(node)
        return list(node.output)


@dataclass(frozen=True)
class Discontinuities:
    """Where a rounding error can flip a result."""

    # The floats that feed the first such ops.
    deciding: list[str]
    # The outputs that come after one, each with that op's kind.
    outputs: dict[str, str]


def discontinuities(model: Model) -> Discontinuities:
    after: dict[Value, str] = {}
    deciding: list[str] = []
    for node in model.graph:
        cause = next((after[value] for value in reads(node) if value in after), None)
        if cause is None:
            cause = next((kind(inner) for inner in nested([node]) if _rounded_floats(inner)), None)
            deciding += map(name_of, _rounded_floats(node))
        if cause is not None:
            after.update(dict.fromkeys(node.outputs, cause))
    outputs = {name_of(value): after[value] for value in model.graph.outputs if value in after}
    return Discontinuities(deciding[:_MOST_DECIDING], outputs)


def data_dependent_outputs(model: Model) -> list[str]:
    """The names of the outputs that depend on the numbers in an input, and not only on its dims."""
    reached = set(model.graph.inputs)
    for node in model.graph:
        if kind(node) not in MEASURES and not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return [name_of(value) for value in model.graph.outputs if value in reached]


def noisy_values(model: Model) -> set[str]:
    """The names of the values that depend on a random op."""
    noisy: set[str] = set()
    for node in model.graph:
        if draws_noise(model, [node]) or any(value.name in noisy for value in reads(node)):
            noisy.update(map(name_of, node.outputs))
    return noisy


def _rounded_floats(node: Node) -> list[Value]:
    if kind(node) not in DISCONTINUOUS and (kind(node) != "Cast" or is_float(node.outputs[0])):
        return []
    return [v for v in given_inputs(node) if is_float(v) and not is_constant(v) and v.producer() is not None]
