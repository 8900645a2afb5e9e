"""Making ONNX Runtime round as half-precision hardware does.

On x86 it computes fp16 nodes in fp32, and drops the Casts between them, so nothing rounds or overflows.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node

from onnxopt.graph.protos import graphs
from onnxopt.runtime.process import Runtime

_CANARY = """<ir_version: 8, opset_import: ["": 13]> canary () => (float y) <float x = {300.0}> {
    half = Cast<to=10>(x)  square = Mul(half, half)  root = Sqrt(square)  y = Cast<to=1>(root)
}"""


def fence(proto: onnx.ModelProto, values: Collection[str]) -> None:
    """Make the runtime store each of these fp16 results as fp16."""
    for graph in reversed(list(graphs(proto.graph))):
        nodes = []
        for node in graph.node:
            nodes += [node, *_behind(node, values, _fence)]
        _set_nodes(graph, nodes)


def fences_hold(runtime: Runtime) -> bool:
    """Whether this version of the runtime overflows where it should."""
    canary = onnx.parser.parse_model(_CANARY)
    fence(canary, {"square"})
    results = runtime.evaluate(canary)
    return results is not None and bool(np.isinf(results[0]))


def round_to_half(
    proto: onnx.ModelProto, values: Collection[str], operands: Mapping[str, Collection[int]]
) -> None:
    """In an fp32 model, round these values for all their readers, and these inputs of these nodes."""
    made = {name for graph in graphs(proto.graph) for node in graph.node for name in node.output}
    for number, graph in reversed(list(enumerate(graphs(proto.graph)))):
        nodes, copies = [], {}
        for node in graph.node:
            for index, name in enumerate(node.input):
                is_due = name not in made if name in values else index in operands.get(node.name, ())
                if is_due and name not in copies:
                    copies[name] = f"{name} (rounded in graph {number})"
                    nodes += _round(name, copies[name])
                if is_due:
                    node.input[index] = copies[name]
            nodes += [node, *_behind(node, values, _round)]
        _set_nodes(graph, nodes)


def _behind(
    node: onnx.NodeProto, values: Collection[str], steps: Callable[[str, str], list[onnx.NodeProto]]
) -> list[onnx.NodeProto]:
    """The steps that each of these results of the node is to go through, before it gets its name."""
    added = []
    for index, name in enumerate(node.output):
        if name in values:
            node.output[index] = f"{name} (as computed)"
            added += steps(node.output[index], name)
    return added


def _fence(source: str, result: str) -> list[onnx.NodeProto]:
    """Two Identity nodes. They have an fp16 kernel, but the runtime would move a lone one to fp32."""
    between = f"{result} (in the fence)"
    return [make_node("Identity", [source], [between]), make_node("Identity", [between], [result])]


def _round(source: str, result: str) -> list[onnx.NodeProto]:
    before, after = f"{result} (half)", f"{result} (fenced)"
    return [
        make_node("Cast", [source], [before], to=TensorProto.FLOAT16),
        *_fence(before, after),
        make_node("Cast", [after], [result], to=TensorProto.FLOAT),
    ]


def _set_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Replace the graph's nodes with copies of these, whose subgraphs must therefore be finished."""
    count = len(graph.node)
    graph.node.extend(nodes)
    del graph.node[:count]
