"""The report. Its JSON form is these fields, as they are."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
from collections import Counter
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind
from onnxopt.rewrite.journal import Finding, Refusal, Rewrite
from onnxopt.runtime.reference import Verdict
from onnxopt.runtime.regions import RegionCheck
from onnxopt.runtime.sizes import Shapes
from onnxopt.runtime.timing import Estimate, Race, outcome

FORMAT_VERSION = 1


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

    @classmethod
    def here(cls, threads: int | None) -> Environment:
        return cls(
            metadata.version("onnxopt"), metadata.version("onnxruntime"), _cpu(), os.cpu_count(), threads
        )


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
    def end_to_end(cls, verdict: Verdict) -> Check:
        inputs = [CheckedInput(trial.shapes, not trial.is_real) for trial in verdict.trials]
        return cls("end to end", verdict.error, inputs, notes=list(verdict.notes))

    @classmethod
    def by_region(cls, regions: RegionCheck, why: str) -> Check:
        note = f"A check from end to end cannot decide: {why.rstrip('.')}."
        return cls("by region", regions.error, [], regions.checked, regions.unchecked, [note])


@dataclass(frozen=True)
class Timing:
    shapes: Shapes
    before_ms: Estimate
    after_ms: Estimate
    speedup: Estimate
    outcome: Literal["faster", "slower", "no change"]
    rounds: int

    @classmethod
    def of(cls, race: Race, shapes: Shapes) -> Timing:
        speedup = race.speedup(1)
        return cls(
            shapes, race.milliseconds(0), race.milliseconds(1), speedup, outcome(speedup), len(race.rounds)
        )


@dataclass(frozen=True)
class Rollback:
    id: str
    rule: str
    reason: str
    whole_rule: bool


@dataclass(frozen=True, kw_only=True)
class Report:
    format_version: int = FORMAT_VERSION
    input: str | None
    output: str | None
    target: str
    environment: Environment
    seconds: float
    before: Summary
    after: Summary
    check: Check
    timing: Timing | None
    hints: list[str]
    rollbacks: list[Rollback]
    faults: list[Refusal]
    findings: list[Finding]
    rewrites: list[Rewrite]
    declined: list[Refusal]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1) + "\n"
