"""Sizes that are known only at run time, as polynomials with whole coefficients.

Each has one normal form, so `==` is a proof of equality. What is no polynomial (a rounded quotient, a
minimum, a broadcast) becomes an atom, which is the same atom whenever its arguments are the same.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

Dim: TypeAlias = "int | Symbolic"
# The name of a function, and its arguments.
_Call: TypeAlias = tuple[str, tuple[Hashable, ...]]

# Beyond this many factors, an expression costs more than it is likely to prove.
_MOST_FACTORS = 32
_serial_numbers = itertools.count()


class _Atom(int):
    """A size that is no polynomial, and is never negative. It is its serial number, which sorts quickly."""

    def __init__(self, _: int) -> None:
        # What it is a function of, if anything.
        self.definition: _Call = ("", ())
        # The least size that it has in any run that the model accepts.
        self.least = 0
        # The functions whose youngest atom this is. They are kept here so that they go when the model does.
        self.functions: dict[_Call, Symbolic] = {}


# The atoms that are multiplied, in order.
Monomial: TypeAlias = tuple[_Atom, ...]


class Symbolic:
    """A polynomial that is not constant. Arithmetic gives a plain int wherever the symbols cancel."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __repr__(self) -> str:
        products = (
            [*map(str, _written(n, monomial)), *(f"#{atom}" for atom in monomial)]
            for monomial, n in sorted(self.terms.items())
        )
        return "+".join(map("*".join, products))

    @property
    def atoms(self) -> list[Dim]:
        return [Symbolic({(atom,): 1}) for monomial in self.terms for atom in monomial]

    @property
    def products(self) -> list[list[Dim]]:
        """The factors of each term, with the constant term last."""
        return [
            [*(Symbolic({(atom,): 1}) for atom in monomial), *_written(n, monomial)]
            for monomial, n in age(self)
        ]

    def __int__(self) -> int:
        raise TypeError(f"{self} is known only at run time")

    def __add__(self, other: Dim) -> Dim:
        return _collect((*self.terms.items(), *_terms(other).items()))

    def __mul__(self, other: Dim) -> Dim:
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _collect((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: int) -> Dim:
        """The quotient rounded down, for a positive divisor."""
        common = math.gcd(divisor, *(n for monomial, n in self.terms.items() if monomial))
        whole = _collect((monomial, n // divisor) for monomial, n in self.terms.items())
        rest = _collect((monomial, n % divisor // common) for monomial, n in self.terms.items())
        return whole if isinstance(rest, int) else whole + _floor(rest, divisor // common)


def _floor(dividend: Symbolic, divisor: int) -> Dim:
    """A rounded quotient. ⌊(⌊a / m⌋ + c) / n⌋ is ⌊(a + m·c) / (m·n)⌋, so that strides compose."""
    variable = dividend - dividend.terms.get((), 0)
    if len(inner := _operands(variable, "floor")) == 2:
        return (inner[0] + inner[1] * (dividend - variable)) // (int(inner[1]) * divisor)
    return function_of("floor", dividend, divisor)


def _written(coefficient: int, monomial: Monomial) -> list[int]:
    """The coefficient as a factor of its term, or nothing where it is a 1 before symbols."""
    return [] if coefficient == 1 and monomial else [coefficient]


def _terms(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Symbolic) else {(): int(dim)}


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    sums = {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}
    return Symbolic(sums) if any(sums) else sums.get((), 0)


def new_symbol() -> Symbolic:
    """A size that is equal to no other, as far as anyone knows."""
    return Symbolic({(_Atom(next(_serial_numbers)),): 1})


def function_of(name: str, *arguments: Hashable) -> Symbolic:
    """A size that depends on nothing but the arguments: the same symbol whenever they are the same."""
    atoms = [atom for item in arguments if isinstance(item, Symbolic) for each in item.terms for atom in each]
    known, call = max(atoms).functions if atoms else {}, (name, arguments)
    if call not in known:
        atom = _Atom(next(_serial_numbers))
        atom.definition = call
        known[call] = Symbolic({(atom,): 1})
    return known[call]


def _operands(dim: Dim, name: str) -> list[Dim]:
    """What `dim` is this function of, such as the minimum: just itself, if it is no such thing."""
    if isinstance(dim, Symbolic) and len(dim.terms) == 1:
        ((monomial, coefficient),) = dim.terms.items()
        function, arguments = monomial[0].definition
        if function == name and coefficient == len(monomial) == 1:
            return [item for item in arguments if isinstance(item, int | Symbolic)]
    return [dim]


def broadcast_sides(dim: Dim) -> list[Dim]:
    """The sizes that were broadcast to give this one, or just the size itself."""
    return _operands(dim, "broadcast")


def are_related(a: Dim, b: Dim) -> bool:
    """Whether some symbol occurs in both, if only as one side of a broadcast."""

    def atoms(dim: Dim) -> set[Dim]:
        own = dim.atoms if isinstance(dim, Symbolic) else []
        sides = (side for atom in own for side in _operands(atom, "broadcast"))
        return {atom for side in sides if isinstance(side, Symbolic) for atom in side.atoms}

    return not atoms(a).isdisjoint(atoms(b))


def depends_on(dim: Hashable, symbol: Dim) -> bool:
    """Whether the symbol occurs in the size, if only as an argument of a function in it."""
    if not isinstance(dim, Symbolic):
        return False
    arguments = (item for monomial in dim.terms for atom in monomial for item in atom.definition[1])
    return symbol in dim.atoms or any(depends_on(item, symbol) for item in arguments)


def age(dim: Dim) -> list[tuple[Monomial, int]]:
    """A sort key: numbers come first, and then the sizes that were met earliest."""
    return sorted(_terms(dim).items(), reverse=True)


def is_unwieldy(dim: Dim) -> bool:
    return isinstance(dim, Symbolic) and sum(map(len, dim.terms)) > _MOST_FACTORS


def product(factors: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for factor in factors:
        result *= factor
    return result


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The result of a division that leaves no remainder at any size, or None."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(_terms(dim).items(), key=lambda term: (len(term[0]), term[0]))

    result: Dim = 0
    atoms, unit = leading(divisor)
    while unit and dividend != 0:
        monomial, coefficient = leading(dividend)
        if coefficient % unit or any(monomial.count(atom) < atoms.count(atom) for atom in atoms):
            return None
        left = list(monomial)
        for atom in atoms:
            left.remove(atom)
        step = _collect([(tuple(left), coefficient // unit)])
        result, dividend = result + step, dividend - step * divisor
    return result if unit else None


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a ≤ b at every size."""
    pairs = itertools.product({a, *_operands(a, "min")}, {b, *_operands(b, "max")})
    return any(_is_never_negative(high - low) for low, high in pairs)


def _is_never_negative(dim: Dim) -> bool:
    terms = _terms(dim).items()
    grows = all(coefficient >= 0 for monomial, coefficient in terms if monomial)
    return grows and sum(n * math.prod(atom.least for atom in monomial) for monomial, n in terms) >= 0


def note_not_negative(dim: Dim) -> None:
    """Learn that the size, if it is a symbol less a number, is 0 or more in every run."""
    offset = _terms(dim).get((), 0)
    (monomial, coefficient), *others = _terms(dim - offset).items()
    if not others and coefficient == len(monomial) == 1:
        monomial[0].least = max(monomial[0].least, -offset)


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller of two numbers that are not negative."""
    return a if at_most(a, b) else b if at_most(b, a) else function_of("min", *sorted((a, b), key=age))


def maximum(a: Dim, b: Dim) -> Dim:
    """The larger of two numbers, one of which is not negative."""
    return b if at_most(a, b) else a if at_most(b, a) else function_of("max", *sorted((a, b), key=age))


def broadcast(sizes: Iterable[Dim]) -> Dim:
    """The size that results where these are broadcast against each other. Any symbol may stand for 1."""
    distinct = {size for size in sizes if size != 1}
    if len(distinct) < 2:
        return distinct.pop() if distinct else 1
    parts = {part for size in distinct for part in _operands(size, "broadcast")}
    ordered = [part for part in sorted(parts, key=age) if not _is_capped(part, parts)]
    if isinstance(ordered[0], int) or len(ordered) == 1:
        return ordered[0]
    return function_of("broadcast", *ordered) if len(ordered) <= _MOST_FACTORS else new_symbol()


def _is_capped(size: Dim, others: set[Dim]) -> bool:
    """Whether the size adds nothing to a broadcast of the others: min(512, n) is 1 only where n is."""
    # Likewise a size that differs from n only where n is 0.
    if (first := _operands(size, "first nonzero")[0]) != size:
        return first in others
    cap, *rest = _operands(size, "min")
    return isinstance(cap, int) and cap > 1 and any(other in others for other in rest)
