"""Divisors that even out the channels of an activation, so that one scale suits them all.

The weights take the divisors in. For dense layers that is SmoothQuant, and between Convs cross-layer
equalization.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxopt.graph.values import Array

# What is assumed where one sample is all there is.
_BLIND_OVERSHOOT = 2.0


@dataclass(frozen=True)
class Equalization:
    """divisor = peak^strength / weight^(1 − strength), for each channel."""

    # [2 · sample, channel], as calibration saw them.
    peaks: Array
    # The largest weight that each channel meets.
    weights: Array
    # The share of the channels' spread that moves into the weights.
    strength: float
    # No channel is taken to be quieter than this share of the mean.
    floor: float = 0.25

    @property
    def divisors(self) -> Array:
        return self._divisors(np.abs(self.peaks))

    def _divisors(self, reach: Array) -> Array:
        """The divisors for these peaks. None is very small, as a quiet channel may be loud elsewhere."""
        data, weights = (
            np.maximum(size, self.floor * size.mean() + 1e-12) for size in (reach.max(0), self.weights)
        )
        divisors = data**self.strength / weights ** (1 - self.strength)
        return np.asarray(divisors / np.median(divisors), np.float32)

    @property
    def overshoot(self) -> float:
        """How much more room a static range needs once the channels are equalized.

        Each sample in turn plays the unseen input to divisors that are fitted to the others.
        """
        reach = np.abs(self.peaks).reshape(-1, 2, self.peaks.shape[1]).max(1) + 1e-12
        if len(reach) == 1:
            return _BLIND_OVERSHOOT
        equalized, plain = 1.0, 1.0
        for index, unseen in enumerate(reach):
            others = np.delete(reach, index, 0)
            divisors = self._divisors(others)
            equalized = max(equalized, float((unseen / divisors).max() / (others / divisors).max()))
            plain = max(plain, float(unseen.max() / others.max()))
        return max(1.0, equalized / plain**0.5)
