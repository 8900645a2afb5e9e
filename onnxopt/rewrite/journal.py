"""The record of a run: each patch, under an id that is the same on every run, and each refusal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from onnx_ir import Graph, Node

from onnxopt.graph.marks import Mark
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import given_inputs, kind, owner
from onnxopt.graph.values import is_constant, name_of


@dataclass(frozen=True)
class NodeRecord:
    """A node as the report shows it."""

    name: str
    op: str
    # Constants are left out: they would hide the shape of the rewrite.
    inputs: list[str]
    outputs: list[str]


def place_of(graph: Graph, root: Node | None) -> str:
    """The name of the matched node, or else of the node that holds the graph."""
    holder = root or owner(graph)
    return "graph" if holder is None else name_of(holder)


def records(nodes: Iterable[Node]) -> list[NodeRecord]:
    return [
        NodeRecord(
            name_of(node),
            kind(node),
            [name_of(value) for value in given_inputs(node) if not is_constant(value)],
            [name_of(value) for value in node.outputs],
        )
        for node in nodes
    ]


@dataclass(frozen=True)
class Rewrite:
    """A patch that was applied, or a conversion of the interface."""

    id: str
    rule: str
    removed: list[NodeRecord]
    added: list[NodeRecord]
    note: str = ""


@dataclass(frozen=True)
class Refusal:
    """Why a rule changed nothing at a node."""

    rule: str
    node: str
    reason: str


@dataclass(frozen=True)
class Finding:
    """Something worth telling that is no rewrite: a cluster's share of zeros, a region kept in fp32."""

    topic: str
    subject: str
    text: str
    # The numbers behind the text, as JSON can hold them.
    data: dict[str, Any] = field(default_factory=dict)
    # Whether it earns a line in the one-screen summary.
    is_headline: bool = False


# Of a main graph: the conversions that it has had. They are made before a driver takes the model over.
CONVERSIONS = Mark[list[Rewrite]]("conversions")


@dataclass
class Journal:
    """What happened to a model in one run."""

    # The user asked for these, so they are never denied, and a bisection leaves them in.
    conversions: list[Rewrite] = field(default_factory=list)
    rewrites: list[Rewrite] = field(default_factory=list)
    # By id: a refusal is withdrawn when its rule succeeds there later.
    refusals: dict[str, Refusal] = field(default_factory=dict)
    # Rules that raised an exception. Each is a bug, but costs no more than the one rewrite.
    faults: dict[str, Refusal] = field(default_factory=dict)
    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)
    # By how much the rewrites have enlarged the file, not counting measured choices and conversions.
    grown_bytes: int = 0
    _applied: Counter[str] = field(default_factory=Counter)

    @property
    def entries(self) -> list[Rewrite]:
        """Every change to the model, in order."""
        return [*self.conversions, *self.rewrites]

    def next_id(self, rule: str, place: str) -> str:
        stem = f"{rule}@{place}"
        return f"{stem}#{self._applied[stem] + 1}" if stem in self._applied else stem

    def standing_refusals(self, model: Model) -> list[Refusal]:
        """The refusals at nodes that are still there, by themselves or as a part of a fused node."""
        names = {name_of(node) for node in model.nodes()}
        names |= {"graph", *(part for name in names for part in name.split("+"))}
        return [refusal for refusal in self.refusals.values() if refusal.node in names]

    def tell(self, finding: Finding) -> None:
        """Record a finding, in place of an earlier one on the same subject."""
        self.findings[finding.topic, finding.subject] = finding

    def record(self, rewrite: Rewrite, place: str) -> None:
        self.rewrites.append(rewrite)
        self.refusals.pop(rewrite.id, None)
        self._applied[f"{rewrite.rule}@{place}"] += 1
