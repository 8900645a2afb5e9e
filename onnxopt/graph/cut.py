"""Some nodes, cut out of their graph as a model of their own, to be evaluated, checked or timed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import MICROSOFT
from onnxopt.graph.shapes.inference import type_proto
from onnxopt.graph.values import Dim, dims, is_constant


@dataclass(frozen=True)
class Cutout:
    proto: onnx.ModelProto
    # The values that it must be fed, by their names in `proto`.
    inputs: dict[str, Value]


def cut_out(model: Model, nodes: Sequence[Node], outputs: Sequence[Value]) -> Cutout:
    """The nodes as a model of their own.

    Names and symbols are numbered afresh, so that equal regions give equal bytes.
    """
    proto = onnx.ModelProto(ir_version=max(model.ir.ir_version, 4))
    for domain, version in {MICROSOFT: 1, **model.ir.opset_imports}.items():
        proto.opset_import.add(domain=domain, version=version)
    proto.functions.extend(map(ir.serde.serialize_function, model.ir.functions.values()))
    writer = _CutoutWriter(proto.graph)
    writer.write(proto.graph, nodes, outputs)
    return Cutout(proto, writer.inputs)


class _CutoutWriter:
    def __init__(self, top: onnx.GraphProto) -> None:
        self._top = top
        self._names: dict[Value, str] = {}
        self._symbols: dict[Dim, str] = {}
        self._results = 0
        self.inputs: dict[str, Value] = {}

    def write(self, graph: onnx.GraphProto, nodes: Iterable[Node], outputs: Iterable[Value]) -> None:
        graph.name = "cut"
        for node in nodes:
            copy = graph.node.add(op_type=node.op_type, domain=node.domain, overload=node.overload)
            copy.input.extend("" if value is None else self._read(value) for value in node.inputs)
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH:
                    self._write_body(copy.attribute.add(name=attribute.name, type="GRAPH").g, attribute.value)
                else:
                    copy.attribute.append(ir.serde.serialize_attribute(attribute))
            copy.output.extend("" if value.name == "" else self._define(value) for value in node.outputs)
        for value in outputs:
            self._results += 1
            graph.node.add(op_type="Identity", input=[self._read(value)], output=[f"out{self._results}"])
            info = graph.output.add(name=f"out{self._results}")
            if graph is not self._top:
                _declare(info, value)

    def _write_body(self, graph: onnx.GraphProto, body: Graph) -> None:
        for value in body.inputs:
            _declare(graph.input.add(name=self._define(value)), value)
        graph.initializer.extend(_stored(value, self._define(value)) for value in body.initializers.values())
        self.write(graph, body, body.outputs)

    def _define(self, value: Value) -> str:
        return self._names.setdefault(value, f"v{len(self._names)}")

    def _read(self, value: Value) -> str:
        """A value that no node of the cut has made comes from outside."""
        if value in self._names:
            return self._names[value]
        name = self._define(value)
        if is_constant(value):
            self._top.initializer.append(_stored(value, name))
            return name
        self.inputs[name] = value
        info, shape = self._top.input.add(name=name), dims(value)
        if isinstance(value.type, ir.TensorType):
            labels = None if shape is None else [self._label(dim) for dim in shape]
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.dtype, labels))
        elif value.type is not None:
            info.type.CopyFrom(type_proto(value.type, None))
        return name

    def _label(self, dim: Dim) -> int | str:
        return dim if isinstance(dim, int) else self._symbols.setdefault(dim, f"d{len(self._symbols)}")


def _declare(info: onnx.ValueInfoProto, value: Value) -> None:
    """The runtime wants the type and the rank of what goes in and out of a subgraph."""
    shape = dims(value) if value.shape is None else value.shape
    if value.type is not None:
        info.type.CopyFrom(type_proto(value.type, None if shape is None else [None] * len(shape)))


def _stored(value: Value, name: str) -> onnx.TensorProto:
    tensor = value.const_value
    assert tensor is not None
    proto = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
    if isinstance(tensor, ir.StringTensor):
        proto.string_data.extend(tensor.string_data())
    else:
        proto.raw_data = tensor.tobytes()
    return proto
