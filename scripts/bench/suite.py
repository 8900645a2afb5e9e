"""What a comparison consists of. The comparisons themselves are in suites.py."""

from collections.abc import Callable
from dataclasses import dataclass

from scripts.bench import tables
from scripts.bench.contenders import Contender, Tool, Unchanged
from scripts.bench.errors import Metric, largest_difference
from scripts.bench.layout import Table
from scripts.bench.rows import Contest


@dataclass(frozen=True)
class Suite:
    contenders: tuple[Contender, ...]
    models: str = "core"
    """The names and groups that are run when none is given."""
    tables: tuple[Callable[[list[Contest]], Table], ...] = (tables.every_result, tables.means)
    metric: Metric = largest_difference
    heldout: bool = False
    """Whether the error is taken over the held-out set instead of the one timed input."""
    is_checked: bool = True
    """Whether errors are taken against the original with optimizations off, at the second size too."""
    tuned_for: str = "own"
    """A size of scripts/sizes.py."""
    timed: tuple[tuple[str, ...], ...] = (("own",),)
    """The sizes that are timed. Those of an inner tuple take turns, so that they compare with each other."""

    @property
    def tools(self) -> list[Tool]:
        return [each for each in self.contenders if not isinstance(each, Unchanged)]

    @property
    def sizes(self) -> set[str]:
        return {self.tuned_for, *(size for sizes in self.timed for size in sizes)}
