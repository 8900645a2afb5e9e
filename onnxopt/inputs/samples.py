"""Reading the user's samples."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tokenize import TokenError
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir import Value

from onnxopt.errors import BadInput, unknown_name
from onnxopt.graph.model import Model
from onnxopt.graph.values import Array, dims, name_of, numpy_dtype
from onnxopt.inputs.recorded import runs_by_sample
from onnxopt.options import StrPath
from onnxopt.runtime.process import Feed
from onnxopt.text import some

HOW_TO_SAVE = "Save one with numpy.savez('sample.npz', **{input_name: array})."
_PROTOS: dict[type, tuple[Any, Callable[[Any], Any]]] = {
    ir.TensorType: (onnx.TensorProto, onnx.numpy_helper.to_array),
    ir.SequenceType: (onnx.SequenceProto, onnx.numpy_helper.to_list),
    ir.OptionalType: (onnx.OptionalProto, onnx.numpy_helper.to_optional),
}


@dataclass(frozen=True)
class Sample:
    feed: Feed
    # The fraction of all runs that it stands for.
    share: float
    # The names of its arrays that the model has no input for.
    ignored: Sequence[str] = ()


def read_samples(
    model: Model, given: Sequence[StrPath | Mapping[str, Any]], adapt: Callable[[Feed], Feed] = dict
) -> dict[str, Sample]:
    """Each sample as the model takes it, under a label for messages."""
    feeds: dict[str, Feed] = {}
    ignored: dict[str, list[str]] = {}
    runs: dict[str, float] = {}
    for index, item in enumerate(given):
        found: list[tuple[str, Mapping[str, Any]]]
        if isinstance(item, Mapping):
            found = [(f"sample {index + 1}", item)]
        elif not isinstance(item, str | os.PathLike):
            raise BadInput(
                f"A sample is a path, or a dict of arrays by input name, not {type(item).__name__}."
            )
        else:
            try:
                found = [(str(place), _read(model, place)) for place in _places(Path(item))]
                runs |= {str(file): count for file, count in runs_by_sample(Path(item)).items()}
            except OSError as error:
                raise BadInput(
                    f"Cannot read the sample {error.filename or item}: {error.strerror}."
                ) from None
        for label, arrays in found:
            adapted = adapt(_with_sequences(model, label, arrays))
            feeds[label] = _fitted(model, label, adapted)
            ignored[label] = [name for name in adapted if name not in feeds[label]]
    # A sample that was not recorded counts as an average one.
    weights = {label: runs.get(label) or fmean(runs.values() or [1]) for label in feeds}
    total = sum(weights.values())
    return {label: Sample(feed, weights[label] / total, ignored[label]) for label, feed in feeds.items()}


def notes_on(samples: Mapping[str, Sample]) -> list[str]:
    """A note that names the arrays which were left out, if there are any."""
    names = list(dict.fromkeys(str(name) for sample in samples.values() for name in sample.ignored))
    return [f"Left out of the samples, as the model has no such input: {some(names)}."] if names else []


def _places(path: Path) -> list[Path]:
    """The files and the test_data_set_N folders that hold one sample each."""
    if not path.is_dir() or _tensor_files(path):
        return [path]
    inside = sorted(each for each in path.iterdir() if not each.name.startswith("."))
    found = [each for each in inside if each.suffix.lower() in (".npz", ".npy") or _tensor_files(each)]
    if not found:
        raise BadInput(f"The folder {path} holds no .npz, .npy or test_data_set_N sample. {HOW_TO_SAVE}")
    return found


def _tensor_files(folder: Path) -> dict[int, Path]:
    numbered = ((file.stem.removeprefix("input_"), file) for file in folder.glob("input_*.pb"))
    return dict(sorted((int(index), file) for index, file in numbered if index.isdecimal()))


def _read(model: Model, place: Path) -> Mapping[str, Any]:
    if place.is_dir():
        return dict(_read_proto(model, index, file) for index, file in _tensor_files(place).items())
    try:
        with place.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, Mapping):
                return dict(loaded)
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error, TokenError):
        raise BadInput(
            f"{place} is no .npz or .npy of plain arrays (pickles are never loaded). {HOW_TO_SAVE}"
        ) from None
    if len(names := [name_of(value) for value in model.required_inputs]) != 1:
        raise BadInput(f"{place} holds one array, and the model has {len(names)} inputs. {HOW_TO_SAVE}")
    return {names[0]: loaded}


def _read_proto(model: Model, index: int, file: Path) -> tuple[str, Any]:
    """An input as ONNX's own tests store it. Its name counts if the model knows it, and else its number."""
    inputs = model.required_inputs + model.overridable
    if index >= len(inputs):
        raise BadInput(f"{file} is one input too many: the model has {len(inputs)}.")
    empty, convert = _PROTOS.get(type(inputs[index].type), _PROTOS[ir.TensorType])
    try:
        proto = empty.FromString(file.read_bytes())
        if isinstance(proto, onnx.TensorProto) and proto.data_location == proto.EXTERNAL:
            raise ValueError("its data is in another file")
        is_known = any(value.name == proto.name for value in inputs)
        return proto.name if is_known else name_of(inputs[index]), convert(proto)
    except (DecodeError, KeyError, TypeError, ValueError) as error:
        raise BadInput(
            f"{file} is no whole {empty.__name__}: {str(error).rstrip('.')}. {HOW_TO_SAVE}"
        ) from None


