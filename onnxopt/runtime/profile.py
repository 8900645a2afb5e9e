"""Where the time goes, by ONNX Runtime's own profiler."""

from __future__ import annotations

import json
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from onnxopt.runtime.process import LOAD_SECONDS, Feed, Runnable, Runtime
from onnxopt.target import CPU_PROVIDER

_SUFFIX = "_kernel_time"
_WARM_UP_RUNS = 2


@dataclass(frozen=True)
class NodeTime:
    """A node of the graph that the runtime made. One in the blocked layout is named after its output."""

    name: str
    op: str
    milliseconds: float
    input_shapes: list[list[int]]
    provider: str = CPU_PROVIDER


def profile(
    runtime: Runtime, model: Runnable, feed: Feed, threads: int | None, runs: int = 3
) -> list[NodeTime]:
    """Each node's time in one run. That of an If, Loop or Scan includes the nodes inside it."""
    total = runs + _WARM_UP_RUNS
    with (
        tempfile.TemporaryDirectory(prefix="onnxopt-") as folder,
        runtime.session(model, optimized=True, threads=threads, profile=Path(folder, "events")) as session,
    ):
        file = runtime.call("profile", session.key, feed, total, timeout=LOAD_SECONDS)
        events = json.loads(Path(file).read_text(encoding="utf-8", errors="replace"), strict=False)
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * total)
    details, run = {}, 0
    for event in events:
        if event["name"].endswith(_SUFFIX):
            times[event["name"]][run] += event["dur"] / 1000
            details[event["name"]] = event["args"]
        run += event["name"] == "model_run"
    return [
        NodeTime(
            name.removesuffix(_SUFFIX),
            details[name]["op_name"],
            statistics.median(each[_WARM_UP_RUNS:]),
            [shape for typed in details[name].get("input_type_shape", ()) for shape in typed.values()],
            details[name]["provider"],
        )
        for name, each in times.items()
    ]
