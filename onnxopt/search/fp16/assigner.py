"""Which nodes compute in half, and which weights are stored in it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeAlias

from onnx_ir import Node, Value

from onnxopt.graph.nodes import kind
from onnxopt.graph.values import SMALL, is_constant, is_pinned, name_of, size
from onnxopt.search.fp16.flow import MOVES, Flow, is_single, steps
from onnxopt.search.fp16.guards import Guards
from onnxopt.search.plan import Fp16Assignment

# Something to round: a node's inputs and results, or a weight.
Item: TypeAlias = Node | Value

# For fewer elements than this, the Cast takes more room in the file than it saves.
_WORTH_A_CAST = 128


class Assigner:
    """Knows what the guards leave to be rounded, and makes an assignment for any part of that."""

    def __init__(self, flow: Flow, guards: Guards, *, weights_only: bool) -> None:
        self.flow, self._guards = flow, guards
        # A Cast has no precision of its own: it reads and gives whichever its neighbours have.
        working = (
            step
            for step in flow.steps
            if step.kind not in ("Cast", "Constant") and any(map(is_single, (*step.inputs, *step.outputs)))
        )
        least = _WORTH_A_CAST if weights_only else SMALL
        found: dict[Item, None] = {}
        for step in working:
            found.update({v: None for v in step.floats if is_constant(v) and (size(v) or 0) > least})
            if not weights_only:
                found[step.node] = None
        self._all = list(found)
        self._weights_only = weights_only
        # In the order in which the model runs, so that a stretch of them is a region.
        self.items = [item for item in found if self._guarded(item) is None]

    def _guarded(self, item: Item) -> str | None:
        """Why the item must stay in fp32, if it must."""
        if isinstance(item, Node):
            return self._guards.kept.get(item)
        if is_pinned(item):
            return "it is an output, or kept"
        if item not in self._guards.exact:
            return None
        reasons = (self._guards.kept.get(step.node) for step in self.flow.readers[item])
        return next(filter(None, reasons), "its values do not fit half")

    def assign(self, sensitive: Collection[Item] = (), reason: str = "") -> Fp16Assignment:
        """Everything in half, but for what is guarded and what is sensitive."""
        kept: dict[Item, str] = {}
        for item in sensitive:
            readers = [] if isinstance(item, Node) or self._weights_only else self.flow.readers[item]
            kept |= dict.fromkeys((item, *(step.node for step in readers if step.kind != "Cast")), reason)
        return self._all_but(kept)

    def replay(self, stored: Fp16Assignment) -> Fp16Assignment:
        """Everything in half, but for what is guarded and what a stored assignment keeps in fp32."""
        kept = {}
        for item in self.items:
            reasons = stored.kept_nodes if isinstance(item, Node) else stored.kept_weights
            if item.name in reasons:
                kept[item] = reasons[name_of(item)]
        return self._all_but(kept)

    def _all_but(self, wanted: Mapping[Item, str]) -> Fp16Assignment:
        guarded = {item: why for item in self._all if (why := self._guarded(item)) is not None}
        kept = guarded | {item: why for item, why in wanted.items() if item not in guarded}
        nodes = [item for item in self.items if isinstance(item, Node) and item not in kept]
        idle = self._idle_moves(nodes)
        return Fp16Assignment(
            [name_of(node) for node in nodes if node not in idle],
            [name_of(item) for item in self.items if isinstance(item, Value) and item not in kept],
            {name_of(item): why for item, why in kept.items() if isinstance(item, Node)},
            {name_of(item): why for item, why in kept.items() if isinstance(item, Value)},
        )

    def _idle_moves(self, nodes: list[Node]) -> set[Node]:
        """The nodes that would only move fp32 data from one Cast to another."""
        half, idle = set(nodes), set()
        fed: dict[Node, None] = {}

        def is_wide(value: Value) -> bool:
            maker = value.producer()
            if maker is None:
                return value.graph is self.flow.model.graph and not is_constant(value)
            return maker not in half or maker in fed

        for node in nodes:
            if kind(node) in MOVES:
                data = [value for value in steps(node)[0].floats if not is_constant(value)]
                if data and all(map(is_wide, data)):
                    fed[node] = None
        for node in reversed(fed):
            readers = [step.node for value in node.outputs for step in self.flow.readers.get(value, ())]
            if any((reader not in half and kind(reader) != "Cast") or reader in idle for reader in readers):
                idle.add(node)
        return idle