def _with_sequences(model: Model, label: str, arrays: Mapping[str, Any]) -> Feed:
    """The arrays, with `s[0]`, `s[1]` and so on joined into a list, where `s` is a sequence input."""
    feed = dict(arrays)
    for name in (name_of(value) for value in model.graph.inputs if _is_sequence(value)):
        keys = {key for key in feed if re.fullmatch(rf"{re.escape(name)}\[\d+\]", str(key))}
        ordered = [f"{name}[{index}]" for index in range(len(keys))]
        if keys != set(ordered):
            raise BadInput(f"In {label}, the items of {name!r} are not numbered from 0 without a gap.")
        if keys:
            feed[name] = [feed.pop(key) for key in ordered]
    return feed


def _is_sequence(value: Value) -> bool:
    held = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    return isinstance(held, ir.SequenceType)


def _fitted(model: Model, label: str, arrays: Mapping[str, Any]) -> Feed:
    inputs = {name_of(value): value for value in model.graph.inputs}
    extra = [name for name in arrays if name not in inputs]
    for value in model.required_inputs:
        if value.name not in arrays and not isinstance(value.type, ir.OptionalType):
            if extra:  # It may be misspelled.
                raise BadInput(f"In {label}: {unknown_name('input', extra[0], inputs)}")
            raise BadInput(f"{label} has no array for the input {value.name!r}. {HOW_TO_SAVE}")
    return {name: _converted(inputs[name], label, data) for name, data in arrays.items() if name in inputs}


def _converted(value: Value, label: str, data: Any) -> Any:
    """A tensor, or each one of a sequence, in the input's type. A map stays as it is."""
    if value.dtype is None or (data is None and isinstance(value.type, ir.OptionalType)):
        return data
    if _is_sequence(value):
        if not isinstance(data, list | tuple):
            name = value.name
            raise BadInput(
                f"In {label}, {name!r} is a sequence. Give a list, or {name}[0], {name}[1] and so on."
            )
        return [_tensor(value, label, item) for item in data]
    check_shape(value, np.shape(data), label)
    return _tensor(value, label, data)


def _tensor(value: Value, label: str, data: Any) -> Array:
    array, wanted = np.asarray(data), numpy_dtype(value)
    # An .npz keeps the bits of a type that numpy lacks, such as bfloat16, but not its name.
    if wanted.kind == "V" and array.dtype == f"V{wanted.itemsize}":
        return array.view(wanted)
    if array.dtype == wanted and wanted.kind != "O":
        return array
    if value.dtype == ir.DataType.STRING and array.dtype.kind in "OSU":
        texts = [
            item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat
        ]
        return np.array(texts, object).reshape(array.shape)
    if array.dtype.kind in "biuf" and wanted.kind != "O":
        with np.errstate(all="ignore"):
            converted = array.astype(wanted)
        # Rounding a float64 is what the user's own code does. Any other change of value is a mistake.
        is_float = array.dtype.kind == "f" and value.dtype is not None and value.dtype.is_floating_point()
        is_rounded = is_float and (np.isinf(converted) == np.isinf(array)).all()
        if is_rounded or np.array_equal(converted, array):
            return converted
    name = "string" if wanted.kind == "O" else wanted
    raise BadInput(
        f"In {label}, {value.name!r} is {array.dtype}, with values that {name} cannot hold. Convert it."
    )


def fits(value: Value, shape: Sequence[int]) -> bool:
    """Whether an input's declared dims allow this shape."""
    if (proven := dims(value)) is None:
        return True
    pairs = zip(proven, shape, strict=False)
    return len(shape) == len(proven) and all(dim == size for dim, size in pairs if isinstance(dim, int))


def check_shape(value: Value, shape: Sequence[int], label: str) -> None:
    """Raise BadInput if the shape does not fit the input."""
    if not fits(value, shape):
        declared = ", ".join(str(dim) if isinstance(dim, int) else "any" for dim in dims(value) or ())
        raise BadInput(
            f"In {label}, {value.name!r} has the shape {list(shape)}, but the model takes [{declared}]."
        )
