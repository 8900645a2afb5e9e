"""Working through a tensor one slice at a time, so that what is made on the way stays in the cache."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir import Graph, Value

from onnxopt.graph.marks import LIKE
from onnxopt.graph.nodes import given_inputs, kind, upstream
from onnxopt.graph.values import constant, dims, is_constant, rank, set_dims
from onnxopt.rewrite import Builder


def scan(g: Builder, compute: Callable[..., Value], *stacks: Value) -> Value:
    """The results of `compute` on each slice of the stacks, stacked in turn.

    The body holds the nodes that depend on a slice, and the last step towards the weights of each Conv: the
    runtime blocks a Conv only if it finds the weights in the same graph.
    """
    slices = [Value(type=stack.type) for stack in stacks]
    for one, shape in zip(slices, map(dims, stacks), strict=True):
        set_dims(one, shape and shape[1:])
    result, inside, nodes = compute(*slices), set(slices), []
    new_nodes = upstream([result], lambda node: node.graph is None)
    weights = {value for node in new_nodes if kind(node) == "Conv" for value in node.inputs[1:]}
    for node in new_nodes:
        if not inside.isdisjoint(node.inputs) or node.outputs[0] in weights:
            inside.update(node.outputs)
            nodes.append(node)
    for node in nodes:
        node.name = g.model.node_names.claim(f"strip/{node.op_type}")
        LIKE.pop(node)
        for index, value in enumerate(node.inputs):
            # The runtime prepacks only the weights that a body holds itself.
            if (array := constant(value)) is not None:
                node.replace_input_with(index, g.constant(array))
    constants = [value for node in nodes for value in given_inputs(node) if is_constant(value)]
    for value in (*slices, *constants, *(value for node in nodes for value in node.outputs)):
        value.name = g.model.value_names.claim("strip")
    for value in (*slices, result):
        value.shape = ir.Shape([None] * (rank(value) or 0))
    body = Graph(slices, [result], nodes=nodes, initializers=constants, name="strip")
    return g.op("Scan", *stacks, body=body, num_scan_inputs=len(stacks))
