"""The tables of the suites that run each model at one size. Each is a function of the contests."""

import textwrap
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from scripts.bench.layout import MB, Table, cell, error_cell, mean_cell, ratio_cell
from scripts.bench.results import Result
from scripts.bench.rows import Contest, Row

# An exact result is wrong if its error is above this, and above ten times that of the runtime alone.
LARGEST_ERROR = 1e-4
NOISE_FACTOR = 10


def every_result(contests: list[Contest]) -> Table:
    def cells(contest: Contest, row: Row) -> list[str]:
        result, errors, is_original = row.result, row.outcome.errors, row is contest.original
        if not errors:
            return ["", row.name, "failed"]
        return [
            contest.model.name if is_original else "",
            row.name,
            cell(row.milliseconds(contest.size), ".2f"),
            "" if is_original else ratio_cell(contest.speedup(row)),
            error_cell(errors.get(contest.size)),
            error_cell(errors.get("other")),
            cell(result.nodes if result else contest.nodes),
            cell((result or contest).file_bytes / MB, ".2f"),
            *([f"{result.seconds:.1f}", f"{result.peak_bytes / MB:.0f}"] if result else []),
        ]

    header = ["model", "tool", "ms", "speed-up", "error", "other size", "nodes", "MB", "tool s", "tool MB"]
    return Table(header, [[cells(each, row) for row in each.rows] for each in contests], troubles(contests))


def means(contests: list[Contest]) -> Table:
    """Geometric means for each group and tool, with nodes and size as shares of the original's."""

    def cells(members: list[Contest], index: int) -> list[str]:
        def mean(figure: Callable[[Contest, Row], float | None], form: str = ".2f") -> str:
            rows = [(each, each.rows[index]) for each in members]
            return mean_cell((figure(each, row) for each, row in rows if _has_file(row)), form, "")

        return [
            members[0].rows[index].name,
            mean_speedup(members, index),
            mean(lambda each, row: row.result.nodes and row.result.nodes / each.nodes),
            mean(lambda each, row: row.result.file_bytes / each.file_bytes),
            mean(lambda _, row: row.result.seconds, ".1f"),
            mean(lambda _, row: row.result.peak_bytes / MB, ".0f"),
        ]

    sections = [
        [[group if index == 1 else "", *cells(members, index)] for index in range(1, len(members[0].rows))]
        for group, members in _with_total(by_group(contests)).items()
    ]
    return Table(["geometric mean", "tool", "speed-up", "nodes", "size", "tool s", "tool MB"], sections, [])


def speed_by_model(contests: list[Contest]) -> Table:
    def cells(contest: Contest) -> list[str]:
        return [
            contest.model.group,
            contest.model.name,
            cell(contest.original.milliseconds(contest.size), ".2f"),
            *(ratio_cell(contest.speedup(row)) or "failed" for row in contest.rows[1:]),
            *run_cells(contest),
        ]

    header = ["group", "model", "ms", *(row.name for row in contests[0].rows[1:]), *RUN_HEADER]
    sections = [list(map(cells, members)) for members in by_group(contests).values()]
    return Table(header, sections, troubles(contests))


def speed_by_group(contests: list[Contest]) -> Table:
    def cells(group: str, members: list[Contest]) -> list[str]:
        made = [each.ours.result for each in members if each.ours and _has_file(each.ours)]
        return [
            group,
            str(len(members)),
            *(mean_speedup(members, index) for index in range(1, len(members[0].rows))),
            str(sum(len(result.rollbacks) for result in made)),
            str(sum(result.untimed_choices for result in made)),
            cell(max((result.seconds for result in made), default=None), ".0f"),
        ]

    tools = [row.name for row in contests[0].rows[1:]]
    header = ["geometric mean", "models", *tools, "rollbacks", "untimed choices", "longest run, s"]
    rows = [cells(group, members) for group, members in _with_total(by_group(contests)).items()]
    return Table(header, [rows], [], labels=1)


def rightness(contests: list[Contest]) -> Table:
    """Errors and rollbacks alone. It shows no time, so it may be run on the zoo's unseen half."""

    def cells(contest: Contest) -> list[str]:
        errors = (error_cell(_largest_error(row)) for row in (contest.original, contest.ours))
        result = contest.ours.result
        counts = [str(len(result.rollbacks)), str(len(result.faults))] if _has_file(contest.ours) else []
        return [contest.model.name, *errors, *counts]

    header = ["model", "the runtime's own error", "error", "rollbacks", "faults"]
    return Table(header, [list(map(cells, contests))], troubles(contests), labels=1)


