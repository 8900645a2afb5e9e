"""Results that a wrong model would give too, and that therefore prove nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxopt.graph.values import Array

# A Sigmoid, Tanh or Softmax that is this close to its limit no longer tells its inputs apart.
_FLAT = 1e-6


def shows_nothing(data: Any) -> bool:
    """Whether a result is empty, or all NaN and infinity."""
    if isinstance(data, list):
        return all(map(shows_nothing, data))
    if isinstance(data, np.ndarray):
        return not (np.isfinite(data).any() if data.dtype.kind == "f" else data.size)
    return data is None


def is_constant(results: Sequence[Any]) -> bool:
    """Whether an output was the same for each of several inputs, apart from its size."""
    if len(results) < 2:
        return False
    first, *others = [_without_repeats(data) for data in results if not shows_nothing(data)] or [None]
    if not others:
        return isinstance(first, np.ndarray) and first.size == 1 and not first.any()
    return all(_is_same(first, other) for other in others)


def saturated(data: Array) -> Array:
    """Which results of a saturating op are at one of its limits."""
    size = np.abs(data, dtype=np.float64)
    return np.asarray((size <= _FLAT) | (np.abs(size - 1) <= _FLAT))


def _without_repeats(data: Any) -> Any:
    """A tensor or a sequence, without its repetitions along any axis."""
    if isinstance(data, list):
        items = [_without_repeats(item) for item in data]
        return items[:1] if all(_is_same(items[0], item) for item in items) else items
    for axis in range(data.ndim if isinstance(data, np.ndarray) and data.size else 0):
        first = data.take([0], axis)
        data = first if _is_same(data, np.broadcast_to(first, data.shape)) else data
    return data


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        if a.dtype.kind != "f" or a.shape != b.shape:
            return np.array_equal(a, b)
        # The runtime may add the same numbers in another order for another batch size.
        return np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)
    return type(a) is type(b) and bool(a == b)
