"""The models that the tools write. Each is kept under .cache/bench/MODEL/, for every suite that needs it."""

import json
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from onnxopt.search.choices.candidates import UNTIMED
from scripts.bench.contenders import Task, Tool
from scripts.bench.cost import run_tool
from scripts.bench.counting import count_nodes, file_bytes
from scripts.files import CACHE, whole

BENCH = CACHE / "bench"

# Which stored results will do: those of the tools as they are now, those of any version, or none.
Reuse = Literal["current", "any", "none"]


@dataclass(frozen=True)
class Result:
    """One run of a tool."""

    made_at: float
    tool_version: str
    model_version: str
    seconds: float
    peak_bytes: int
    failure: str | None = None
    nodes: int | None = None
    file_bytes: int | None = None
    # From onnxopt's report.
    is_exact: bool | None = None
    rollbacks: list[str] | None = None
    faults: list[str] | None = None
    untimed_choices: int | None = None


def path_of(tool: Tool, task: Task) -> Path:
    """Where the tool's model is. Its log and its record are beside it."""
    return BENCH / task.model.name / tool.folder_name(task) / tool.file


def stored(tool: Tool, task: Task, reuse: Reuse = "any") -> Result | None:
    record = path_of(tool, task).with_name("record.json")
    if reuse == "none" or not record.exists():
        return None
    result = Result(**json.loads(record.read_text()))
    is_current = reuse == "any" or result.tool_version == tool.version()
    return result if is_current and result.model_version == _model_version(task) else None


def make(tool: Tool, task: Task) -> Result:
    """Run the tool, and store its result."""
    path = path_of(tool, task)
    shutil.rmtree(path.parent, ignore_errors=True)
    path.parent.mkdir(parents=True)
    log = path.with_name("log.txt")
    cost = run_tool(tool.command(task, path), log)
    if cost.exit_code:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        findings = {"failure": f"exit {cost.exit_code}: {last_line}"}
    else:
        nodes = count_nodes(path) if path.suffix == ".onnx" else None
        findings = {"nodes": nodes, "file_bytes": file_bytes(path), **_reported(path)}
    result = Result(
        time.time(), tool.version(), _model_version(task), cost.seconds, cost.peak_bytes, **findings
    )
    with whole(path.with_name("record.json")) as draft:
        draft.write_text(json.dumps(asdict(result)))
    return result


def _model_version(task: Task) -> str:
    status = task.model.path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}"


def _reported(path: Path) -> dict[str, object]:
    if not (file := path.with_name("report.json")).exists():
        return {}
    report = json.loads(file.read_text("utf-8"))
    decisions = report["tuning"]["decisions"] if report["tuning"] else []
    return {
        "is_exact": report["exact"],
        "rollbacks": [f"{each['id']}: {each['reason']}" for each in report["rollbacks"]],
        "faults": [f"{each['rule']}: {each['reason']}" for each in report["faults"]],
        "untimed_choices": sum(each["reason"] == UNTIMED for each in decisions),
    }
