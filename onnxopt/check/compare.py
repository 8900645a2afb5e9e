"""How far apart two results are."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxopt.graph.values import Array

# The largest error allowed, as a share of the output's scale, by the size of a float in bytes.
_ALLOWED = {2: 1e-2, 4: 1e-4, 8: 1e-9}
# From here up, and at the end of their type's range, numbers are masks or markers.
# They must not set the scale for the rest.
SENTINEL = 1e9


@dataclass(frozen=True)
class Difference:
    # The largest error, as a share of the output's scale.
    error: float = 0.0
    # Why the two do not count as equal.
    problem: str | None = None
    # Whether no rounding error and no noise could cause it.
    is_certain: bool = False


def worst(differences: list[Difference]) -> Difference:
    return max(
        differences, key=lambda d: (d.is_certain, d.problem is not None, d.error), default=Difference()
    )


def shows_nothing(data: Any) -> bool:
    """Whether a result is empty, or all NaN and infinity, so that a wrong model would give it too."""
    if isinstance(data, list):
        return all(map(shows_nothing, data))
    if isinstance(data, np.ndarray):
        return not (np.isfinite(data).any() if data.dtype.kind == "f" else data.size)
    return data is None


@dataclass(frozen=True)
class Tolerance:
    """Rounding error only. Shapes, integers, strings and the places of NaN and infinity match exactly."""

    def compare(self, want: Any, got: Any, *, least_scale: float = 0.0) -> Difference:
        """Tensors, or sequences, maps and optionals of them."""
        if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
            want, got = (np.array([side[key] for key in want]) for side in (want, got))
            want, got = (side.astype(np.float32) if side.dtype.kind == "f" else side for side in (want, got))
        if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
            return worst(
                [self.compare(a, b, least_scale=least_scale) for a, b in zip(want, got, strict=True)]
            )
        if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
            return (
                Difference()
                if want is None and got is None
                else Difference(math.inf, "has another structure")
            )
        if (want.dtype, want.shape) != (got.dtype, got.shape):
            change = f"was {want.dtype}{list(want.shape)} and is {got.dtype}{list(got.shape)}"
            return Difference(math.inf, change, (want.dtype, want.ndim) != (got.dtype, got.ndim))
        if want.dtype.kind != "f":
            return self.compare_labels(want, got)
        finite = np.isfinite(want)
        if not (
            np.array_equal(finite, np.isfinite(got)) and np.array_equal(want[~finite], got[~finite], True)
        ):
            return Difference(math.inf, "has NaN or infinity in other places")
        return self.compare_finite(want[finite], got[finite], least_scale)

    def compare_labels(self, want: Array, got: Array) -> Difference:
        wrong = np.count_nonzero(want != got)
        return Difference(math.inf, f"differs in {wrong} of {want.size} values") if wrong else Difference()

    def compare_finite(self, want: Array, got: Array, least_scale: float) -> Difference:
        wide = np.promote_types(want.dtype, np.float32)
        size = np.abs(want, dtype=wide)
        limits = np.finfo(want.dtype)
        is_ordinary = size < min(SENTINEL, float(limits.max))
        scale = max(size.max(initial=0, where=is_ordinary), least_scale, limits.tiny)
        with np.errstate(over="ignore"):
            error = float(
                (np.abs(np.subtract(got, want, dtype=wide)) / np.maximum(size, scale)).max(initial=0)
            )
        allowed = _ALLOWED[want.dtype.itemsize]
        return Difference(error, f"is off by {error:.1e} of its scale" if error > allowed else None)


@dataclass(frozen=True)
class Budget(Tolerance):
    """For narrowed numbers: floats may be off by a relative L2 error."""

    max_error: float

    def compare_finite(self, want: Array, got: Array, least_scale: float) -> Difference:
        error = relative_l2(want, got, least_scale)
        over = f"is off by {error:.3g} (relative L2), over the budget of {self.max_error:g}"
        return Difference(error, None if error <= self.max_error else over)


def relative_l2(want: Array, got: Array, least_norm: float = 0.0) -> float:
    error = float(np.linalg.norm(np.subtract(got, want, dtype=np.float64).ravel()))
    return error and error / max(float(np.linalg.norm(want.astype(np.float64).ravel())), least_norm, 1e-30)
