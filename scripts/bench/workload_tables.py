"""The tables of the suites for batches, padded texts and sizes that were not tuned for."""

import numpy as np

from scripts.bench.layout import Table, cell, error_cell, mean_cell, ratio_cell
from scripts.bench.rows import Contest, Row
from scripts.bench.tables import RUN_HEADER, mean_speedup, run_cells, troubles
from scripts.bench.timing import paired_ratio
from scripts.feeds import load_feed
from scripts.sizes import BATCHES, resized

# The first is the size that was tuned for.
SWEEP = {
    "own": "as tuned",
    "batch1": "batch 1",
    "batch4": "batch 4",
    "batch32": "batch 32",
    "quarter": "¼ the size",
    "fourfold": "4 times the size",
}
LEAST_SPEEDUP = 0.97


def batches(contests: list[Contest]) -> Table:
    """The speed-up at a batch of 32, and an item's time there over its time at the best batch size."""

    def cells(contest: Contest) -> list[str]:
        if not contest.speedup(contest.ours):
            return [contest.model.name, "failed"]
        return [
            contest.model.name,
            cell(contest.original.milliseconds(contest.size), ".0f"),
            ratio_cell(contest.speedup(contest.ours)),
            *(_against_best_batch(row, contest.size) for row in (contest.original, contest.ours)),
            *run_cells(contest),
        ]

    header = ["model", "ms", "speed-up", "an item against the best batch: before", "after", *RUN_HEADER]
    total = ["geometric mean", "", mean_speedup(contests, 1)]
    return Table(header, [list(map(cells, contests)), [total]], troubles(contests), labels=1)


def _against_best_batch(row: Row, size: str) -> str:
    for_an_item = {name: np.divide(seconds, BATCHES[name]) for name, seconds in row.outcome.seconds.items()}
    ratios = {name: paired_ratio(for_an_item[size], seconds).median for name, seconds in for_an_item.items()}
    best = max(ratios, key=ratios.get)
    return f"{ratios[best]:.2f} (at {BATCHES[best]})"


def texts(contests: list[Contest]) -> Table:
    def cells(contest: Contest) -> list[str]:
        mask = load_feed(resized(contest.model, contest.size).sample)["attention_mask"]
        return [
            contest.model.name,
            f"{mask.mean():.0%}",
            cell(contest.original.milliseconds(contest.size), ".0f"),
            ratio_cell(contest.speedup(contest.ours)) or "failed",
            *run_cells(contest),
        ]

    header = ["model", "real tokens", "ms", "speed-up", *RUN_HEADER]
    return Table(header, [list(map(cells, contests))], troubles(contests), labels=1)


def sweep(contests: list[Contest]) -> Table:
    """The speed-up of each model's default result at other sizes. The error is against the original's run."""
    rows, slower, speedups = [], [], {size: [] for size in SWEEP}
    for contest in contests:
        cells = []
        for size, title in SWEEP.items():
            inputs = resized(contest.model, size)
            ratio = contest.speedup(
                contest.ours, "own" if inputs and inputs.sample == contest.model.sample else size
            )
            if ratio is None:
                cells.append(
                    "-" if inputs is None else "failed" if contest.ours.outcome.failure else "too long"
                )
                continue
            cells.append(ratio_cell(ratio))
            speedups[size].append(ratio.median)
            if ratio.median + ratio.margin < LEAST_SPEEDUP:
                slower.append(f"{contest.model.name} ({title})")
        errors = list(contest.ours.outcome.errors.values())
        rows.append([contest.model.name, *cells, error_cell(np.max(errors) if errors else None)])
    total = ["geometric mean", *map(mean_cell, speedups.values())]
    notes = [
        f"Measurably under {LEAST_SPEEDUP}x: {', '.join(slower) or 'none'}.",
        "A dash: the model takes no such size. Too long: one run would take longer than --longest-run.",
    ]
    return Table(["model", *SWEEP.values(), "error"], [rows, [total]], notes + troubles(contests), labels=1)
