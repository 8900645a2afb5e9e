"""Timing each choice on its own, against the nodes that it would replace."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, field

from onnx_ir import Node, Value

from onnxopt.analysis.sample_shapes import SAMPLE_SHAPE
from onnxopt.analysis.work import SampleShapes, Shape, work
from onnxopt.check.compare import Tolerance, worst
from onnxopt.check.trace import Trace
from onnxopt.graph.nodes import given_inputs, kind, reads, upstream
from onnxopt.graph.ops import ELEMENTWISE
from onnxopt.graph.values import is_constant, is_tensor, size, stored_bytes
from onnxopt.rewrite import Rule
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.guards import new_constants
from onnxopt.rewrite.site import Proposal, Site
from onnxopt.runtime.process import RunFailed
from onnxopt.runtime.timer import Entrant, RegionTime, Timer, region_entrant
from onnxopt.search.deadline import Deadline
from onnxopt.search.plan import ORIGINAL

UNTIMED = "the time for tuning ran out"

# A fifth of what the final check allows, as the errors of a model's layers add up.
_MOST_ERROR = 2e-5
# A variant that rounds noticeably worse must be this much faster than a more exact one.
_PRICE_OF_ERROR = 1.04
# Below this share of the model's work, no gain can be told from noise.
_LEAST_SHARE = 0.002
_ROUNDS = (2, 15)


@dataclass(frozen=True)
class Measurement:
    """The times of a candidate's variants, each cut out of the model, and the best of them."""

    # By variant, and under ORIGINAL.
    milliseconds: dict[str, float] = field(default_factory=dict)
    best: str | None = None
    # What the best adds to the weights in memory.
    added_bytes: int = 0
    # Why there is no best.
    reason: str = ""

    @property
    def gain(self) -> float:
        return 0.0 if self.best is None else self.milliseconds[ORIGINAL] - self.milliseconds[self.best]

    @property
    def speedup(self) -> float:
        return 0.0 if self.best is None else self.milliseconds[ORIGINAL] / self.milliseconds[self.best]


@dataclass(eq=False)
class Candidate:
    """A place where a choice rule has something to offer."""

    id: str
    place: str
    site: Site
    # What it replaces, producers first, and the values that come out of that.
    nodes: list[Node]
    results: list[Value]
    # Equal for candidates that differ only in the numbers of their weights.
    key: Hashable
    work: float
    result_bytes: int
    measurement: Measurement = field(default_factory=lambda: Measurement(reason=UNTIMED))

    @property
    def inputs(self) -> list[Value]:
        inside = set(self.nodes)
        return [
            v for node in self.nodes for v in reads(node) if v.producer() not in inside and not is_constant(v)
        ]

    def neighbours(self) -> set[Node]:
        """The nearest nodes before it that are more than elementwise."""
        inputs = [value for node in self.nodes for value in reads(node)]
        between = upstream(inputs, lambda node: kind(node) in ELEMENTWISE and node not in self.nodes)
        values = (*inputs, *(value for node in between for value in given_inputs(node)))
        return {node for value in values if (node := value.producer()) and node not in self.nodes}


