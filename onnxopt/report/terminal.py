"""The report on one screen, and the parts that every command's screen is made of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import rich.table
from rich.console import Group, RenderableType
from rich.text import Text

from onnxopt.report import tables, words
from onnxopt.report.data import ReportData
from onnxopt.text import printable, shortened

STYLES = {"good": "bold green", "bad": "bold red", "neutral": "bold"}
_MOST_RULES = 8
# It fires at each layer of a branch or a Loop, and would crowd out the rules that tell what changed.
_UNTALLIED_RULE = "local_weights"
_LONGEST_CELL = 300


def plain(text: str, style: str = "") -> Text:
    """Text that acts neither as markup nor as escape codes."""
    return Text(printable(text), style)


def facts(rows: Mapping[str, str | list[str]]) -> RenderableType:
    grid = rich.table.Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, lines in rows.items():
        grid.add_row(plain(label), Group(*map(plain, [lines] if isinstance(lines, str) else lines)))
    return grid


def table(content: tables.Table, most: int | None = None) -> RenderableType:
    grid = rich.table.Table(box=None, pad_edge=False, header_style="dim", show_header=bool(content.columns))
    for index, column in enumerate(content.columns or [""] * len(content.rows[0])):
        grid.add_column(plain(column), justify="right" if index in content.right else "left", overflow="fold")
    for row in content.rows[:most]:
        grid.add_row(*(plain(shortened(cell, _LONGEST_CELL)) for cell in row))
    rest = len(content.rows) - grid.row_count
    footer = [plain(f"and {rest:,} more; --verbose lists all", "dim")] if rest else []
    header = [plain(""), plain(content.title, "bold")] if content.title else []
    return Group(*header, grid, *footer)


def render(report: ReportData, *, verbose: bool = False) -> RenderableType:
    rules = (rewrite.rule for rewrite in report.rewrites if rewrite.rule != _UNTALLIED_RULE)
    counts = dict(Counter(rules).most_common())
    rows: dict[str, str | list[str]] = {
        "rewrites": words.tally(counts, _MOST_RULES) or "none",
        **words.facts(report),
    }
    if report.declined and not verbose:
        rows["declined"] = f"{len(report.declined):,}; --verbose or --report has the reasons"
    lines = [*(plain(text, "yellow") for text in words.warnings(report)), *map(plain, words.notes(report))]
    headline = plain(f"{words.subject(report)}: {words.verdict(report)}", STYLES[words.mood(report)])
    details = [table(each) for each in tables.details(report)] if verbose else []
    return Group(headline, facts(rows), *lines, *details)
