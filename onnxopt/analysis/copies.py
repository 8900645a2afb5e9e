"""Copies of the nodes of a subgraph or a function, for a patch to put elsewhere."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.graph.marks import LIKE, OWNER
from onnxopt.graph.nodes import held_constant, kind, subgraphs
from onnxopt.graph.values import set_dims
from onnxopt.rewrite import Builder


class Copier:
    """Copies nodes, with their subgraphs, into a patch.

    `values` maps what the originals read to what the copies read. Anything else is read as it is.
    """

    def __init__(
        self,
        g: Builder,
        values: Mapping[Value, Value | None] | None = None,
        attributes: Mapping[str, ir.Attr] | None = None,
        *,
        keeps_versions: bool = False,
    ) -> None:
        self._g = g
        self._imports = {} if keeps_versions else g.model.ir.opset_imports
        self._values = dict(values or {})
        # Those of a call. A function is copied once for each call, so its names cannot be kept.
        self._attributes = attributes

    def spliced(self, body: Graph) -> list[Value | None]:
        """The outputs of a copy of the body whose nodes belong to no graph yet."""
        for value in body.initializers.values():
            self._value(value).name = None
        for node in body:
            if kind(node) == "Constant" and (held := held_constant(self._settings(node))) is not None:
                self._values[node.outputs[0]] = held
                continue
            copy = self.node(node)
            LIKE.set(copy, node)
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                if old.name and (old.is_graph_output() or self._attributes is not None):
                    new.name = None
            self._g.adopt(copy)
        return [self._read(value) for value in body.outputs]

    def graph(self, body: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """A copy of the body with just these of its inputs and outputs."""
        formals = [self._value(value) for value in inputs]
        weights = [self._value(value) for value in body.initializers.values()]
        nodes = []
        for node in body:
            is_inner_constant = kind(node) == "Constant" and not node.outputs[0].is_graph_output()
            if is_inner_constant and (held := held_constant(self._settings(node))) is not None:
                held.name = node.outputs[0].name
                self._values[node.outputs[0]] = held
                weights.append(held)
            else:
                nodes.append(self.node(node))
        results = [self._read(value) or value for value in outputs]
        return Graph(
            formals, results, nodes=nodes, initializers=weights, name=body.name, doc_string=body.doc_string
        )

    def node(self, node: Node) -> Node:
        attributes = [self._attribute(attribute) for attribute in self._settings(node)]
        copy = Node(
            node.domain,
            node.op_type,
            [self._read(value) for value in node.inputs],
            attributes,
            overload=node.overload,
            outputs=[self._value(value) for value in node.outputs],
            version=self._imports.get(node.domain, node.version),
            name=node.name,
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )
        for body in subgraphs(copy):
            OWNER.set(body, copy)
        return copy

    def _settings(self, node: Node) -> Iterable[ir.Attr]:
        """The node's attributes, with those of the call in place of references."""
        for attribute in node.attributes.values():
            if attribute.ref_attr_name is None:
                yield attribute
            elif (given := (self._attributes or {}).get(attribute.ref_attr_name)) is not None:
                yield ir.Attr(attribute.name, given.type, given.value)

    def _attribute(self, attribute: ir.Attr) -> ir.Attr:
        if attribute.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(attribute.name, self._whole(attribute.value))
        if attribute.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(attribute.name, [self._whole(body) for body in attribute.value])
        return attribute

    def _whole(self, body: Graph) -> Graph:
        return self.graph(body, body.inputs, body.outputs)

    def _read(self, value: Value | None) -> Value | None:
        return None if value is None else self._values.get(value, value)

    def _value(self, value: Value) -> Value:
        copy = Value(name=value.name, type=value.type, const_value=value.const_value)
        # Only what a subgraph declares of its interface is kept. The rest is inferred.
        if value.is_graph_input() or value.is_graph_output():
            copy.shape = value.shape
        set_dims(copy, None if value.const_value is None else value.const_value.shape.numpy())
        self._values[value] = copy
        return copy
