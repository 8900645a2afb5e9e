"""Exact changes of basis that make the input of a dense layer easier to round. The weights undo them.

They are SmoothQuant's scaling of the channels, a centring, and a Hadamard rotation as in QuaRot.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.affine import Affine, chain_to
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import input_at, kind
from onnxopt.graph.values import Array, constant, rank
from onnxopt.rewrite import Builder

# A peak in one channel is spread over this many. More would gain little, and cost a larger product.
_MIXED, _LEAST_MIXED = 32, 16
# No channel's mean square is taken to be below this share of the median, as it may be loud elsewhere.
_FLOOR = 0.1
# The belief that the channels are alike counts as much as this many rows.
_PRIOR_ROWS = 6
_TINY = 1e-20
# Marks a value that takes the place of the layers' input at no cost.
FOLDED = Mark[bool]("folded")


def can_rotate(x: Value, channels: int) -> bool:
    return channels % _LEAST_MIXED == 0 and rank(x) is not None


@functools.cache
def _hadamard(channels: int) -> Array:
    """The orthogonal matrix that mixes each block of these channels."""
    places = np.arange(math.gcd(channels, _MIXED))
    signs = np.where(np.bitwise_count(places[:, None] & places) % 2, -1, 1)
    return np.asarray(signs / math.sqrt(len(places)), np.float32)


def balancing_divisors(rows: Array, weight_squares: Array) -> Array:
    """The divisors under which each input channel has the same mean square as the weights that it meets.

    After a rotation, the rounding error follows the product of the two sums of squares, which these minimize.
    """

    def raised(squares: Array, floor: float) -> Array:
        return np.asarray(squares + floor * (np.median(squares) or squares.mean()) + _TINY)

    data = raised(np.square(rows, dtype=np.float64).mean(0), _FLOOR + _PRIOR_ROWS / len(rows))
    divisors = (data / raised(weight_squares, _FLOOR)) ** 0.25
    return np.asarray(divisors / np.median(divisors), np.float32)


@dataclass(frozen=True, eq=False)
class Smoothing:
    """(x - centre) / divisors, and then perhaps a rotation within each block of channels."""

    centre: Array
    divisors: Array
    rotates: bool = False
    # The extra room that a static range needs for it.
    overshoot: float = 1.0

    def rows(self, x: Array) -> Array:
        return self._rotated((x - self.centre) / self.divisors)

    def weights(self, matrix: Array) -> Array:
        """Weights of [output, input] that undo the smoothing. The centre is left for the bias."""
        return self._rotated(matrix * self.divisors)

    def restored(self, weights: Array) -> Array:
        """The matrix that gave these smoothed weights. The rotation is its own inverse."""
        return np.asarray(self._rotated(weights) / self.divisors)

    def _rotated(self, array: Array) -> Array:
        if not self.rotates:
            return array
        mixing = _hadamard(len(self.divisors))
        return np.asarray((array.reshape(-1, len(mixing)) @ mixing).reshape(array.shape))

    def build(self, g: Builder, x: Value, *, is_private: bool) -> Value:
        """The smoothed form of x. If `is_private`, nothing else needs x as it is."""
        own = Affine(x, 1 / self.divisors, -self.centre / self.divisors)
        is_neutral = (self.divisors == 1).all() and not self.centre.any()
        if is_private and not is_neutral and (folded := _into_norm(g, own) or _into_chain(g, own)):
            FOLDED.set(folded, True)
            return self._build_rotated(g, folded, rank(x))
        return self._build_rotated(g, _built(g, own), rank(x))

    def build_restored(self, g: Builder, rows: Value, factors: Array) -> Value:
        """As `restored`, for rows of the smoothed weights that a model has looked up, times `factors`."""
        unrotated = self._build_rotated(g, rows, rank(rows))
        return _built(g, Affine(unrotated, factors / self.divisors, np.zeros_like(factors)))

    def _build_rotated(self, g: Builder, x: Value, axes: int | None) -> Value:
        if not self.rotates:
            return x
        same, count = [0] * ((axes or 1) - 1), len(self.divisors)
        mixing = _hadamard(count)
        blocks = g.op("Reshape", x, [*same, count // len(mixing), len(mixing)])
        return g.op("Reshape", g.op("MatMul", blocks, mixing), [*same, count])


def _built(g: Builder, affine: Affine) -> Value:
    result = affine.build(g)
    assert result is not None
    return result


def _into_norm(g: Builder, own: Affine) -> Value | None:
    """The LayerNormalization before, with the scale and shift folded in, if there is one."""
    norm = own.x.producer()
    if norm is None or kind(norm) != "LayerNormalization" or len(norm.outputs) > 1:
        return None
    gain, beta = constant(norm.inputs[1]), input_at(norm, 2)
    shift = np.zeros_like(own.scale) if beta is None else constant(beta)
    if gain is None or shift is None or not gain.shape == shift.shape == own.scale.shape:
        return None
    return g.op(kind(norm), norm.inputs[0], gain * own.scale, shift * own.scale + own.shift, like=norm)


def _into_chain(g: Builder, own: Affine) -> Value | None:
    """The Mul and Add before, as of a spelled-out norm, with the scale and shift folded in."""
    chain = chain_to(own.x)
    return chain.then(own).build(g) if chain.scales and chain.along(-1, own.scale.size) else None
