"""Timing each choice on its own, against the nodes that it would replace."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.sample_shapes import SAMPLE_SHAPE
from onnxopt.analysis.work import work
from onnxopt.check.compare import Tolerance, worst
from onnxopt.graph.nodes import given_inputs, kind, upstream
from onnxopt.graph.values import SMALL, is_constant, size, stored_bytes
from onnxopt.rewrite import Rule
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.guards import new_constants
from onnxopt.rewrite.site import Proposal, Site
from onnxopt.runtime.process import RunFailed
from onnxopt.runtime.timer import Entrant, RegionTime, Timer, region_entrants
from onnxopt.search.choices.candidates import Candidate, Measurement, computed_inputs
from onnxopt.search.choices.layout import add_neighbours, blocked_edges
from onnxopt.search.choices.samples import GraphSample, GraphSamples
from onnxopt.search.choices.selection import LIKELY
from onnxopt.search.deadline import Deadline
from onnxopt.search.plan import ORIGINAL

# A fifth of what the final check allows, as the errors of a model's layers add up.
_MOST_ERROR = 2e-5
# A variant that rounds noticeably worse must be this much faster than a more exact one.
_PRICE_OF_ERROR = 1.04
# Below this share of the model's work, no gain can be told from noise.
_LEAST_SHARE = 0.002
_ALWAYS_TIMED = 4
_ROUNDS, _SECONDS_PER_ENTRANT = (2, 15), 0.03
# A model's weights stay in the cache from run to run if they take no more than this.
_CACHED_WEIGHT_BYTES = 2**23
# The share of a candidate's time that goes into its race. The rest is for building and loading its variants.
_RACE_SHARE = 0.3
_LEAST_SHARE_AFTER_TRACING = 0.5


@dataclass(frozen=True)
class _CutOutForm:
    """A candidate's nodes or one of its variants, cut out of the model."""

    # One for each sample. If it has blocked edges, as many follow in which it stands between Convs.
    entrants: list[Entrant]
    added_bytes: int = 0
    replaces_weights: bool = False


