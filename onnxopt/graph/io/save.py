"""From a Model to a proto or a file. Weights are streamed, and never gathered in memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from onnx_ir import Value

from onnxopt.errors import BadInput
from onnxopt.graph.io.formats import file_format, printed
from onnxopt.graph.io.mapped import MappedTensor
from onnxopt.graph.io.publish import Destination
from onnxopt.graph.io.serialize import serialize
from onnxopt.graph.io.source import Source
from onnxopt.graph.io.wire import GRAPH, INITIALIZER, LARGE, RAW_DATA, Piece, length_of, refer, spliced
from onnxopt.graph.model import Model
from onnxopt.graph.protos import graphs
from onnxopt.graph.values import SMALL, name_of, stored_bytes

# Protobuf stops at 2 GiB, and the graph itself needs some room.
INLINE_LIMIT = 2**31 - 2**27
# A runtime can map a weight that starts on a page, and use vector loads on one that starts on a cache line.
_PAGE, _CACHE_LINE = 4096, 64


def write(model: Model, path: Path) -> Path:
    """Write the model into a folder that holds nothing of value."""
    data = path.with_name(f"{path.name}.data")
    try:
        if not (apart := _kept_apart(model)):
            return _write(path, _whole(model, path))
        return _write(path, _ModelWithDataFile(model, apart, data).pieces(path, data.name))
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Set TMPDIR to a folder with room.") from None


def save(model: Model, path: Path, source: Source) -> int:
    """Write the model so that it appears whole or not at all, and return its size in bytes.

    The files of `source` are left alone, unless `path` is the very path that it was read from.
    """
    apart = _kept_apart(model)
    try:
        destination = Destination.of(path, source, has_data=bool(apart))
        with tempfile.TemporaryDirectory(prefix=".onnxopt-", dir=destination.model.parent) as staging:
            folder = Path(staging)
            if not apart:
                return destination.publish(_write(folder / "model", _whole(model, path)))
            split = _ModelWithDataFile(model, apart, folder / "weights")
            return destination.publish_pair(
                folder / "weights", lambda location: _write(folder / location, split.pieces(path, location))
            )
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Make room, or give another path.") from None


def total_bytes(model: Model) -> int:
    """The size that the model has in one piece."""
    return length_of(_pieces(model, _movable(model.graph.initializers.values())))


def _movable(values: Iterable[Value]) -> list[Value]:
    """The constants that may go to a data file.

    Shape inference reads small constants and lists of sizes, and only from the model's own file.
    """
    return [
        value
        for value in values
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes > (LARGE if tensor.dtype == ir.DataType.INT64 and len(tensor.shape) == 1 else SMALL)
    ]


def _kept_apart(model: Model) -> list[Value]:
    """The weights for the data file."""
    weights = [value for graph in model.graphs() for value in graph.initializers.values()]
    total = sum(map(stored_bytes, weights))
    if total >= INLINE_LIMIT and model.external_data is False:
        raise BadInput(
            f"The weights take {total:,} bytes, and one ONNX file holds 2 GiB. Leave out --no-external-data."
        )
    return _movable(weights) if model.external_data or total >= INLINE_LIMIT else []


def _whole(model: Model, path: Path) -> list[Piece]:
    if file_format(path) != "protobuf":
        return [printed(serialize(model), path)]
    return _pieces(model, _movable(model.graph.initializers.values()))


def _pieces(model: Model, streamed: Sequence[Value]) -> list[Piece]:
    """The bytes that protobuf would make of the whole model."""
    tensors = {name_of(v): v.const_value for v in streamed if v.const_value and not _is_listed(v.const_value)}
    proto = serialize(model, [value for value in streamed if value.name in tensors])
    initializers: list[list[Piece]] = []
    for tensor in proto.graph.initializer:
        data: list[list[Piece]] = [[tensors[tensor.name]]] if tensor.name in tensors else []
        if data:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        initializers.append(spliced(tensor.SerializeToString(), RAW_DATA, data))
    proto.graph.ClearField("initializer")
    graph = spliced(proto.graph.SerializeToString(), INITIALIZER, initializers)
    proto.ClearField("graph")
    return spliced(proto.SerializeToString(), GRAPH, [graph])


def _is_listed(tensor: ir.TensorProtocol) -> bool:
    """Whether it came as a list of numbers, which may be shorter than its raw data."""
    return isinstance(tensor.raw, onnx.TensorProto) and not tensor.raw.HasField("raw_data")


class _ModelWithDataFile:
    """A model whose data file is written, but may yet change its name."""

    def __init__(self, model: Model, apart: Sequence[Value], data: Path) -> None:
        self._proto = serialize(model, apart)
        self._places: dict[str, tuple[int, int]] = {}
        with data.open("wb") as file:
            for value in apart:
                assert value.const_value is not None
                length = value.const_value.nbytes
                file.write(bytes(-file.tell() % (_PAGE if length > 4 * LARGE else _CACHE_LINE)))
                self._places[name_of(value)] = (file.tell(), length)
                _emit(file, value.const_value)

    def pieces(self, path: Path, location: str) -> list[Piece]:
        for graph in graphs(self._proto.graph):
            for tensor in graph.initializer:
                if tensor.data_location == tensor.EXTERNAL:
                    refer(tensor, location, *self._places[tensor.name])
        is_binary = file_format(path) == "protobuf"
        return [self._proto.SerializeToString() if is_binary else printed(self._proto, path)]


def _write(path: Path, pieces: Iterable[Piece]) -> Path:
    with path.open("wb") as file:
        for piece in pieces:
            _emit(file, piece)
    return path


def _emit(file: BinaryIO, piece: Piece) -> None:
    if isinstance(piece, MappedTensor):
        piece.tofile(file)
    else:  # numpy's own `tofile` does not say why a write failed.
        file.write(piece if isinstance(piece, bytes | memoryview) else piece.tobytes())
