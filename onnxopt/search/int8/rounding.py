"""Weights as 8-bit integers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxopt.graph.values import Array

# Without VNNI, x86 adds two neighbouring u8·s8 products in 16 bits, and saturates. 255 · 128 still fits.
PAIR_LIMIT = 128
# Rounding errors are passed on within blocks of this many inputs.
_BLOCK = 256
_TINY = 1e-20


@dataclass(frozen=True)
class Rounded:
    """Quantized weights. `integers` is [group, output, input], and `scale` [group, output, 1]."""

    integers: Array
    scale: Array

    @property
    def values(self) -> Array:
        return np.asarray(self.integers * self.scale)


def round_weights(
    weights: Array,
    rows: Array | None = None,
    *,
    paired: bool = True,
    per_channel: bool = True,
    least: Array | float = 0.0,
) -> Rounded:
    """Round weights of [group, output, input] so that no pair of products can saturate.

    If the kernel is known to add inputs 2i and 2i + 1 (`paired`), only their sum is bounded, which wins back
    most of the eighth bit. Otherwise each weight keeps to 7 bits. With `rows` of [group, row, input], each
    rounding error is made up for by the weights that follow, as far as the inputs are correlated (GPTQ).
    """
    paired = paired and weights.shape[-1] % 2 == 0
    limit = 127 if paired else PAIR_LIMIT // 2
    scale = np.maximum(np.abs(weights).max(-1, keepdims=True) / limit, least)
    if paired:
        sums = np.abs(weights[..., ::2] + weights[..., 1::2]).max(-1, keepdims=True)
        scale = np.maximum(scale, sums / PAIR_LIMIT)
    scale = np.maximum(scale if per_channel else np.full_like(scale, scale.max()), _TINY).astype(np.float32)
    exact = (weights / scale).astype(np.float32)
    if rows is not None:
        return Rounded(_compensated(exact, rows, limit, paired), scale)
    integers = np.rint(exact)
    if paired:
        integers[..., 1::2] = _beside(integers[..., 1::2], integers[..., ::2])
    return Rounded(integers.astype(np.int8), scale)


def _beside(second: Array, first: Array) -> Array:
    """The second weight of a pair, clipped so that their sum stays within PAIR_LIMIT."""
    return np.asarray(np.clip(second, -PAIR_LIMIT - first, PAIR_LIMIT - first))


def _compensated(exact: Array, rows: Array, limit: int, paired: bool) -> Array:
    """The integers, by GPTQ-style error compensation in blocks of 256 inputs, all blocks at once."""
    groups, outputs, count = exact.shape
    block = min(_BLOCK, count)
    exact, rows = (_in_blocks(array, block) for array in (exact, rows - rows.mean(1, keepdims=True)))
    feedback = _feedback(rows)
    integers, errors = np.empty_like(exact), np.empty_like(exact)
    for k in range(block):
        wanted = exact[:, k] + (feedback[:, k, None, :k] @ errors[:, :k])[:, 0]
        nearest = np.clip(np.rint(wanted), -limit, limit)
        integers[:, k] = _beside(nearest, integers[:, k - 1]) if paired and k % 2 else nearest
        errors[:, k] = exact[:, k] - integers[:, k]
    return integers.astype(np.int8).reshape(groups, -1, outputs)[:, :count].swapaxes(1, 2)


def _in_blocks(array: Array, block: int) -> Array:
    """[group, n, input] as [group · blocks, block, n], filled up with zeros."""
    padded = np.pad(array.swapaxes(1, 2), ((0, 0), (0, -array.shape[2] % block), (0, 0)))
    return np.ascontiguousarray(padded, np.float32).reshape(-1, block, array.shape[1])


def _feedback(rows: Array) -> Array:
    """[block, k, j]: how much of the error of weight j goes into weight k, for j < k."""
    _, block, count = rows.shape
    covariance = (rows @ rows.swapaxes(1, 2)).astype(np.float64)
    variance = np.einsum("rkk->rk", covariance)
    # The fewer the rows, the more of a correlation is chance.
    variance += 0.25 * block / count * variance + 0.01 * variance.mean(1, keepdims=True) + _TINY
    lower = np.linalg.cholesky(covariance[:, ::-1, ::-1])
    unit = lower / np.einsum("rkk->rk", lower)[:, None, :]
    return np.ascontiguousarray(unit[:, ::-1, ::-1].swapaxes(1, 2), np.float32)


def round_blocks(weights: Array, block: int) -> Rounded:
    """Weights of [output, input] as [output, block, input], with all 8 bits and a scale for each block."""
    blocks = np.pad(weights, ((0, 0), (0, -weights.shape[1] % block))).reshape(len(weights), -1, block)
    scale = np.maximum(np.abs(blocks).max(-1, keepdims=True) / 127, _TINY).astype(np.float32)
    return Rounded(np.rint(blocks / scale).astype(np.int8), scale)
