"""Which of the measured candidates to try in the whole model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from onnx_ir import Node

from onnxopt.search.choices.candidates import Candidate
from onnxopt.search.plan import ORIGINAL

FAIR = 1.03
# Alone, the original pays for reorders that it would not in the model. A gain this large outweighs those.
SURE = 1.2
# What leaving or entering another layout costs, roughly. It only decides what the whole model gets to try.
_MILLISECONDS_PER_BYTE = 4e-7


def promising(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates that gain alone, or should gain in a chain, with no node claimed by two rules.

    Alone, a candidate changes the layout at both its ends. Between two of one rule, neither has to.
    """
    claimed: dict[Node, Candidate] = {}
    kept: dict[Candidate, None] = {}
    for candidate in sorted(candidates, key=lambda each: -each.measurement.gain):
        rivals = (claimed[node].site.rule for node in candidate.nodes if node in claimed)
        if candidate.measurement.best is not None and all(rule is candidate.site.rule for rule in rivals):
            claimed.update(dict.fromkeys(candidate.nodes, candidate))
            kept[candidate] = None
    links = [
        (before, after)
        for after in kept
        for before in filter(None, map(claimed.get, after.neighbours()))
        if before.site.rule is after.site.rule
    ]
    while True:
        shared: Counter[Candidate] = Counter()
        for before, after in links:
            if before in kept and after in kept:
                shared.update({before: before.result_bytes, after: before.result_bytes})
        hopeless = [each for each in kept if not _gains(each, shared[each] * _MILLISECONDS_PER_BYTE)]
        if not hopeless:
            return list(kept)
        for each in hopeless:
            del kept[each]


def _gains(candidate: Candidate, saved_milliseconds: float) -> bool:
    times = candidate.measurement
    return times.milliseconds[ORIGINAL] >= FAIR * (times.milliseconds[times.best or ""] - saved_milliseconds)