def nodes(contests: list[Contest]) -> Table:
    counts = {each.model.name: _against_better_peer(each, lambda result: result.nodes) for each in contests}
    compared = {name: pair for name, pair in counts.items() if None not in pair}
    behind = [name for name, (ours, peer) in compared.items() if ours > peer]
    rows = [[each.model.name, str(each.nodes), *map(cell, counts[each.model.name])] for each in contests]
    share = mean_cell((ours / peer for ours, peer in compared.values()), unit="")
    notes = [
        f"A peer leaves fewer nodes on {len(behind)} of {len(compared)} models" + _listed(behind),
        f"onnxopt leaves {share} of the better peer's nodes.",
    ]
    return Table(["model", "nodes", "ours", "better peer"], [rows], notes + troubles(contests), labels=1)


def tool_costs(contests: list[Contest]) -> Table:
    figures = {
        each.model.name: [
            *_against_better_peer(each, lambda result: result.seconds),
            *_against_better_peer(each, lambda result: result.peak_bytes / MB),
        ]
        for each in contests
    }
    forms = ".1f", ".1f", ".0f", ".0f"
    rows = [[name, *map(cell, values, forms)] for name, values in figures.items()]
    columns = zip(*figures.values(), strict=True)
    total = [
        "geometric mean",
        *(mean_cell(each, form, "") for each, form in zip(columns, forms, strict=True)),
    ]
    return Table(["model", "our s", "peer's s", "our MB", "peer's MB"], [rows, [total]], [], labels=1)


def _against_better_peer(contest: Contest, figure: Callable[[Result], float]) -> list[float | None]:
    """onnxopt's figure, and the lowest among the peers whose results are right."""
    peers = [figure(row.result) for row in contest.others if is_right(row, contest.original)]
    return [figure(contest.ours.result) if _has_file(contest.ours) else None, min(peers, default=None)]


def in_openvino(contests: list[Contest]) -> Table:
    """Whether a portable result gives ONNX Runtime's outputs in OpenVINO, where the original does."""
    rows, comparable, lost = [], [], []
    for contest in contests:
        (original,) = contest.others
        errors = [error_cell(_largest_error(row)) or "fails" for row in (original, contest.ours)]
        rows.append([contest.model.name, *errors])
        if is_right(original, contest.original):
            comparable.append(contest.model.name)
            if not is_right(contest.ours, original):
                lost.append(contest.model.name)
    verdict = f"Of the {len(comparable)} originals that are right in OpenVINO, {len(lost)} results are not"
    header = ["model", "error of the original", "error of the portable result"]
    return Table(header, [rows], [verdict + _listed(lost), *troubles(contests, judge=False)], labels=1)


RUN_HEADER = ["error", "rollbacks", "untimed choices", "run, s"]


def run_cells(contest: Contest) -> list[str]:
    """How onnxopt's own run went."""
    if contest.ours is None or not _has_file(contest.ours):
        return []
    result = contest.ours.result
    counts = len(result.rollbacks), result.untimed_choices
    return [error_cell(_largest_error(contest.ours)), *map(str, counts), f"{result.seconds:.0f}"]


def mean_speedup(contests: list[Contest], index: int, size: str | None = None) -> str:
    ratios = (each.speedup(each.rows[index], size) for each in contests)
    return mean_cell(ratio and ratio.median for ratio in ratios)


def is_right(row: Row, baseline: Row) -> bool:
    """Whether an exact result ran at every size, with no more than rounding errors."""
    error, noise = _largest_error(row), _largest_error(baseline) or 0.0
    return not row.outcome.failure and error is not None and error <= max(LARGEST_ERROR, NOISE_FACTOR * noise)


def troubles(contests: list[Contest], *, judge: bool = True) -> list[str]:
    """A note for each failure, rollback and fault, and for each exact result of onnxopt's that is wrong."""
    notes = []
    for contest in contests:
        for row in contest.rows:
            found = [row.outcome.failure] if row.outcome.failure else []
            if row is contest.ours and _has_file(row):
                found += [f"rolled back {each}" for each in row.result.rollbacks]
                found += [f"fault in {each}" for each in row.result.faults]
                if judge and row.result.is_exact and "other" in row.outcome.errors:
                    found += [] if is_right(row, contest.original) else ["THE RESULT IS WRONG"]
            notes += [f"{row.name} on {contest.model.name}: {textwrap.shorten(each, 300)}" for each in found]
    return notes


def by_group(contests: list[Contest]) -> dict[str, list[Contest]]:
    groups = defaultdict(list)
    for contest in contests:
        groups[contest.model.group].append(contest)
    return groups


def _with_total(groups: dict[str, list[Contest]]) -> dict[str, list[Contest]]:
    everything = [contest for members in groups.values() for contest in members]
    return groups | {"all": everything} if len(groups) > 1 else groups


def _has_file(row: Row) -> bool:
    return row.result is not None and not row.result.failure


def _largest_error(row: Row) -> float | None:
    """NaN if the model failed at some size."""
    return float(np.max(list(row.outcome.errors.values()))) if row.outcome.errors else None


def _listed(names: list[str]) -> str:
    return f": {', '.join(names)}." if names else "."
