"""A rule, and a place where its pattern matches."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_ir import Graph, Node

from onnxopt.errors import OnnxoptError
from onnxopt.rewrite.builder import Builder, Context, Unavailable
from onnxopt.rewrite.guards import Removal, growth, is_futile, objection, objection_to_growth, removal
from onnxopt.rewrite.journal import Refusal, place_of
from onnxopt.rewrite.patch import Declined, Outcome, Patch
from onnxopt.rewrite.pattern import Match
from onnxopt.rewrite.rule import Rule


@dataclass(frozen=True)
class Proposal:
    """A patch that has passed the guards."""

    patch: Patch
    removed: Removal
    added_bytes: int


@dataclass(slots=True)
class Site:
    """A match of a rule's pattern, which can be asked for its patch."""

    rule: Rule
    context: Context
    graph: Graph
    # None for a rule that looks at the whole graph.
    root: Node | None
    match: Match

    @property
    def place(self) -> str:
        return place_of(self.graph, self.root)

    @property
    def id(self) -> str:
        """The id that a rewrite here gets in the journal."""
        return self.context.journal.next_id(self.rule.name, self.place)

    def propose(self, variant: str = "") -> _Asking:
        """Ask the rule. Unless its patch is applied within the block, the graph is as it was afterwards."""
        return _Asking(self, variant)

    def answer(self, builder: Builder, variant: str) -> Proposal | Declined | None:
        outcome = self._ask(builder, variant)
        return self._guarded(outcome) if isinstance(outcome, Patch) else outcome

    def _ask(self, builder: Builder, variant: str) -> Outcome:
        chosen = {"variant": variant} if self.rule.variants else {}
        try:
            return self.rule.function(builder, **self.match.captures, **chosen)
        except Unavailable as lack:
            return Declined(str(lack))
        except OnnxoptError:
            raise
        except Exception as error:  # The graph is untouched, so the run can go on without this rewrite.
            fault = Refusal(self.rule.name, self.place, f"{type(error).__name__}: {error}")
            self.context.journal.faults[self.rule.name] = fault
            return None

    def _guarded(self, patch: Patch) -> Proposal | Declined | None:
        removed = removal(patch)
        if is_futile(patch, removed):
            return None
        model, added = self.context.model, growth(patch, removed)
        refusal = objection(patch, removed, model.opset)
        if refusal is None and not self.rule.may_grow:
            refusal = objection_to_growth(added, self.context.journal.grown_bytes, model.stored_bytes)
        return refusal or Proposal(patch, removed, added)


class _Asking:
    """Holds a rule's answer for a `with` block. contextlib's version costs more than most rules do."""

    def __init__(self, site: Site, variant: str) -> None:
        self._site, self._variant = site, variant
        self._builder = Builder(site.context, site.graph, site.root, site.match.inner)

    def __enter__(self) -> Proposal | Declined | None:
        try:
            return self._site.answer(self._builder, self._variant)
        except BaseException:
            self._builder.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._builder.release()
