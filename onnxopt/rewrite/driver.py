"""Applies rules to a fixpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from onnx_ir import Graph, Node, Value

from onnxopt.graph.inference import infer
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind, owner, subgraphs
from onnxopt.graph.values import all_readers, dims, is_constant
from onnxopt.rewrite.apply import apply
from onnxopt.rewrite.builder import Context
from onnxopt.rewrite.journal import Journal, Refusal, Rewrite, records
from onnxopt.rewrite.patch import Declined, Patch
from onnxopt.rewrite.pattern import ANY_OP, WHOLE_GRAPH, Match, Op, matches
from onnxopt.rewrite.rule import Rule, Stage
from onnxopt.rewrite.site import Proposal, Site

# Sees each patch before it goes in, and may stop it.
Inspector: TypeAlias = Callable[[Site, Patch], Declined | None]
# Answers with the variant to apply ("" for a rule that has just one), or None to leave the place alone.
Chooser: TypeAlias = Callable[[Site], str | None]
Index: TypeAlias = Callable[[str], list[tuple[Rule, Op]]]

# Two rules that undo each other must not hang the run.
_MOST_SWEEPS = 20
_MOST_REWRITES_PER_NODE = 100


@dataclass(frozen=True)
class _Sweep:
    index: Index
    graph_rules: Sequence[Rule]
    choose: Chooser | None


@dataclass
class Driver:
    context: Context
    rules: Sequence[Rule]
    # Ids of rewrites, and names of rules, that an earlier run found guilty.
    denied: Collection[str] = ()
    # Stop after this many rewrites. Each prefix of a journal is a valid model, so a journal can be bisected.
    limit: int | None = None
    inspector: Inspector | None = None
    _stale: set[Node] = field(default_factory=set)
    _unsorted: bool = False

    @property
    def model(self) -> Model:
        return self.context.model

    @property
    def journal(self) -> Journal:
        return self.context.journal

    def run(self, *stages: Stage, choose: Chooser | None = None) -> None:
        """Sweep until nothing changes. Each match of a choice rule is put to `choose`."""
        self.run_rules([rule for rule in self.rules if rule.stage in stages], choose)

    def run_rules(self, rules: Sequence[Rule], choose: Chooser | None = None) -> None:
        """As `run`, for rules that are made on the spot, such as those that hold measurements."""
        rules = [rule for rule in rules if rule.name not in self.denied]
        plan = _Sweep(_index(rules), [rule for rule in rules if WHOLE_GRAPH in rule.patterns], choose)
        for _ in range(_MOST_SWEEPS):
            before = len(self.journal.rewrites)
            self._sweep(self.model.graph, plan)
            if self._unsorted:
                self.model.graph.sort()
                self._unsorted = False
            if len(self.journal.rewrites) == before:
                break

    def _sweep(self, graph: Graph, plan: _Sweep) -> None:
        context = replace(self.context, memo={})
        for rule in plan.graph_rules:
            self._attempt(Site(rule, context, graph, None, Match({"graph": graph})), plan.choose)
        pending = list(reversed(graph))
        most = len(self.journal.rewrites) + _MOST_REWRITES_PER_NODE * (len(pending) + 1)
        while pending and len(self.journal.rewrites) < most:
            node = pending.pop()
            if node.graph is None:
                continue
            for body in subgraphs(node):
                self._sweep(body, plan)
            if node in self._stale:
                self._stale.discard(node)
                self._touch(infer(node))
            sites = (
                Site(rule, context, graph, node, match)
                for rule, pattern in plan.index(kind(node))
                for match in matches(pattern, node)
            )
            for site in sites:
                if (added := self._attempt(site, plan.choose)) is not None:
                    pending += reversed(added)
                    break

    def _attempt(self, site: Site, choose: Chooser | None) -> list[Node] | None:
        """The nodes that the rule added, or None if it changed nothing."""
        if self.limit is not None and len(self.journal.rewrites) >= self.limit:
            return None
        variant: str | None = ""
        if site.rule.stage is Stage.CHOICE:
            variant = None if choose is None else choose(site)
        if variant is None:
            return None
        with site.propose(variant) as outcome:
            if isinstance(outcome, Proposal):
                if site.id in self.denied:
                    return None
                veto = self.inspector and self.inspector(site, outcome.patch)
                if veto is None:
                    return self._commit(site, outcome)
                outcome = veto
            if outcome is not None:
                self.journal.refusals[site.id] = Refusal(site.rule.name, site.place, outcome.reason)
        return None

    def _commit(self, site: Site, proposal: Proposal) -> list[Node]:
        patch, place, before = proposal.patch, site.place, records(reversed(proposal.removed.nodes))
        pairs = patch.replacements.items()
        self._touch(old for old, new in pairs if is_constant(new) or dims(old) != dims(new))
        self._stale.update(node for _, new in pairs if (node := new.producer()))
        # Only a patch that stays below its root is sure to leave the nodes in order.
        self._unsorted |= any(old.producer() is not site.root for old in patch.replacements)
        added = apply(self.model, patch, proposal.removed, site.root)
        self.journal.record(Rewrite(site.id, site.rule.name, before, records(added), patch.note), place)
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
