"""A summary of the weights of dense layers, small enough to try many roundings on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxopt.graph.values import Array
from onnxopt.search.int8.unit import SOME, slices, some

# One output channel with an outsize weight can hold most of a layer's error, so such ones are always picked.
_LOUDEST = SOME // 8


@dataclass(frozen=True)
class WeightSummary:
    """Matrices of [output, input] that are applied to the same input."""

    # The weights of some output channels, and the share of all the channels that each stands for.
    rows: Array
    shares: Array
    # For each input channel, the largest weight that it meets, and the mean square of them all.
    peaks: Array
    squares: Array
    # For each matrix, the squared norm of each output channel, as a multiple of the mean over all matrices.
    gains: Sequence[Array]

    @classmethod
    def of(cls, matrices: Sequence[Array], reach: Array) -> WeightSummary:
        """`reach` is the largest magnitude of each input channel."""
        peaks, squares, loudness, norms = np.zeros_like(reach), np.zeros_like(reach), [], []
        for part in (matrix[outputs] for matrix in matrices for outputs in slices(matrix)):
            sizes = np.abs(part)
            peaks = np.maximum(peaks, sizes.max(0))
            squares += np.einsum("oi,oi->i", sizes, sizes)
            norms.append(np.einsum("oi,oi->o", sizes, sizes))
            loudness.append(np.multiply(sizes, reach, out=sizes).max(1))
        picks, shares = _stratified(np.concatenate(loudness))
        starts = np.cumsum([0, *map(len, matrices)])
        owners = np.searchsorted(starts, picks, "right") - 1
        rows = np.stack(
            [matrices[owner][at - starts[owner]] for owner, at in zip(owners, picks, strict=True)]
        )
        gains = np.concatenate(norms)
        gains /= gains.mean() or 1
        return cls(rows, shares, peaks, squares / starts[-1], np.split(gains, starts[1:-1]))


def _stratified(loudness: Array) -> tuple[Array, Array]:
    """The loudest channels and an even pick of the others, with the share of all that each stands for."""
    loudest, others = np.split(np.argsort(-loudness), [_LOUDEST])
    picked = some(others) if len(others) else others
    counts = np.concatenate([np.ones(len(loudest)), np.full(len(picked), len(others) / max(len(picked), 1))])
    return np.concatenate([loudest, picked]), (counts / len(loudness)).astype(np.float32)
