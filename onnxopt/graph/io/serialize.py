"""From a Model to protobuf."""

from __future__ import annotations

from collections.abc import Collection

import onnx
import onnx_ir as ir
from onnx_ir import Value

from onnxopt.graph.collector import rarely_collecting
from onnxopt.graph.marks import MISFIT
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import nested, subgraphs
from onnxopt.graph.protos import graphs
from onnxopt.graph.values import dims, is_tensor


@rarely_collecting()
def serialize(model: Model, hollow: Collection[Value] = ()) -> onnx.ModelProto:
    """The weights in `hollow` are not read: they come out as external data with no place yet."""
    _declare_shapes(model)
    held = {value: value.const_value for value in hollow if value.const_value is not None}
    try:
        for value, tensor in held.items():
            value.const_value = _stand_in(tensor)
        proto = ir.serde.serialize_model(model.ir)
    finally:
        for value, tensor in held.items():
            value.const_value = tensor
    model.unsupported.put_into(proto)
    if proto.functions:
        _drop_uncalled_functions(model, proto)
    for graph in graphs(proto.graph):
        weights = {tensor.name for tensor in graph.initializer}
        # Those of the initializers come first, and repeat what the tensors say.
        del graph.value_info[: sum(info.name in weights for info in graph.value_info)]
        for stored in graph.initializer:  # onnx-ir writes these twice.
            del stored.metadata_props[len({entry.key for entry in stored.metadata_props}) :]
    if proto.ir_version < 4:
        _list_initializers_as_inputs(proto)
    return proto


def _stand_in(tensor: ir.TensorProtocol) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape.numpy())
    hollow = ir.ExternalTensor(
        "", None, None, tensor.dtype, shape=shape, name="", doc_string=tensor.doc_string
    )
    hollow.metadata_props.update(tensor.metadata_props or {})
    return hollow


def _drop_uncalled_functions(model: Model, proto: onnx.ModelProto) -> None:
    used: set[ir.OperatorIdentifier] = set()
    pending = list(model.nodes())
    while pending:
        if (op := pending.pop().op_identifier()) not in used:
            used.add(op)
            pending += nested(model.ir.functions.get(op, ()))
    idle = {function.domain for function in proto.functions} - {"", *(domain for domain, _, _ in used)}
    functions = [f for f in proto.functions if (f.domain, f.name, f.overload) in used]
    opsets = [opset for opset in proto.opset_import if opset.domain not in idle]
    del proto.functions[:], proto.opset_import[:]
    proto.functions.extend(functions)
    proto.opset_import.extend(opsets)


def _declare_shapes(model: Model) -> None:
    """Turn the proven dims of inner values into value_info. The interface stays as it was declared."""
    labels = model.dim_names()
    # A runtime infers the shapes in a subgraph that never runs too, and refuses to load one that misfits.
    is_told = not any(MISFIT.get(node) for node in model.nodes())
    # The other dims stay blank. Given names, ONNX Runtime shares buffers across layers, which runs colder.
    for node in model.nodes():
        for value in node.outputs:
            proven = dims(value)
            if proven is not None and is_tensor(value) and not value.is_graph_output():
                stated = (dim if isinstance(dim, int) else labels.get(dim) for dim in proven)
                value.shape = ir.Shape(stated) if is_told else None
        for value in (value for body in subgraphs(node) for value in body.outputs):
            if not value.is_graph_input() and _is_misdeclared(value):
                value.shape = None


def _is_misdeclared(value: Value) -> bool:
    """Whether the declared dims contradict the proven ones, as those of an idle branch's result may."""
    proven, stated = dims(value), value.shape
    if proven is None or stated is None:
        return False
    numbers = (pair for pair in zip(proven, stated, strict=False) if all(isinstance(n, int) for n in pair))
    return len(proven) != len(stated) or any(a != b for a, b in numbers)


def _list_initializers_as_inputs(proto: onnx.ModelProto) -> None:
    """List the initializers among the inputs, as IR 3 demands, or raise the IR to 4 if a subgraph has any."""
    if any(graph.initializer for graph in list(graphs(proto.graph))[1:]):
        proto.ir_version = 4
        return
    for tensor in proto.graph.initializer:
        proto.graph.input.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
