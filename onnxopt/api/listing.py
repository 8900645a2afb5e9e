"""`onnxopt.list_rules`."""

from __future__ import annotations

from dataclasses import dataclass

from onnxopt.rules import catalog


@dataclass(frozen=True)
class RuleInfo:
    family: str
    name: str
    stage: str
    summary: str
    doc: str


def list_rules() -> list[RuleInfo]:
    """Every rule, by family. `only` and `skip` take the name of either."""
    return [RuleInfo(r.family, r.name, r.stage.name.lower(), r.summary, r.doc) for r in catalog()]
