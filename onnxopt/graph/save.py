"""From a Model to a proto or a file."""

from __future__ import annotations

import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxopt.errors import BadInput
from onnxopt.graph.model import Model
from onnxopt.graph.protos import graphs, tensors
from onnxopt.graph.source import file_format
from onnxopt.graph.values import SMALL, Dim, dims, is_tensor, stored_bytes

# Protobuf stops at 2 GiB, and the graph itself needs some room.
_INLINE_LIMIT = 2**31 - 2**27


def to_proto(model: Model) -> onnx.ModelProto:
    """The model with all its weights in memory."""
    proto = _serialize(model)
    held = {value.name: value.const_value for value in model.values()}
    for tensor in tensors(proto):
        if tensor.data_location == tensor.EXTERNAL and (external := held.get(tensor.name)) is not None:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = external.tobytes()
    return proto


def write(model: Model, path: Path) -> list[Path]:
    """Write the model into a folder that holds nothing of value. The model's own file is returned last."""
    weights = [value for value in model.values() if value.const_value is not None]
    if not model.external_data and sum(map(stored_bytes, weights)) < _INLINE_LIMIT:
        onnx.save_model(to_proto(model), path, file_format(path))
        return [path]
    data = path.with_name(f"{path.name}.data")
    held = [(value, value.const_value) for value in weights]
    try:
        ir.external_data.unload_from_model(model.ir, path.parent, data.name, size_threshold_bytes=SMALL)
        onnx.save_model(_serialize(model), path, file_format(path))
    finally:
        for value, tensor in held:
            value.const_value = tensor
    return [data, path] if data.exists() else [path]


def total_bytes(model: Model) -> int:
    """The size that the model has in one piece."""
    tensors = (value.const_value for value in model.values())
    return _serialize(model).ByteSize() + sum(t.nbytes for t in tensors if isinstance(t, ir.ExternalTensor))


def check_writable(path: Path) -> None:
    """Fail before the work, and not after it."""
    if path.is_dir():
        raise BadInput(f"Cannot write {path}: it is a folder. Give the name of a file.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise BadInput(f"Cannot write into the folder {path.parent}: {error.strerror}.") from None


def save(model: Model, path: Path) -> int:
    """Write the model so that it appears whole or not at all, and return its size in bytes."""
    try:
        with tempfile.TemporaryDirectory(prefix=".onnxopt-", dir=path.parent) as staging:
            files = write(model, Path(staging, path.name))
            total = sum(file.stat().st_size for file in files)
            for file in files:
                file.replace(path.with_name(file.name))
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
    return total


def _serialize(model: Model) -> onnx.ModelProto:
    _declare_shapes(model)
    proto = ir.serde.serialize_model(model.ir)
    model.carried.put_into(proto)
    for graph in graphs(proto.graph):
        weights = {tensor.name for tensor in graph.initializer}
        described = [info for info in graph.value_info if info.name not in weights]
        graph.ClearField("value_info")
        graph.value_info.extend(described)
    if proto.ir_version < 4:
        _list_initializers_as_inputs(proto)
    return proto


def _declare_shapes(model: Model) -> None:
    """Turn the proven dims of inner values into value_info. The interface stays as it was declared."""
    declared = [
        (dim, stated.value)
        for value in model.graph.inputs
        for dim, stated in zip(dims(value) or (), value.shape or (), strict=False)
        if isinstance(stated, ir.SymbolicDim) and stated.value
    ]
    # A runtime takes dims of one name to be equal, so a name is passed on only where that is certain.
    uses = Counter(name for _, name in declared)
    labels: dict[Dim, str] = {dim: name for dim, name in declared if uses[name] == 1}
    taken = {str(dim) for value in (*model.graph.inputs, *model.graph.outputs) for dim in value.shape or ()}

    def label(dim: Dim) -> Dim:
        if not isinstance(dim, int) and dim not in labels:
            labels[dim] = f"d{len(labels)}"
            while labels[dim] in taken:
                labels[dim] += "_"
        return dim if isinstance(dim, int) else labels[dim]

    for node in model.nodes():
        for value in node.outputs:
            proven = dims(value)
            if proven is not None and is_tensor(value) and not value.is_graph_output():
                value.shape = ir.Shape(map(label, proven))


def _list_initializers_as_inputs(proto: onnx.ModelProto) -> None:
    """IR 3 demands it. A subgraph's inputs are fixed, so a constant there takes IR 4."""
    if any(graph.initializer for graph in list(graphs(proto.graph))[1:]):
        proto.ir_version = 4
        return
    for tensor in proto.graph.initializer:
        proto.graph.input.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
