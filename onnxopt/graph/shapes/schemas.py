"""ONNX's own inference. It is slow to call, so each distinct question is put to it once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.nodes import Signature, input_at, kind, operand, signature, signature_of
from onnxopt.graph.ops import CONVOLUTIONS, ELEMENTWISE, POOLS
from onnxopt.graph.shapes.facts import Inferred, Misfit
from onnxopt.graph.values import (
    SMALL,
    Array,
    Dim,
    Dims,
    constant,
    decided,
    dims,
    is_constant,
    size,
    static_dim,
)
from onnxopt.graph.window import window

# ONNX Runtime's ops whose results are typed and shaped like those of a standard op.
_SHAPED_LIKE = {
    "com.microsoft.FusedConv": "Conv",
    "com.microsoft.FusedGemm": "Gemm",
    "com.microsoft.QuantizeLinear": "QuantizeLinear",
    "com.microsoft.DequantizeLinear": "DequantizeLinear",
}
# Floats decide a shape only as a few scales or bounds.
_MOST_FLOATS = 8
_MOST_ANSWERS = 2**14

# A symbol is known to ONNX by its place among the node's symbols, so that like nodes ask alike.
_Numbered = tuple[int | str | None, ...] | None
_Input = tuple[ir.TypeProtocol, _Numbered, Array | None] | None
_Answer = list[tuple[ir.TypeProtocol | None, _Numbered]]
_answers: dict[Hashable, _Answer] = {}


def by_schema(node: Node) -> list[Inferred]:
    """The types and dims of the outputs. Raises Misfit if ONNX rejects the dims of the inputs."""
    op = kind(node)
    like = _SHAPED_LIKE.get(op)
    known = signature("", like, onnx.defs.onnx_opset_version()) if like else signature_of(node)
    if known is None:
        return []
    labels: dict[Dim, str] = {}
    inputs: list[_Input] = []
    for index, value in enumerate(node.inputs):
        if value is None:
            inputs.append(None)
            continue
        if (value_type := value.type or _type_of_peer(node, index, known)) is None:
            return []
        inputs.append(
            (value_type, _numbered(dims(value), labels), None if op in ELEMENTWISE else _data(value))
        )
    question = (
        op,
        node.version,
        len(node.outputs),
        tuple(map(_setting, node.attributes.values())),
        tuple([i and (repr(i[0]), i[1], None if i[2] is None else i[2].tobytes()) for i in inputs]),
    )
    if (answer := _answers.get(question)) is None:
        if len(_answers) >= _MOST_ANSWERS:
            _answers.clear()
        answer = _answers[question] = _undisputed(node, _ask(node, known, inputs))
    symbols = {label: dim for dim, label in labels.items()}
    return [
        (value_type, None if shape is None else [symbols.get(d) if isinstance(d, str) else d for d in shape])
        for value_type, shape in answer
    ]


def _numbered(shape: Dims | None, labels: dict[Dim, str]) -> _Numbered:
    if shape is None:
        return None
    return tuple([dim if isinstance(dim, int) else labels.setdefault(dim, str(len(labels))) for dim in shape])


def _data(value: Value) -> Array | None:
    """The elements, where they are known and could decide a shape."""
    if value.dtype is None:
        return None
    if is_constant(value):
        is_number = value.dtype.is_integer() or value.dtype.is_floating_point()
        most = SMALL if value.dtype.is_integer() else _MOST_FLOATS
        return constant(value) if is_number and (size(value) or 0) <= most else None
    return decided(value)


def _setting(attribute: ir.Attr) -> Hashable:
    held = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.name, held.dtype, held.shape.numpy()
    return attribute.name, held if isinstance(held, int | float | str) else repr(held)


def _type_of_peer(node: Node, index: int, known: Signature) -> ir.TypeProtocol | None:
    """The type of another input that the schema ties this one to, for a result of an unknown op."""
    peers = (v for i, v in enumerate(node.inputs) if known.input_type(i) == known.input_type(index))
    return next((peer.type for peer in peers if peer is not None and peer.type is not None), None)


def _ask(node: Node, known: Signature, inputs: Sequence[_Input]) -> _Answer:
    proto = onnx.NodeProto(op_type=known.schema.name, domain=known.schema.domain)
    proto.input.extend("" if given is None else f"i{index}" for index, given in enumerate(inputs))
    proto.output.extend(f"o{index}" for index in range(len(node.outputs)))
    attributes = (a for a in node.attributes.values() if a.name in known.attribute_types)
    proto.attribute.extend(map(ir.serde.serialize_attribute, attributes))
    named = {name: given for name, given in zip(proto.input, inputs, strict=True) if given is not None}
    types = {name: type_proto(value_type, shape) for name, (value_type, shape, _) in named.items()}
    data = {
        name: onnx.numpy_helper.from_array(held) for name, (*_, held) in named.items() if held is not None
    }
    imports = [onnx.helper.make_opsetid(known.schema.domain, known.schema.since_version)]
    try:
        results = onnx.shape_inference.infer_node_outputs(known.schema, proto, types, data, None, imports)
        return [_parse(results[name]) if name in results else (None, None) for name in proto.output]
    except onnx.shape_inference.InferenceError as error:
        raise Misfit from error
    except (onnx.checker.ValidationError, ValueError, RuntimeError):
        return []  # ONNX is stricter than the runtime about some types and attributes.


def _undisputed(node: Node, answer: _Answer) -> _Answer:
    """Withdraw the sizes that runtimes do not agree with."""
    op = kind(node)
    has_window = op in CONVOLUTIONS or op in POOLS or any(operand(node, "output_padding", ()))
    if has_window and (operand(node, "ceil_mode") or window(node) is None):
        return [(t, shape and (*shape[:2], *[None] * (len(shape) - 2))) for t, shape in answer]
    # They round in another precision, clamp the bounds of a backward Slice in another way, and broadcast
    # the operands of an Einsum.
    if op in ("Resize", "Upsample", "Range", "Slice", "Einsum"):
        return [(t, shape and (None,) * len(shape)) for t, shape in answer]
    # To them, an empty list of axes means every axis of size 1.
    if op == "Squeeze" and (operand(node, "axes") == [] or static_dim(input_at(node, 1), 0) == 0):
        return [(t, None) for t, _ in answer]
    return answer


def type_proto(value_type: ir.TypeProtocol, shape: Sequence[Dim | str | None] | None) -> onnx.TypeProto:
    if not isinstance(value_type, ir.TensorType):
        return ir.serde.serialize_type(value_type)
    labelled = None if shape is None else [d if d is None or isinstance(d, int) else str(d) for d in shape]
    return onnx.helper.make_tensor_type_proto(value_type.dtype, labelled)


def _parse(proto: onnx.TypeProto) -> tuple[ir.TypeProtocol | None, _Numbered]:
    if not proto.HasField("tensor_type"):
        return (None if "map_type" in str(proto) else ir.serde.deserialize_type_proto_for_type(proto)), None
    tensor = proto.tensor_type
    found = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    value_type = ir.TensorType(ir.DataType(tensor.elem_type)) if tensor.elem_type else None
    return value_type, found if tensor.HasField("shape") else None
