"""From a file or a proto to a Model, in the one form that rules expect."""

from __future__ import annotations

import functools
import logging
import mmap
from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.errors import BadInput
from onnxopt.graph.collector import rarely_collecting
from onnxopt.graph.edits import remove, set_input, sort
from onnxopt.graph.io.mapped import MappedTensor
from onnxopt.graph.io.source import Source
from onnxopt.graph.marks import KEPT, OWNER
from onnxopt.graph.model import Model, defined_in
from onnxopt.graph.nodes import given_inputs, held_constant, kind, nested, signature_of, subgraphs
from onnxopt.graph.protos import graphs
from onnxopt.graph.shapes.inference import infer_graph, new_symbol
from onnxopt.graph.unsupported import UnsupportedProtoFields
from onnxopt.graph.values import graph_of, is_tensor, name_of, set_dims

_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional

# onnx-ir warns of faults that we report ourselves.
logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)

_DEFAULT_OPSET = 13


@rarely_collecting()
def load(source: Source, *, freeze_initializers: bool = False, keep: Sequence[str] = ()) -> Model:
    model = _deserialize(source)
    # Before IR 4 every initializer had to be listed as an input, and none could be overridden.
    if freeze_initializers or model.ir.ir_version < 4:
        model.graph.inputs[:] = [value for value in model.graph.inputs if value.const_value is None]
    _name_everything(model)
    for graph in (every_graph := model.graphs()):
        _normalize(model, graph)
    try:
        for graph in every_graph:
            sort(graph)
    except ValueError:
        raise BadInput(f"{source.label} has a cycle: a node depends on its own output.") from None
    for name in keep:
        KEPT.set(model.value(name), True)
    for value in model.graph.inputs:
        if value.shape is not None and is_tensor(value):
            # Two dims of one name need not be equal, so each gets a symbol of its own.
            set_dims(value, [d if isinstance(d, int) and d >= 0 else new_symbol() for d in value.shape])
    infer_graph(model.graph)
    return model


def _deserialize(source: Source) -> Model:
    proto, contents = source.read(), source.contents
    unsupported = UnsupportedProtoFields()
    unsupported.take_from(proto)
    for graph in graphs(proto.graph):
        custom = (node for node in graph.node if node.domain or not onnx.defs.has(node.op_type))
        made_by_custom_ops = {name for node in custom for name in node.output}
        stored = [info for info in graph.value_info if info.name in made_by_custom_ops]
        graph.ClearField("value_info")
        graph.value_info.extend(stored)
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    if all(opset.domain for opset in proto.opset_import):  # Any rewrite may need a standard op.
        proto.opset_import.add(domain="", version=_DEFAULT_OPSET)
    try:
        parsed = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise BadInput(f"{source.label} is not a valid ONNX model: {cause}. Export it again.") from None
    if contents.mappings:
        _map_weights(parsed, contents.mappings)
    return Model(parsed, unsupported, contents.has_external_data or None, contents.stored_bytes)


def _map_weights(model: ir.Model, files: dict[str, mmap.mmap]) -> None:
    nodes = [node for body in (model.graph, *model.functions.values()) for node in nested(body)]
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        for value in graph.initializers.values():
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                value.const_value = MappedTensor(files[str(tensor.location)], tensor)
    for node in nodes:
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.TENSOR and isinstance(attribute.value, ir.ExternalTensor):
                tensor = MappedTensor(files[str(attribute.value.location)], attribute.value)
                node.attributes[name] = ir.AttrTensor(name, tensor, attribute.doc_string)


def _name_everything(model: Model) -> None:
    """The first holder of a name keeps it. The main graph comes first."""
    for names, items in ((model.value_names, list(model.values())), (model.node_names, list(model.nodes()))):
        clashing = []
        for item in items:
            if not item.name or item.name in names:
                clashing.append(item)
            else:
                names.claim(item.name)
        for item in clashing:
            item.name = names.claim(item.name or (item.op_type if isinstance(item, Node) else "value"))


def _normalize(model: Model, graph: Graph) -> None:
    for value in graph.outputs:
        _require_defined(value, "An output")
    for node in list(graph):
        node.version = model.ir.opset_imports.get(node.domain)
        for value in given_inputs(node):
            _require_defined(value, f"An input of the node {node.name!r}")
        _require_well_formed(node)
        for body in subgraphs(node):
            OWNER.set(body, node)
        if kind(node) == "Constant" and not node.outputs[0].is_graph_output():
            _lift_constant(node)
    for value in defined_in(graph):
        if value.const_value is not None and not value.is_graph_input():
            value.type = ir.TensorType(value.const_value.dtype)
            set_dims(value, value.const_value.shape.numpy())


def _require_defined(value: Value, role: str) -> None:
    if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
        raise BadInput(f"{role} is {value.name!r}, which nothing in the model defines. Export it again.")


def _require_well_formed(node: Node) -> None:
    if (known := signature_of(node)) is None:
        return
    schema, attributes = known.schema, node.attributes
    absent = [name for name, value in zip(known.inputs, node.inputs, strict=False) if value is None]
    if not (
        schema.min_input <= len(node.inputs) <= schema.max_input
        and schema.min_output <= len(node.outputs) <= schema.max_output
    ):
        problem = "has the wrong number of inputs or outputs"
    elif names := [name for name in absent if schema.inputs[known.inputs.index(name)].option != _OPTIONAL]:
        problem = f"lacks its input {names[0]!r}"
    elif names := [
        name for name in _required(node.domain, node.op_type, node.version) if name not in attributes
    ]:
        problem = f"lacks its attribute {names[0]!r}"
    elif names := [
        name for name, a in attributes.items() if known.attribute_types.get(name, a.type) != a.type
    ]:
        problem = f"has an attribute {names[0]!r} of the wrong type"
    else:
        return
    raise BadInput(f"The {node.op_type} node {node.name!r} {problem}. Export the model again.")


@functools.cache
def _required(domain: str, op_type: str, version: int) -> list[str]:
    attributes = onnx.defs.get_schema(op_type, version, domain).attributes
    return [name for name, attribute in attributes.items() if attribute.required]


def _lift_constant(node: Node) -> None:
    known, old = signature_of(node), node.outputs[0]
    given = (a for a in node.attributes.values() if known is not None and a.name in known.attribute_types)
    if (value := held_constant(given)) is None:
        return
    value.name = name_of(old)
    for reader, index in old.uses():
        set_input(reader, index, value)
    graph = graph_of(node)
    remove(node)
    graph.register_initializer(value)
