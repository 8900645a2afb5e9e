"""The decisions of the searches, as the report holds them and `--plan` replays them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from onnxopt.search.guard.envelope import Guard

# Stands among a choice's candidates for the nodes as they are.
ORIGINAL = "as it is"


@dataclass(frozen=True)
class Decision:
    """What the tuner made of one place where a choice rule applies."""

    id: str
    rule: str
    node: str
    # The variant that was applied ("" for a rule that has just one), or None.
    chosen: str | None
    # By candidate, ORIGINAL among them. One that was ruled out by its operation count has no time.
    milliseconds: dict[str, float]
    reason: str


def chosen_variants(decisions: Iterable[Decision]) -> dict[str, str]:
    """The variants to apply, by the id of their site."""
    return {each.id: each.chosen for each in decisions if each.chosen is not None}


@dataclass(frozen=True)
class Fp16Assignment:
    """What is in half precision and what is not. All is by name, so that it holds for any copy of a model."""

    # They compute in half, and round all their constants.
    nodes: list[str] = field(default_factory=list)
    # They are stored in half for all their readers.
    weights: list[str] = field(default_factory=list)
    # What stays in fp32, and why.
    kept_nodes: dict[str, str] = field(default_factory=dict)
    kept_weights: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def node_set(self) -> frozenset[str]:
        return frozenset(self.nodes)

    @functools.cached_property
    def weight_set(self) -> frozenset[str]:
        return frozenset(self.weights)


@dataclass(frozen=True)
class TuningConditions:
    """The sizes and the threads for which the choices were made."""

    # The shapes of the inputs at each size of the workload.
    shapes: list[dict[str, list[int]]]
    # None stands for ONNX Runtime's own choice.
    threads: int | None
    # Whether choices that were made on one thread were seen not to lose on two.
    holds_on_two_threads: bool
    # The share of the speed that they were seen to cost there, if any.
    loss_on_two_threads: float = 0.0


@dataclass(frozen=True)
class Plan:
    """What the searches decided for one model. In a report it holds only what was carried out."""

    # Of the model as the user gave it.
    fingerprint: str = ""
    # The time that the tuner took.
    seconds: float = 0.0
    decisions: list[Decision] = field(default_factory=list)
    # The form of each layer that is in int8, by the name of its node. None under any other precision.
    int8: dict[str, str] | None = None
    fp16: Fp16Assignment | None = None
    guard: Guard | None = None
    tuned_for: TuningConditions | None = None

    @property
    def converted(self) -> int:
        """How many layers, nodes and weights are in a narrower type."""
        return len(self._conversions())

    def changes(self) -> list[str]:
        """A description of each decision that changes the model. Equal decisions have equal ones."""
        choices = chosen_variants(self.decisions).items()
        described = [f"{site} ({variant})" if variant else site for site, variant in choices]
        if self.guard is not None and any(site in self.guard.choices for site, _ in choices):
            described.append(f"the guard for {self.guard}")
        return described + self._conversions()

    def _conversions(self) -> list[str]:
        fp16 = self.fp16 or Fp16Assignment()
        return [
            *(f"{layer} in int8 ({form})" for layer, form in (self.int8 or {}).items()),
            *(f"{node} in fp16" for node in fp16.nodes),
            *(f"the weight {weight} in fp16" for weight in fp16.weights),
        ]
