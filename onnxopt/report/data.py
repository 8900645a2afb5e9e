"""The report. Its JSON form is these fields, as they are."""

from __future__ import annotations

import os
import platform
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Literal

from onnxopt.check.reference import Verdict
from onnxopt.check.regions import RegionCheck
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind
from onnxopt.inputs.axes import Shapes
from onnxopt.report.document import Document
from onnxopt.rewrite.journal import Finding, Refusal, Rewrite
from onnxopt.runtime.limit import Limit
from onnxopt.runtime.process import Runtime
from onnxopt.runtime.profile import NodeTime, leaves
from onnxopt.runtime.timing import Estimate, Race, outcome
from onnxopt.search.plan import Plan
from onnxopt.target import CPU_PROVIDER


@dataclass(frozen=True)
class Summary:
    # Subgraphs included, Constant nodes not.
    nodes: int
    bytes: int
    ops: dict[str, int]

    @classmethod
    def of(cls, model: Model, size: int) -> Summary:
        ops = Counter(kind(node) for node in model.nodes() if kind(node) != "Constant")
        return cls(ops.total(), size, dict(ops.most_common()))


@dataclass(frozen=True)
class Environment:
    onnxopt: str
    onnxruntime: str
    cpu: str
    cores: int | None
    # None stands for ONNX Runtime's own choice.
    threads: int | None
    provider: str = CPU_PROVIDER

    @classmethod
    def here(cls, runtime: Runtime, threads: int | None) -> Environment:
        version = runtime.call("version")
        return cls(metadata.version("onnxopt"), version, _cpu(), os.cpu_count(), threads, runtime.provider)


def _cpu() -> str:
    """On Linux, `platform.processor()` gives no more than the architecture."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, None) or platform.processor() or platform.machine()


@dataclass(frozen=True)
class CheckedInput:
    shapes: Shapes
    generated: bool


@dataclass(frozen=True)
class Check:
    method: Literal["end to end", "by region", "none"]
    # As a share of each output's scale.
    largest_error: float | None = None
    inputs: list[CheckedInput] = field(default_factory=list)
    regions_checked: int = 0
    regions_unchecked: int = 0
    notes: list[str] = field(default_factory=list)

    @classmethod
    def skipped(cls) -> Check:
        return cls("none")

    @classmethod
    def of(cls, verdict: Verdict, regions: RegionCheck | None = None) -> Check:
        inputs = [CheckedInput(trial.shapes, not trial.is_real) for trial in verdict.trials]
        if regions is None:
            return cls("end to end", verdict.error, inputs, notes=list(verdict.notes))
        counts = regions.checked, regions.unchecked
        if verdict.excuse is None:
            note = f"Each rewrite was also checked on its own, as the inner value {verdict.doubt}."
            return cls("end to end", verdict.error, inputs, *counts, [*verdict.notes, note])
        note = f"A check from end to end cannot decide: {verdict.excuse.rstrip('.')}."
        return cls("by region", regions.error, [], *counts, [note])


@dataclass(frozen=True)
class Timing:
    shapes: Shapes
    before_ms: Estimate
    after_ms: Estimate
    speedup: Estimate
    outcome: Literal["faster", "slower", "no change"]
    rounds: int
    before_load_ms: float
    after_load_ms: float
    # Whether other programs kept taking the cores from the models' threads.
    disturbed: bool = False

    @classmethod
    def of(cls, race: Race, shapes: Shapes) -> Timing:
        speedup, (before, after) = race.speedup(1), race.load_seconds
        times = (race.milliseconds(0), race.paired_milliseconds(1), speedup, outcome(speedup))
        return cls(shapes, *times, len(race.rounds), 1000 * before, 1000 * after, race.is_disturbed)


@dataclass(frozen=True)
class SizeTiming:
    """The timing at one size of the workload."""

    # A decoder's "prefill" or "decoding step". It is empty for other models.
    label: str
    # The fraction of the runs that this size stands for.
    share: float
    timing: Timing


@dataclass(frozen=True)
class Memory:
    before_mb: float
    after_mb: float


@dataclass(frozen=True)
class Profile:
    """Milliseconds by op type, in the graph that the runtime makes of each model."""

    before: dict[str, float]
    after: dict[str, float]


def by_op(nodes: Iterable[NodeTime]) -> dict[str, float]:
    """The costliest first. An If, Loop or Scan counts as the nodes inside it."""
    times: dict[str, float] = defaultdict(float)
    for node in leaves(nodes):
        times[node.op] += node.milliseconds
    return dict(sorted(times.items(), key=lambda item: -item[1]))


@dataclass(frozen=True)
class Gate:
    min_speedup: float
    passed: bool
    reason: str


@dataclass(frozen=True)
class Rollback:
    id: str
    rule: str
    reason: str
    whole_rule: bool


@dataclass(frozen=True, kw_only=True)
class ReportData(Document):
    input: str | None
    output: str | None = None
    written: bool = False
    target: str
    precision: str
    # False where any numbers were narrowed.
    exact: bool
    max_error: float | None
    oldest_onnxruntime: str | None
    environment: Environment
    seconds: float = 0.0
    before: Summary
    after: Summary
    check: Check
    # At the size that most of the work is done at.
    timing: Timing | None
    # At each size, starting with that one.
    workload: list[SizeTiming] = field(default_factory=list)
    gate: Gate | None = None
    memory: Memory | None = None
    profile: Profile | None = None
    limit: Limit | None = None
    hints: list[str]
    rollbacks: list[Rollback]
    faults: list[Refusal]
    findings: list[Finding]
    tuning: Plan | None
    rewrites: list[Rewrite]
    declined: list[Refusal]