class CandidateTimer:
    """Finds the candidates in a driver's model, and times each on the data that reaches it."""

    def __init__(self, driver: Driver, samples: GraphSamples, timer: Timer) -> None:
        self._driver, self._samples, self._timer = driver, samples, timer
        self._measured: dict[Hashable, Measurement] = {}
        self._work_by_graph: dict[Graph, float] = {}
        self._has_cold_weights = driver.model.stored_bytes > _CACHED_WEIGHT_BYTES

    @property
    def total_work(self) -> float:
        """That of an average run, in the main graph and in the subgraphs that have had candidates."""
        return sum(self._work_by_graph.values())

    def candidates(self, rules: Sequence[Rule]) -> list[Candidate]:
        """The candidates of these rules that the workload reaches and that matter, the costliest first."""
        sites: list[Site] = []
        self._driver.run_rules(rules, sites.append)
        found = [candidate for site in sites if (candidate := self._candidate(site))]
        for graph in (self._driver.model.graph, *(each.site.graph for each in found)) if found else ():
            self._work_by_graph[graph] = sum(sample.work for sample in self._samples.of(graph))
        least = _LEAST_SHARE * self.total_work
        return sorted((each for each in found if each.work >= least), key=lambda each: -each.work)

    def measure(self, candidates: Sequence[Candidate], deadline: Deadline) -> None:
        """Give each candidate its measurement. The costliest few are timed even after the deadline."""
        distinct: dict[Hashable, Candidate] = {}
        work_by_key: dict[Hashable, float] = defaultdict(float)
        for candidate in candidates:
            if candidate.key not in self._measured:
                distinct.setdefault(candidate.key, candidate)
                work_by_key[candidate.key] += candidate.work
        ordered = sorted(distinct.values(), key=lambda each: -work_by_key[each.key])
        self._trace_all(ordered)
        # On a large model the trace can use up the time, though the races that it prepares are short.
        deadline = deadline.rest(at_least=_LEAST_SHARE_AFTER_TRACING)
        for done, candidate in enumerate(ordered):
            if done < _ALWAYS_TIMED or not deadline.has_passed:
                seconds = _RACE_SHARE * max(0, deadline.seconds_left) / (len(distinct) - done)
                self._measured[candidate.key] = self._time(candidate, seconds)
        for candidate in candidates:
            candidate.measurement = self._measured.get(candidate.key, candidate.measurement)

    def _trace_all(self, candidates: Sequence[Candidate]) -> None:
        """Compute what the candidates read and give in one run, which is far quicker than one for each."""
        wanted: dict[Graph, list[Value]] = defaultdict(list)
        for each in candidates:
            wanted[each.site.graph] += (*computed_inputs(each.nodes), *each.results)
        for graph, values in wanted.items():
            for sample in self._samples.of(graph):
                sample.trace.data(values)

    def _candidate(self, site: Site) -> Candidate | None:
        # Tracing is slow, so the rule is asked first, and gets shapes only if it wants them.
        site.context.memo[SAMPLE_SHAPE] = lambda value: next(
            (sample.shape(value) for sample in self._samples.of(site.graph)), None
        )
        with contextlib.closing(_proposals(site)) as proposals:
            if (first := next(proposals, None)) is None:
                return None
            results = list(first[1].patch.replacements)
            nodes = upstream(results, set(first[1].removed.nodes).__contains__)
        if not (samples := self._samples.of(site.graph)):
            return None
        inputs = computed_inputs(nodes)
        edges = blocked_edges(inputs, results)
        signatures = (_signature(node, sample) for sample in samples for node in nodes)
        key = (site.rule.name, *signatures, *(value in edges for value in (*inputs, *results)))
        cost = sum(each.weight * work(nodes, each.shape) for each in samples)
        sizes = _bytes_per_run(results, samples), _bytes_per_run(edges, samples)
        return Candidate(site.id, site.place, site, nodes, results, edges, key, cost, *sizes)

    def _time(self, candidate: Candidate, seconds: float) -> Measurement:
        samples = self._samples.of(candidate.site.graph)
        forms = {ORIGINAL: self._form(candidate, None)}
        forms |= {
            variant: self._form(candidate, proposal) for variant, proposal in _proposals(candidate.site)
        }
        try:
            times = self._race(forms, seconds)
        except RunFailed as failure:
            running = {name: form for name, form in forms.items() if _runs(form, samples[0])}
            if ORIGINAL not in running or not 1 < len(running) < len(forms):
                return Measurement(reason=f"it does not run: {failure}")
            times = self._race(running, seconds)
        alone = {name: _per_run(each[: len(samples)], samples) for name, each in times.items()}
        framed = {name: _per_run(each[-len(samples) :], samples) for name, each in times.items()}
        # The neighbours' own time is the same for every form, and is taken off again.
        neighbours = min(framed[ORIGINAL] - alone[ORIGINAL], *(each * 0.9 for each in framed.values()))
        in_place = {name: each - neighbours for name, each in framed.items()}
        errors = {name: _error(candidate, samples, each[: len(samples)]) for name, each in times.items()}
        allowed = max(_MOST_ERROR, 2 * errors.pop(ORIGINAL))
        if not (exact := [name for name, error in errors.items() if error <= allowed]):
            return Measurement(in_place, reason="it is not exact enough on this input")
        cold_bytes = {name: form.added_bytes if self._has_cold_weights else 0 for name, form in forms.items()}

        def expected(name: str) -> float:
            """Whether the neighbours will stay as they are is not known yet."""
            time = (alone[name] + in_place[name]) / 2 + LIKELY.weight_cost * max(0, cold_bytes[name])
            return time * _PRICE_OF_ERROR if errors[name] > _MOST_ERROR / 4 else time

        best = min(exact, key=expected)
        reorders = (alone[ORIGINAL] - alone[best]) - (framed[ORIGINAL] - framed[best])
        return Measurement(
            in_place,
            best,
            forms[best].added_bytes,
            cold_bytes[best],
            reorders / max(candidate.blocked_bytes, 1),
            forms[best].replaces_weights,
        )

    def _form(self, candidate: Candidate, proposal: Proposal | None) -> _CutOutForm:
        """The proposal's nodes, or with None the candidate's own."""
        nodes, results = candidate.nodes, candidate.results
        if proposal is not None:
            nodes, results = proposal.patch.nodes, list(proposal.patch.replacements.values())
        sources = [sample.trace.data for sample in self._samples.of(candidate.site.graph)]
        cut_out = functools.partial(region_entrants, self._driver.model, nodes, results, sources)
        entrants = cut_out()
        if edges := candidate.blocked_edges:
            entrants += cut_out(lambda cut: add_neighbours(cut, candidate.results, edges))
        if proposal is None:
            return _CutOutForm(entrants)
        replaces_weights = any((size(value) or 0) > SMALL for value in proposal.removed.constants)
        return _CutOutForm(entrants, _added_bytes(proposal), replaces_weights)

    def _race(self, forms: dict[str, _CutOutForm], seconds: float) -> dict[str, list[RegionTime]]:
        """The time of each form's entrants."""
        entrants = [entrant for form in forms.values() for entrant in form.entrants]
        seconds = min(seconds, _SECONDS_PER_ENTRANT * len(entrants))
        times = iter(self._timer.time_regions(entrants, _ROUNDS, seconds))
        return {name: [next(times) for _ in form.entrants] for name, form in forms.items()}


