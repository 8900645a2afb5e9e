"""What stays in fp32, as the report tells it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_ir import Node

from onnxopt.graph.partition import Partition
from onnxopt.graph.values import name_of
from onnxopt.rewrite.journal import Finding
from onnxopt.search.fp16.flow import Flow
from onnxopt.search.plan import Fp16Assignment
from onnxopt.text import some

TOPIC = "fp16"
_MOST_NAMED = 3


@dataclass(frozen=True)
class KeptRegion:
    """Neighbouring nodes, or one weight, kept for one reason."""

    names: list[str]
    reason: str
    is_weight: bool = False

    def __str__(self) -> str:
        return f"{'the weight ' if self.is_weight else ''}{some(self.names)} ({self.reason})"


def regions(flow: Flow, assignment: Fp16Assignment) -> list[KeptRegion]:
    """What the assignment keeps in fp32, with neighbours that have one reason joined."""
    kept = dict.fromkeys(node for node in flow.model.nodes() if node.name in assignment.kept_nodes)
    sets = Partition[Node]()

    for step in (step for step in flow.steps if step.node in kept):
        for maker in (maker.node for value in step.inputs for maker in flow.makers.get(value, ())):
            if assignment.kept_nodes.get(name_of(maker)) == assignment.kept_nodes[name_of(step.node)]:
                sets.join(maker, step.node)
    found: dict[Node, KeptRegion] = {}
    for node in kept:
        found.setdefault(
            sets.leader(node), KeptRegion([], assignment.kept_nodes[name_of(node)])
        ).names.append(name_of(node))
    return [
        *found.values(),
        *(KeptRegion([name], why, True) for name, why in assignment.kept_weights.items()),
    ]


def findings(kept: Sequence[KeptRegion], assignment: Fp16Assignment, outcome: str) -> list[Finding]:
    """The headline, which ends with `outcome`, and one finding for each region."""
    nodes, weights = (
        len(assignment.nodes) + len(assignment.kept_nodes),
        len(assignment.weights) + len(assignment.kept_weights),
    )
    parts = []
    if nodes:
        parts.append(f"{len(assignment.nodes):,} of {nodes:,} nodes compute in half")
    if weights:
        parts.append(f"{len(assignment.weights):,} of {weights:,} large weights are stored in half")
    summary = f"fp16: {' and '.join(parts) or 'there is nothing to convert'}. {outcome}".strip()
    numbers = {"nodes": nodes, "half_nodes": len(assignment.nodes), "weights": weights}
    told = [
        Finding(
            TOPIC, "model", summary, numbers | {"half_weights": len(assignment.weights)}, is_headline=True
        )
    ]
    # One example of each of the commonest reasons fits the screen. The report's files have them all.
    counts = Counter(region.reason for region in kept)
    examples = {region.reason: region for region in reversed(kept)}
    shown = [examples[reason] for reason, _ in counts.most_common(_MOST_NAMED)]
    for region in kept:
        is_shown = any(region is example for example in shown)
        others = counts[region.reason] - 1 if is_shown else 0
        text = f"Kept in fp32: {region}" + (f", and {others:,} more for this reason." if others else ".")
        data = {"weights" if region.is_weight else "nodes": region.names, "reason": region.reason}
        told.append(
            Finding(TOPIC, f"{'weight ' if region.is_weight else ''}{region.names[0]}", text, data, is_shown)
        )
    return told
