"""From what a program passes to ONNX Runtime to plain arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .store import Arrays

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}


class Pointer(NamedTuple):
    """An input that was bound by its address."""

    device_type: str
    shape: Sequence[int]
    address: int


def arrays_of(feed: Mapping[str, Any], types: Mapping[str, str]) -> Arrays:
    """A feed as an .npz holds it. `types` has the inputs' types as the runtime spells them.

    The arrays may share their memory with the feed. Raises TypeError for what an .npz cannot hold.
    """
    arrays: Arrays = {}
    for name in sorted(feed):
        if (data := feed[name]) is None:
            continue
        *wrappers, element = types[name].rstrip(")").split("(")
        if "map" in wrappers or "sparse_tensor" in wrappers or ("seq" in wrappers and not _is_filled(data)):
            raise TypeError(f"its input {name!r} is a {types[name]} that an .npz cannot hold")
        dtype = np.dtype(_NUMPY_NAMES.get(element, element))
        if "seq" in wrappers:
            arrays.update({f"{name}[{index}]": _array(item, dtype) for index, item in enumerate(data)})
        else:
            arrays[name] = _array(data, dtype)
    return arrays


def _is_filled(data: Any) -> bool:
    return isinstance(data, list) and bool(data)


def _array(data: Any, dtype: np.dtype[Any]) -> Any:
    if not isinstance(data, Pointer):
        return np.asarray(data.numpy() if hasattr(data, "is_tensor") else data, dtype)
    if data.device_type != "cpu":
        raise TypeError(f"an input is bound by its address on {data.device_type}; bind it as an OrtValue")
    size = math.prod(data.shape) * dtype.itemsize
    memory: Any = (ctypes.c_char * size).from_address(data.address) if size else b""
    return np.frombuffer(memory, dtype).reshape(data.shape)
