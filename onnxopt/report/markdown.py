"""The report as a pull-request comment or a job summary."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from onnxopt.report import tables, words
from onnxopt.report.data import ReportData
from onnxopt.text import counted, printable, shortened

# GitHub refuses a comment of more than 65,536 characters.
MOST_BYTES = 60_000
_MOST_ROWS = 25
_LONGEST_TEXT = 300
# Whatever could start markup, HTML, an emoji, mathematics or a link. An underscore inside a word cannot.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=[a-z/])|(?<=www)\.", re.IGNORECASE)
# Escaping does not keep GitHub from notifying a user or linking an issue, but an invisible joiner does.
_MENTION = re.compile(r"(?<=[@#])(?=\w)")
_LIST_MARKER = re.compile(r"^(\s*\d*)([-+.)])")


def render(report: ReportData) -> str:
    notes = [*words.warnings(report), *words.notes(report)]
    blocks = [
        f"### {_text(words.subject(report))}: {words.verdict(report)}",
        _grid(
            ("", ""), [(label, text.replace(" -> ", " → ")) for label, text in words.facts(report).items()]
        ),
        "\n".join("- " + _LIST_MARKER.sub(r"\1\\\2", _text(note)) for note in notes),
    ]
    size, details = sum(len(block.encode()) for block in blocks), tables.details(report)
    for index, table in enumerate(details):
        section = _section(table)
        if (size := size + len(section.encode())) > MOST_BYTES:
            blocks.append(f"{counted(len(details) - index, 'more table')}: see the HTML or JSON report.")
            break
        blocks.append(section)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _text(text: str) -> str:
    escaped = _ACTIVE.sub(r"\\\g<0>", shortened(printable(text), _LONGEST_TEXT))
    return _MENTION.sub("&NoBreak;", escaped).strip()


def _section(table: tables.Table) -> str:
    # Markdown is not read on the line of an HTML tag, so a title there is kept to harmless characters.
    title = re.sub(r"[^\w :',.-]", "", table.title)[:_LONGEST_TEXT]
    blocks = (
        f"<details><summary>{title} ({len(table.rows):,})</summary>",
        _text(table.caption),
        _grid(table.columns, table.rows[:_MOST_ROWS], table.right),
        _rest(len(table.rows) - _MOST_ROWS),
        "</details>",
    )
    return "\n\n".join(filter(None, blocks))


def _grid(columns: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    ruler = ["--:" if index in right else "---" for index in range(len(columns))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ruler, *(map(_text, row) for row in rows)))


def _rest(count: int) -> str:
    return f"And {count:,} more, in the HTML or JSON report." if count > 0 else ""
