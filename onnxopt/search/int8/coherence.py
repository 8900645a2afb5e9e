"""Errors that are alike at all positions of an image.

Later Convs and pools average white noise away, and add such coherent errors up. They come from rounded
weights, and from channels that vary by less than a step.
"""

from __future__ import annotations

import numpy as np

from onnxopt.graph.values import Array

# A coherent error counts as much as white noise of this many times its mean square.
COHERENT_WEIGHT = 12
_LAGS = (1, 2, 3, 4)


def coherent_excess(errors: Array) -> Array:
    """What the coherent part of the errors adds to the mean square of each channel.

    `errors` are [..., position, channel], at random positions of one sample after the other. So the products
    of neighbouring rows average to the square of what is common to a sample.
    """
    lags = [lag for lag in _LAGS if lag < errors.shape[-2]]
    products = sum((errors[..., lag:, :] * errors[..., :-lag, :]).mean(-2) for lag in lags)
    return np.asarray((COHERENT_WEIGHT - 1) * products / max(len(lags), 1) + np.zeros(errors.shape[-1]))


def felt_square(errors: Array) -> float:
    """The mean square of the white noise that would do as much harm as these errors."""
    return float(np.square(errors).mean() + max(coherent_excess(errors).mean(), 0))
