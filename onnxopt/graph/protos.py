"""Walking a model as protobuf, for the work that comes before onnx-ir or after it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx

_PLAIN = (onnx.AttributeProto.INT, onnx.AttributeProto.INTS, onnx.AttributeProto.FLOAT)


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and all its subgraphs."""
    yield graph
    yield from _graphs_below(graph.node)


def bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """The graphs that these nodes hold themselves."""
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
            elif attribute.type == attribute.GRAPHS:
                yield from attribute.graphs


def _graphs_below(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for body in bodies(nodes):
        yield from graphs(body)


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    """Every graph, those in local functions included."""
    yield from graphs(model.graph)
    for function in model.functions:
        yield from _graphs_below(function.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Every node, those in subgraphs and local functions included."""
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        yield from nodes
        for graph in _graphs_below(nodes):
            yield from graph.node


class Tensors(NamedTuple):
    # Initializers, and attributes such as a Constant's.
    common: list[onnx.TensorProto]
    # The parts of sparse tensors, lists of tensors, and the defaults of functions.
    rare: list[onnx.TensorProto]


def tensors(model: onnx.ModelProto) -> Tensors:
    every = list(all_graphs(model))
    nodes = [node for graph in every for node in graph.node]
    nodes += [node for function in model.functions for node in function.node]
    attributes = [attribute for node in nodes for attribute in node.attribute if attribute.type not in _PLAIN]
    defaults = [attribute for function in model.functions for attribute in function.attribute_proto]
    sparse = [tensor for graph in every for tensor in graph.sparse_initializer]
    rare = [attribute.t for attribute in defaults if attribute.HasField("t")]
    for attribute in (*attributes, *defaults):
        rare += attribute.tensors
        sparse += (
            [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
        )
    rare += [part for tensor in sparse for part in (tensor.values, tensor.indices) if part.data_type]
    common = [tensor for graph in every for tensor in graph.initializer]
    return Tensors(common + [attribute.t for attribute in attributes if attribute.HasField("t")], rare)
