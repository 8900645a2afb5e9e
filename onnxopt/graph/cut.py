"""Some nodes, cut out of their graph as a model of their own, to be evaluated, checked or timed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.inference import type_proto
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import MICROSOFT, reads, subgraphs
from onnxopt.graph.values import dims, is_constant


@dataclass(frozen=True)
class Cut:
    proto: onnx.ModelProto
    # The values that it must be fed, by their names in `proto`.
    inputs: dict[str, Value]


def cut_out(model: Model, nodes: Sequence[Node], outputs: Sequence[Value]) -> Cut:
    """Names and symbols are numbered afresh, so that equal regions give equal bytes."""
    proto = onnx.ModelProto(ir_version=max(model.ir.ir_version, 4))
    for domain, version in {MICROSOFT: 1, **model.ir.opset_imports}.items():
        proto.opset_import.add(domain=domain, version=version)
    proto.functions.extend(map(ir.serde.serialize_function, model.ir.functions.values()))
    graph = proto.graph
    graph.name = "cut"
    names: dict[Value, str] = {}
    inputs: dict[str, Value] = {}
    symbols: dict[object, str] = {}

    def name(value: Value) -> str:
        if value not in names:
            names[value] = f"cut:{len(names)}"
            if is_constant(value):
                graph.initializer.append(_stored(value, names[value]))
            else:
                inputs[names[value]] = value
                info = graph.input.add(name=names[value])
                shape = dims(value) and [
                    dim if isinstance(dim, int) else symbols.setdefault(dim, f"d{len(symbols)}")
                    for dim in dims(value) or ()
                ]
                if value.type is not None:
                    info.type.CopyFrom(type_proto(value.type, shape))
        return names[value]

    for node in nodes:
        copy = onnx.NodeProto(op_type=node.op_type, domain=node.domain, overload=node.overload)
        copy.input.extend("" if value is None else name(value) for value in node.inputs)
        copy.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        if subgraphs(node):  # They capture values by their real names.
            for value in dict.fromkeys(reads(node)):
                if not any(value.name in made.output for made in graph.node):
                    graph.node.add(op_type="Identity", input=[name(value)], output=[value.name or ""])
        for value in node.outputs:
            copy.output.append("" if value.name == "" else names.setdefault(value, f"cut:{len(names)}"))
        graph.node.append(copy)
    for index, value in enumerate(outputs):
        graph.node.add(op_type="Identity", input=[name(value)], output=[f"out:{index}"])
        graph.output.add(name=f"out:{index}")
    return Cut(proto, inputs)


def _stored(value: Value, name: str) -> onnx.TensorProto:
    tensor = value.const_value
    assert tensor is not None
    if isinstance(tensor, ir.StringTensor):
        return onnx.TensorProto(
            name=name, data_type=tensor.dtype, dims=tensor.shape.numpy(), string_data=tensor.string_data()
        )
    return onnx.TensorProto(
        name=name, data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=tensor.tobytes()
    )