def _bytes_per_run(values: Sequence[Value], samples: Sequence[GraphSample]) -> float:
    return 4 * sum(each.weight * math.prod(each.shape(value)) for each in samples for value in values)


def _per_run(times: Sequence[RegionTime], samples: Sequence[GraphSample]) -> float:
    """The milliseconds in an average run, from those on each sample."""
    return sum(sample.weight * time.milliseconds for sample, time in zip(samples, times, strict=True))


def _proposals(site: Site) -> Generator[tuple[str, Proposal], None, None]:
    """The variants that the rule offers at the site. Each is valid until the next is asked for."""
    for variant in site.rule.variants or ("",):
        with site.propose(variant) as outcome:
            if isinstance(outcome, Proposal):
                yield variant, outcome


def _signature(node: Node, sample: GraphSample) -> Hashable:
    """What decides the node's time in an average run."""
    attributes = str(sorted(map(str, node.attributes.values())))
    return kind(node), attributes, sample.weight, *map(sample.shape, given_inputs(node))


def _runs(form: _CutOutForm, sample: GraphSample) -> bool:
    runtime = sample.trace.runtime
    return all(runtime.failure(model, [feed], optimized=True) is None for model, feed in form.entrants)


def _error(candidate: Candidate, samples: Sequence[GraphSample], times: Sequence[RegionTime]) -> float:
    """The largest error in the results of a form, as a share of their scale."""
    differences = [
        Tolerance().compare(wanted, got)
        for sample, time in zip(samples, times, strict=True)
        for wanted, got in zip(sample.trace.data(candidate.results), time.outputs, strict=True)
    ]
    return worst(differences).error


def _added_bytes(proposal: Proposal) -> int:
    """The bytes that a patch adds to the weights in memory, be they stored or computed at load."""
    patch = proposal.patch
    at_load: dict[Value, None] = {}
    for node in patch.nodes:
        if all(is_constant(value) or value in at_load for value in given_inputs(node)):
            at_load.update(dict.fromkeys(node.outputs))
    # The steps on the way to a weight are freed.
    passed_on = {v for value in at_load if (step := value.producer()) for v in given_inputs(step)}
    computed = 4 * sum(size(value) or 0 for value in at_load if value not in passed_on)
    stored = sum(stored_bytes(value) for value in new_constants(patch) if value not in passed_on)
    return computed + stored - sum(map(stored_bytes, proposal.removed.constants))
