"""The report as one file that works offline. Rewrites go in as data, and are drawn when opened."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jinja2

from onnxopt.report import tables, words
from onnxopt.report.data import ReportData
from onnxopt.rewrite.journal import NodeRecord
from onnxopt.rules import catalog

_MOST_OPS = 8
# A picture of more nodes than this is no use. The search still finds the others.
_MOST_DRAWN = 24


def render(report: ReportData) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("onnxopt.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    ops = tables.op_counts(report.before.ops, report.after.ops)
    details = (tables.decisions(report), *tables.findings(report), tables.declined(report), ops)
    return environment.get_template("report.html").render(
        report=report,
        words=words,
        op_times=_op_times(report),
        op_times_caption=tables.op_times(report).caption,
        curve=_curve(report),
        data={"groups": _groups(report), "tables": [vars(table) for table in details if table]},
    )


def _op_times(report: ReportData) -> list[tuple[str, float, float]]:
    times = tables.side_by_side(report.profile.before, report.profile.after) if report.profile else []
    if len(rest := times[_MOST_OPS:]) > 1:
        times[_MOST_OPS:] = [
            (f"{len(rest)} others", sum(row[1] for row in rest), sum(row[2] for row in rest))
        ]
    return times


def _groups(report: ReportData) -> list[dict[str, Any]]:
    rewrites = defaultdict(list)
    for each in report.rewrites:
        place = each.id.partition("@")[2]
        rewrites[each.rule].append([place, each.note, _picture(each.removed), _picture(each.added)])
    equations = {rule.name: rule.summary for rule in catalog()}
    return [
        {"rule": rule, "equation": equations.get(rule, ""), "nodes": nodes, "rewrites": rewrites[rule]}
        for rule, _, nodes in tables.rules(report).rows
    ]


def _picture(nodes: list[NodeRecord]) -> list[list[Any]]:
    """Each node as its op, its name and, if it is drawn, the indices of the nodes that it reads."""
    drawn = nodes[:_MOST_DRAWN]
    producers = {name: index for index, node in enumerate(drawn) for name in node.outputs}
    return [
        *([n.op, n.name, sorted({producers[name] for name in n.inputs if name in producers})] for n in drawn),
        *([node.op, node.name] for node in nodes[_MOST_DRAWN:]),
    ]


@dataclass(frozen=True)
class _Curve:
    """Speed against error."""

    points: list[tuple[float, float]]
    budget: float

    @property
    def most_error(self) -> float:
        return _axis_end(max(self.budget, *(error for error, _ in self.points)) or 1.0)

    @property
    def most_speedup(self) -> float:
        return _axis_end(max(1.0, *(speedup for _, speedup in self.points)))


def _axis_end(largest: float) -> float:
    """A little above it, and such that its quarters are round numbers."""
    unit = 10.0 ** math.floor(math.log10(largest / 4))
    return next(end for step in (1.5, 2, 2.5, 5, 10, 15) if (end := 4 * step * unit) > largest)


def _curve(report: ReportData) -> _Curve | None:
    for finding in report.findings:
        if finding.topic == "int8 curve":
            points = [(point["error"], point["speedup"]) for point in finding.data.get("points", ())]
            if finite := sorted(point for point in points if all(map(math.isfinite, point))):
                return _Curve(finite, finding.data["budget"])
    return None
