"""Where the time goes, by ONNX Runtime's own profiler."""

from __future__ import annotations

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from onnxopt.runtime.kernels import products
from onnxopt.runtime.process import LOAD_SECONDS, Feed, Runnable, Runtime
from onnxopt.target import CPU_PROVIDER

_SUFFIX = "_kernel_time"
_WARM_UP_RUNS = 2

_Event: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class NodeTime:
    """A node of the graph that the runtime made. One in the blocked layout is named after its output."""

    name: str
    op: str
    milliseconds: float
    input_shapes: list[list[int]]
    provider: str = CPU_PROVIDER
    output_shapes: list[list[int]] = field(default_factory=list)
    # In one run, and so over all the iterations of a loop. The shapes are those of the last call.
    calls: int = 1
    multiply_adds: int | None = None
    # How often a call uses each of its weights. Like `multiply_adds`, it is None where it is not counted.
    weight_reuse: int | None = None


def leaves(nodes: Iterable[NodeTime]) -> list[NodeTime]:
    """The nodes whose times add up to the model's: all but If, Loop and Scan."""
    return [node for node in nodes if node.op not in ("If", "Loop", "Scan")]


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
    calls: dict[str, list[list[_Event]]] = defaultdict(lambda: [[] for _ in range(total)])
    run = 0
    for event in events:
        if event["name"].endswith(_SUFFIX):
            calls[event["name"].removesuffix(_SUFFIX)][run].append(event)
        run += event["name"] == "model_run"
    return [_node_time(name, by_run) for name, by_run in calls.items()]


def _node_time(name: str, by_run: Sequence[Sequence[_Event]]) -> NodeTime:
    milliseconds = [sum(event["dur"] for event in events) / 1000 for events in by_run[_WARM_UP_RUNS:]]
    calls = [event["args"] for event in next(events for events in reversed(by_run) if events)]
    op, last = calls[-1]["op_name"], calls[-1]
    counts = [products(op, _shapes(call, "input"), _shapes(call, "output")) for call in calls]
    counted = [count for count in counts if count is not None]
    return NodeTime(
        name,
        op,
        statistics.median(milliseconds),
        _shapes(last, "input"),
        last["provider"],
        _shapes(last, "output"),
        len(calls),
        sum(count.multiply_adds for count in counted) if counted else None,
        max((count.reuse for count in counted), default=None),
    )


def _shapes(call: _Event, side: str) -> list[list[int]]:
    return [shape for typed in call.get(f"{side}_type_shape", ()) for shape in typed.values()]
