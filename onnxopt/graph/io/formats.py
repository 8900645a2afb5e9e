"""Parsing a model's file, and saying what it is if it is no model."""

from __future__ import annotations

import itertools
import re
import stat
import warnings
from pathlib import Path

import onnx
from google.protobuf.message import Message

from onnxopt.errors import BadInput
from onnxopt.graph.io.mapped import map_file
from onnxopt.graph.io.validity import too_deep
from onnxopt.graph.io.wire import without_weights

_IMPOSTORS = (
    (rb"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull` to fetch the model"),
    (rb"(\xef\xbb\xbf)?\s*<[!?A-Za-z]+[\s>-]", "an HTML or XML page. Download the raw file instead"),
    (rb"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint. Export it to ONNX first"),
    (rb"\x80[\x02-\x05]", "a pickle, such as a PyTorch checkpoint. Export it with torch.onnx.export first"),
    (rb"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model. Convert it with tf2onnx first"),
    (rb"GGUF", "a GGUF model. Export the model that it was made from to ONNX"),
    (rb'.{4}\0{4}\{"', "a safetensors file, which holds weights but no graph. Export the model to ONNX"),
    (rb".{4}TFL3", "a TFLite model. Convert it with tf2onnx first"),
    (rb".{4}ORTM", "in ONNX Runtime's .ort format. Give the .onnx file that it was made from"),
)
# The parsers of the text formats recurse at each bracket.
_MOST_BRACKETS = 250


def file_format(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"


def parse(path: Path, location: str) -> onnx.ModelProto:
    """The large tensors of a binary file are not read: they become external data at `location`."""
    _require_file(path)
    data = memoryview(map_file(path))
    for magic, what in _IMPOSTORS:
        if re.match(magic, data[:64], re.DOTALL):
            raise BadInput(f"{path} is no ONNX model: it is {what}.")
    try:
        if file_format(path) == "protobuf":
            return _in_utf8(onnx.ModelProto.FromString(without_weights(data, location)))
        return _parse_text(str(data, "utf-8-sig"), file_format(path))
    except Exception as error:  # Each format's parser has errors of its own.
        if isinstance(error, RecursionError) or re.search("depth|too deep", str(error), re.IGNORECASE):
            raise too_deep(str(path)) from None
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise BadInput(
            f"{path} is cut short, damaged or no ONNX model ({cause}). Export or download it again."
        ) from None


def _require_file(path: Path) -> None:
    try:
        status = path.stat()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Give the path of an ONNX model.") from None
    if not stat.S_ISREG(status.st_mode):
        what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise BadInput(f"Cannot read {path}: it is {what}. Give the path of an ONNX model.")
    if not status.st_size:
        raise BadInput(f"{path} is empty. Export or download the model again.")


def _in_utf8(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model with all its text in UTF-8.

    Protobuf reads text in another encoding, such as a path in a doc string, but will not write it.
    """
    pending: list[Message] = [proto]
    while pending:
        message = pending.pop()
        for field, held in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                pending += [held] if isinstance(held, Message) else held
            elif field.type != field.TYPE_STRING or isinstance(held, str):
                continue
            elif isinstance(held, bytes):
                setattr(message, field.name, as_text(held))
            elif bytes in map(type, held):
                held[:] = [as_text(item) if isinstance(item, bytes) else item for item in held]
    return proto


def as_text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _parse_text(text: str, form: str) -> onnx.ModelProto:
    marks = re.findall(r'"(?:[^"\\]|\\.)*+"|[{}()]', text)
    depths = itertools.accumulate((mark in "{(") - (mark in "})") for mark in marks)
    if max(depths, default=0) > _MOST_BRACKETS:
        raise RecursionError
    with warnings.catch_warnings(action="ignore"):  # onnx calls its own text format experimental.
        return onnx.serialization.registry.get(form).deserialize_proto(text, onnx.ModelProto())


def printed(proto: onnx.ModelProto, path: Path) -> bytes:
    """The model in the text format that the path's suffix names."""
    with warnings.catch_warnings(action="ignore"):
        return bytes(onnx.serialization.registry.get(file_format(path)).serialize_proto(proto))
