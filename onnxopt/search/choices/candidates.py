"""The places where a choice applies, and what was measured there."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from onnx_ir import Node, Value

from onnxopt.graph.nodes import given_inputs, kind, reads, upstream
from onnxopt.graph.ops import ELEMENTWISE
from onnxopt.graph.values import is_constant
from onnxopt.rewrite.site import Site
from onnxopt.search.plan import ORIGINAL

UNTIMED = "the time for tuning ran out"


@dataclass(frozen=True)
class Measurement:
    """The times of a candidate's variants, each cut out of the model, and the best of them."""

    # By variant, and under ORIGINAL: what it adds to an average run of the workload, if its neighbours stay.
    milliseconds: dict[str, float] = field(default_factory=dict)
    best: str | None = None
    # What the best adds to the weights in memory.
    added_bytes: int = 0
    # The same, if the model's weights are too many to stay in the cache, and otherwise 0.
    cold_bytes: int = 0
    # What the best loses to reorders, in ms for each byte that it shares with a Conv. It may be negative.
    reorder_cost: float = 0.0
    # Whether the best stores other weights than the model has now.
    replaces_weights: bool = False
    # Why there is no best.
    reason: str = ""

    @property
    def best_milliseconds(self) -> float:
        return self.milliseconds[ORIGINAL if self.best is None else self.best]

    @property
    def gain(self) -> float:
        return 0.0 if self.best is None else self.milliseconds[ORIGINAL] - self.best_milliseconds

    @property
    def speedup(self) -> float:
        return 0.0 if self.best is None else self.milliseconds[ORIGINAL] / self.best_milliseconds


@dataclass(eq=False)
class Candidate:
    """A place where a choice rule has something to offer."""

    id: str
    place: str
    site: Site
    # What it replaces, producers first, and the values that come out of that.
    nodes: list[Node]
    results: list[Value]
    # Those of its inputs and results that pass in the blocked layout.
    blocked_edges: list[Value]
    # Equal for candidates that differ only in the numbers of their weights.
    key: Hashable
    # In an average run of the workload.
    work: float
    result_bytes: float
    blocked_bytes: float
    measurement: Measurement = field(default_factory=lambda: Measurement(reason=UNTIMED))

    def neighbours(self) -> set[Node]:
        """The nearest nodes before it that are more than elementwise."""
        inputs = [value for node in self.nodes for value in reads(node)]
        between = upstream(inputs, lambda node: kind(node) in ELEMENTWISE and node not in self.nodes)
        values = (*inputs, *(value for node in between for value in given_inputs(node)))
        return {node for value in values if (node := value.producer()) and node not in self.nodes}


def computed_inputs(nodes: Sequence[Node]) -> list[Value]:
    """The values that the nodes read at run time from outside."""
    inside = set(nodes)
    return [v for node in nodes for v in reads(node) if v.producer() not in inside and not is_constant(v)]


def best_variants(candidates: Iterable[Candidate]) -> dict[str, str]:
    """The variants to apply, by the id of their site."""
    return {each.id: each.measurement.best or "" for each in candidates}
