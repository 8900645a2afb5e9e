"""The parts of an output that joins unlike quantities, such as boxes up to 640 and scores up to 1."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from onnxopt.check.compare import masked
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand, perm_of
from onnxopt.graph.ops import PICKING
from onnxopt.graph.values import Array, rank, static_dim

_MOVING = PICKING | {"Cast", "GatherElements", "GatherND"}
_MOST_STEPS = 32
# More pieces than this are the steps of a sequence, and not different quantities.
_MOST_JOINED = 16
# Slices within this factor of the loudest of them make one part.
_BAND = 16
_MOST_BANDS = 8
# A quantity of its own has this much less noise than the whole, or no more than this much more for its size.
_LESS_NOISE, _MORE_RELATIVE_NOISE = 8, 3
_LEAST_RELATIVE_NOISE = 1e-7


@dataclass(frozen=True)
class Part:
    """Some of the slices along one axis of a tensor."""

    axis: int
    # The length of that axis.
    extent: int
    indices: tuple[int, ...]

    def fits(self, data: Array) -> bool:
        return data.ndim > self.axis and data.shape[self.axis] == self.extent

    def of(self, data: Array) -> Array:
        return data.take(self.indices, self.axis)

    def __str__(self) -> str:
        first, last, count = self.indices[0], self.indices[-1], len(self.indices)
        if count == 1:
            return f"at index {first} of axis {self.axis}"
        if last - first + 1 == count:
            return f"at indices {first} to {last} of axis {self.axis}"
        return f"at {count} indices of axis {self.axis}, from {first}"


def joined_parts(output: Value) -> list[Part]:
    """The pieces that a Concat made the output of, where their sizes are static."""

    @functools.cache
    def cuts(value: Value, axis: int, steps: int) -> frozenset[int]:
        node, extent = value.producer(), static_dim(value, axis)
        if node is None or extent is None or not steps:
            return frozenset()
        if kind(node) == "Concat":
            pieces = given_inputs(node)
            if operand(node, "axis") % (rank(value) or 1) != axis:
                return frozenset(cut for piece in pieces for cut in cuts(piece, axis, steps - 1))
            starts = itertools.accumulate((static_dim(piece, axis) or 0 for piece in pieces), initial=0)
            inner = ({0, *cuts(piece, axis, steps - 1)} for piece in pieces)
            return frozenset(start + cut for each, start in zip(inner, starts, strict=False) for cut in each)
        if kind(node) == "Transpose" and perm_of(node):
            return cuts(first_input(node), perm_of(node)[axis], steps - 1)
        if kind(node) not in _MOVING:
            return frozenset()
        # The length tells which axis it was. A wrong guess only divides the output in another way.
        source = first_input(node)
        alike = (each for each in range(rank(source) or 0) if static_dim(source, each) == extent)
        return frozenset(cut for each in alike for cut in cuts(source, each, steps - 1))

    parts = []
    for axis in range(rank(output) or 0):
        extent = static_dim(output, axis) or 0
        edges = sorted({0, extent, *cuts(output, axis, _MOST_STEPS)})
        if 2 <= len(edges) - 1 <= _MOST_JOINED:
            parts += [Part(axis, extent, tuple(range(*piece))) for piece in itertools.pairwise(edges)]
    return parts


def quiet_parts(results: Sequence[Array], batch_axis: int | None) -> list[Part]:
    """Groups of columns or channels that are far quieter than the loudest in every one of these results."""
    sizes = [size for data in results if (size := np.abs(ordinary(data))).any()]
    if len({size.ndim for size in sizes}) != 1:
        return []
    parts = []
    for axis, extent in enumerate(sizes[0].shape):
        if axis == batch_axis or any(size.shape[axis] != extent for size in sizes):
            continue
        others = tuple(each for each in range(sizes[0].ndim) if each != axis)
        loudness = np.max([size.max(axis=others) / size.max() for size in sizes], axis=0)
        top = 1.0
        for _ in range(_MOST_BANDS):
            if not (top := loudness.max(initial=0, where=loudness < top / _BAND)):
                break
            band = np.flatnonzero((loudness <= top) & (loudness >= top / _BAND))
            parts.append(Part(axis, extent, tuple(band.tolist())))
    return parts


def is_own_quantity(part: Part, results: Sequence[Array], reruns: Sequence[Array]) -> bool:
    """Whether the part is small by nature, going by how a rerun with other rounding moves it.

    What is small by chance, or is all that a cancellation left, is as noisy as its large neighbours.
    """
    pairs = [
        (ordinary(a), np.where(ordinary(a) != 0, ordinary(b), 0))
        for a, b in zip(results, reruns, strict=False)
        if part.fits(a) and a.shape == np.shape(b)
    ]
    size, noise = _size_and_noise([(part.of(a), part.of(b)) for a, b in pairs])
    whole_size, whole_noise = _size_and_noise(pairs)
    whole_noise = max(whole_noise, _LEAST_RELATIVE_NOISE * whole_size)
    return (
        noise * _LESS_NOISE <= whole_noise or noise * whole_size <= _MORE_RELATIVE_NOISE * whole_noise * size
    )


def _size_and_noise(pairs: Sequence[tuple[Array, Array]]) -> tuple[float, float]:
    """The root mean square of the values that are not zero, and that of their change."""
    count = max(1, sum(int(np.count_nonzero(a)) for a, _ in pairs))
    size = sum(np.square(a, dtype=np.float64).sum() for a, _ in pairs)
    noise = sum(np.square(b - a, dtype=np.float64).sum() for a, b in pairs)
    return math.sqrt(size / count), math.sqrt(noise / count)


def ordinary(data: Array) -> Array:
    """The floats, with zero in place of masks, NaN and infinity."""
    finite = np.where(np.isfinite(data), data, 0)
    return np.where(masked(finite), 0, finite).astype(np.promote_types(data.dtype, np.float32), copy=False)
