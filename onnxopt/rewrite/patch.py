"""What a rule answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from onnx_ir import Graph, Node, Value


@dataclass(frozen=True)
class Declined:
    """The rule's structure is there, but a guard failed. The report gives the reason."""

    reason: str


@dataclass(frozen=True)
class Patch:
    """New nodes, and the values that they replace. Whatever is left without a reader is removed."""

    graph: Graph
    nodes: list[Node]
    replacements: dict[Value, Value]
    # Nodes that must vanish. If something else still needs one, the driver declines the patch.
    consumed: list[Node]
    # Constants that have no reader to begin with.
    unread: list[Value] = field(default_factory=list)
    # For the report, where the nodes do not say it all.
    note: str = ""


# None means that the rule's structure is not there after all, which is not worth reporting.
Outcome: TypeAlias = Patch | Declined | None
