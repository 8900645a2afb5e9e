"""Finding the least that must stay in fp32 for the error to fit its budget."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_ir import Node, Value

from onnxopt.analysis.work import is_heavy
from onnxopt.graph.values import name_of, stored_bytes
from onnxopt.search.fp16.assigner import Assigner, Item
from onnxopt.search.fp16.evaluator import Evaluator
from onnxopt.search.plan import Fp16Assignment

# Shares of the budget: that up to which no search is made, and that which a search aims at. Other inputs
# will err more than the measured ones, above all if those were only generated.
_ON_SAMPLES, _ON_NOISE = (0.8, 0.5), (0.5, 0.4)
# Below this share, it is safe to take it that the runtime's own way of computing half fits too.
_BEYOND_DOUBT = 0.35
_TIGHTENINGS = 3
# The runs that a search may take, and the elements that they may compute in all.
_FEWEST_RUNS, _MOST_RUNS, _MOST_ELEMENTS = 10, 60, 5e9
_MOST_TRIALS = 3
# A stretch that costs less than this is kept whole: parts of it would only need more Casts.
_NEGLIGIBLE = 0.025
# An overflow counts as this error.
_WORST = 10.0
# The cost of keeping in fp32 a heavy node against a light one, and all weights against all nodes.
_HEAVY_COST, _WEIGHTS_COST = 10, 8


@dataclass(frozen=True)
class _Stretch:
    """Items that follow each other, and the squared error when they alone are rounded."""

    items: Sequence[Item]
    harm: float
    cost: float


def fit(
    assigner: Assigner, evaluator: Evaluator, budget: float, *, is_wary: bool
) -> tuple[Fp16Assignment, float]:
    """An assignment within the budget, and its error in true half precision."""
    accepted, aim = (share * budget for share in (_ON_NOISE if is_wary else _ON_SAMPLES))
    assignment = assigner.assign()
    errors = evaluator.emulated_errors(assignment, evaluator.trials)
    error, search = max(errors), _StretchSearch(assigner, evaluator, errors, aim)

    def holds() -> bool:
        return (
            error <= _BEYOND_DOUBT * budget or evaluator.native_error(assignment) <= _ON_SAMPLES[0] * budget
        )

    if error <= accepted and holds():
        return assignment, error
    for _ in range(_TIGHTENINGS):
        assignment, error = search.within(min(aim, error * 0.75), f"it would break --max-error {budget:g}")
        if holds():
            break
    return assignment, error


class _StretchSearch:
    """Finds the stretches of nodes and weights to keep in fp32, by bisection.

    Rounding errors add up in their squares, roughly. So the stretches that do most harm for their cost are
    halved and measured again, on the worst inputs, and then kept in that order until all inputs fit.
    """

    def __init__(self, assigner: Assigner, evaluator: Evaluator, errors: list[float], aim: float) -> None:
        self._assigner, self._evaluator = assigner, evaluator
        worst = sorted(evaluator.trials, key=lambda trial: -errors[trial])[:_MOST_TRIALS]
        # Each input may have a weak spot of its own.
        self._trials = sorted(trial for trial in worst if errors[trial] > aim or trial == worst[0])
        self._harm = min(max(errors), _WORST) ** 2
        self._weights = {item for item in assigner.items if isinstance(item, Value)}
        self._costs = _costs(assigner.items)
        self._stretches = [_Stretch(assigner.items, self._harm, sum(self._costs.values()))]
        affordable = _MOST_ELEMENTS // max(1, sum(evaluator.costs[trial] for trial in self._trials))
        self._runs = min(max(affordable, _FEWEST_RUNS), _MOST_RUNS)

    def within(self, aim: float, reason: str) -> tuple[Fp16Assignment, float]:
        """The assignment that keeps the fewest stretches for an error within `aim`, and its error."""
        self._refine(aim)

        @functools.cache
        def keeping(count: int) -> tuple[Fp16Assignment, float]:
            kept = itertools.chain.from_iterable(stretch.items for stretch in self._stretches[:count])
            assignment = self._assigner.assign(list(kept), reason)
            return assignment, max(self._evaluator.emulated_errors(assignment, self._evaluator.trials))

        counts = range(1, len(self._stretches))
        return keeping(1 + bisect.bisect_left(counts, True, key=lambda count: keeping(count)[1] <= aim))

    def _refine(self, aim: float) -> None:
        while self._runs > 0:
            coarse = [stretch for stretch in self._suspects(aim) if len(stretch.items) > 1]
            whole = max(coarse, key=lambda stretch: stretch.cost, default=None)
            if whole is None or whole.cost < _NEGLIGIBLE:
                return
            middle = len(whole.items) // 2
            halves = [self._measure(whole.items[:middle]), self._measure(whole.items[middle:])]
            others = (stretch for stretch in self._stretches if stretch is not whole)
            self._stretches = sorted((*others, *halves), key=lambda stretch: -stretch.harm / stretch.cost)

    def _suspects(self, aim: float) -> list[_Stretch]:
        """The stretches that would have to be kept, by the measurements so far."""
        left = sum(stretch.harm for stretch in self._stretches)
        # The parts may add up to less than the whole did.
        allowed, suspects = aim**2 * min(1, left / (self._harm or 1)), []
        for stretch in self._stretches:
            suspects.append(stretch)
            if (left := left - stretch.harm) <= allowed:
                break
        return suspects

    def _measure(self, items: Sequence[Item]) -> _Stretch:
        self._runs -= 1
        nodes = [name_of(item) for item in items if isinstance(item, Node)]
        weights = [name_of(item) for item in items if isinstance(item, Value)]
        error = max(
            self._evaluator.emulated_errors(Fp16Assignment(nodes, weights), self._trials, self._weights)
        )
        return _Stretch(items, min(error, _WORST) ** 2, sum(self._costs[item] for item in items))


def _costs(items: Sequence[Item]) -> dict[Item, float]:
    """What it costs to keep each item in fp32, as a share of all the work or of all the weights."""
    work = {item: _HEAVY_COST if is_heavy(item) else 1 for item in items if isinstance(item, Node)}
    room = {item: stored_bytes(item) for item in items if isinstance(item, Value)}
    all_work, all_room = sum(work.values()), sum(room.values())
    costs: dict[Item, float] = {node: share / all_work for node, share in work.items()}
    return costs | {weight: _WEIGHTS_COST * share / all_room for weight, share in room.items()}