class CandidateTimer:
    """Finds the candidates in a driver's model, and times each on the data that reaches it."""

    def __init__(self, driver: Driver, trace: Trace, timer: Timer) -> None:
        self._driver, self._trace, self._timer = driver, trace, timer
        self._shapes = SampleShapes(trace.shapes)
        self._measured: dict[Hashable, Measurement] = {}

    def candidates(self, rules: Sequence[Rule]) -> list[Candidate]:
        """The candidates of these rules that are worth timing, the costliest first."""
        sites: list[Site] = []
        # What runs in a subgraph has no sample to be timed on.
        self._driver.run_rules(
            rules, lambda site: sites.append(site) if site.graph is self._driver.model.graph else None
        )
        found = [candidate for site in sites if (candidate := self._candidate(site))]
        return sorted((each for each in found if each.work >= self._least_work), key=lambda each: -each.work)

    @functools.cached_property
    def _least_work(self) -> float:
        return _LEAST_SHARE * work(self._driver.model.graph, self._shape)

    def measure(self, candidates: Sequence[Candidate], deadline: Deadline) -> None:
        """Give each candidate its measurement. The costliest is timed even if the deadline has passed."""
        distinct = {
            each.key: each for each in reversed(candidates) if each.key not in self._measured
        }.values()
        self._trace.data([value for each in distinct for value in (*each.inputs, *each.results)])
        for candidate in candidates:
            if candidate.key not in self._measured and (
                candidate is candidates[0] or not deadline.has_passed
            ):
                self._measured[candidate.key] = self._time(candidate)
            candidate.measurement = self._measured.get(candidate.key, candidate.measurement)

    def _candidate(self, site: Site) -> Candidate | None:
        site.context.memo[SAMPLE_SHAPE] = self._shape
        with contextlib.closing(_proposals(site)) as proposals:
            if (first := next(proposals, None)) is None:
                return None
            results = list(first[1].patch.replacements)
            nodes = upstream(results, set(first[1].removed.nodes).__contains__)
        key = (site.rule.name, *map(self._signature, nodes))
        result_bytes = 4 * sum(math.prod(self._shape(value)) for value in results)
        return Candidate(
            site.id, site.place, site, nodes, results, key, work(nodes, self._shape), result_bytes
        )

    def _shape(self, value: Value) -> Shape:
        if size(value) is None and not is_tensor(value):
            return ()
        if not self._shapes.knows(value):  # One run for all is far quicker than one for each.
            results = (each for node in self._driver.model.graph for each in node.outputs if each.name)
            self._shapes.learn(filter(is_tensor, (*results, value)))
        return self._shapes.of(value)

    def _signature(self, node: Node) -> Hashable:
        return (
            kind(node),
            str(sorted(map(str, node.attributes.values()))),
            *map(self._shape, given_inputs(node)),
        )

    def _time(self, candidate: Candidate) -> Measurement:
        wanted = self._trace.data(candidate.results)
        entrants = {ORIGINAL: self._entrant(candidate.nodes, candidate.results)}
        added = {}
        for variant, proposal in _proposals(candidate.site):
            added[variant] = _added_bytes(proposal)
            entrants[variant] = self._entrant(
                proposal.patch.nodes, list(proposal.patch.replacements.values())
            )
        try:
            times = self._race(entrants)
        except RunFailed as failure:
            entrants = {name: each for name, each in entrants.items() if self._runs(each)}
            if ORIGINAL not in entrants or not 1 < len(entrants) <= len(added):
                return Measurement(reason=f"it does not run: {failure}")
            times = self._race(entrants)
        milliseconds = {name: each.milliseconds for name, each in times.items()}
        errors = {
            name: worst([Tolerance().compare(a, b) for a, b in zip(wanted, each.outputs, strict=True)]).error
            for name, each in times.items()
        }
        exact = [
            name for name in added if errors.get(name, math.inf) <= max(_MOST_ERROR, 2 * errors[ORIGINAL])
        ]
        if not exact:
            return Measurement(milliseconds, reason="it is not exact enough on this input")
        best = min(
            exact, key=lambda name: milliseconds[name] * _PRICE_OF_ERROR ** (errors[name] > _MOST_ERROR / 4)
        )
        return Measurement(milliseconds, best, added[best])

    def _race(self, entrants: dict[str, Entrant]) -> dict[str, RegionTime]:
        return dict(zip(entrants, self._timer.time_regions(list(entrants.values()), _ROUNDS), strict=True))

    def _runs(self, entrant: Entrant) -> bool:
        model, feed = entrant
        return self._trace.runtime.failure(model, [feed], optimized=True) is None

    def _entrant(self, nodes: Sequence[Node], results: Sequence[Value]) -> Entrant:
        return region_entrant(self._driver.model, nodes, results, self._trace.data)


def _proposals(site: Site) -> Generator[tuple[str, Proposal], None, None]:
    """The variants that the rule offers at the site. Each is valid until the next is asked for."""
    for variant in site.rule.variants or ("",):
        with site.propose(variant) as outcome:
            if isinstance(outcome, Proposal):
                yield variant, outcome


def _added_bytes(proposal: Proposal) -> int:
    """The bytes that a patch adds to the weights in memory, be they stored or computed at load."""
    at_load = (node.outputs[0] for node in proposal.patch.nodes if all(map(is_constant, given_inputs(node))))
    stored = sum(map(stored_bytes, new_constants(proposal.patch))) - sum(
        map(stored_bytes, proposal.removed.constants)
    )
    return stored + 4 * sum(size(value) or 0 for value in at_load)
