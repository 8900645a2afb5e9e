"""Which of the measured candidates to try in the whole model.

A candidate's gain depends on its neighbours. Each is timed on its own, so the gain of a set is estimated: the
sum of its members' gains, and of what each pair of neighbours saves on the value that passes between them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx_ir import Node

from onnxopt.search.choices.candidates import Candidate
from onnxopt.search.plan import ORIGINAL

# For each candidate, the milliseconds that it saves together with each of its neighbours.
_Links: TypeAlias = dict[Candidate, dict[Candidate, float]]


@dataclass(frozen=True)
class Assumptions:
    """Guesses at what a cut-out's time cannot show. They only decide what the whole model gets to try."""

    # What two tiled convolutions save by handing a value on in their own layout, in ms for each byte.
    chain_saving: float
    # What a byte of added weights costs once it has to come from memory, in ms.
    weight_cost: float
    # The share of its time that a candidate must save.
    least_gain: float


LIKELY = Assumptions(chain_saving=1e-7, weight_cost=1.5e-8, least_gain=0.03)
BOLD = Assumptions(chain_saving=8e-7, weight_cost=0, least_gain=0)
CAREFUL = Assumptions(chain_saving=0, weight_cost=4e-8, least_gain=0.1)


def without_rivals(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates that have a best variant. Where two rules claim a node, the larger gain has it."""
    claimed: dict[Node, Candidate] = {}
    kept = []
    for candidate in sorted(candidates, key=lambda each: -each.measurement.gain):
        rivals = (claimed[node].site.rule for node in candidate.nodes if node in claimed)
        if candidate.measurement.best is not None and all(rule is candidate.site.rule for rule in rivals):
            claimed.update(dict.fromkeys(candidate.nodes, candidate))
            kept.append(candidate)
    return kept


def promising(candidates: Sequence[Candidate], assumptions: Assumptions) -> list[Candidate]:
    """The candidates that should gain, alone or in a chain. No two of them may be rivals."""
    links, kept = _links(candidates, assumptions), set(candidates)

    def own_gain(candidate: Candidate) -> float:
        times = candidate.measurement
        weights = assumptions.weight_cost * max(0, times.cold_bytes)
        return times.gain - weights - assumptions.least_gain * times.milliseconds[ORIGINAL]

    def gain_in_place(candidate: Candidate) -> float:
        return own_gain(candidate) + sum(saved for other, saved in links[candidate].items() if other in kept)

    while kept:
        worst = min((each for each in candidates if each in kept), key=gain_in_place)
        if gain_in_place(worst) > 0:
            break
        kept.remove(worst)
    # Each member of a chain may be worth its place there, and the chain still not pay for its two ends.
    for chain in list(_chains(kept, links)):
        if sum(own_gain(each) + gain_in_place(each) for each in chain) <= 0:
            kept -= chain
    return [each for each in candidates if each in kept]


def _links(candidates: Sequence[Candidate], assumptions: Assumptions) -> _Links:
    by_node = {node: each for each in candidates for node in each.nodes}
    pairs = [
        (before, after)
        for after in candidates
        for before in set(filter(None, map(by_node.get, after.neighbours()))) - {after}
    ]
    readers = Counter(before for before, _ in pairs)
    links: _Links = defaultdict(lambda: defaultdict(float))
    for before, after in pairs:
        per_byte = _reorders_saved(before, after)
        if before.site.rule is after.site.rule and after.site.rule.spreads:
            per_byte += assumptions.chain_saving
        saved = per_byte * before.result_bytes / readers[before]
        links[before][after] += saved
        links[after][before] += saved
    return links


def _reorders_saved(one: Candidate, other: Candidate) -> float:
    """What two neighbours save together, in ms for each byte between them, beyond their separate gains.

    Two that leave the blocked layout need no reorders between them. One that enters it gains nothing from
    that beside one that leaves it.
    """
    costs = sorted(each.measurement.reorder_cost for each in (one, other))
    if costs[1] <= 0:
        return 0.0
    return sum(costs) / 2 if costs[0] > 0 else costs[0]


def _chains(kept: set[Candidate], links: _Links) -> Iterator[set[Candidate]]:
    """The groups of kept candidates that links connect."""
    left = set(kept)
    while left:
        chain = {left.pop()}
        pending = list(chain)
        while pending:
            found = left.intersection(links[pending.pop()])
            left -= found
            chain |= found
            pending += found
        yield chain
