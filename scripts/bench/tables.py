"""The rows of a benchmark as tables of text, for the terminal and for Markdown."""

import textwrap
from collections import defaultdict
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

import rich.box
import rich.console
import rich.table
from rich.text import Text

from scripts.bench.contest import ORIGINAL, Row
from scripts.bench.examine import Findings

MB = 1e6
LABELS = 2  # the leading columns, which hold names and are set flush left


@dataclass(frozen=True)
class Table:
    header: list[str]
    sections: list[list[list[str]]]
    notes: list[str]

    def for_terminal(self) -> rich.console.Group:
        table = rich.table.Table(box=rich.box.HORIZONTALS, pad_edge=False, collapse_padding=True)
        for index, title in enumerate(self.header):
            table.add_column(title, justify="left" if index < LABELS else "right", overflow="fold")
        for section in self.sections:
            for cells in section:
                table.add_row(*cells, end_section=cells is section[-1])
        return rich.console.Group(table, *map(Text, self.notes))

    def as_markdown(self) -> str:
        rule = ["---" if index < LABELS else "--:" for index in range(len(self.header))]
        lines = [self.header, rule, *(cells for section in self.sections for cells in section)]
        table = "".join(f"| {' | '.join(cells + [''] * (len(rule) - len(cells)))} |\n" for cells in lines)
        return "\n".join([table, *(f"- {note}" for note in self.notes)]).rstrip()


def results_table(contests: list[list[Row]]) -> Table:
    header = ["model", "tool", "ms", "speed-up", "error", "other size", "nodes", "MB", "tool s", "tool MB"]
    notes = [
        f"{row.tool} on {row.model.name}: {textwrap.shorten(row.failure, 400)}"
        for rows in contests
        for row in rows
        if row.failure
    ]
    return Table(header, [[_cells(row) for row in rows] for rows in contests], notes)


def _cells(row: Row) -> list[str]:
    if row.failure:
        return ["", row.tool, "failed"]
    timing, findings, is_original = row.timing, row.findings, row.tool == ORIGINAL
    return [
        row.model.name if is_original else "",
        row.tool,
        f"{timing.seconds * 1e3:.2f}",
        "" if is_original else f"{timing.speedup:.2f}x ±{timing.margin:.2f}",
        f"{findings.error:.1e}",
        f"{findings.other_error:.1e}",
        str(findings.nodes),
        f"{findings.file_bytes / MB:.2f}",
        *([] if is_original else [f"{row.cost.seconds:.1f}", f"{row.cost.peak_bytes / MB:.0f}"]),
    ]


class _Score(NamedTuple):
    """One tool on one model, relative to the original where that has a figure. Lower is better throughout."""

    latency: float
    nodes: float
    size: float
    tool_seconds: float
    tool_bytes: float


def means_table(contests: list[list[Row]]) -> Table:
    """Geometric means for each group, and over all the groups when there are several."""
    groups = defaultdict(list)
    for rows in contests:
        groups[rows[0].model.group].append(_scores(rows))
    if len(groups) > 1:
        groups["all"] = [scores for members in groups.values() for scores in members]
    header = ["geometric mean", "tool", "models", "speed-up", "nodes", "size", "tool s", "tool MB"]
    sections = [
        [
            ["" if index else group, tool, *_means([scores[tool] for scores in members])]
            for index, tool in enumerate(members[0])
        ]
        for group, members in groups.items()
    ]
    return Table(header, sections, [])


def _scores(rows: list[Row]) -> dict[str, _Score | None]:
    original, *results = rows
    scores = {row.tool: None if row.failure else _score(row, original.findings) for row in results}
    peers = [scores[row.tool] for row in results if row.is_peer]
    if len(peers) > 1:
        best = [min(column) for column in zip(*filter(None, peers), strict=True)]
        scores["best peer"] = _Score(*best) if best else None
    return scores


def _score(row: Row, original: Findings) -> _Score:
    nodes, size = row.findings.nodes / original.nodes, row.findings.file_bytes / original.file_bytes
    return _Score(1 / row.timing.speedup, nodes, size, row.cost.seconds, row.cost.peak_bytes)


def _means(scores: list[_Score | None]) -> list[str]:
    done = list(filter(None, scores))
    count = f"{len(done)} of {len(scores)}"
    if not done:
        return [count]
    mean = _Score(*map(geometric_mean, zip(*done, strict=True)))
    ratios = [f"{1 / mean.latency:.2f}x", f"{mean.nodes:.2f}", f"{mean.size:.2f}"]
    return [count, *ratios, f"{mean.tool_seconds:.1f}", f"{mean.tool_bytes / MB:.0f}"]
