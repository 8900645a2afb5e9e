"""From a file or a proto to a Model, in the one form that rules expect."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.errors import BadInput
from onnxopt.graph.carried import Carried
from onnxopt.graph.inference import infer_graph, new_symbol
from onnxopt.graph.model import Model, defined_in
from onnxopt.graph.nodes import given_inputs, kind, signature_of, subgraphs
from onnxopt.graph.protos import graphs, tensors
from onnxopt.graph.source import Source
from onnxopt.graph.values import graph_of, is_tensor, name_of, new_constant, set_dims

OLDEST_OPSET = 7

# onnx-ir warns of faults that we report ourselves.
logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)


def load(source: Source, *, freeze_initializers: bool = False, keep: Sequence[str] = ()) -> Model:
    model = _deserialize(source)
    if 0 < model.opset < OLDEST_OPSET or model.opset > onnx.defs.onnx_opset_version():
        raise BadInput(
            f"{source.label} uses opset {model.opset}, and onnxopt reads opsets {OLDEST_OPSET} to "
            f"{onnx.defs.onnx_opset_version()}. Export it with one of those, or upgrade the onnx package."
        )
    # Before IR 4 every initializer had to be listed as an input, and none could be overridden.
    if freeze_initializers or model.ir.ir_version < 4:
        model.graph.inputs[:] = [value for value in model.graph.inputs if value.const_value is None]
    _name_everything(model)
    for graph in model.graphs():
        _normalize(model, graph)
    try:
        model.graph.sort()
    except ValueError:
        raise BadInput(f"{source.label} has a cycle: a node depends on its own output.") from None
    for name in keep:
        model.value(name).meta["kept"] = True
    for value in model.graph.inputs:
        if value.shape is not None and is_tensor(value):
            # Two dims of one name need not be equal, so each gets a symbol of its own.
            set_dims(value, [d if isinstance(d, int) and d >= 0 else new_symbol() for d in value.shape])
    infer_graph(model.graph)
    return model


def _deserialize(source: Source) -> Model:
    proto = source.read()
    if proto.training_info:
        raise BadInput(f"{source.label} holds a training graph. Export it for inference.")
    external = [tensor for tensor in tensors(proto) if tensor.data_location == tensor.EXTERNAL]
    own_bytes = source.given.stat().st_size if isinstance(source.given, Path) else proto.ByteSize()
    stored_bytes = own_bytes + sum(path.stat().st_size for path in source.data_files(proto))
    folders = {}
    for tensor in external:
        # The Hugging Face cache links each file to a blob in another folder.
        path = source.data_file(tensor).resolve()
        folders[path.name] = path.parent
        next(entry for entry in tensor.external_data if entry.key == "location").value = path.name
    carried = Carried()
    carried.take_from(proto)
    for graph in graphs(proto.graph):
        made_by_custom_ops = {name for node in graph.node if node.domain for name in node.output}
        stored = [info for info in graph.value_info if info.name in made_by_custom_ops]
        graph.ClearField("value_info")
        graph.value_info.extend(stored)
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    try:
        model = Model(ir.serde.deserialize_model(proto), carried, bool(external), stored_bytes)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise BadInput(f"{source.label} is not a valid ONNX model: {cause}") from None
    attributes = (attribute.value for node in model.nodes() for attribute in node.attributes.values())
    for held in (*attributes, *(value.const_value for value in model.values())) if external else ():
        if isinstance(held, ir.ExternalTensor):
            held.base_dir = folders[str(held.location)]
    return model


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
            body.meta["owner"] = node
        if kind(node) == "Constant" and not node.outputs[0].is_graph_output():
            _lift_constant(node)
    for value in defined_in(graph):
        if value.const_value is not None and not value.is_graph_input():
            set_dims(value, value.const_value.shape.numpy())


def _require_defined(value: Value, role: str) -> None:
    if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
        raise BadInput(f"{role} is {value.name!r}, which nothing in the model defines. Export it again.")


def _require_well_formed(node: Node) -> None:
    if (known := signature_of(node)) is None:
        return
    schema = known.schema
    if not (schema.min_input <= len(node.inputs) <= schema.max_input and node.outputs):
        raise BadInput(f"The {node.op_type} node {node.name!r} has the wrong number of inputs or outputs.")


def _lift_constant(node: Node) -> None:
    attribute, old = next(iter(node.attributes.values()), None), node.outputs[0]
    if attribute is None or not attribute.name.startswith("value"):
        return
    if attribute.name == "value":
        tensor = attribute.as_tensor()
        value = Value(type=ir.TensorType(tensor.dtype), const_value=tensor)
    else:
        dtype = {"f": np.float32, "i": np.int64, "s": object}[attribute.name.removeprefix("value_")[0]]
        value = new_constant(np.array(attribute.value, dtype))
    value.name = name_of(old)
    old.replace_all_uses_with(value)
    graph = graph_of(node)
    graph.remove(node)
    graph.register_initializer(value)
