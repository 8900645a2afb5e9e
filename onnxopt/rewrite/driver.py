"""Applies rules to a fixpoint."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from onnx_ir import Graph, Node, Value

from onnxopt.graph.collector import rarely_collecting
from onnxopt.graph.edits import sort
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import given_inputs, nested, owner, subgraphs
from onnxopt.graph.shapes.inference import FAULT, infer
from onnxopt.graph.values import all_readers, dims, elements, graph_of, is_constant, name_of
from onnxopt.rewrite.apply import apply
from onnxopt.rewrite.builder import Context
from onnxopt.rewrite.index import Index
from onnxopt.rewrite.journal import CONVERSIONS, Journal, Refusal, Rewrite, records
from onnxopt.rewrite.patch import Declined, Patch
from onnxopt.rewrite.pattern import Match, matches
from onnxopt.rewrite.rule import CUSTOM, Rule
from onnxopt.rewrite.site import Proposal, Site
from onnxopt.rewrite.supervision import Endless
from onnxopt.target import Stage

# Sees each patch before it goes in, and may stop it.
Inspector: TypeAlias = Callable[[Site, Patch], Declined | None]
# Answers with the variant to apply ("" for a rule that has just one), or None to leave the place alone.
Chooser: TypeAlias = Callable[[Site], str | None]

# Two rules that undo each other must not hang the run.
_MOST_SWEEPS = 20
_MOST_REWRITES_PER_NODE = 100
# A user's rule is stopped much sooner, at this many rewrites of its own for each node.
_MOST_CUSTOM_REWRITES_PER_NODE = 5
_NO_END = "the rewrites did not come to an end"
# The name under which a shape formula that raises is listed among the rules that did.
_INFERENCE = "shape_inference"


def _facts(value: Value) -> object:
    """What inference knows of the value."""
    return dims(value), elements(value)


@dataclass(frozen=True)
class _Sweep:
    """The settings of one pass over a graph and its subgraphs."""

    all_rules: Index
    # The rules that have not been through this version of the graph yet. They suffice until it changes.
    unsettled_rules: Index
    version: int
    choose: Chooser | None
    # The nodes to start from, or None for all.
    scope: Collection[Node] | None = None

    def index(self, version: int) -> Index:
        return self.unsettled_rules if version == self.version else self.all_rules


@dataclass
class Driver:
    """Applies rules to one model, and writes the journal."""

    context: Context
    rules: Sequence[Rule]
    # Ids of rewrites, and names of rules, that an earlier run found guilty.
    denied: Collection[str] = ()
    # Stop after this many rewrites. Each prefix of a journal is a valid model, so a journal can be bisected.
    limit: int | None = None
    inspector: Inspector | None = None
    # The nodes to infer again, when the sweep gets to them.
    _stale: set[Node] = field(default_factory=set)
    # The nodes next to a change. A dict keeps them in order.
    _neighbours: dict[Node, None] = field(default_factory=dict)
    # The nodes that were added, and those next to them, for tidying to start from.
    _fresh: set[Node] = field(default_factory=set)
    # How often the graph has changed, or more has been learnt about it.
    _version: int = 0
    # The rewrites that this run may still make.
    _allowance: int = 0
    # Likewise, for each of the user's rules.
    _custom_allowance: dict[Rule, int] = field(default_factory=dict)
    # The version in which each rule last found nothing to do anywhere.
    _settled: dict[Rule, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # No stage of the pipeline would run such a rule. The searches hand theirs to `run_rules`.
        if converting := [rule.name for rule in self.rules if rule.stage is Stage.CONVERT]:
            raise ValueError(f"{converting[0]} has Stage.CONVERT, which a standing rule cannot have")
        self.journal.conversions = list(CONVERSIONS.get(self.model.graph) or ())

    @property
    def model(self) -> Model:
        return self.context.model

    @property
    def journal(self) -> Journal:
        return self.context.journal

    def rules_of(self, *stages: Stage) -> list[Rule]:
        return [rule for rule in self.rules if rule.stage in stages and rule.name not in self.denied]

    def run(self, *stages: Stage, choose: Chooser | None = None) -> None:
        """Sweep until nothing changes. Each match of a choice rule is put to `choose`."""
        self.run_rules(self.rules_of(*stages), choose)

    @rarely_collecting()
    def run_rules(self, rules: Sequence[Rule], choose: Chooser | None = None) -> None:
        """As `run`, for rules that are made on the spot, such as those that hold measurements."""
        rules = [rule for rule in rules if rule.name not in self.denied]
        self._allowance = 0
        self._custom_allowance = {rule: 0 for rule in (*rules, *self.rules) if rule.family == CUSTOM}
        self._allow(len(list(self.model.nodes())) + 1)
        all_rules, known = Index(rules), 0
        for _ in range(_MOST_SWEEPS):
            version, known = self._version, len(self.journal.rewrites)
            unsettled = [rule for rule in rules if self._settled.get(rule) != version]
            if not unsettled or self._is_at_limit:
                return
            sweep = _Sweep(all_rules, all_rules if unsettled == rules else Index(unsettled), version, choose)
            version_after_graph_rules = self._sweep(self.model.graph, sweep)
            if self._version == version:
                self._settle(unsettled)
                return
            if self._version == version_after_graph_rules:
                self._settle([rule for rule in rules if rule not in all_rules.graph_rules])
            if self._allowance <= 0:
                break
        self._give_up(self.journal.rewrites[known:] or self.journal.rewrites[-1:])

    def _give_up(self, last_sweep: Sequence[Rewrite]) -> None:
        """Blame one of the user's rules that was still firing, or else the last rule that was."""
        custom = {rule.name for rule in self._custom_allowance}
        last = next((each for each in reversed(last_sweep) if each.rule in custom), last_sweep[-1])
        fault = Refusal(last.rule, last.id, _NO_END)
        if last.rule in custom:
            raise Endless(fault)
        self.journal.faults[last.rule] = fault

    @rarely_collecting()
    def run_and_tidy(self, rules: Sequence[Rule], *stages: Stage, choose: Chooser | None = None) -> None:
        """Apply the rules, and then the stages round what has changed. That is quick, but no fixpoint."""
        self._fresh = set()
        self.run_rules(rules, choose)
        index = Index(self.rules_of(*stages))
        for _ in range(_MOST_SWEEPS):
            scope, self._fresh = self._fresh, set()
            if not scope:
                return
            self._sweep(self.model.graph, _Sweep(index, index, self._version, None, scope))

    def _settle(self, rules: Iterable[Rule]) -> None:
        """Note that the rules have nothing to do, if their answers depend on the graph and no measurement."""
        fixed = {rule for rule in self.rules if not rule.stage.is_measured}
        self._settled.update({rule: self._version for rule in rules if rule in fixed})

    @property
    def _is_at_limit(self) -> bool:
        return self.limit is not None and len(self.journal.rewrites) >= self.limit

    def _sweep(self, graph: Graph, sweep: _Sweep) -> int:
        """Ask the rules for whole graphs. Then visit each node in order, and again if it is next to a change.

        Returns the version that the graph had between the two.
        """
        context = replace(self.context, memo={})
        outer, self._neighbours = self._neighbours, {}
        for rule in sweep.index(self._version).graph_rules:
            if self._attempt(Site(rule, context, graph, None, Match({"graph": graph})), sweep) is not None:
                sort(graph)
        pending, version_after_graph_rules = list(reversed(graph)), self._version
        while pending and self._allowance > 0 and not self._is_at_limit:
            if (node := pending.pop()).graph is graph and self._is_in_scope(node, sweep):
                self._neighbours.pop(node, None)
                self._refresh(node)
                for body in subgraphs(node):
                    self._sweep(body, sweep)
                    self._refresh(node)
                pending += reversed(self._visit(node, context, sweep))
            if not pending:
                pending, self._neighbours = list(reversed(self._neighbours)), {}
        self._neighbours = outer
        if self._version != version_after_graph_rules:
            sort(graph)
        return version_after_graph_rules

    def _is_in_scope(self, node: Node, sweep: _Sweep) -> bool:
        return sweep.scope is None or node in sweep.scope or node in self._fresh or node in self._stale

    def _visit(self, node: Node, context: Context, sweep: _Sweep) -> list[Node]:
        """Apply the first rule that fires at the node, and return the nodes that it added."""
        graph = graph_of(node)
        for rule, pattern in sweep.index(self._version).at(node):
            for match in matches(pattern, node):
                if (added := self._attempt(Site(rule, context, graph, node, match), sweep)) is not None:
                    return added
        return []

    def _attempt(self, site: Site, sweep: _Sweep) -> list[Node] | None:
        """The nodes that the rule added, or None if it changed nothing."""
        variant: str | None = ""
        if self._is_at_limit:
            return None
        if site.rule.stage.is_measured:
            variant = None if sweep.choose is None else sweep.choose(site)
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
        self._touch(old for old, new in pairs if is_constant(new) or _facts(old) != _facts(new))
        self._stale.update(node for _, new in pairs if (node := new.producer()))
        above = (value.producer() for node in proposal.removed.nodes for value in given_inputs(node))
        below = (reader for old in patch.replacements for reader in all_readers(old))
        near = {node: None for node in (*above, site.root, *below) if node is not None}
        self._neighbours.update(near)
        added = apply(self.model, patch, proposal.removed, site.root)
        self._fresh.update(near, nested(added))
        self.journal.record(Rewrite(site.id, site.rule.name, before, records(added), patch.note), place)
        if not site.rule.stage.is_measured and site.rule.stage is not Stage.CONVERT:
            self.journal.grown_bytes += proposal.added_bytes
        self._version += 1
        self._allowance -= 1
        if site.rule in self._custom_allowance:
            self._custom_allowance[site.rule] -= 1
            if self._custom_allowance[site.rule] < 0:
                raise Endless(Refusal(site.rule.name, place, _NO_END))
        if any(node.op_identifier() in self.model.ir.functions for node in proposal.removed.nodes):
            self._allow(len(list(nested(added))))
        return added

    def _allow(self, nodes: int) -> None:
        """Raise the limits on the number of rewrites by the share of so many nodes."""
        self._allowance += _MOST_REWRITES_PER_NODE * nodes
        for rule in self._custom_allowance:
            self._custom_allowance[rule] += _MOST_CUSTOM_REWRITES_PER_NODE * nodes

    def _refresh(self, node: Node) -> None:
        if node in self._stale:
            self._stale.discard(node)
            self._touch(learnt := infer(node))
            self._version += bool(learnt)
        if (fault := FAULT.pop(node)) is not None:
            self.journal.faults[_INFERENCE] = Refusal(_INFERENCE, name_of(node), fault)

    def _touch(self, values: Iterable[Value]) -> None:
        """Have the readers of these values inferred again."""
        for value in values:
            self._stale.update(all_readers(value))
            if value.is_graph_output() and isinstance(value.graph, Graph) and (holder := owner(value.graph)):
                self._stale.add(holder)
