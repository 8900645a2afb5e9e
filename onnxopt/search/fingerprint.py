"""A hash of a model's structure, which ties a plan to the network that it was made for."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from onnxopt.graph.protos import all_nodes

# Stored plans hold the hash, so nothing that goes into it may ever change.

# A constant of up to this many elements may be a setting, such as the axes of a Slice.
_MOST_SETTINGS = 64
# After their first input, these ops read only settings, which need not be int64.
_TAKING_SETTINGS = frozenset({"CumSum", "Resize", "Slice", "Upsample"})


def fingerprint(model: onnx.ModelProto) -> str:
    """A hash of the graph, its attributes and the dims of its weights.

    Names and the numbers in the weights are left out, so the same network, trained again, has the same one.
    """
    return hashlib.sha256(ascii(_Structure(model).of_model()).encode()).hexdigest()[:32]


class _Structure:
    """Describes a model in plain lists, with its values numbered in the order of their first use."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._numbers = {"": 0}
        nodes = list(all_nodes(model))
        self._read = {name for node in nodes for name in node.input}
        self._settings = {name for n in nodes if n.op_type in _TAKING_SETTINGS for name in n.input[1:]}

    def of_model(self) -> list[object]:
        model = self._model
        functions = [
            [
                each.domain,
                each.name,
                self._values(each.input),
                self._nodes(each.node),
                self._values(each.output),
            ]
            for each in model.functions
        ]
        versions = {_domain(each.domain): each.version for each in model.opset_import}
        used = sorted({_domain(node.domain) for node in all_nodes(model)})
        return [[versions.get(domain) for domain in used], functions, self._graph(model.graph)]

    def _values(self, names: Iterable[str]) -> list[int]:
        return [self._numbers.setdefault(name, len(self._numbers)) for name in names]

    def _graph(self, graph: GraphProto) -> list[object]:
        weights = {tensor.name: self._tensor(tensor, tensor.name) for tensor in graph.initializer}
        weights |= {sparse.values.name: [list(sparse.dims)] for sparse in graph.sparse_initializer}
        inputs = [[self._values([i.name]), _type(i.type)] for i in graph.input if i.name not in weights]
        nodes, outputs = self._nodes(graph.node), self._values(info.name for info in graph.output)
        used = sorted((self._numbers[name], each) for name, each in weights.items() if name in self._numbers)
        return [inputs, nodes, outputs, used]

    def _nodes(self, nodes: Iterable[NodeProto]) -> list[object]:
        return [
            [
                _domain(node.domain),
                node.op_type,
                self._values(node.input),
                list(self._attributes(node)),
                self._values(node.output),
            ]
            for node in nodes
        ]

    def _attributes(self, node: NodeProto) -> Iterator[object]:
        for attribute in sorted(node.attribute, key=lambda each: each.name):
            yield [attribute.name, attribute.ref_attr_name or self._attribute(node, attribute)]

    def _attribute(self, node: NodeProto, attribute: AttributeProto) -> object:
        result = node.output[0] if node.output else ""
        floats = [attribute.f] if attribute.type == AttributeProto.FLOAT else list(attribute.floats)
        lists: list[list[float] | list[int] | list[bytes]] = [floats, [*attribute.ints], [*attribute.strings]]
        # Trees and linear models hold what they have learnt in attributes, as a Constant can.
        is_learnt = node.domain == "ai.onnx.ml" or (
            node.op_type == "Constant" and bool(floats) and result not in self._settings
        )
        return [
            attribute.i,
            attribute.s,
            [len(each) if is_learnt else each for each in lists],
            self._tensor(attribute.t, result),
            list(attribute.sparse_tensor.dims),
            [self._graph(body) for body in (attribute.g, *attribute.graphs)],
        ]

    def _tensor(self, tensor: TensorProto, name: str) -> list[object]:
        """The type and dims of a constant, and its numbers if they are settings and not weights."""
        is_setting = name in self._settings or (tensor.data_type == TensorProto.INT64 and name in self._read)
        if is_setting and tensor.data_type and math.prod(tensor.dims) <= _MOST_SETTINGS:
            return [tensor.data_type, list(tensor.dims), onnx.numpy_helper.to_array(tensor).tolist()]
        return [tensor.data_type, list(tensor.dims)]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _type(declared: onnx.TypeProto) -> list[object]:
    """The element type and the static dims. A dynamic dim is 0, whatever its name."""
    return [declared.tensor_type.elem_type, [max(dim.dim_value, 0) for dim in declared.tensor_type.shape.dim]]
