"""How far a model moves by rounding alone, which a correct rewrite may move it too."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxopt.check.compare import Difference

# About ten times the rounding error of one float32 operation.
_PERTURBATION = 1e-6
# An error within this many times a model's disagreement with itself may be mere rounding.
_MARGIN = 20


def perturbed(data: Any) -> Any:
    """Floats that are changed by a few rounding errors, the same on every run. Other data stays as it is."""
    if not isinstance(data, np.ndarray) or data.dtype != np.float32:
        return data
    factors = np.random.default_rng(0).uniform(1 - _PERTURBATION, 1 + _PERTURBATION, data.shape)
    # The lowest float, which masks are made of, must not become infinite.
    limit = np.finfo(np.float32).max
    return np.asarray(np.where(np.abs(data) < limit / 2, data * factors, data), np.float32)


def explains(noise: Difference, difference: Difference, slack: float = 1) -> bool:
    """Whether a model's disagreement with itself is large enough to account for a difference."""
    return noise.error > 0 and slack * _MARGIN * noise.error >= difference.error
