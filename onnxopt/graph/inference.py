"""Types and dims, one node at a time. ONNX's own inference does the per-op work."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.graph.nodes import Signature, first_input, kind, operand, signature, signature_of, subgraphs
from onnxopt.graph.ops import CONVOLUTIONS, POOLS
from onnxopt.graph.values import SMALL, Dim, dims, is_constant, is_tensor, set_dims, size
from onnxopt.graph.window import window

# Dims in which None stands for "not known".
Partial = Sequence[Dim | None] | None
Inferred = tuple[ir.TypeProtocol | None, Partial]

# ONNX Runtime's ops whose results are typed and shaped like those of a standard op.
_SHAPED_LIKE = {"com.microsoft.FusedConv": "Conv", "com.microsoft.FusedGemm": "Gemm"}
_UNKNOWN: Inferred = (None, None)
_serials = itertools.count()


def new_symbol() -> str:
    return f"#{next(_serials)}"


def infer_graph(graph: Graph) -> None:
    for node in graph:
        infer(node)


def infer(node: Node) -> list[Value]:
    """Bring the node's outputs up to date, and return those about which more is known now."""
    results = _control_flow(node) if subgraphs(node) else _corrected(node, _by_onnx(node))
    return [value for value, result in zip(node.outputs, results, strict=False) if _learn(value, *result)]


def _learn(value: Value, value_type: ir.TypeProtocol | None, found: Partial) -> bool:
    """What was proven before stays true, and fills the gaps of what is found now."""
    before = (value.type, dims(value))
    value.type = value_type or value.type
    if found is not None:
        old = before[1] if before[1] is not None and len(before[1]) == len(found) else [None] * len(found)
        merged = (a if b is None or isinstance(a, int) else b for a, b in zip(old, found, strict=True))
        set_dims(value, [new_symbol() if dim is None else dim for dim in merged])
    return before != (value.type, dims(value))


def _by_onnx(node: Node) -> list[Inferred]:
    like = _SHAPED_LIKE.get(kind(node))
    known = signature("", like, onnx.defs.onnx_opset_version()) if like else signature_of(node)
    if known is None:
        return []
    proto = onnx.NodeProto(op_type=known.schema.name, domain=known.schema.domain)
    types, contents = {}, {}
    for index, value in enumerate(node.inputs):
        name = "" if value is None else f"i{index}"
        proto.input.append(name)
        if value is None:
            continue
        value_type = value.type or _type_of_peer(node, index, known)
        if value_type is None:
            return []
        types[name] = type_proto(value_type, dims(value))
        if value.const_value is not None and is_constant(value) and (size(value) or 0) <= SMALL:
            contents[name] = _inline(value.const_value)
    proto.output.extend(f"o{index}" for index in range(len(node.outputs)))
    attributes = (a for a in node.attributes.values() if a.name in known.attribute_types)
    proto.attribute.extend(map(ir.serde.serialize_attribute, attributes))
    imports = [onnx.helper.make_opsetid(known.schema.domain, known.schema.since_version)]
    try:
        results = onnx.shape_inference.infer_node_outputs(known.schema, proto, types, contents, None, imports)
        return [_parse(results[name]) if name in results else _UNKNOWN for name in proto.output]
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return []  # Such a node may sit in a branch that never runs; the runtime will judge it.


def _inline(tensor: ir.TensorProtocol) -> onnx.TensorProto:
    is_external = isinstance(tensor, ir.ExternalTensor)
    return ir.serde.serialize_tensor(ir.Tensor(tensor.numpy()) if is_external else tensor)


def _type_of_peer(node: Node, index: int, known: Signature) -> ir.TypeProtocol | None:
    """After an unknown op, an input's type follows from another that the schema ties it to."""
    variables = [known.input_types[min(i, len(known.input_types) - 1)] for i in range(len(node.inputs))]
    peers = (v for v, variable in zip(node.inputs, variables, strict=True) if variable == variables[index])
    return next((peer.type for peer in peers if peer is not None and peer.type is not None), None)


def type_proto(value_type: ir.TypeProtocol, shape: Partial) -> onnx.TypeProto:
    if isinstance(value_type, ir.TensorType):
        return _tensor_type(value_type.dtype, None if shape is None else tuple(shape))
    return ir.serde.serialize_type(value_type)


@functools.lru_cache(maxsize=4096)
def _tensor_type(dtype: int, shape: tuple[Dim | None, ...] | None) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(dtype, shape)


def _parse(proto: onnx.TypeProto) -> Inferred:
    if not proto.HasField("tensor_type"):
        return (None if "map_type" in str(proto) else ir.serde.deserialize_type_proto_for_type(proto)), None
    tensor = proto.tensor_type
    found = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    value_type = ir.TensorType(ir.DataType(tensor.elem_type)) if tensor.elem_type else None
    return value_type, found if tensor.HasField("shape") else None


def _corrected(node: Node, results: list[Inferred]) -> list[Inferred]:
    """Add what ONNX leaves out, and withdraw what runtimes do not agree with."""
    op = kind(node)
    if not results or not (op in CONVOLUTIONS or op in POOLS):
        return results
    source, found, geometry = dims(first_input(node)), results[0][1], window(node)
    if found is None and op in CONVOLUTIONS and (weight := dims(node.inputs[1])):
        found = [None, weight[0], *[None] * (len(weight) - 2)]
    if found is None:
        return results
    spatial = list(found[2:])
    if operand(node, "ceil_mode") or geometry is None:
        spatial = [None] * len(spatial)
    if geometry is not None and source is not None and len(source) == len(found):
        spatial = [
            _window_count(source[axis + 2], node, axis) if dim is None else dim
            for axis, dim in enumerate(spatial)
        ]
    return [(value_type, [*found[:2], *spatial]) for value_type, _ in results]


def _window_count(length: Dim, node: Node, axis: int) -> Dim | None:
    geometry = window(node)
    assert geometry is not None
    if geometry.keeps_size(axis):
        return length
    if not isinstance(length, int):
        return None
    stride, start = geometry.strides[axis], length + geometry.before[axis]
    steps = -((geometry.spans[axis] - start - geometry.after[axis]) // stride)
    # Runtimes disagree on whether a last window that starts in the padding counts.
    return steps + 1 if operand(node, "ceil_mode") and 0 <= steps * stride < start else None


def _control_flow(node: Node) -> list[Inferred]:
    bodies = subgraphs(node)
    for body in bodies:
        body.meta["owner"] = node
        if kind(node) == "Loop":
            # A carried value may change its dims, and even its rank, from one trip to the next.
            for formal, actual in zip(body.inputs[2:], node.inputs[2:], strict=False):
                formal.type = formal.type or (None if actual is None else actual.type)
        infer_graph(body)
    if kind(node) == "If":
        return [_either(results) for results in zip(*(body.outputs for body in bodies), strict=False)]
    if kind(node) in ("Loop", "Scan"):
        return [(value.type, None) for value in bodies[0].outputs[kind(node) == "Loop" :]]
    return []


def _either(results: Iterable[Value]) -> Inferred:
    a, b = results
    left, right = dims(a), dims(b)
    if not is_tensor(a) or left is None or right is None or len(left) != len(right):
        return a.type or b.type, None
    return a.type, [x if x == y else None for x, y in zip(left, right, strict=True)]
