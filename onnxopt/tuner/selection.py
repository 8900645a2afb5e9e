"""Which of the measured candidates to try in the whole model."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Node

from onnxopt.tuner.survey import Candidate

# Alone, a candidate pays for a change of layout on both sides. In a chain it does not, and so may lose here.
_IN_A_CHAIN = 0.8
FAIR = 1.03
# Alone, the original pays for reorders that it would not in the model. A gain this large outweighs those.
SURE = 1.2


def promising(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that gain alone or may in a chain, with no node claimed twice."""
    claimed: dict[Node, Candidate] = {}
    kept = []
    for candidate in sorted(candidates, key=lambda each: -each.measurement.gain):
        if _may_gain(candidate) and claimed.keys().isdisjoint(candidate.nodes):
            claimed.update(dict.fromkeys(candidate.nodes, candidate))
            kept.append(candidate)
    chained = set()
    for candidate in kept:
        for other in filter(None, map(claimed.get, candidate.neighbours())):
            if other.site.rule is candidate.site.rule:
                chained |= {candidate.id, other.id}
    return [each for each in kept if each.measurement.speedup >= FAIR or each.id in chained]


def _may_gain(candidate: Candidate) -> bool:
    return candidate.measurement.speedup >= _IN_A_CHAIN
