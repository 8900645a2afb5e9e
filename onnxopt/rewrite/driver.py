"""Applies rules to a fixpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from onnx_ir import Graph, Node, Value

from onnxopt.graph.inference import infer
from onnxopt.graph.nodes import kind, owner, subgraphs
from onnxopt.graph.values import all_readers, dims, is_constant, name_of
from onnxopt.rewrite.apply import apply
from onnxopt.rewrite.builder import Builder, Context, Unavailable
from onnxopt.rewrite.guards import is_futile, objection, removal
from onnxopt.rewrite.journal import Journal, Refusal, Rewrite, records
from onnxopt.rewrite.patch import Declined, Outcome, Patch
from onnxopt.rewrite.pattern import ANY_OP, WHOLE_GRAPH, Op, matches
from onnxopt.rewrite.rule import Rule, Stage

# Sees each patch before it goes in, with its id and its rule's name, and may stop it.
Inspector: TypeAlias = Callable[[str, str, Patch], Declined | None]
Index: TypeAlias = Callable[[str], list[tuple[Rule, Op]]]

# Two rules that undo each other must not hang the run.
_MOST_SWEEPS = 20
_MOST_REWRITES_PER_NODE = 100


@dataclass
class Driver:
    context: Context
    rules: Sequence[Rule]
    # Ids of rewrites, and names of rules, that an earlier run found guilty.
    denied: Collection[str] = ()
    # Stop after this many rewrites. Each prefix of a journal is a valid model, so a journal can be bisected.
    limit: int | None = None
    inspector: Inspector | None = None
    journal: Journal = field(default_factory=Journal)
    _stale: set[Node] = field(default_factory=set)
    _unsorted: bool = False

    def run(self, *stages: Stage) -> None:
        rules = [rule for rule in self.rules if rule.stage in stages and rule.name not in self.denied]
        index = _index(rules)
        for _ in range(_MOST_SWEEPS):
            before = len(self.journal.rewrites)
            self._sweep(self.context.model.graph, index, [r for r in rules if WHOLE_GRAPH in r.patterns])
            if self._unsorted:
                self.context.model.graph.sort()
                self._unsorted = False
            if len(self.journal.rewrites) == before:
                break

    def _sweep(self, graph: Graph, index: Index, graph_rules: Sequence[Rule]) -> None:
        context = replace(self.context, memo={})
        for rule in graph_rules:
            self._attempt(rule, Builder(context, graph, None), None, {"graph": graph})
        pending = list(reversed(graph))
        most = len(self.journal.rewrites) + _MOST_REWRITES_PER_NODE * (len(pending) + 1)
        while pending and len(self.journal.rewrites) < most:
            node = pending.pop()
            if node.graph is None:
                continue
            for body in subgraphs(node):
                self._sweep(body, index, graph_rules)
            if node in self._stale:
                self._stale.discard(node)
                self._touch(infer(node))
            for rule, builder, captures in _candidates(index, context, graph, node):
                if (added := self._attempt(rule, builder, node, captures)) is not None:
                    pending += reversed(added)
                    break

    def _attempt(
        self, rule: Rule, builder: Builder, root: Node | None, captures: dict[str, Any]
    ) -> list[Node] | None:
        """The nodes that the rule added, or None if it changed nothing."""
        if self.limit is not None and len(self.journal.rewrites) >= self.limit:
            return None
        holder = root or owner(builder.graph)
        place = "graph" if holder is None else name_of(holder)
        try:
            outcome = self._ask(rule, builder, place, captures)
            if isinstance(outcome, Patch):
                return self.commit(rule.name, outcome, root, place)
            if outcome is not None:
                self._refuse(rule.name, place, outcome)
            return None
        finally:
            builder.release()

    def _ask(self, rule: Rule, builder: Builder, place: str, captures: dict[str, Any]) -> Outcome:
        try:
            return rule.function(builder, **captures)
        except Unavailable as lack:
            return Declined(str(lack))
        except Exception as error:  # The graph is untouched, so the run can go on without this rewrite.
            self.journal.faults[rule.name] = Refusal(rule.name, place, f"{type(error).__name__}: {error}")
            return None

    def _refuse(self, rule: str, place: str, declined: Declined) -> None:
        self.journal.refusals[self.journal.next_id(rule, place)] = Refusal(rule, place, declined.reason)

    def commit(
        self, rule: str, patch: Patch, root: Node | None, place: str, *, may_grow: bool = False
    ) -> list[Node] | None:
        """Apply a patch if the guards allow it, and return the nodes that it added."""
        patch_id, removed = self.journal.next_id(rule, place), removal(patch)
        if patch_id in self.denied or is_futile(patch, removed):
            return None
        declined = objection(patch, removed, may_grow=may_grow)
        if declined is None and self.inspector is not None:
            declined = self.inspector(patch_id, rule, patch)
        if declined is not None:
            self._refuse(rule, place, declined)
            return None
        before = records(reversed(removed.nodes))
        self._touch(
            old for old, new in patch.replacements.items() if is_constant(new) or dims(old) != dims(new)
        )
        self._stale.update(node for new in patch.replacements.values() if (node := new.producer()))
        # Only a patch that stays below its root is sure to leave the nodes in order.
        self._unsorted |= any(old.producer() is not root for old in patch.replacements)
        added = apply(self.context.model, patch, removed, root)
        self.journal.record(Rewrite(patch_id, rule, before, records(added), patch.note), place)
        return added

    def _touch(self, values: Iterable[Value]) -> None:
        """Have the readers of these values inferred again, when the sweep gets to them."""
        for value in values:
            self._stale.update(all_readers(value))
            if value.is_graph_output() and isinstance(value.graph, Graph) and (holder := owner(value.graph)):
                self._stale.add(holder)


def _index(rules: Sequence[Rule]) -> Index:
    by_kind: dict[str, list[tuple[Rule, Op]]] = defaultdict(list)
    kinds = {name for rule in rules for pattern in rule.patterns for name in pattern.kinds}
    for rule in rules:
        for pattern in rule.patterns:
            for name in kinds if ANY_OP in pattern.kinds else pattern.kinds:
                by_kind[name].append((rule, pattern))
    return lambda name: by_kind.get(name) or by_kind[ANY_OP]


def _candidates(
    index: Index, context: Context, graph: Graph, node: Node
) -> Iterator[tuple[Rule, Builder, dict[str, Any]]]:
    for rule, pattern in index(kind(node)):
        for match in matches(pattern, node):
            yield rule, Builder(context, graph, node, match.inner), match.captures
