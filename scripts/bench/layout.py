"""A table of text, for the terminal and for Markdown, and the wording of its cells."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

import rich.box
import rich.console
import rich.table
from rich.text import Text

from scripts.bench.timing import Ratio

MB = 1e6


@dataclass(frozen=True)
class Table:
    header: list[str]
    sections: list[list[list[str]]]
    notes: list[str]
    labels: int = 2
    """How many leading columns hold names, and are set flush left."""

    def for_terminal(self) -> rich.console.Group:
        table = rich.table.Table(box=rich.box.HORIZONTALS, pad_edge=False, collapse_padding=True)
        for index, title in enumerate(self.header):
            table.add_column(title, justify="left" if index < self.labels else "right", overflow="fold")
        for section in self.sections:
            for cells in section:
                table.add_row(*cells, end_section=cells is section[-1])
        return rich.console.Group(table, *map(Text, self.notes))

    def as_markdown(self) -> str:
        rule = ["---" if index < self.labels else "--:" for index in range(len(self.header))]
        lines = [self.header, rule, *(cells for section in self.sections for cells in section)]
        table = "".join(f"| {' | '.join(cells + [''] * (len(rule) - len(cells)))} |\n" for cells in lines)
        return "\n".join([table, *(f"- {note}" for note in self.notes)]).rstrip()


def cell(value: float | None, form: str = "") -> str:
    return "" if value is None else format(value, form)


def ratio_cell(ratio: Ratio | None) -> str:
    return "" if ratio is None else f"{ratio.median:.2f}x ±{ratio.margin:.2f}"


def error_cell(error: float | None) -> str:
    return "fails" if error is not None and math.isnan(error) else cell(error, ".1e")


def mean_cell(values: Iterable[float | None], form: str = ".2f", unit: str = "x") -> str:
    """The geometric mean, and of how many if some have no figure."""
    values = list(values)
    if not (known := [value for value in values if value is not None]):
        return ""
    count = "" if len(known) == len(values) else f" ({len(known)} of {len(values)})"
    return f"{statistics.geometric_mean(known):{form}}{unit}{count}"
