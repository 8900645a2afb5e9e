"""One model's contest: run each tool, examine what it wrote, then time the results together."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from scripts.bench.cost import Cost, run_tool
from scripts.bench.examine import Findings, examine
from scripts.bench.isolation import Failure, isolated
from scripts.bench.suites import Contender, Peer, Settings, Suite
from scripts.bench.timing import Timing, time_interleaved
from scripts.environments import requirements
from scripts.files import CACHE, sha256, whole
from scripts.manifest import Model

ORIGINAL = "original"


@dataclass
class Row:
    """One tool on one model. It has either a failure, or findings and a timing."""

    model: Model
    tool: str
    path: Path
    is_peer: bool = False
    cost: Cost | None = None
    findings: Findings | None = None
    timing: Timing | None = None
    failure: str | None = None


def contest(model: Model, suite: Suite, settings: Settings) -> list[Row]:
    rows = [Row(model, ORIGINAL, model.path)]
    rows += [_optimize(model, contender, settings) for contender in suite.contenders]

    for row in _standing(rows):
        try:
            row.findings = isolated(examine, row.path, model, suite, settings.threads)
        except Failure as failure:
            if row.tool == ORIGINAL:
                raise
            row.failure = f"result does not run: {failure}"

    timed = _standing(rows)
    sample = model.other_sample if settings.time_other_size else model.sample
    paths = [row.path for row in timed]
    timings = isolated(time_interleaved, paths, sample, settings.threads, settings.seconds)
    for row, timing in zip(timed, timings, strict=True):
        row.timing = timing
    return rows


def _standing(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not row.failure]


def _optimize(model: Model, contender: Contender, settings: Settings) -> Row:
    """Run a tool, unless it is a peer that has already had this model."""
    folder = CACHE / "bench" / model.name / contender.name
    row = Row(model, contender.name, folder / "model.onnx", isinstance(contender, Peer))
    log = folder / "log.txt"
    record = folder / _record_name(model, contender) if row.is_peer else None

    if record and record.exists() and not settings.redo:
        row.cost = Cost(**json.loads(record.read_text()))
    else:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            row.cost = isolated(run_tool, contender.command(model, row.path, settings), log)
        except Failure as failure:
            row.failure = f"did not start: {failure}"
            return row
        if record:
            with whole(record) as draft:
                draft.write_text(json.dumps(asdict(row.cost)))

    if row.cost.exit_code:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        row.failure = f"exit {row.cost.exit_code}: {last_line}"
    return row


def _record_name(model: Model, peer: Peer) -> str:
    """Made of what the peer's result depends on, so that a stale record is never found."""
    sources = model.path, requirements(peer.environment), Path(__file__).with_name("peers.py")
    return "-".join(sha256(source)[:8] for source in sources) + ".json"
