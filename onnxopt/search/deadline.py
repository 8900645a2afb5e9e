"""The time that `--tune` allows, and the parts into which the searches divide it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Deadline:
    """A span of time on a clock. Once it has passed, a search measures only what it cannot do without."""

    clock: Callable[[], float]
    start: float
    seconds: float

    @property
    def seconds_left(self) -> float:
        return self.start + self.seconds - self.clock()

    @property
    def has_passed(self) -> bool:
        return self.seconds_left <= 0

    def first(self, share: float) -> Deadline:
        """The end of that share of the span, counted from its start."""
        return replace(self, seconds=share * self.seconds)

    def next(self, share: float) -> Deadline:
        """That share of the span, counted from now."""
        return replace(self.first(share), start=self.clock())

    def rest(self, at_least: float) -> Deadline:
        """What is left of the span. If an earlier step overran, it is still the share `at_least`."""
        return replace(self, start=self.clock(), seconds=max(self.seconds_left, at_least * self.seconds))
