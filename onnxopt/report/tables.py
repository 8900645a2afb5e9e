"""The report's details as tables of plain text, which any view can lay out."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnxopt.report import words
from onnxopt.report.data import ReportData
from onnxopt.rewrite.journal import Finding
from onnxopt.search.plan import ORIGINAL, Decision
from onnxopt.text import some


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The columns that hold numbers.
    right: Collection[int] = ()
    caption: str = ""

    def __bool__(self) -> bool:
        return bool(self.rows)


def details(report: ReportData) -> list[Table]:
    ops = op_counts(report.before.ops, report.after.ops)
    every = (rules(report), op_times(report), decisions(report), *findings(report), declined(report), ops)
    return [table for table in every if table]


def rules(report: ReportData) -> Table:
    counts: Counter[str] = Counter()
    gains: Counter[str] = Counter()
    for rewrite in report.rewrites:
        counts[rewrite.rule] += 1
        gains[rewrite.rule] += len(rewrite.added) - len(rewrite.removed)
    rows = [(rule, f"{count:,}", f"{gains[rule]:+,}") for rule, count in counts.most_common()]
    return Table("Rewrites", ("rule", "times", "nodes"), rows, right=(1, 2))


def side_by_side(before: Mapping[str, float], after: Mapping[str, float]) -> list[tuple[str, float, float]]:
    """The largest first."""
    rows = [(key, before.get(key, 0), after.get(key, 0)) for key in {**before, **after}]
    return sorted(rows, key=lambda row: -max(row[1:]))


def op_counts(before: Mapping[str, int], after: Mapping[str, int]) -> Table:
    rows = [(op, f"{a:,}", f"{b:,}", f"{b - a:+,}") for op, a, b in side_by_side(before, after) if a != b]
    return Table("Op counts that changed", ("op", "before", "after", "change"), rows, right=(1, 2, 3))


def op_times(report: ReportData) -> Table:
    times = side_by_side(report.profile.before, report.profile.after) if report.profile else []
    return Table(
        "Time by op type",
        ("op", "before, ms", "after, ms"),
        [(op, words.number(before), words.number(after)) for op, before, after in times],
        right=(1, 2),
        caption="The latency, split by the runtime's profile of the ops that it runs after its own fusions.",
    )


def decisions(report: ReportData) -> Table:
    every = report.tuning.decisions if report.tuning else []
    ordered = sorted(every, key=lambda each: (each.chosen is None, -each.milliseconds.get(ORIGINAL, 0)))
    return Table(
        "The tuner's decisions",
        ("node", "rule", "chosen", "candidates, ms", "why"),
        [(each.node, each.rule, _chosen(each), _candidates(each), each.reason) for each in ordered],
        caption=f"They hold for {words.machine(report.environment)}.",
    )


def _chosen(decision: Decision) -> str:
    return ORIGINAL if decision.chosen is None else decision.chosen or "applied"


def _candidates(decision: Decision) -> str:
    timed = sorted((ms, name) for name, ms in decision.milliseconds.items() if math.isfinite(ms or 0))
    return "; ".join(f"{name or 'applied'}: {words.number(ms)}" for ms, name in timed)


def findings(report: ReportData) -> list[Table]:
    topics: dict[str, list[Finding]] = defaultdict(list)
    for finding in report.findings:
        topics[finding.topic].append(finding)
    return [
        Table(f"Findings: {topic}", ("subject", "finding"), [(each.subject, each.text) for each in found])
        for topic, found in topics.items()
    ]


def declined(report: ReportData) -> Table:
    places: dict[tuple[str, str], list[str]] = defaultdict(list)
    for refusal in report.declined:
        places[refusal.rule, refusal.reason].append(refusal.node)
    ordered = sorted(places.items(), key=lambda item: -len(item[1]))
    return Table(
        "Declined",
        ("rule", "times", "why", "at"),
        [(rule, f"{len(nodes):,}", reason, some(nodes)) for (rule, reason), nodes in ordered],
        right=(1,),
        caption="The rule's structure was there, but one of its guards failed.",
    )
