"""Fast algorithms for a short correlation along one axis, all of the form y = Aᵀ·[(G·w) ⊙ (Bᵀ·x)]."""

from __future__ import annotations

import functools
from dataclasses import astuple, dataclass

import numpy as np

from onnxopt.graph.values import Array

# By their number; infinity is the last. A search over simple fractions found these to magnify rounding least.
_POINTS = {
    4: (0, 1, -1),
    6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
    7: (1 / 3, -1 / 3, 3 / 4, -3 / 4, 2, -2),
    8: (0, 1, -1, 1 / 2, -1 / 2, 2, -2),
    9: (1 / 4, -1 / 4, 3 / 4, -3 / 4, 1, -1, 5 / 2, -5 / 2),
    10: (0, 2 / 5, -2 / 5, 3 / 4, -3 / 4, 4 / 3, -4 / 3, 5 / 2, -5 / 2),
}


@dataclass(frozen=True)
class Bilinear:
    """The float64 matrices that take `span` inputs to `outputs` results by `products` multiplications."""

    data: Array  # Bᵀ
    kernel: Array  # G
    result: Array  # Aᵀ

    @property
    def span(self) -> int:
        return int(self.data.shape[1])

    @property
    def products(self) -> int:
        return int(self.data.shape[0])

    @property
    def outputs(self) -> int:
        return int(self.result.shape[0])

    @property
    def bias_shares(self) -> Array:
        """What to add to each product, as a column, so that every output grows by 1."""
        return np.asarray(np.linalg.pinv(self.result).sum(axis=1, keepdims=True))


def nested(outer: Bilinear, inner: Bilinear) -> Bilinear:
    """The algorithm along two axes at once, on flattened tiles."""
    return Bilinear(*map(np.kron, astuple(outer), astuple(inner)))


@functools.cache
def direct(taps: int) -> Bilinear:
    """The definition: one output, and a product for each tap."""
    return Bilinear(np.eye(taps), np.eye(taps), np.ones((1, taps)))


@functools.cache
def winograd(span: int, taps: int) -> Bilinear:
    """Toom-Cook, transposed: evaluate at `span` points, multiply, and interpolate."""

    def evaluation(coefficients: int) -> Array:
        finite = np.vander(np.array(_POINTS[span], np.float64), coefficients, increasing=True)
        return np.vstack([finite, np.eye(coefficients)[-1]])

    return Bilinear(np.linalg.inv(evaluation(span)).T, evaluation(taps), evaluation(span - taps + 1).T)


@functools.cache
def fourier(span: int, taps: int) -> Bilinear:
    """A real DFT of even length, with three real products for each complex one."""
    data, kernel, result = [], [], []
    for frequency in range(span // 2 + 1):
        angles = 2 * np.pi * frequency * np.arange(span) / span
        cos, sin = np.cos(angles), np.sin(angles)
        if frequency in (0, span // 2):
            data += [cos]
            kernel += [cos]
            result += [cos / span]
        else:
            # With X = a + ib and conj(W) = c + id, the products are c(a + b), a(d − c) and b(c + d).
            data += [cos - sin, cos, -sin]
            kernel += [cos, sin - cos, cos + sin]
            result += [2 * part / span for part in (cos - sin, -sin, -cos)]
    return Bilinear(np.array(data), np.array(kernel)[:, :taps], np.array(result).T[: span - taps + 1])
