"""How far apart two tensors are, and how far they may be."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from onnxopt.graph.values import Array

# The largest error allowed, as a share of the output's scale, by the size of a float in bytes.
_ALLOWED = {2: 1e-2, 4: 1e-4, 8: 1e-9}
# bfloat16 is compared as float32, and may be off by a few of its own steps of 2⁻⁸.
_BFLOAT16_SLACK = 200
# From here up, and at the end of their type's range, numbers are masks or markers.
SENTINEL = 1e9
# Milder masks, such as BERT's -10000, are told from data by how far they stand from all other values.
_MILDEST_MASK, _MASK_GAP = -5e3, 100
# Among fewer labels than this, the share of wrong ones is no rate.
_FEWEST_LABELS_IN_A_ROW = 100


@dataclass(frozen=True)
class Difference:
    # Relative to the scale of the output, or of its worst part or row.
    error: float = 0.0
    # Why the two do not count as equal.
    problem: str | None = None
    # Whether no rounding error and no noise could cause it.
    is_certain: bool = False


def worst(differences: Iterable[Difference]) -> Difference:
    return max(
        differences, key=lambda d: (d.is_certain, d.problem is not None, d.error), default=Difference()
    )


@dataclass(frozen=True)
class Scale:
    """What is known about a tensor beyond the data at hand. Against silence, any error would be huge."""

    # The root mean square of its usual row.
    usual: float = 0.0
    # Whether it lies between -1 and 1 by its nature, even where these inputs make it tiny.
    is_bounded: bool = False
    batch_axis: int | None = None


_UNKNOWN = Scale()


@dataclass(frozen=True)
class Tolerance:
    """Rounding error only. Shapes, integers, strings and the places of NaN and infinity match exactly."""

    # Whether it allows more than rounding, and whether its limits are relative to a tensor's scale.
    is_lossy: ClassVar[bool] = False
    is_relative: ClassVar[bool] = True
    # How many times the usual rounding error is allowed.
    slack: float = field(default=1.0, kw_only=True)

    def compare(self, want: Any, got: Any, scale: Scale = _UNKNOWN) -> Difference:
        """The difference between two tensors, or between sequences, maps or optionals of them."""
        if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
            want, got = (np.array([side[key] for key in want]) for side in (want, got))
            want, got = (side.astype(np.float32) if side.dtype.kind == "f" else side for side in (want, got))
        if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
            return worst(self.compare(a, b, scale) for a, b in zip(want, got, strict=True))
        if want is None and got is None:
            return Difference()
        if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
            return Difference(math.inf, "has another structure")
        if (want.dtype, want.shape) != (got.dtype, got.shape):
            change = f"was {want.dtype}{list(want.shape)} and is {got.dtype}{list(got.shape)}"
            return Difference(math.inf, change, (want.dtype, want.ndim) != (got.dtype, got.ndim))
        if want.dtype.name == "bfloat16":
            widened = replace(self, slack=self.slack * _BFLOAT16_SLACK)
            return widened.compare(want.astype(np.float32), got.astype(np.float32), scale)
        if want.dtype.kind != "f":
            return self.compare_labels(want, got, scale)
        if not (finite := np.isfinite(want)).all() or not np.isfinite(got).all():
            is_alike = np.array_equal(finite, np.isfinite(got))
            if not (is_alike and np.array_equal(want[~finite], got[~finite], equal_nan=True)):
                return Difference(math.inf, "has NaN or infinity in other places")
            want, got = np.where(finite, want, 0), np.where(finite, got, 0)
        return self.compare_finite(want, got, scale)

    def compare_labels(self, want: Array, got: Array, scale: Scale) -> Difference:
        wrong = np.count_nonzero(want != got)
        return Difference(math.inf, f"differs in {wrong} of {want.size} values") if wrong else Difference()

    def compare_finite(self, want: Array, got: Array, scale: Scale) -> Difference:
        wide = np.promote_types(want.dtype, np.float32)
        size = np.abs(want, dtype=wide)
        peak = float(size.max(initial=0, where=~masked(want)))
        least = max(peak, scale.usual, float(scale.is_bounded), float(np.finfo(want.dtype).tiny))
        with np.errstate(over="ignore"):
            errors = np.abs(np.subtract(got, want, dtype=wide)) / np.maximum(size, least)
        error, allowed = float(errors.max(initial=0)), self.slack * _ALLOWED[want.dtype.itemsize]
        return Difference(error, f"is off by {error:.1e} of its scale" if error > allowed else None)


@dataclass(frozen=True)
class Budget(Tolerance):
    """For narrowed numbers: each row may be off by a relative L2 error, or in a share of its labels."""

    is_lossy = True
    max_error: float

    def compare_labels(self, want: Array, got: Array, scale: Scale) -> Difference:
        wrong = rows_of(np.asarray(want != got), scale.batch_axis)
        if wrong.shape[1] < _FEWEST_LABELS_IN_A_ROW:
            wrong = wrong.reshape(1, -1)
        share = float(wrong.mean(axis=1).max()) if wrong.size else 0.0
        return self._judged(share, f"differs in {share:.3g} of its values")

    def compare_finite(self, want: Array, got: Array, scale: Scale) -> Difference:
        error = 0.0
        if (masks := masked(want)).any():
            error = relative_l2(want[masks], got[masks])
            want, got = np.where(masks, 0, want), np.where(masks, 0, got)
        gaps, sizes = (
            np.linalg.norm(rows_of(each, scale.batch_axis), axis=1)
            for each in (np.subtract(got, want, dtype=np.float64), want.astype(np.float64))
        )
        usual = scale.usual * math.sqrt(want.size / max(len(sizes), 1))
        least = max(usual, float(scale.is_bounded), 1e-30)
        error = float((gaps / np.maximum(sizes, least)).max(initial=error))
        return self._judged(error, f"is off by {error:.3g} (relative L2)")

    def _judged(self, error: float, text: str) -> Difference:
        over = f"{text}, over the budget of {self.max_error:g}"
        return Difference(error, None if error <= self.max_error else over)


def masked(data: Array) -> Array:
    """Which floats are masks or markers. Each is judged against itself, and sets no scale for the rest."""
    size = np.abs(data, dtype=np.promote_types(data.dtype, np.float32))
    certain = np.asarray(size >= min(SENTINEL, float(np.finfo(data.dtype).max)))
    likely = np.asarray(certain | (data <= _MILDEST_MASK))
    if likely.any() and size.min(initial=np.inf, where=likely) / _MASK_GAP >= size.max(
        initial=0, where=~likely
    ):
        return likely if not likely.all() else certain
    return certain


def rows_of(data: Array, batch_axis: int | None) -> Array:
    """The tensor as a matrix with a row for each item of its batch, or with one row."""
    if batch_axis is None or batch_axis >= np.ndim(data) or not np.size(data):
        return np.reshape(data, (1, -1))
    return np.moveaxis(data, batch_axis, 0).reshape(data.shape[batch_axis], -1)


def relative_l2(want: Array, got: Array) -> float:
    error = float(np.linalg.norm(np.subtract(got, want, dtype=np.float64).ravel()))
    return error and error / max(float(np.linalg.norm(want.astype(np.float64).ravel())), 1e-30)
