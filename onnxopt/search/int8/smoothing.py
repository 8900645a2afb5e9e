"""Exact changes of basis that make the input of a dense layer easier to round. The weights undo them.

They are SmoothQuant's scaling of the channels, a centring, and a Hadamard rotation as in QuaRot.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.affine import Affine, chain_to
from onnxopt.analysis.layer import Layer
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import input_at, kind
from onnxopt.graph.values import Array, constant, is_pinned, rank, readers
from onnxopt.rewrite import Builder

# A peak in one channel is spread over this many. More would gain little, and cost a larger product.
_MIXED = 32
_HADAMARD = np.float32(_MIXED**-0.5) * np.where(
    np.bitwise_count(np.arange(_MIXED)[:, None] & np.arange(_MIXED)) % 2, np.float32(-1), np.float32(1)
)
# Marks a value that takes the place of the layers' input at no cost.
FOLDED = Mark[bool]("folded")


def can_rotate(layer: Layer) -> bool:
    return layer.in_channels % _MIXED == 0 and rank(layer.x) is not None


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

    def _rotated(self, array: Array) -> Array:
        return np.asarray(
            (array.reshape(-1, _MIXED) @ _HADAMARD).reshape(array.shape) if self.rotates else array
        )

    def build(self, g: Builder, layers: Sequence[Layer]) -> Value:
        """The smoothed input of the layers."""
        x, count = self._scaled(g, layers), len(self.divisors)
        if not self.rotates:
            return x
        same = [0] * ((rank(layers[0].x) or 1) - 1)
        blocks = g.op("Reshape", x, [*same, count // _MIXED, _MIXED])
        return g.op("Reshape", g.op("MatMul", blocks, _HADAMARD), [*same, count])

    def _scaled(self, g: Builder, layers: Sequence[Layer]) -> Value:
        x = layers[0].x
        own = Affine(x, 1 / self.divisors, -self.centre / self.divisors)
        is_private = not is_pinned(x) and set(readers(x)) == {layer.node for layer in layers}
        if is_private and (folded := _into_norm(g, own) or _into_chain(g, own)):
            FOLDED.set(folded, True)
            return folded
        scaled = own.build(g)
        assert scaled is not None
        return scaled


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
