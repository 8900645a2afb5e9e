"""Assignments from the fastest down to fp32, each giving up the least time for the error that it removes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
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
    walk = _Walk(costs, sensitivities)
    return _undominated([each for start in walk.starts() for each in walk.down_from(start)])


def fastest_of_each_kind(costs: Costs, sensitivities: Mapping[Unit, float]) -> list[Prediction]:
    """The fastest assignment for each way to run the Convs, the most promising first."""
    return sorted(_Walk(costs, sensitivities).starts(), key=lambda each: -each.saving)


class _Walk:
    """Steps from fast assignments to accurate ones."""

    def __init__(self, costs: Costs, sensitivities: Mapping[Unit, float]) -> None:
        self._costs, self._sensitivities = costs, sensitivities
        self._forms = {unit: own for unit in sensitivities if (own := _worthwhile(unit, costs.gains[unit]))}

    def starts(self) -> list[Prediction]:
        """The Convs in each static form, and then with every 1x1 Conv that gains from it as a dense layer.

        A region pays only as a whole, so no single step leads from one of these to another.
        """
        kinds: list[Callable[[Form], bool]] = [
            lambda form: True,
            lambda form: form is not Form.STATIC_THROUGHOUT,
            lambda form: not form.is_static,
        ]
        found: list[Prediction] = []
        for is_wanted in kinds:
            firsts = {
                unit: next(filter(is_wanted, own), Form.STATIC if Form.STATIC in own else own[0])
                for unit, own in self._forms.items()
            }
            # Pruning comes after the Convs that lose time are out, as the rest of a region may pay by itself.
            start = self._predict(_trimmed(self._costs, firsts))
            if all(start.assignment != other.assignment for other in found):
                found.append(start)
        return found

    def down_from(self, start: Prediction) -> list[Prediction]:
        """The assignments from `start` to fp32, by the steps that cost least for the error removed."""
        path, stride = [start], 1 + len(self._forms) // _REPRICINGS
        while (now := path[-1]).assignment:
            moves = []
            for unit, form in now.assignment.items():
                later = self._forms[unit][self._forms[unit].index(form) + 1 :]
                moves.append(min(((self._price(now, unit, f), unit, f) for f in (*later, None)), key=_first))
            for _, unit, step in sorted(moves, key=_first)[:stride]:
                if unit in path[-1].assignment:
                    path.append(self._predict(_with(path[-1].assignment, [(unit, step)])))
        return path

    def _square(self, unit: Unit, form: Form | None) -> float:
        return 0.0 if form is None else self._sensitivities[unit] * unit.noise(form)

    def _predict(self, assignment: Assignment) -> Prediction:
        kept, saving = self._costs.pruned(assignment)
        # The 1x1 Convs of a static region that does not pay may still gain as dense layers.
        lost = (unit for unit, form in assignment.items() if form.is_static and unit not in kept)
        if dense := {u: form for u in lost for form in reversed(self._forms[u]) if not form.is_static}:
            kept, saving = self._costs.pruned(kept | dense)
        return Prediction(kept, math.sqrt(sum(self._square(*pair) for pair in kept.items())), saving)

    def _price(self, now: Prediction, unit: Unit, form: Form | None) -> float:
        """The milliseconds given up for each unit of squared error removed."""
        present, gains = now.assignment[unit], self._costs.gains[unit]
        # Between a Conv's dense forms, no edge moves.
        if isinstance(unit, Conv) and (present.is_static or form is None):
            then = self._predict(_with(now.assignment, [(unit, form)]))
            lost, removed = now.saving - then.saving, now.error**2 - then.error**2
        else:
            lost = gains[present] - (0 if form is None else gains[form])
            removed = self._square(unit, present) - self._square(unit, form)
        return lost / max(removed, 1e-30)


def _first(move: tuple[float, Unit, Form | None]) -> float:
    return move[0]


def _with(assignment: Assignment, moves: list[tuple[Unit, Form | None]]) -> Assignment:
    return {unit: form for unit, form in {**assignment, **dict(moves)}.items() if form is not None}


def _worthwhile(unit: Unit, gains: Mapping[Form, float]) -> list[Form]:
    """The forms that no other beats on both counts, from the fastest to the most accurate."""
    # A static Conv that gains nothing may still hold its region together.
    static = [f for f in (Form.STATIC_THROUGHOUT, Form.STATIC) if f in gains and isinstance(unit, Conv)]
    found: list[Form] = []
    for form in sorted((f for f, gain in gains.items() if gain > 0 and f not in static), key=unit.noise):
        if _AS_FAST * gains[form] > (gains[found[-1]] if found else 0):
            found.append(form)
    return static + found[::-1]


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


def _undominated(predictions: list[Prediction]) -> list[Prediction]:
    """The predictions, the fastest first, without each that saves no more than a more accurate one."""
    kept: list[Prediction] = []
    for each in sorted(predictions, key=lambda each: (each.error, len(each.assignment))):
        if not kept or each.saving > kept[-1].saving:
            kept.append(each)
    return kept[::-1]
