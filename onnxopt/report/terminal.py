"""The report on one screen."""

from __future__ import annotations

from collections import Counter

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from onnxopt.report.data import Check, Report, Timing
from onnxopt.runtime.sizes import Shapes

_MOST_RULES = 10


def plain(text: str, style: str = "") -> Text:
    """Names come from the model's file, so they must not act as markup or as escape codes."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)


def render(report: Report) -> RenderableType:
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    facts.add_row("rewrites", _rewrites(report))
    facts.add_row("nodes", f"{report.before.nodes:,} -> {report.after.nodes:,}")
    facts.add_row("size", f"{decimal(report.before.bytes)} -> {decimal(report.after.bytes)}")
    facts.add_row("latency", plain(_latency(report)))
    facts.add_row("checked", plain(_checked(report.check)))
    if report.declined:
        facts.add_row("declined", f"{len(report.declined):,}; --report FILE.json has the reasons")
    bugs = [f"Rolled back {r.rule if r.whole_rule else r.id}: {r.reason}" for r in report.rollbacks]
    bugs += [f"The rule {f.rule} failed at {f.node} and was skipped there: {f.reason}" for f in report.faults]
    notes = [
        plain(note)
        for note in (*report.check.notes, *(f.text for f in report.findings if f.is_headline), *report.hints)
    ]
    return Group(_headline(report), facts, *(plain(bug, "yellow") for bug in bugs), *notes)


def _headline(report: Report) -> Text:
    timing = report.timing
    if timing is None:
        speed = "not timed"
    elif timing.outcome == "no change":
        speed = "no change in speed"
    else:
        speed = (
            f"{timing.speedup.median:.2f}x {'faster' if timing.outcome == 'faster' else 'the speed (slower)'}"
        )
    proof = {"end to end": "same outputs", "by region": "checked by region", "none": "not verified"}
    is_gain = timing is not None and timing.outcome == "faster"
    return plain(
        f"{report.output}: {speed}, {proof[report.check.method]}", "bold green" if is_gain else "bold"
    )


def _rewrites(report: Report) -> RenderableType:
    counts = Counter(rewrite.rule for rewrite in report.rewrites).most_common()
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right")
    for rule, count in counts[:_MOST_RULES]:
        table.add_row(f"{count:,}", rule)
    if rest := counts[_MOST_RULES:]:
        table.add_row(f"{sum(count for _, count in rest):,}", f"by {len(rest)} other rules")
    return table if counts else "none"


def _latency(report: Report) -> str:
    timing: Timing | None = report.timing
    if timing is None:
        return "not measured"
    threads = report.environment.threads
    return (
        f"{timing.before_ms.median:.3g} ms -> {timing.after_ms.median:.3g} ms "
        f"({timing.speedup.low:.2f}x to {timing.speedup.high:.2f}x) at {_shapes(timing.shapes)}, "
        f"{'default threads' if threads is None else '1 thread' if threads == 1 else f'{threads} threads'}"
    )


def _shapes(shapes: Shapes) -> str:
    listed = [f"{name}:{','.join(map(str, shape))}" for name, shape in shapes.items()]
    return " ".join(listed[:3]) + (" ..." if len(listed) > 3 else "") or "no input"


def _checked(check: Check) -> str:
    if check.method == "none":
        return "nothing (--no-verify)"
    error = f"largest error {check.largest_error:.1e}"
    if check.method == "by region":
        skipped = f", {check.regions_unchecked:,} could not be run" if check.regions_unchecked else ""
        return f"{check.regions_checked:,} rewrites, each on its own inputs{skipped}; {error}"
    real = sum(not each.generated for each in check.inputs)
    sizes = len({str(each.shapes) for each in check.inputs})
    inputs = " and ".join(
        f"{n} {what}" for n, what in ((real, "real"), (len(check.inputs) - real, "generated")) if n
    )
    return f"end to end on {inputs} inputs of {sizes} size{'s' * (sizes > 1)}; {error}"
