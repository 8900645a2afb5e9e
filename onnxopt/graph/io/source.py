"""A model as the user gave it, and the files that hold its weights."""

from __future__ import annotations

import functools
import mmap
import os
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import onnx

from onnxopt.errors import BadInput
from onnxopt.graph.io.formats import as_text, parse
from onnxopt.graph.io.mapped import map_file
from onnxopt.graph.io.validity import bytes_needed, require_sound, require_whole
from onnxopt.graph.io.wire import LARGE, refer
from onnxopt.graph.protos import tensors

# The location of the weights in the model's own file. No file has this name.
_ITSELF = "\0"


@dataclass(frozen=True)
class Contents:
    proto: onnx.ModelProto
    folder: Path
    # By their locations in `proto`.
    mappings: dict[str, mmap.mmap]
    # Its own, and those of its external data, with every link followed.
    files: frozenset[Path]
    has_external_data: bool
    stored_bytes: int


@dataclass(frozen=True)
class Source:
    """A model as the user gave it, in a file or in memory.

    It is parsed and checked once, can be read any number of times, and is never changed.
    """

    given: Path | onnx.ModelProto

    @property
    def label(self) -> str:
        return str(self.given) if isinstance(self.given, Path) else "the model"

    @property
    def folder(self) -> Path:
        """Where the external data of `read()` is."""
        return self.contents.folder

    def read(self) -> onnx.ModelProto:
        """A copy of the model. Each large weight that lies in a file, even its own, is external data."""
        return _copy(self.contents.proto)

    @functools.cached_property
    def contents(self) -> Contents:
        own = self.given if isinstance(self.given, Path) else None
        proto = parse(self.given, _ITSELF) if isinstance(self.given, Path) else self.given
        require_sound(proto, self.label)
        common, rare = tensors(proto)
        for tensor in (*common, *rare):
            require_whole(tensor, self.label)
        if own is None and any(map(_is_external, (*common, *rare))):
            common, rare = tensors(proto := _copy(proto))
        places = [(tensor, *_place(tensor)) for tensor in (*common, *rare) if _is_external(tensor)]
        locations = dict.fromkeys(location for _, location, _ in places)
        paths = {location: self._find(location) for location in locations}
        files = frozenset([*paths.values(), *([own.resolve()] if own else [])])
        folder = Path(os.path.commonpath([path.parent for path in files])) if files else Path.cwd()
        names = {path: as_text(os.fsencode(path.relative_to(folder).as_posix())) for path in files}
        sizes = {path: path.stat().st_size for path in files}
        mappings = {names[path]: map_file(path) for path in dict.fromkeys(paths.values()) if sizes[path]}
        stored_bytes = sum(sizes.values()) + (0 if own else _size_in_memory(proto, common))
        for tensor, location, offset in places:
            path, length = paths[location], bytes_needed(tensor)
            if sizes[path] < offset + length:
                raise BadInput(
                    f"{path} ends before the weight {tensor.name!r} does. Copy or download it again."
                )
            refer(tensor, names[path], offset, length)
        small = (tensor for tensor, _, _ in places if bytes_needed(tensor) <= LARGE)
        for tensor in filter(_is_external, (*small, *rare)):
            _bring_in(tensor, mappings)
        return Contents(proto, folder, mappings, files, bool(paths.keys() - {_ITSELF}), stored_bytes)

    def _find(self, location: str) -> Path:
        """The file at a location, once it is known to be there and to belong to the model."""
        home = self.given.absolute() if isinstance(self.given, Path) else Path.cwd() / "model"
        if location == _ITSELF and isinstance(self.given, Path):
            return home.resolve()
        parts = PureWindowsPath(location)  # This flavour reads both kinds of slash.
        named = home.parent.joinpath(*parts.parts)
        path = Path(os.path.realpath(named)) if "\0" not in location else named
        # The Hugging Face cache links the model and its data into one folder of blobs.
        is_near = path.is_relative_to(home.parent.resolve()) or path.is_relative_to(home.resolve().parent)
        if parts.anchor or ".." in parts.parts or not is_near:
            raise BadInput(
                f"{self.label} keeps weights at {location!r}, which leads outside the model's folder. "
                "Save the model again with its data file beside it."
            )
        if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
            raise BadInput(
                f"{self.label} keeps its weights in {named}, which is missing. Put that file there."
            )
        return path


def data_files(model: Path) -> set[Path]:
    """The data files that a file names, whether or not they exist. One that is no model names none."""
    try:
        common, rare = tensors(parse(model, _ITSELF))
    except BadInput:
        return set()
    entries = (entry for tensor in (*common, *rare) if _is_external(tensor) for entry in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location" and "\0" not in str(entry.value)}
    return {model.parent.joinpath(*PureWindowsPath(os.fsdecode(each)).parts) for each in locations}


def _copy(proto: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return copy


def _is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == tensor.EXTERNAL


def _place(tensor: onnx.TensorProto) -> tuple[str, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset, length, needed = entries.get("offset", "0"), entries.get("length", "0"), bytes_needed(tensor)
    if not (entries.get("location") and offset.isdecimal() and length in ("0", str(needed))):
        raise BadInput(
            f"The weight {tensor.name!r} takes {needed:,} bytes, but its data is given as {length} bytes at "
            f"offset {offset} of a file. Export the model again."
        )
    return entries["location"], int(offset)


def _bring_in(tensor: onnx.TensorProto, mappings: dict[str, mmap.mmap]) -> None:
    (location, offset), length = _place(tensor), bytes_needed(tensor)
    tensor.raw_data = mappings[location][offset : offset + length] if length else b""
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _size_in_memory(proto: onnx.ModelProto, held: list[onnx.TensorProto]) -> int:
    """The bytes that the model takes without its external data.

    Protobuf cannot measure a message of over 2 GiB, which is then as good as all weights.
    """
    weights = sum(bytes_needed(tensor) for tensor in held if not _is_external(tensor))
    return proto.ByteSize() if weights < 2**30 else weights
