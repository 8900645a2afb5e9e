"""The suites for int8 and int4, and their table."""

import math
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from scripts.bench.contenders import Onnxopt, Peer, Task
from scripts.bench.errors import relative_l2
from scripts.bench.layout import Table, cell, mean_cell
from scripts.bench.rows import Contest, Row
from scripts.bench.suite import Suite
from scripts.bench.tables import mean_speedup, troubles
from scripts.environments import module_command
from scripts.files import ROOT
from scripts.manifest import CORPUS, Model


def further_inputs(model: Model, kind: Literal["untouched", "text", "prefills"]) -> Path:
    """A folder that scripts/corpus/inputs/narrow.py writes, on first use."""
    folder = CORPUS / f"{model.name}.{kind}"
    if not folder.exists():
        command = module_command("data", "scripts.corpus.inputs.narrow", kind, model.name, folder)
        subprocess.run(command, check=True, cwd=ROOT)
    return folder


@dataclass(frozen=True)
class OnnxoptWithPrefills(Onnxopt):
    """onnxopt with a decoder's prefill calls among its samples, as a recording has them."""

    def command(self, task: Task, output: Path) -> list[str]:
        return [*super().command(task, output), "--sample", str(further_inputs(task.model, "prefills"))]


def speed_error_size(contests: list[Contest]) -> Table:
    """For each tool: its speed-up, its error on the held-out inputs, and its share of the original's size."""

    def share(contest: Contest, row: Row) -> float | None:
        return row.result.file_bytes / contest.file_bytes if row.result and row.result.file_bytes else None

    def cells(contest: Contest, row: Row) -> list[str]:
        if (speedup := contest.speedup(row)) is None:
            return ["fails", ""]
        return [
            f"{speedup.median:.2f}x at {cell(row.outcome.errors.get(contest.size), '.3f')}",
            cell(share(contest, row), ".3f"),
        ]

    tools = range(1, len(contests[0].rows))
    header = ["model", *(title for index in tools for title in (contests[0].rows[index].name, "size"))]
    lines = [
        [each.model.name, *(text for row in each.rows[1:] for text in cells(each, row))] for each in contests
    ]
    means = ["geometric mean"]
    for index in tools:
        means += [
            mean_speedup(contests, index),
            mean_cell((share(each, each.rows[index]) for each in contests), unit=""),
        ]
    return Table(header, [lines, [means]], [*troubles(contests), *_useless(contests)], labels=1)


def _useless(contests: list[Contest]) -> Iterator[str]:
    """A note for each result whose speed says little, as it does not compute what the original does."""
    for contest in contests:
        for row in contest.rows:
            errors, subject = row.outcome.errors, f"{row.name} on {contest.model.name}"
            if errors.get(contest.size, 0) >= 1:
                yield f"{subject}: its outputs are further from the original's than zeros would be."
            if math.inf in errors.values():
                yield f"{subject}: at one size it gives a wrong shape or NaN. It is loaded again to be timed."


def _suite(models: str, *contenders: Onnxopt | Peer) -> Suite:
    return Suite(contenders, models, (speed_error_size,), metric=relative_l2, heldout=True)


INT8 = Onnxopt("--precision int8")
INT4 = OnnxoptWithPrefills("--precision int4")
LIFTED = Onnxopt("--precision int8 --max-error 100")
EXACT = Onnxopt(name="onnxopt, exact")
NNCF = Peer("nncf_int8", "openvino", "narrow_peers", runtime="openvino", file="model.xml")

NARROW_SUITES = {
    "int8": _suite("transformer", INT8, Peer("quantize_dynamic"), NNCF),
    "int8-mobile": _suite("ocr4det ocr4rec ocrcls dnsmos", INT8, EXACT, Peer("quantize_static"), NNCF),
    "int8-lifted": _suite("ocr4rec recent", LIFTED, NNCF),
    "int8-decoders": _suite("decoder", INT8, Peer("quantize_dynamic_in_branches", module="narrow_peers")),
    "int4": _suite("smollm2", INT4, Peer("ort_int4", module="narrow_peers")),
}
