"""Which of the kept choices need a guard, and for which inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from onnxopt.graph.model import Model
from onnxopt.graph.values import is_float, name_of, rank, size
from onnxopt.inputs.sizes import Sizes
from onnxopt.inputs.uses import uses_of
from onnxopt.rewrite import Rule
from onnxopt.runtime.process import Feed
from onnxopt.search.choices.candidates import Candidate
from onnxopt.search.deadline import Deadline
from onnxopt.search.guard.envelope import peak_limit

# An input of up to this many numbers holds settings, and no signal.
_MOST_SETTINGS = 8
# The runtime packs the weights once for each branch, so a larger model must gain more.
_GAIN_PER_MEGABYTE = 2e-4


def find_fallback(
    safe: Sequence[Candidate], loses: Callable[[Sequence[Candidate]], bool], deadline: Deadline
) -> Sequence[Candidate]:
    """As many of the safe choices as can stay in the plain branch: together they lose at no ordinary size."""
    tried = set()
    for fallback in _fallbacks(safe, deadline):
        if fallback and (key := frozenset(fallback)) not in tried:
            tried.add(key)
            if not loses(fallback):
                return fallback
    return []


def _fallbacks(safe: Sequence[Candidate], deadline: Deadline) -> Iterator[Sequence[Candidate]]:
    yield safe
    gains: dict[Rule, float] = defaultdict(float)
    for each in safe:
        gains[each.site.rule] += each.measurement.gain
    for rule in sorted(gains, key=gains.__getitem__):
        if not deadline.has_passed:
            yield [each for each in safe if each.site.rule is not rule]
    # Without the choices that replace weights, the plain branch needs the old weights stored as well.
    yield [each for each in safe if each.measurement.replaces_weights]


def least_gain_behind_guard(model: Model, *, tests_peaks: bool) -> float:
    """The speed-up for which choices are worth a guard, whose second branch takes memory and time to load.

    Choices that need one only because they lose at some size must gain beyond doubt.
    """
    return 1.015 if tests_peaks else 1.04 + _GAIN_PER_MEGABYTE * model.stored_bytes / 1e6


def peak_limits(model: Model, sizes: Sizes, samples: Sequence[Feed]) -> dict[str, float]:
    """For each input that carries a signal, the magnitude above which a number may mean "no data"."""
    caches = {axis.input for axis in sizes.axes.cache}
    limits = {}
    for value in model.required_inputs:
        name, is_small = name_of(value), rank(value) == 0 or (size(value) or np.inf) <= _MOST_SETTINGS
        if is_float(value) and not (is_small or name in caches or uses_of(value).is_mask):
            limits[name] = peak_limit([feed[name] for feed in samples])
    return limits
