"""What the errors on some samples say about inputs that have not been seen."""

from __future__ import annotations

import math
import statistics
from collections.abc import Hashable, Sequence

import numpy as np

# The share of unseen inputs that is to stay inside the budget. The aim is 95%, and a search that picks the
# fastest of several passing models uses up some of the difference.
_COVERAGE = 0.975
# The spread of log errors that is assumed beforehand, and for how many samples that counts.
_USUAL_SPREAD, _PRIOR_SAMPLES = 0.2, 2
# An error below this share of the typical one says nothing about the large ones.
_FLOOR = 1 / 3


def input_bound(held_out: Sequence[float], others: Sequence[float]) -> float:
    """An error that few unseen inputs will exceed: the prediction bound of a log-normal distribution.

    The errors on the `others` count only for the spread, since calibration has flattered their level.
    """
    typical = root_mean_square(held_out)
    if not 0 < typical < math.inf or math.inf in others:
        return max((typical, *others))
    groups = [
        np.log(np.maximum(errors, _FLOOR * (root_mean_square(errors) or 1)))
        for errors in (held_out, others)
        if errors
    ]
    squares = _PRIOR_SAMPLES * _USUAL_SPREAD**2 + sum(len(logs) * float(logs.var()) for logs in groups)
    freedom = _PRIOR_SAMPLES + sum(len(logs) - 1 for logs in groups)
    spread = math.sqrt(squares / freedom * (1 + 1 / len(held_out)))
    return math.exp(float(groups[0].mean()) + _student_quantile(freedom) * spread)


def stratified_bound(errors: Sequence[float], kinds: Sequence[Hashable], held_out: int) -> float:
    """As `input_bound`, for samples of several kinds, of which the first `held_out` are held out.

    A decoder's prefills err more than its steps. That is no chance, so it need not count as spread.
    """

    def bound(places: Sequence[int]) -> float:
        return input_bound(
            [errors[at] for at in places if at < held_out], [errors[at] for at in places if at >= held_out]
        )

    strata = ([at for at, own in enumerate(kinds) if own == kind] for kind in set(kinds[:held_out]))
    return min(bound(range(len(errors))), max(map(bound, strata)))


def mean_bound(errors: Sequence[float]) -> float:
    """A bound on the mean error over unseen inputs."""
    mean, count = statistics.fmean(errors), len(errors)
    if not math.isfinite(mean):
        return mean
    # A few samples may agree by chance, so the spread is taken to be at least a share of the mean.
    spread = max(statistics.stdev(errors) if count > 1 else abs(mean), 0.4 * abs(mean))
    return mean + 1.5 * spread / math.sqrt(count)


def rate_bound(rate: float, decisions: int) -> float:
    """A bound on a share of wrong decisions: Wilson's, at one standard error. It is never 0."""
    if not math.isfinite(rate) or not decisions:
        return rate
    wrong = rate * decisions
    return (wrong + 0.5 + math.sqrt(wrong * (1 - rate) + 0.25)) / (decisions + 1)


def root_mean_square(errors: Sequence[float]) -> float:
    return math.hypot(*errors) / math.sqrt(len(errors))


def _student_quantile(freedom: int) -> float:
    """The quantile of Student's t at _COVERAGE, by the Cornish-Fisher expansion."""
    z = statistics.NormalDist().inv_cdf(_COVERAGE)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
