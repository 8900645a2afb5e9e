"""What onnx-ir cannot hold is set aside at load and put back at save.

That is map types, sparse tensors, and the second declaration of an input that is also an output.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx
from google.protobuf.message import Message

from onnxopt.graph.protos import all_nodes, graphs

_PLACEHOLDER = "onnxopt.unsupported"


@dataclass
class UnsupportedProtoFields:
    """The parts of a ModelProto that are kept beside the model."""

    types: dict[str, onnx.TypeProto] = field(default_factory=dict)
    sparse: list[onnx.SparseTensorProto | onnx.AttributeProto] = field(default_factory=list)
    sparse_defaults: list[onnx.SparseTensorProto] = field(default_factory=list)
    # How each is declared as an input, and as an output.
    passed_on: dict[str, tuple[onnx.TypeProto, bytes]] = field(default_factory=dict)

    def take_from(self, model: onnx.ModelProto) -> None:
        """Move them out of the proto, leaving placeholders."""
        for node in all_nodes(model):
            for attribute in node.attribute:
                if attribute.type in (attribute.SPARSE_TENSOR, attribute.SPARSE_TENSORS):
                    attribute.CopyFrom(self._placeholder(onnx.AttributeProto.FromString(_bytes(attribute))))
        for graph in graphs(model.graph):
            for info in (*graph.input, *graph.output, *graph.value_info):
                if _holds_map(info.type):
                    self.types[info.name] = onnx.TypeProto.FromString(_bytes(info.type))
                    info.ClearField("type")
            inputs = {info.name: info for info in graph.input}
            for info in graph.output:
                if info.name in inputs and info != inputs[info.name]:
                    if graph is model.graph:
                        self.passed_on[info.name] = (inputs[info.name].type, _bytes(info))
                    info.CopyFrom(inputs[info.name])
            for tensor in graph.sparse_initializer:
                if tensor.values.name in inputs:
                    self.sparse_defaults.append(tensor)
                else:  # An op that nobody knows: no rule will look into it, or remove it.
                    node = graph.node.add(op_type="Sparse", domain=_PLACEHOLDER, output=[tensor.values.name])
                    node.attribute.append(self._placeholder(tensor))
            graph.ClearField("sparse_initializer")

    def _placeholder(self, item: onnx.SparseTensorProto | onnx.AttributeProto) -> onnx.AttributeProto:
        self.sparse.append(item)
        return onnx.helper.make_attribute(_PLACEHOLDER, len(self.sparse) - 1)

    def put_into(self, model: onnx.ModelProto) -> None:
        """Put them back in place of the placeholders."""
        model.graph.sparse_initializer.extend(self.sparse_defaults)
        for info in model.graph.output if self.passed_on else ():
            # If a conversion has changed the input, the old declaration of the output is wrong.
            if info.name in self.passed_on and info.type == self.passed_on[info.name][0]:
                info.ParseFromString(self.passed_on[info.name][1])
        if not (self.types or self.sparse):
            return
        for graph in graphs(model.graph):
            for info in (*graph.input, *graph.output):
                if info.name in self.types:
                    info.type.CopyFrom(self.types[info.name])
            for node in [node for node in graph.node if node.domain == _PLACEHOLDER]:
                tensor = graph.sparse_initializer.add()
                tensor.ParseFromString(_bytes(self.sparse[node.attribute[0].i]))
                tensor.values.name = node.output[0]
                graph.node.remove(node)
        for node in all_nodes(model):
            for attribute in node.attribute:
                if attribute.name == _PLACEHOLDER:
                    attribute.ParseFromString(_bytes(self.sparse[attribute.i]))


def _bytes(message: Message) -> bytes:
    return message.SerializeToString()


def _holds_map(proto: onnx.TypeProto) -> bool:
    which = proto.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _holds_map(getattr(proto, which).elem_type)
    return proto.HasField("map_type")
