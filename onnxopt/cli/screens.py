"""The results of the commands other than `optimize`, on a terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType

from onnxopt.report import words
from onnxopt.report.tables import Table, op_counts
from onnxopt.report.terminal import STYLES, facts, plain, render, table
from onnxopt.text import counted

if TYPE_CHECKING:
    from onnxopt import Benchmark, Diff, FolderReport, Inspection, RuleInfo, Verification
    from onnxopt.api.benching import Entry
    from onnxopt.api.diffing import Changes
    from onnxopt.api.folders import FolderEntry

_MOST_ROWS = 10


def _tables(tables: Sequence[Table], verbose: bool) -> list[RenderableType]:
    return [table(each, None if verbose else _MOST_ROWS) for each in tables if each]


def _counts(counts: Mapping[str, int], verbose: bool) -> list[str]:
    return words.tally(counts, len(counts) if verbose else _MOST_ROWS)


def folder(result: FolderReport, verbose: bool) -> RenderableType:
    columns = ("model", "result", "ms", "size", "samples checked", "timed at")
    rows = [(entry.path, *_folder_cells(entry)) for entry in result.models]
    reports = {entry.path: entry.report for entry in result.models if entry.report is not None}
    remarks = [
        plain(f"{path}: {text}", style)
        for path, report in reports.items()
        for texts, style in ((words.warnings(report), "yellow"), (words.observations(report), ""))
        for text in texts
    ]
    hints = dict.fromkeys(hint for report in reports.values() for hint in report.hints)
    machines = dict.fromkeys(
        words.machine(report.environment) for report in reports.values() if report.timing
    )
    conditions = {"machine": list(machines), "copied": [counted(len(result.copied), "other file")]}
    details = [Group("", render(report, verbose=True)) for report in reports.values() if verbose]
    return Group(
        table(Table("", columns, rows, right=(2, 3, 4))),
        "",
        facts({label: lines for label, lines in conditions.items() if lines}),
        *remarks,
        *map(plain, hints),
        *details,
    )


def _folder_cells(entry: FolderEntry) -> tuple[str, ...]:
    if (report := entry.report) is None or entry.error is not None:
        return "failed", "", "", "", ""
    timing, inputs = report.timing, report.check.inputs
    return (
        words.verdict(report),
        ""
        if timing is None
        else " -> ".join(words.number(ms.median) for ms in (timing.before_ms, timing.after_ms)),
        words.facts(report)["size"],
        str(sum(not each.generated for each in inputs) or "none") if inputs else "",
        "" if timing is None else words.shapes(timing.shapes, 1),
    )


def verification(result: Verification) -> RenderableType:
    if result.check is not None:
        headline = plain(f"{result.b} gives the outputs of {result.a}", STYLES["good"])
        return Group(
            headline, facts({"checked": words.checked(result.check)}), *map(plain, result.check.notes)
        )
    rows = {"problem": str(result.problem)}
    if (found := result.divergence) is not None:
        rows["first at"] = f"{found.value}, from the {found.op} node {found.node}: it {found.problem}"
    if result.excuse is not None:
        rows["but"] = f"{result.excuse}, so a correct model could differ too"
    verdict = "gives other outputs than" if result.outcome == "different" else "may or may not equal"
    return Group(plain(f"{result.b} {verdict} {result.a}", STYLES["bad"]), facts(rows))


def benchmark(result: Benchmark, verbose: bool) -> RenderableType:
    first = result.models[0]
    columns = (
        "model",
        "ms",
        "95% interval",
        "load, ms",
        "peak, MB",
        "against the first" * (len(result.models) > 1),
    )
    rows = [
        (
            each.model,
            words.number(each.milliseconds.median),
            f"{words.number(each.milliseconds.low)} to {words.number(each.milliseconds.high)}",
            words.number(each.load_ms),
            "-" if each.peak_mb is None else words.number(each.peak_mb),
            "" if each is first else f"{words.speed(each.speedup)} ({words.interval(each.speedup)})",
        )
        for each in result.models
    ]
    conditions = {"inputs": words.shapes(first.shapes), "machine": words.machine(result.environment)}
    return Group(
        table(Table("", columns, rows, right=(1, 2, 3, 4))),
        "",
        facts(conditions | {"rounds": f"{result.rounds:,}, in turns"}),
        *(
            plain(f"{each.model} does not take that input, and ran at {words.shapes(each.shapes)}.", "yellow")
            for each in result.models
            if each.shapes != first.shapes
        ),
        *(plain(f"{each.model}: {note}", "yellow") for each in result.models for note in each.notes),
        *(plain(f"{each.model}: {words.limit(each.limit)}") for each in result.models if each.limit),
        *_tables([profile for each in result.models for profile in _profiles(each)], verbose),
    )


def _profiles(entry: Entry) -> list[Table]:
    def cost(milliseconds: float) -> tuple[str, str]:
        return words.number(milliseconds), f"{milliseconds / total:.0%}"

    total = sum(entry.ops.values()) or 1.0
    ops = [(*cost(milliseconds), op) for op, milliseconds in entry.ops.items()]
    nodes = [(*cost(node.milliseconds), node.op, node.name) for node in entry.nodes]
    return [
        Table(f"{entry.model} by op", ("ms", "share", "op"), ops, right=(0, 1)),
        Table(f"{entry.model} by node", ("ms", "share", "op", "node"), nodes, right=(0, 1)),
    ]


def difference(result: Diff, verbose: bool) -> RenderableType:
    a, b = result.a, result.b
    if result.same:
        return plain(f"{a.file} and {b.file} have the same interface, nodes and weights", "bold")
    rows = {
        "interface": _amounts(result.interface),
        "nodes": f"{a.graph.nodes:,} -> {b.graph.nodes:,}: {_amounts(result.nodes)}",
        "weights": f"{a.parameters:,} -> {b.parameters:,} parameters; tensors: {_amounts(result.weights)}",
        "size": f"{words.scaled(a.graph.bytes, 'B')} -> {words.scaled(b.graph.bytes, 'B')}",
    }
    tables = [
        *_changes("Interface", result.interface),
        op_counts(a.graph.ops, b.graph.ops),
        *_changes("Nodes", result.nodes),
        *_changes("Weights", result.weights),
    ]
    return Group(plain(f"{a.file} -> {b.file}", "bold"), facts(rows), *_tables(tables, verbose))


def _amounts(changes: Changes) -> str:
    return ", ".join(f"{len(items):,} {how}" for how, items in vars(changes).items() if items) or "the same"


def _changes(what: str, changes: Changes) -> list[Table]:
    return [
        Table(f"{what} {how}", (), [(item.name, item.detail) for item in items])
        for how, items in vars(changes).items()
    ]


def inspection(result: Inspection, verbose: bool) -> RenderableType:
    model, outlook = result.model, result.optimize
    opsets = ", ".join(f"{domain} {version}" for domain, version in model.opsets.items())
    rows: dict[str, str | list[str]] = {
        "made by": model.producer or "unknown",
        "opsets": f"{opsets}; IR {model.ir_version}",
        "loads in": words.loads_in(model.oldest_onnxruntime),
        "inputs": [f"{name}: {declared}" for name, declared in model.inputs.items()] or "none",
        "outputs": [f"{name}: {declared}" for name, declared in model.outputs.items()],
        "parameters": f"{model.parameters:,}, in a model of {words.scaled(model.graph.bytes, 'B')}",
        "FLOPs": _flops(result),
        "nodes": f"{model.graph.nodes:,}",
        "ops": _counts(model.graph.ops, verbose),
        "would apply": _counts(outlook.rewrites, verbose) or "no rule",
        "would leave": counted(outlook.nodes, "node"),
    }
    if outlook.choices:
        rows["would measure"] = _counts(outlook.choices, verbose)
    limit = [f"On one thread, {words.limit(result.limit)}"] if result.limit else []
    return Group(plain(model.file, "bold"), facts(rows), *map(plain, [*limit, *outlook.hints]))


def _flops(result: Inspection) -> str:
    if (flops := result.flops) is None:
        return f"unknown, as the model does not run: {result.failure}"
    total = f"{words.scaled(flops.total)} at {words.shapes(result.shapes or {})}"
    if not flops.uncounted:
        return total
    left_out = f"{counted(flops.uncounted, 'heavy node')} in subgraphs or with no formula"
    return f"{total}, not counting {left_out}" if flops.total else f"unknown: there are only {left_out}"


def rule_list(rules: Sequence[RuleInfo]) -> RenderableType:
    return table(
        Table("", ("family", "rule", "what it does"), [(r.family, r.name, r.summary) for r in rules])
    )
