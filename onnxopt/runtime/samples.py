"""Reading the user's samples."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from onnxopt.errors import BadInput, unknown_name
from onnxopt.graph.model import Model
from onnxopt.graph.values import dims, is_tensor, name_of, numpy_dtype
from onnxopt.options import StrPath
from onnxopt.runtime.process import Feed

HOW_TO_SAVE = "Save one with numpy.savez('sample.npz', **{input_name: array})."


def read_samples(
    model: Model, given: Sequence[StrPath | Mapping[str, Any]], adapt: Callable[[Feed], Feed] = dict
) -> dict[str, Feed]:
    """Each sample as the model takes it, under a label for messages."""
    samples: dict[str, Feed] = {}
    for index, item in enumerate(given):
        found = [(f"sample {index + 1}", item)] if isinstance(item, Mapping) else _read(Path(item))
        samples.update({label: _fitted(model, label, adapt(dict(arrays))) for label, arrays in found})
    return samples


def _read(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    files = (
        sorted(f for f in path.iterdir() if f.suffix.lower() == ".npz" and f.name[0] != ".")
        if path.is_dir()
        else [path]
    )
    if not files:
        raise BadInput(f"The folder {path} holds no .npz file. {HOW_TO_SAVE}")
    for file in files:
        try:
            archive = np.load(file, allow_pickle=False)
            if not isinstance(archive, Mapping):
                raise ValueError("it holds one array with no name")
            yield str(file), dict(archive)
        except OSError as error:
            raise BadInput(f"Cannot read the sample {file}: {error.strerror}.") from None
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise BadInput(
                f"{file} is no .npz of plain arrays (pickles are never loaded). {HOW_TO_SAVE}"
            ) from None


def _fitted(model: Model, label: str, arrays: Mapping[str, Any]) -> Feed:
    inputs = {name_of(value): value for value in model.graph.inputs}
    for name in arrays:
        if name not in inputs:
            raise BadInput(f"In {label}: {unknown_name('input', name, inputs)}")
    for value in model.required_inputs:
        if value.name not in arrays and not isinstance(value.type, ir.OptionalType):
            raise BadInput(f"{label} has no array for the input {value.name!r}. {HOW_TO_SAVE}")
    return {name: _converted(inputs[name], label, data) for name, data in arrays.items()}


def _converted(value: Value, label: str, data: Any) -> Any:
    if not is_tensor(value):
        return data
    array, wanted = np.asarray(data), numpy_dtype(value)
    check_shape(value, array.shape, label)
    if value.dtype == ir.DataType.STRING and array.dtype.kind in "OSU":
        return array.astype(str).astype(object)
    if array.dtype.kind in "biuf" and wanted.kind != "O":
        with np.errstate(all="ignore"):
            converted = array.astype(wanted)
        # Rounding a float64 is what the user's own code does. Any other change of value is a mistake.
        if array.dtype.kind == wanted.kind == "f" or np.array_equal(converted, array):
            return converted
    raise BadInput(f"In {label}, {value.name!r} is {array.dtype}, with values that {wanted} cannot hold.")


def check_shape(value: Value, shape: Sequence[int], label: str) -> None:
    proven = dims(value)
    if proven is None:
        return
    if len(shape) != len(proven) or any(
        isinstance(d, int) and d != n for d, n in zip(proven, shape, strict=True)
    ):
        declared = ", ".join(str(dim) if isinstance(dim, int) else "any" for dim in proven)
        raise BadInput(
            f"In {label}, {value.name!r} has the shape {list(shape)}, but the model takes [{declared}]."
        )
