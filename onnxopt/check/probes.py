"""The inner values that tell more than a model's outputs do."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.calls import draws_noise
from onnxopt.graph.marks import EXPOSED
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import first_input, given_inputs, kind, nested, operand, reads, subgraphs
from onnxopt.graph.ops import DISCONTINUOUS, PICKING
from onnxopt.graph.values import is_constant, is_float, name_of
from onnxopt.runtime.loading import Probes

_MOST_DECIDING = 16
_SATURATING = ("Sigmoid", "HardSigmoid", "Tanh")
_MOVING = PICKING | {"Cast"}


def before_saturation(output: str) -> str:
    return f"{output} (before it saturates)"


def probed_value(name: str) -> str:
    """The output that a probe stands before. Any other name stands for itself."""
    return name.removesuffix(before_saturation(""))


def find_probes(model: Model, deciding: Collection[str]) -> Probes:
    nodes = [node for value in model.graph.outputs for node in _unsaturated(value)]
    made = {name for node in nodes for name in node.output}
    outputs = [name for value in model.graph.outputs if (name := before_saturation(name_of(value))) in made]
    # These were inner values of the file.
    outputs += [name_of(value) for value in model.graph.outputs if EXPOSED.get(value)]
    inner = (value for node in model.graph for value in node.outputs if not value.is_graph_output())
    outputs += [name_of(value) for value in inner if value.name in deciding]
    return Probes(tuple(nodes), tuple(dict.fromkeys(outputs)), draws_noise(model, model.graph))


def _unsaturated(output: Value) -> list[onnx.NodeProto]:
    """A copy of the output's last nodes, without the Sigmoid or Softmax that flattens every difference."""
    tail: list[Node] = []
    node = output.producer()
    while node is not None and kind(node) in _MOVING and len(node.outputs) == 1:
        tail.append(node)
        node = first_input(node).producer()
    copies = [] if node is None else _without_saturation(node)
    copies += map(ir.serde.serialize_node, reversed(tail if copies else []))
    for index, copy in enumerate(copies):
        copy.name = copy.output[0] = before_saturation(name_of(output)) + "'" * (len(copies) - 1 - index)
        if index:
            copy.input[0] = copies[index - 1].output[0]
    return copies


def _without_saturation(node: Node) -> list[onnx.NodeProto]:
    """Nodes of which each but the first takes the result of the one before as its first input.

    A Softmax becomes a LogSoftmax, as logits that differ by a constant mean the same.
    """
    copy = onnx.NodeProto() if subgraphs(node) else ir.serde.serialize_node(node)
    if kind(node) == "Softmax":
        copy.op_type = "LogSoftmax"
    elif kind(node) in _SATURATING:
        copy = onnx.helper.make_node("Identity", copy.input, [""])
    elif operand(node, "activation") in _SATURATING and node.op_type in ("FusedConv", "FusedGemm"):
        kept = [attribute for attribute in copy.attribute if "activation" not in attribute.name]
        copy = onnx.helper.make_node(node.op_type.removeprefix("Fused"), copy.input, [""])
        copy.attribute.extend(kept)
    elif kind(node) == "Div" and (exp := first_input(node).producer()) and kind(exp) == "Exp":
        # A Softmax, spelled out.
        steps = (("Log", [copy.input[1]]), ("Neg", [""]), ("Add", ["", name_of(first_input(exp))]))
        return [onnx.helper.make_node(op_type, inputs, [""]) for op_type, inputs in steps]
    else:
        return []
    return [copy]


@dataclass(frozen=True)
class Fragility:
    """Where a rounding error can flip a result."""

    # The floats that feed the first such ops.
    deciding: list[str]
    # The outputs that come after one, each with that op's kind.
    outputs: dict[str, str]


def fragility(model: Model) -> Fragility:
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
    return Fragility(deciding[:_MOST_DECIDING], outputs)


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
