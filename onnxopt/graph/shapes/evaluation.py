"""The numbers that symbolic dims come to, once the sizes of the inputs are known."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from onnxopt.graph.shapes.symbols import Dim, Symbolic

# By the names that `function_of` is called with.
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: max(sizes) if all(sizes) else 0,
    "first nonzero": lambda first, second: first or second,
    "floor": lambda dividend, divisor: dividend // divisor,
    "quotient": lambda dividend, divisor: dividend // divisor if divisor else 0,
    "scaled": lambda size, scale: int(size * scale),
    "slice": lambda length, start, end, step: len(range(length)[start:end:step]),
    "windows": lambda room, stride: room // stride + 1,
}


class DimEvaluator:
    """Evaluates dims for one assignment of numbers to the inputs' symbols."""

    def __init__(self, sizes: Mapping[Dim, int]) -> None:
        self._known: dict[Dim, int | None] = dict(sizes)

    def __call__(self, dim: Dim) -> int | None:
        """The dim's size, or None if it depends on more than the assignment."""
        if isinstance(dim, int):
            return dim
        if dim not in self._known:
            self._known[dim] = self._computed(dim)
        return self._known[dim]

    def _computed(self, dim: Symbolic) -> int | None:
        if dim.atoms == [dim]:
            name, arguments = _definition(dim)
            numbers = [self(each) if isinstance(each, Symbolic) else each for each in arguments]
            return _FUNCTIONS[name](*numbers) if name in _FUNCTIONS and None not in numbers else None
        total = 0
        for factors in dim.products:
            sizes = [size for factor in factors if (size := self(factor)) is not None]
            if len(sizes) < len(factors):
                return None
            total += math.prod(sizes)
        return total


def free_symbols(*dims: Dim) -> set[Dim]:
    """The symbols that the dims are computed from, and that are not computed themselves."""
    atoms = {atom for dim in dims if isinstance(dim, Symbolic) for atom in dim.atoms}
    pending = list(atoms)
    found: set[Dim] = set()
    for atom in pending:
        assert isinstance(atom, Symbolic)
        if not (arguments := _definition(atom)[1]):
            found.add(atom)
        fresh = {each for item in arguments if isinstance(item, Symbolic) for each in item.atoms} - atoms
        atoms |= fresh
        pending += fresh
    return found


def _definition(atom: Symbolic) -> tuple[str, tuple[object, ...]]:
    """The function that a lone atom stands for, and its arguments."""
    return next(iter(atom.terms))[0].definition
