"""The tuner's decisions, as the report holds them and `--plan` reads them back."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxopt.errors import BadInput

ORIGINAL = "as it is"
UNTIMED = "the time for tuning ran out"
_WAY_OUT = "Give a report that `--report FILE.json` wrote."


@dataclass(frozen=True)
class Decision:
    id: str
    rule: str
    node: str
    # The variant that was applied ("" for a rule that has just one), or None.
    chosen: str | None
    # By candidate, ORIGINAL among them. One that was ruled out by its operation count has no time.
    milliseconds: dict[str, float]
    reason: str


@dataclass(frozen=True)
class Tuning:
    # Of the graph that the choices were made for.
    fingerprint: str
    seconds: float
    decisions: list[Decision]


def read_report(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read the plan {path}: {error.strerror}.") from None
    except ValueError as error:
        raise BadInput(f"{path} is no plan: it is not JSON ({error}). {_WAY_OUT}") from None


def read_plan(path: Path) -> Tuning:
    try:
        tuning = read_report(path)["tuning"]
        if tuning is None:
            raise BadInput(f"{path} holds no decisions: nothing was tuned in that run. Leave --plan out.")
        decisions = [Decision(**decision) for decision in tuning["decisions"]]
        return Tuning(tuning["fingerprint"], tuning["seconds"], decisions)
    except (KeyError, TypeError):
        raise BadInput(f"{path} is no plan: it holds no whole decisions. {_WAY_OUT}") from None
