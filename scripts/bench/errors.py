"""How far one output is from the original's, as a share of the original's size."""

from collections.abc import Callable

import numpy as np

Metric = Callable[[np.ndarray, np.ndarray], float]

TINY = float(np.finfo(np.float32).tiny)


def largest_difference(expected: np.ndarray, actual: np.ndarray) -> float:
    return float(np.abs(actual - expected).max(initial=0) / np.abs(expected).max(initial=TINY))


def relative_l2(expected: np.ndarray, actual: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), TINY))


def worst_output(metric: Metric, expected: list[list[np.ndarray]], actual: list[list[np.ndarray]]) -> float:
    """The largest error of any output, each pooled over the runs. A wrong shape or a NaN is infinite."""
    errors = []
    for wanted, found in zip(zip(*expected, strict=True), zip(*actual, strict=True), strict=True):
        if [array.shape for array in wanted] != [array.shape for array in found]:
            return np.inf
        pooled = (np.concatenate(arrays, axis=None, dtype=np.float64) for arrays in (wanted, found))
        errors.append(metric(*pooled))
    return np.inf if np.isnan(errors).any() else max(errors)
