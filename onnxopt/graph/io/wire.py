"""Protobuf's wire format, as far as is needed to step over weights in a file, and to stream them into one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import onnx
import onnx_ir as ir

# A weight of more bytes than this stays in its file.
LARGE = 64 * 1024

GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER

# Bytes to write, or a tensor that stands for its own.
Piece: TypeAlias = bytes | memoryview | ir.TensorProtocol

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
# The fields that lead from each message to the tensors in it.
_ROUTES = {
    "model": {GRAPH: "graph", onnx.ModelProto.FUNCTIONS_FIELD_NUMBER: "function"},
    "function": {onnx.FunctionProto.NODE_FIELD_NUMBER: "node"},
    "graph": {onnx.GraphProto.NODE_FIELD_NUMBER: "node", INITIALIZER: "tensor"},
    "node": {onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER: "attribute"},
    "attribute": {onnx.AttributeProto.T_FIELD_NUMBER: "tensor", onnx.AttributeProto.G_FIELD_NUMBER: "graph"},
}
# Packed floats are laid out just as raw data is.
_PLAIN_DATA = (RAW_DATA, onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER, onnx.TensorProto.DOUBLE_DATA_FIELD_NUMBER)
# Protobuf's own parser refuses what lies deeper.
_DEEPEST = 100


class Field(NamedTuple):
    number: int
    start: int
    # Where the contents of a string or a message start. Other fields have none, so this is their end.
    contents: int
    end: int


def without_weights(file: memoryview, location: str) -> bytes:
    """The model in the file, with each large tensor turned into external data at its place in that file.

    Raises ValueError if the file is no protobuf message.
    """

    def message(kind: str, start: int, end: int, depth: int) -> bytes:
        parts: list[bytes | memoryview] = []
        for field in _fields(file, start, end):
            if field.end - field.contents > LARGE and field.number in _ROUTES[kind] and depth < _DEEPEST:
                inner = _ROUTES[kind][field.number]
                lean = tensor(field) if inner == "tensor" else message(inner, *field[2:], depth + 1)
                parts += [file[start : field.start], _header(field.number, len(lean)), lean]
                start = field.end
        return b"".join([*parts, file[start:end]])

    def tensor(whole: Field) -> bytes:
        found = [field for field in _fields(file, whole.contents, whole.end) if field.number in _PLAIN_DATA]
        if len(found) == 1 and (length := found[0].end - found[0].contents) > LARGE:
            rest = b"".join([file[whole.contents : found[0].start], file[found[0].end : whole.end]])
            proto = onnx.TensorProto.FromString(rest)
            if proto.data_location != proto.EXTERNAL:
                refer(proto, location, found[0].contents, length)
                return proto.SerializeToString()
        return bytes(file[whole.contents : whole.end])

    return message("model", 0, len(file), 0)


def refer(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = tensor.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def spliced(message: bytes, number: int, contents: Sequence[Sequence[Piece]]) -> list[Piece]:
    """The message with one more field for each of `contents`, where protobuf itself would put them."""
    view = memoryview(message)
    at = next((field.start for field in _fields(view, 0, len(view)) if field.number > number), len(view))
    pieces: list[Piece] = [view[:at]]
    for each in contents:
        pieces += [_header(number, length_of(each)), *each]
    return [*pieces, view[at:]]


def length_of(pieces: Sequence[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _fields(data: memoryview, position: int, end: int) -> Iterator[Field]:
    while position < end:
        start = position
        tag, position = _varint(data, position, end)
        length = 0
        if tag & 7 == _DELIMITED:
            length, position = _varint(data, position, end)
        elif tag & 7 == _VARINT:
            _, position = _varint(data, position, end)
        elif tag & 7 in (_FIXED32, _FIXED64):
            position += 4 if tag & 7 == _FIXED32 else 8
        else:
            tag = 0
        if tag >> 3 == 0:
            raise ValueError(f"byte {start:,} starts no field")
        if position + length > end:
            raise ValueError(f"{position + length - end:,} bytes are missing at its end")
        yield Field(tag >> 3, start, position, position + length)
        position += length


def _varint(data: memoryview, position: int, end: int) -> tuple[int, int]:
    number = shift = 0
    while position < end and shift < 70:
        byte = data[position]
        number, shift, position = number | (byte & 127) << shift, shift + 7, position + 1
        if byte < 128:
            return number, position
    raise ValueError(f"the number at byte {position:,} has no end")


def _header(number: int, length: int) -> bytes:
    encoded = bytearray()
    for rest in (number << 3 | _DELIMITED, length):
        while rest > 127:
            encoded.append(rest & 127 | 128)
            rest >>= 7
        encoded.append(rest)
    return bytes(encoded)
