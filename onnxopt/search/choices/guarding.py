"""Which of the kept choices need a guard, and for which inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxopt.graph.model import Model
from onnxopt.graph.values import is_float, name_of, rank, size
from onnxopt.inputs.sizes import Sizes
from onnxopt.inputs.uses import uses_of
from onnxopt.runtime.process import Feed
from onnxopt.search.choices.candidates import Candidate
from onnxopt.search.choices.contenders import Contenders
from onnxopt.search.guard.envelope import Guard, peak_limit
from onnxopt.search.guard.probing import SizeProbe

# An input of up to this many numbers holds settings, and no signal.
_MOST_SETTINGS = 8


def find_guard(
    kept: Sequence[Candidate], contenders: Contenders, probe: SizeProbe, peaks: dict[str, float]
) -> Guard | None:
    """The guard that the choices need, or None if they are safe, and lose at no ordinary size.

    Its plain branch keeps as many of the choices as it safely can.
    """
    safe = [each for each in kept if not (peaks and each.site.rule.spreads)]
    peaks = peaks if len(safe) < len(kept) else {}
    tuned = contenders.with_choices(kept)
    # Without the choices that replace weights, the plain branch needs the old ones stored as well.
    fallbacks: list[list[Candidate]] = [
        safe,
        [each for each in safe if each.measurement.replaces_weights],
        [],
    ]
    fallback = next(
        each
        for each in fallbacks
        if not each or not probe.loses(contenders.with_choices(each), beside=[tuned])
    )
    if len(fallback) == len(kept):
        return None
    bounds = probe.bounds(tuned, contenders.with_choices(fallback))
    return (
        Guard([each.id for each in kept if each not in fallback], bounds, peaks) if bounds or peaks else None
    )


def peak_limits(model: Model, sizes: Sizes, samples: Sequence[Feed]) -> dict[str, float]:
    """For each input that carries a signal, the magnitude above which a number may mean "no data"."""
    caches = {axis.input for axis in sizes.axes.cache}
    limits = {}
    for value in model.required_inputs:
        name, is_small = name_of(value), rank(value) == 0 or (size(value) or np.inf) <= _MOST_SETTINGS
        if is_float(value) and not (is_small or name in caches or uses_of(value).is_mask):
            limits[name] = peak_limit([feed[name] for feed in samples])
    return limits
