"""Reading a model's file, and saying what is wrong with it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir

from onnxopt.errors import BadInput
from onnxopt.graph.protos import tensors

_IMPOSTORS = (
    (0, b"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull` to fetch the model"),
    (0, b"<", "an HTML or XML page. Download the raw file instead"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint. Export it to ONNX first"),
    (0, b"\x80", "a pickle, such as a PyTorch checkpoint. Export it with torch.onnx.export first"),
    (4, b"TFL3", "a TFLite model. Convert it with tf2onnx first"),
    (4, b"ORTM", "in ONNX Runtime's .ort format. Give the .onnx file that it was made from"),
)


def file_format(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"


@dataclass(frozen=True)
class Source:
    """A model as the user gave it. It can be read any number of times, and is never changed."""

    given: Path | onnx.ModelProto

    @property
    def label(self) -> str:
        return str(self.given) if isinstance(self.given, Path) else "the model"

    @property
    def folder(self) -> Path:
        """Where its external data is."""
        return self.given.absolute().parent if isinstance(self.given, Path) else Path.cwd()

    def read(self) -> onnx.ModelProto:
        """A copy of the model, without its external data."""
        if isinstance(self.given, Path):
            proto = _parse(self.given)
        else:
            proto = onnx.ModelProto()
            proto.CopyFrom(self.given)
        if not (proto.graph.output and proto.opset_import):
            raise BadInput(f"{self.label} has no outputs or no opset: it is cut short, or no ONNX model.")
        return proto

    def data_file(self, tensor: onnx.TensorProto) -> Path:
        """The file that holds an external tensor, once it is known to be there, whole and nearby."""
        info = onnx.external_data_helper.ExternalDataInfo(tensor)
        location = PureWindowsPath(info.location)  # This flavour reads both kinds of slash.
        if location.anchor or ".." in location.parts:
            raise BadInput(
                f"The weight {tensor.name!r} is stored at {info.location!r}, outside the model's folder. "
                "Save the model again with its data file beside it."
            )
        path = self.folder.joinpath(*location.parts)
        if not path.is_file():
            raise BadInput(
                f"{self.label} keeps its weights in {path}, which is missing. Put that file there."
            )
        needed = math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)
        if path.stat().st_size < (info.offset or 0) + max(needed, info.length or 0):
            raise BadInput(f"{path} ends before the weight {tensor.name!r} does. Copy or download it again.")
        return path

    def data_files(self, proto: onnx.ModelProto) -> set[Path]:
        return {self.data_file(t) for t in tensors(proto) if t.data_location == t.EXTERNAL}


def _parse(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if not head:
        raise BadInput(f"{path} is empty. Export or download the model again.")
    if file_format(path) == "protobuf":
        for offset, magic, what in _IMPOSTORS:
            if head.startswith(magic, offset):
                raise BadInput(f"{path} is no ONNX model: it is {what}.")
    try:
        return onnx.load_model(path, file_format(path), load_external_data=False)
    except Exception as error:  # Each format's parser has errors of its own.
        raise BadInput(f"{path} is cut short, damaged or no ONNX model: {error}") from None
