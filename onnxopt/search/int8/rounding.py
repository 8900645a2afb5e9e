"""Rounding weights to 8 or 4 bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxopt.graph.values import Array

# Without VNNI, x86 adds two neighbouring u8·s8 products in 16 bits, and saturates. 255 · 128 still fits.
PAIR_LIMIT = 128
# Rounding errors are passed on within blocks of up to this many inputs, for 8 bits and for 4.
_BLOCK, _BLOCK_FOR_NIBBLES = 1024, 768
# What is added to each input's variance, as a share of it, where a block has as many rows as inputs.
_DAMPING, _DAMPING_FOR_NIBBLES = 0.7, 0.25
# The errors of this many inputs are passed on to the later ones in one product.
_BATCH = 32
# The ranges that are tried for a block of 4-bit weights, as shares of the one that holds them all.
_SHRINKS = (1.0, 0.93, 0.85, 0.75)
# A row of the input counts at most as much as one of this many times the usual size.
_LOUDEST_ROW = 3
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
    """The integers, by GPTQ-style error compensation in blocks of inputs, all blocks at once."""
    groups, outputs, count = exact.shape
    block = _even_span(count, _BLOCK)

    def nearest(k: int, wanted: Array, done: Array) -> Array:
        integers = np.clip(np.rint(wanted), -limit, limit)
        return _beside(integers, done[:, k - 1]) if paired and k % 2 else integers

    centred = rows - rows.mean(1, keepdims=True)
    integers = _gptq(_in_blocks(exact, block), _in_blocks(centred, block), nearest, _DAMPING)
    return integers.astype(np.int8).reshape(groups, -1, outputs)[:, :count].swapaxes(1, 2)


def _even_span(count: int, most: int) -> int:
    """The length of the fewest equal blocks that cover `count` inputs. It is even, so no pair is split."""
    return 2 * math.ceil(count / math.ceil(count / most) / 2)


def _gptq(exact: Array, rows: Array, nearest: Callable[[int, Array, Array], Array], damping: float) -> Array:
    """Weights of [block, input, output], rounded input by input, each making up for the errors before it.

    `nearest` rounds those of input k. It also gets all the results so far.
    """
    feedback, rounded, errors = _feedback(rows, damping), np.empty_like(exact), np.empty_like(exact)
    for start in range(0, exact.shape[1], _BATCH):
        batch = slice(start, start + _BATCH)
        wanted = exact[:, batch] + feedback[:, batch, :start] @ errors[:, :start]
        for k in range(start, start + wanted.shape[1]):
            recent = (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]
            rounded[:, k] = nearest(k, wanted[:, k - start] + recent, rounded)
            errors[:, k] = exact[:, k] - rounded[:, k]
    return rounded


def _in_blocks(array: Array, block: int) -> Array:
    """[group, n, input] as [group · blocks, block, n], filled up with zeros."""
    padded = np.pad(array.swapaxes(1, 2), ((0, 0), (0, -array.shape[2] % block), (0, 0)))
    return np.ascontiguousarray(padded, np.float32).reshape(-1, block, array.shape[1])


def _feedback(rows: Array, damping: float) -> Array:
    """[block, k, j]: how much of the error of weight j goes into weight k, for j < k."""
    _, block, count = rows.shape
    covariance = (rows @ rows.swapaxes(1, 2)).astype(np.float64)
    variance = np.einsum("rkk->rk", covariance)
    # The fewer the rows, the more of a correlation is chance.
    variance += damping * block / count * variance + 0.01 * variance.mean(1, keepdims=True) + _TINY
    lower = np.linalg.cholesky(covariance[:, ::-1, ::-1])
    unit = lower / np.einsum("rkk->rk", lower)[:, None, :]
    return np.ascontiguousarray(unit[:, ::-1, ::-1].swapaxes(1, 2), np.float32)


def round_blocks(weights: Array, block: int) -> Rounded:
    """Weights of [output, input] as [output, block, input], with all 8 bits and a scale for each block."""
    blocks = np.pad(weights, ((0, 0), (0, -weights.shape[1] % block))).reshape(len(weights), -1, block)
    scale = np.maximum(np.abs(blocks).max(-1, keepdims=True) / 127, _TINY).astype(np.float32)
    return Rounded(np.rint(blocks / scale).astype(np.int8), scale)


def round_nibbles(weights: Array, block: int, rows: Array | None) -> tuple[Array, Array, Array]:
    """Weights of [output, input] in 4 bits: integers of [output, block, input], scales and zero points.

    With `rows` of the input, the inputs that matter most are rounded first, and the others make up for them.
    """
    outputs, count = weights.shape
    exact = _in_blocks(weights[None], block)
    importance = np.ones(count, np.float32)
    if rows is not None:
        sizes = np.linalg.norm(rows, axis=1, keepdims=True) + _TINY
        rows = rows * np.minimum(1, _LOUDEST_ROW * np.median(sizes) / sizes)
        importance = np.square(rows).mean(0)
    scale, zero = _nibble_ranges(exact, _in_blocks(importance[None, None] + importance.mean(), block))
    if rows is not None:
        order = np.argsort(-importance)
        span = _even_span(count, _BLOCK_FOR_NIBBLES)
        # For each place in the order of rounding, the block whose range it has.
        blocks = np.pad(order // block, (0, -count % span)).reshape(-1, span)

        def nearest(k: int, wanted: Array, _: Array) -> Array:
            step, offset = scale[blocks[:, k], 0], zero[blocks[:, k], 0]
            return np.asarray((_nibbles(wanted, step, offset) - offset) * step)

        sides = (_in_blocks(side[None, :, order], span) for side in (weights, rows))
        rounded = _gptq(next(sides), next(sides), nearest, _DAMPING_FOR_NIBBLES).reshape(-1, outputs)[:count]
        exact = _in_blocks(rounded[np.argsort(order)].T[None], block)
    integers = _nibbles(exact, scale, zero).astype(np.uint8).transpose(2, 0, 1)
    return integers, np.ascontiguousarray(scale[:, 0].T), zero[:, 0].T.astype(np.uint8)


def _nibbles(weights: Array, scale: Array, zero: Array) -> Array:
    return np.asarray(np.clip(np.rint(weights / scale) + zero, 0, 15))


def _nibble_ranges(exact: Array, importance: Array) -> tuple[Array, Array]:
    """The scale and zero point of [block, 1, output] that best trade rounding against clipping."""
    low, high = np.minimum(exact.min(1, keepdims=True), 0), np.maximum(exact.max(1, keepdims=True), 0)
    whole = np.maximum((high - low) / 15, _TINY)
    zero = np.rint(-low / whole)
    errors = [
        importance.swapaxes(1, 2) @ np.square((_nibbles(exact, scale, zero) - zero) * scale - exact)
        for scale in (whole * np.float32(share) for share in _SHRINKS)
    ]
    return whole * np.array(_SHRINKS, np.float32)[np.argmin(errors, 0)], zero
