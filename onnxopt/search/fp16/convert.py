"""The patches that carry out an assignment."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Graph, Node, Value

from onnxopt.graph.marks import KEPT, LIKE, OWNER
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import first_input, kind, subgraphs
from onnxopt.graph.ops import MEASURES
from onnxopt.graph.slots import takes_half
from onnxopt.graph.values import (
    FLOAT,
    SMALL,
    constant,
    dims,
    graph_of,
    is_constant,
    is_pinned,
    name_of,
    new_constant,
    set_dims,
    size,
)
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Outcome, Patch, Rule, Stage, rule
from onnxopt.search.fp16.flow import is_single
from onnxopt.search.fp16.hazards import LARGEST
from onnxopt.search.plan import Fp16Assignment

HALF = DataType.FLOAT16


def conversion(assignment: Fp16Assignment) -> Rule:
    """The rule that converts the main graph and its subgraphs, once."""
    done: list[Graph] = []

    @rule(WHOLE_GRAPH, stage=Stage.CONVERT)
    def to_fp16(g: Builder, graph: Graph) -> Outcome:
        """op(x, w) ≈ op(half(x), half(w)), with a Cast wherever fp32 and fp16 meet."""
        if graph is not g.model.graph or done:
            return None
        done.append(graph)
        return _Copy(g.model, assignment).patch()

    @rule(WHOLE_GRAPH, stage=Stage.CONVERT)
    def weights_to_fp16(g: Builder, graph: Graph) -> Outcome:
        """w ≈ Cast(half(w)), which the runtime folds at load."""
        weights = [value for value in graph.initializers.values() if value.name in assignment.weight_set]
        casts = {old: g.op("Cast", _rounded(g.model, old), to=FLOAT) for old in weights}
        for old, new in casts.items():
            _name(new.producer(), f"{old.name}/Cast")
        return g.replace_values(casts, note=f"{len(casts):,} weights") if casts else None

    return to_fp16 if assignment.nodes else weights_to_fp16


class _Copy:
    """Builds the graph anew. Each float has up to two forms, and each is made when it is first read."""

    def __init__(self, model: Model, assignment: Fp16Assignment) -> None:
        self._model, self._assignment = model, assignment
        self._nodes: dict[Graph, list[Node]] = {}
        # The new value that stands for an old one, in the type in which it is computed.
        self._made: dict[Value, Value] = {}
        self._forms: dict[tuple[Value, DataType], Value] = {}

    def patch(self) -> Patch:
        graph = self._model.graph
        self._copy_nodes(graph)
        pinned = [value for node in graph for value in node.outputs if is_pinned(value)]
        replacements = {value: self._read(value, FLOAT) for value in pinned}
        note = f"{len(self._assignment.nodes):,} nodes compute in fp16"
        return Patch(graph, self._nodes[graph], replacements, list(graph), note=note)

    def _copy_nodes(self, graph: Graph) -> None:
        self._nodes[graph] = []
        for node in graph:
            if kind(node) != "Cast" or not self._dissolves(node):
                copy = self._copy(node)  # It may add Casts, which must come first.
                self._nodes[graph].append(copy)

    def _dissolves(self, cast: Node) -> bool:
        """Whether the Cast needs no copy: its result is made where it is read, in the type that is wanted."""
        source, result = self._native(first_input(cast)), cast.outputs[0]
        if is_single(result) or source.dtype == result.dtype == HALF:
            self._made[result] = source
        return result in self._made

    def _copy(self, node: Node) -> Node:
        dtype = HALF if node.name in self._assignment.node_set else FLOAT
        inputs = [self._input(node, index, dtype) for index in range(len(node.inputs))]
        attributes = {name: self._attribute(held, dtype) for name, held in node.attributes.items()}
        if kind(node) == "ConstantOfShape" and dtype == HALF:
            fill = attributes["value"].as_tensor().numpy() if "value" in attributes else np.zeros(1)
            attributes["value"] = ir.AttrTensor("value", ir.tensor(fill.astype(np.float16)))
        copy = Node(
            node.domain,
            node.op_type,
            inputs,
            attributes,
            overload=node.overload,
            outputs=[self._define(value, dtype) for value in node.outputs],
            version=node.version,
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )
        _name(copy, name_of(node))
        for body in subgraphs(copy):
            OWNER.set(body, copy)
        return copy

    def _input(self, node: Node, index: int, dtype: DataType) -> Value | None:
        value = node.inputs[index]
        if value is None:
            return None
        if kind(node) in MEASURES or kind(node) == "Cast":
            return self._native(value)
        is_position = kind(node) == "Resize" and index > 0
        return self._read(value, dtype if takes_half(node, index) and not is_position else FLOAT)

    def _attribute(self, attribute: ir.Attr, dtype: DataType) -> ir.Attr:
        if attribute.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(attribute.name, self._body(attribute.value, dtype))
        if attribute.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(attribute.name, [self._body(body, dtype) for body in attribute.value])
        return attribute

    def _body(self, graph: Graph, dtype: DataType) -> Graph:
        inputs = [self._define(value, dtype) for value in graph.inputs]
        self._copy_nodes(graph)
        for value in (value for node in graph for value in node.outputs if KEPT.get(value)):
            KEPT.set(self._own(graph, value, FLOAT, ()), True)
        outputs: list[Value] = []
        for value in graph.outputs:
            outputs.append(self._own(graph, value, dtype, outputs))
            outputs[-1].shape = value.shape
        for node in self._nodes[graph]:
            LIKE.pop(node)
        return Graph(inputs, outputs, nodes=self._nodes[graph], name=graph.name, doc_string=graph.doc_string)

    def _own(self, graph: Graph, old: Value, dtype: DataType, taken: Iterable[Value]) -> Value:
        """A form that a node of this body makes, as a body's outputs must be."""
        value = self._read(old, dtype)
        if value.producer() in self._nodes[graph] and value not in taken:
            return value
        return self._add(graph, "Identity", value, value.type, self._model.value_names.claim(name_of(old)))

    def _define(self, old: Value, dtype: DataType) -> Value:
        is_narrowed = dtype == HALF and is_single(old) and old.name
        new = Value(
            name=self._half_name(old) if is_narrowed else old.name,
            type=ir.TensorType(HALF) if is_narrowed else old.type,
            shape=old.shape,
        )
        set_dims(new, dims(old))
        self._made[old] = new
        return new

    def _native(self, old: Value) -> Value:
        """The value in the type in which it is computed or stored."""
        if old not in self._made and old.const_value is not None and is_constant(old):
            if old.name in self._assignment.weight_set:
                self._made[old] = _rounded(self._model, old)
            elif old.graph is not self._model.graph:  # Its body goes, and the patch brings this twin.
                self._made[old] = Value(name=old.name, type=old.type, const_value=old.const_value)
                set_dims(self._made[old], dims(old))
        return self._made.get(old, old)

    def _read(self, old: Value, dtype: DataType) -> Value:
        """The value, in this type if it was fp32."""
        native = self._native(old)
        if not is_single(old) or native.dtype == dtype:
            return native
        if (old, dtype) not in self._forms:
            if is_constant(old) and dtype == HALF and (size(old) or 0) <= SMALL:
                form = _rounded(self._model, old)
            else:
                name = self._half_name(old) if dtype == HALF else self._wide_name(old)
                form = self._add(graph_of(old), "Cast", native, ir.TensorType(dtype), name)
            self._forms[old, dtype] = form
        return self._forms[old, dtype]

    def _add(self, graph: Graph, op: str, source: Value, to: ir.TypeProtocol | None, name: str) -> Value:
        result = Value(name=name, type=to)
        set_dims(result, dims(source))
        attributes = ir.convenience.convert_attributes({"to": result.dtype} if op == "Cast" else {})
        node = Node("", op, [source], attributes, outputs=[result], version=self._model.opset)
        label = f"{name}/{op}"
        # The driver makes the names in the main graph unique.
        _name(node, label if graph is self._model.graph else self._model.node_names.claim(label))
        self._nodes[graph].append(node)
        return result

    def _half_name(self, old: Value) -> str:
        return self._model.value_names.claim(f"{old.name}_fp16")

    def _wide_name(self, old: Value) -> str:
        return self._model.value_names.claim(f"{old.name}_fp32") if is_constant(old) else name_of(old)


def _rounded(model: Model, weight: Value) -> Value:
    """A new constant with the weight's numbers in half."""
    wide = constant(weight)
    assert wide is not None
    with np.errstate(over="ignore"):
        half = wide.astype(np.float16)
    if wide.size <= SMALL:  # A Clip's bound may lie beyond the range.
        half = np.where(np.isfinite(wide), half.clip(-LARGEST, LARGEST), half)
    value = new_constant(half)
    value.name = model.value_names.claim(f"{weight.name}_fp16")
    return value


def _name(node: Node | None, name: str) -> None:
    """Have the driver keep this name."""
    assert node is not None
    node.name = name
    LIKE.set(node, node)
