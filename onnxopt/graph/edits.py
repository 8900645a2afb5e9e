"""Edits in constant time. onnx-ir's own take time in proportion to a graph's outputs or a node's inputs."""

from __future__ import annotations

from collections import defaultdict

from onnx_ir import Graph, Node, Value

from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import reads, subgraphs
from onnxopt.graph.values import graph_of

# The inputs of a wider node are held in a list, and not copied at each change.
_WIDE = 256
_OUTPUT_PLACES = Mark[dict[Value, list[int]]]("output places")


def set_input(node: Node, index: int, value: Value) -> None:
    if len(node.inputs) <= _WIDE or (old := node.inputs[index]) is None:
        node.replace_input_with(index, value)
        return
    inputs = node.inputs if isinstance(node.inputs, list) else list(node.inputs)
    inputs[index] = value
    node._inputs = inputs  # type: ignore[assignment]
    old._remove_usage(node, index)
    value._add_usage(node, index)


def unhook(node: Node) -> None:
    """Make the node, and all in its subgraphs, read nothing."""
    for index, value in enumerate(node.inputs):
        if value is not None:
            value._remove_usage(node, index)
    node._inputs = ()
    for body in subgraphs(node):
        for inner in body:
            unhook(inner)


def remove(node: Node) -> None:
    unhook(node)
    graph_of(node)._nodes.remove(node)
    node.graph = None


def replace_output(old: Value, new: Value) -> None:
    graph = graph_of(old)
    known = _OUTPUT_PLACES.get(graph) or {}
    places = known.get(old)
    if not places or any(index >= len(graph.outputs) or graph.outputs[index] is not old for index in places):
        known = _OUTPUT_PLACES.set(graph, defaultdict(list))
        for index, value in enumerate(graph.outputs):
            known[value].append(index)
    known[new] = places = known.pop(old)
    for index in places:
        graph.outputs[index] = new


def sort(graph: Graph) -> None:
    """Put the graph's own nodes in order, if they are not. Raises ValueError on a cycle."""
    later = set(graph)
    for node in graph:
        if any(value.producer() in later for value in reads(node)):
            graph.sort()
            return
        later.remove(node)
