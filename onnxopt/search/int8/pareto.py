"""Assignments from the fastest down to fp32, each giving up the least time for the error that it removes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from onnxopt.search.int8.conv import Conv
from onnxopt.search.int8.costs import Costs
from onnxopt.search.int8.unit import Assignment, Form, Unit

# A form that saves this share of what a less accurate one saves is as good, within the noise of timing.
_AS_FAST = 0.985
# What leaving a Conv out costs depends on its neighbours. It is worked out about this often on the way down.
_REPRICINGS = 48


@dataclass(frozen=True, eq=False)
class Prediction:
    """An assignment, with the error and the saving that its layers' own figures add up to."""

    assignment: Assignment
    error: float
    # In milliseconds.
    saving: float


def pareto_front(costs: Costs, sensitivities: Mapping[Unit, float]) -> list[Prediction]:
    """The assignments that no other beats on both counts, from the fastest down to fp32.

    Errors are taken to be independent, so that their squares add up.
    """
    forms = {unit: found for unit in sensitivities if (found := _worthwhile(unit, costs.gains[unit]))}

    def square(unit: Unit, form: Form | None) -> float:
        return 0.0 if form is None else sensitivities[unit] * unit.noise(form)

    def predict(assignment: Assignment) -> Prediction:
        kept, saving = costs.pruned(assignment)
        return Prediction(kept, math.sqrt(sum(square(unit, form) for unit, form in kept.items())), saving)

    def price(now: Prediction, unit: Unit, form: Form | None) -> float:
        """The milliseconds given up for each unit of squared error removed."""
        if isinstance(unit, Conv):
            then = predict(_with(now.assignment, [(unit, form)]))
            lost, removed = now.saving - then.saving, now.error**2 - then.error**2
        else:
            present, gains = now.assignment[unit], costs.gains[unit]
            lost = gains[present] - (0 if form is None else gains[form])
            removed = square(unit, present) - square(unit, form)
        return lost / max(removed, 1e-30)

    # Pruning comes after the Convs that lose time are out, as the rest of their region may pay by itself.
    path = [predict(_trimmed(costs, {unit: found[0] for unit, found in forms.items()}))]
    stride = 1 + len(forms) // _REPRICINGS
    while (now := path[-1]).assignment:
        moves = [
            min(
                ((price(now, unit, f), unit, f) for f in (*forms[unit][forms[unit].index(form) + 1 :], None)),
                key=_first,
            )
            for unit, form in now.assignment.items()
        ]
        for _, unit, form in sorted(moves, key=_first)[:stride]:
            if unit in path[-1].assignment:
                path.append(predict(_with(path[-1].assignment, [(unit, form)])))
    return _undominated(path)


def _first(move: tuple[float, Unit, Form | None]) -> float:
    return move[0]


def _with(assignment: Assignment, moves: list[tuple[Unit, Form | None]]) -> Assignment:
    return {unit: form for unit, form in {**assignment, **dict(moves)}.items() if form is not None}


def _worthwhile(unit: Unit, gains: Mapping[Form, float]) -> list[Form]:
    """The forms that no other beats on both counts, from the fastest to the most accurate."""
    if isinstance(unit, Conv):  # One that gains nothing may still hold its region together.
        return list(gains)
    found: list[Form] = []
    for form in sorted((form for form, gain in gains.items() if gain > 0), key=unit.noise):
        if _AS_FAST * gains[form] > (gains[found[-1]] if found else 0):
            found.append(form)
    return found[::-1]


def _trimmed(costs: Costs, assignment: Assignment) -> Assignment:
    """The assignment without the Convs that lose time, but for those that hold a region together."""
    for unit in sorted(assignment, key=lambda unit: costs.gains[unit][assignment[unit]]):
        without = _with(assignment, [(unit, None)])
        if (
            costs.gains[unit][assignment[unit]] <= 0
            and costs.pruned(without)[1] >= costs.pruned(assignment)[1]
        ):
            assignment = without
    return assignment


def _undominated(path: list[Prediction]) -> list[Prediction]:
    """The path, without each assignment that saves no more than a more accurate one."""
    kept = [path[-1]]
    for each in reversed(path):
        if each.saving > kept[-1].saving:
            kept.append(each)
    return kept[::-1]
