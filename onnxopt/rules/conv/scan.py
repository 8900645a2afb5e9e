"""Working through a tensor one slice at a time, so that what is made on the way stays in the cache."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir import Graph, Value

from onnxopt.graph.marks import LIKE
from onnxopt.graph.nodes import given_inputs, upstream
from onnxopt.graph.values import constant, dims, is_constant, rank, set_dims
from onnxopt.rewrite import Builder


def scan(g: Builder, compute: Callable[[Value], Value], slices: Value) -> Value:
    """`compute` of each slice, stacked. Only the nodes that depend on the slice go into the body."""
    one, shape = Value(type=slices.type), dims(slices)
    set_dims(one, shape and shape[1:])
    result, inside, nodes = compute(one), {one}, []
    for node in upstream([result], lambda node: node.graph is None):
        if not inside.isdisjoint(node.inputs):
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
    for value in (one, *constants, *(value for node in nodes for value in node.outputs)):
        value.name = g.model.value_names.claim("strip")
    for value in (one, result):
        value.shape = ir.Shape([None] * (rank(value) or 0))
    body = Graph([one], [result], nodes=nodes, initializers=constants, name="strip")
    return g.op("Scan", slices, body=body, num_scan_inputs=1)
