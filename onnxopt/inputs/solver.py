"""Moving a guess at the dynamic dims to the nearest sizes that meet the graph's constraints."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from onnxopt.graph.shapes.evaluation import DimEvaluator, free_symbols
from onnxopt.graph.shapes.symbols import Symbolic
from onnxopt.inputs.axes import Assignment, Axes, Axis
from onnxopt.inputs.constraints import Constraint

# Many networks take only multiples of 32, or only the size that they were made for.
_ROUND_SIZES = (*(2**power for power in range(1, 19)), 48, 96, 224, 320, 384, 640, 16000, 48000, 80000)
_NEIGHBOURS = 40
_LARGEST = 2**20


class Solver:
    """A greedy search: it mends one constraint after another, and never breaks one that holds."""

    def __init__(self, axes: Axes, constraints: Sequence[Constraint]) -> None:
        self._axes, self._constraints = axes, constraints
        self._by_symbol = {axis.symbol: axis for axis in axes.all}

    def evaluator(self, sizes: Assignment) -> DimEvaluator:
        """What evaluates the graph's dims at these sizes."""
        assigned = {axis.symbol: size for axis, size in sizes.items() if axis.symbol is not None}
        return DimEvaluator(self._axes.fixed | assigned)

    def repaired(self, guess: Assignment, locked: Collection[Axis] = ()) -> Assignment:
        """Sizes near the guess that meet the constraints, as far as there are any. Locked axes stay."""
        sizes, broken = guess, self._broken(guess)
        while broken and (better := self._mended(sizes, broken, locked)) is not None:
            sizes, broken = better, self._broken(better)
        return sizes

    def _broken(self, sizes: Assignment) -> list[Constraint]:
        evaluate = self.evaluator(sizes)
        return [each for each in self._constraints if each.gap(evaluate)]

    def _mended(
        self, sizes: Assignment, broken: Sequence[Constraint], locked: Collection[Axis]
    ) -> Assignment | None:
        """Sizes that meet the first of the broken constraints too."""
        # A dim of 1 broadcasts too, but is seldom what was meant.
        exact = broken[0] if broken[0].relation == ">=" else replace(broken[0], relation="==")
        for group in self._moves(exact, sizes, locked):

            def gap(size: int, group: Sequence[Axis] = group) -> int:
                return exact.gap(self.evaluator(sizes | dict.fromkeys(group, size)))

            for size in _sizes_near(sizes[group[0]], _coefficients(exact), gap):
                moved = sizes | dict.fromkeys(group, size)
                if (size == 1 or not gap(size)) and set(self._broken(moved)) < set(broken):
                    return moved
        return None

    def _moves(self, constraint: Constraint, sizes: Assignment, locked: Collection[Axis]) -> list[list[Axis]]:
        """The groups of axes that might be given one new size, the least disruptive first."""
        axes, symbols = self._axes, free_symbols(constraint.left, constraint.right)
        involved = [axis for axis in reversed(axes.all) if axis.symbol in symbols and axis not in locked]
        involved.sort(key=lambda a: (a in axes.batch, a in axes.tokens, a in axes.cache, a in axes.free))
        # An image whose area is fixed stays square.
        free = [axis for axis in involved if axis in axes.free and axis not in axes.tokens]
        square = [free] if len({sizes[axis] for axis in free}) == 1 < len(free) else []
        singles = [[axis] for axis in involved]
        is_to_a_number = isinstance(constraint.left, int) or isinstance(constraint.right, int)
        starts = square + singles if is_to_a_number else singles + square
        groups = [[a for a in self._with_equals(start, sizes) if a not in locked] for start in starts]
        return groups + [start for start in starts if start not in groups]

    def _with_equals(self, start: Sequence[Axis], sizes: Assignment) -> list[Axis]:
        """The axes, and those of the same size that are their peers or that a constraint ties to them."""
        ties = [
            (self._by_symbol[each.left], self._by_symbol[each.right])
            for each in self._constraints
            if each.left in self._by_symbol and each.right in self._by_symbol
        ]
        group = list(start)
        for axis in group:
            tied = [*self._axes.peers(axis), *(other for pair in ties if axis in pair for other in pair)]
            group += [
                each for each in dict.fromkeys(tied) if each not in group and sizes[each] == sizes[axis]
            ]
        return group


def _coefficients(constraint: Constraint) -> list[int]:
    sides = (side for side in (constraint.left, constraint.right) if isinstance(side, Symbolic))
    return sorted({abs(number) for side in sides for number in side.terms.values()})


def _sizes_near(old: int, factors: Sequence[int], gap: Callable[[int], int]) -> Iterator[int]:
    """Sizes to try in place of `old`: round ones, neighbours, multiples, the root of the gap, and 1."""
    yield from sorted(_ROUND_SIZES, key=lambda size: abs(math.log(size / max(old, 1))))
    neighbours = range(max(2, old - _NEIGHBOURS), old + _NEIGHBOURS + 1)
    yield from sorted(neighbours, key=lambda size: abs(size - old))
    yield from (factor * max(1, round(old / factor)) for factor in factors)
    sizes, start = range(2, _LARGEST), gap(2)
    yield sizes.start + bisect.bisect_left(sizes, True, key=lambda size: gap(size) * start <= 0)
    yield 1
