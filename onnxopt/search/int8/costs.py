"""The milliseconds that each form of each unit saves."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx_ir import Node, Value

from onnxopt.analysis.work import MOVE, multiply_adds, work
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import upstream
from onnxopt.graph.values import graph_of
from onnxopt.job import Job
from onnxopt.precision import Precision
from onnxopt.rewrite import Builder
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.process import RunFailed
from onnxopt.runtime.timer import Entrant, Timer, region_entrant
from onnxopt.search.int8.conv import Conv, dense_regions
from onnxopt.search.int8.dense import Dense
from onnxopt.search.int8.quantizable import Quantizable
from onnxopt.search.int8.smoothing import FOLDED
from onnxopt.search.int8.table import Table
from onnxopt.search.int8.unit import Assignment, Form, ModelCopy, Unit
from onnxopt.search.plan import ORIGINAL, Decision

# Where nothing may be timed, a typical core stands in: what int8 saves on a multiply-add, and what it
# costs to convert an element, in milliseconds.
_PER_PRODUCT = 1.2e-8
_PER_ELEMENT = 3e-7
_PER_GATHERED_TAP = 2.5e-6
# The milliseconds that such a core takes for a unit of work in fp32.
_PER_WORK = 3e-8
# A short sum leaves most of an int8 kernel idle, as in a depthwise Conv. So many terms of each gain nothing.
_IDLE_TERMS = 25
# The passes over its input that each form makes.
_PASSES = {
    Form.PER_TENSOR: 0.5,
    Form.SMOOTHED: 0.75,
    Form.PER_TOKEN: 1.5,
    Form.ROTATED: 2.5,
    Form.ROTATED_PER_TOKEN: 3.25,
    Form.ROTATED_BLOCKS: 2.5,
    Form.STATIC: 0.75,
}
# Up to this many rows, reading the weights takes the time. With more, a block-wise kernel saves only a share
# of what the others do.
_FEW_ROWS, _BLOCKWISE_SHARE = 4, 0.4
# Timing a layer holds a dozen copies of its weights, so a larger one than this is judged by the others.
_MOST_TIMED_WEIGHTS = 2**24
# What a change of layout alone costs, as a share of one that also quantizes.
_LAYOUT_SHARE = 0.4
# The kernels that take data into a static region, or out of it.
_AT_EDGES = frozenset({"DequantizeLinear", "Mul", "QuantizeLinear", "Transpose"})


@dataclass(frozen=True)
class Costs:
    """The milliseconds that each form of each unit saves, and those that converting an element costs."""

    quantizable: Quantizable
    # A Conv's is that of its kernel alone: the changes of layout belong to the edges of its region.
    gains: Mapping[Unit, Mapping[Form, float]]
    per_element: float
    # The part of each gain that stands for a smaller file.
    credits: Mapping[Unit, Mapping[Form, float]] = field(default_factory=dict)

    def pruned(self, assignment: Assignment) -> tuple[Assignment, float]:
        """The assignment without the regions whose edges cost more than they gain, and what it saves."""
        kept, edges = dict(assignment), 0.0
        for units, cost in self._regions(assignment):
            if sum(self.gains[unit][assignment[unit]] for unit in units) > cost:
                edges += cost
            else:
                kept = {unit: form for unit, form in kept.items() if unit not in units}
        return kept, sum(self.gains[unit][form] for unit, form in kept.items()) - edges

    def _regions(self, assignment: Assignment) -> Iterator[tuple[Collection[Unit], float]]:
        """The Convs that keep their channels last together, and what their edges and other ops cost."""
        sizes = self.quantizable.sizes
        convs = {unit: form for unit, form in assignment.items() if isinstance(unit, Conv)}
        for form, scheme in self.quantizable.schemes.items():
            static = {unit.nodes[0]: unit for unit, chosen in convs.items() if chosen is form}
            for region in scheme.regions.of(static) if static else ():
                elements = sum(sizes[value] for value in region.edges) + sum(
                    op.overhead * sizes[op.result] for op in region.ops
                )
                yield [static[op.node] for op in region.ops if op.is_conv], self.per_element * elements
        for units, elements in dense_regions([unit for unit, form in convs.items() if not form.is_static]):
            yield units, _LAYOUT_SHARE * self.per_element * elements

    def saved_milliseconds(self, unit: Unit, form: Form) -> float | None:
        """The time that a form saves, without its credit. None if it could not be timed."""
        return self.gains[unit][form] - self.credits[unit][form] if form in self.gains[unit] else None

    def counting_size(self, precision: Precision) -> Costs:
        """The costs with a credit for the bytes that each form saves."""
        units = self.quantizable.units
        milliseconds = estimated_milliseconds(units)
        credits = {
            unit: {
                form: milliseconds * size_merit(self.quantizable, {unit: form}, precision)
                for form in self.gains[unit]
            }
            for unit in units
        }
        gains = {u: {form: gain + credits[u][form] for form, gain in self.gains[u].items()} for u in units}
        return replace(self, gains=gains, credits=credits)


def size_merit(quantizable: Quantizable, assignment: Assignment, precision: Precision) -> float:
    """The share of the fp32 model's time that the smaller file is worth.

    In int8 only tables count, since any other weight can be stored narrowly without being quantized.
    """
    counted = (unit for unit in assignment if unit.holds_table or precision.has_int4)
    saved = sum(unit.saved_bytes(assignment[unit]) for unit in counted)
    return precision.worth_of_size * saved / quantizable.stored_bytes


def estimated_milliseconds(units: Sequence[Unit], *, on_samples: bool = False) -> float:
    """The time that a typical core takes to run the units in fp32, on the timed input or on a sample."""
    weights = sum(unit.weights_after for unit in units if not isinstance(unit, Table))
    running = sum(
        unit.repeats * work(unit.groups[0], unit.shapes.__getitem__) * (_growth(unit) if on_samples else 1)
        for unit in units
    )
    return _PER_WORK * (running + MOVE * weights)


def _growth(unit: Unit) -> float:
    """How many times larger than when timed the unit's data are on a sample, as a prefill is than a step."""
    inlet = unit.inlets[0]
    timed = unit.input_shape if inlet.is_input else unit.shapes[inlet.node.outputs[0]]
    sizes = [math.prod(shape) for shape in inlet.shapes if shape is not None]
    return statistics.fmean(sizes) / math.prod(timed) if sizes else 1.0


def estimated_costs(quantizable: Quantizable) -> Costs:
    """The costs by operation counts, which are the same on every machine."""
    gains = {unit: {form: _estimated_gain(unit, form) for form in unit.forms} for unit in quantizable.units}
    return Costs(quantizable, gains, _PER_ELEMENT)


def _estimated_gain(unit: Unit, form: Form) -> float:
    inputs = math.prod(unit.input_shape)
    if isinstance(
        unit, Table
    ):  # Its credit is for the whole table, so the few rows that it converts are free.
        return 0.0
    results = sum(math.prod(unit.shapes[node.outputs[0]]) for node in unit.groups[0])
    products = sum(multiply_adds(node, unit.shapes.__getitem__) for node in unit.groups[0])
    saved = (products - _IDLE_TERMS * results) * _PER_PRODUCT
    if form.is_blockwise and inputs > _FEW_ROWS * unit.input_shape[-1]:
        saved *= _BLOCKWISE_SHARE
    if form is Form.SCORES:
        saved /= 2
    if form.is_per_token:
        saved -= results * _PER_ELEMENT
    if isinstance(unit, Conv) and form.is_static:
        saved -= _PER_GATHERED_TAP * unit.gathered_taps
    else:
        saved -= _PASSES.get(form, _PASSES[Form.PER_TENSOR]) * _PER_ELEMENT * inputs
    return unit.repeats * saved


def measured_costs(job: Job, quantizable: Quantizable, choices: Sequence[Decision]) -> Costs:
    """The costs on this machine, against fp32 with the tuner's choices. Equal units are timed once."""
    known: dict[Hashable, Mapping[Form, float]] = {}
    rates = []
    for unit in quantizable.units:
        if (key := unit.timing_key) in known or _is_huge(unit):
            continue
        job.progress(f"{job.options.precision}: timing {unit.name}")
        try:
            if isinstance(unit, Conv):
                known[key], rate = _time_conv(job.timer, quantizable.driver, unit)
                rates.append((math.prod(unit.input_shape), rate))
            elif isinstance(unit, Table):
                known[key] = {form: _estimated_gain(unit, form) for form in unit.forms}
            else:
                known[key] = _time_whole(job.timer, quantizable.driver, unit)
        except RunFailed:
            known[key] = {}
    known |= {
        unit.timing_key: _extrapolated(unit, quantizable.units, known)
        for unit in quantizable.units
        if _is_huge(unit)
    }
    # On a small tensor the cost of calling a kernel is all that shows.
    largest = [rate for _, rate in sorted(rates)[len(rates) // 2 :]]
    # What the tuner gains on a layer that stays in fp32 is lost to int8.
    forgone = {
        each.node: max(0, each.milliseconds[ORIGINAL] - each.milliseconds[each.chosen])
        for each in reversed(choices)
        if each.chosen is not None and {ORIGINAL, each.chosen} <= each.milliseconds.keys()
    }
    gains = {
        unit: {
            form: unit.repeats * gain - forgone.get(unit.name, 0)
            for form, gain in known[unit.timing_key].items()
        }
        for unit in quantizable.units
    }
    return Costs(quantizable, gains, statistics.median(largest or [_PER_ELEMENT]))


def _is_huge(unit: Unit) -> bool:
    return isinstance(unit, Dense) and unit.weights_after > _MOST_TIMED_WEIGHTS


def _extrapolated(
    unit: Unit, units: Sequence[Unit], known: Mapping[Hashable, Mapping[Form, float]]
) -> dict[Form, float]:
    """The estimated gains of a unit, corrected by how the largest timed one differed from its estimates."""
    timed = (each for each in units if isinstance(each, Dense) and each.timing_key in known)
    peer, gains = max(timed, key=lambda each: each.weights_after, default=None), {}
    for form in unit.forms:
        gains[form] = _estimated_gain(unit, form) / unit.repeats
        if peer is not None and form in known[peer.timing_key] and _estimated_gain(peer, form) > 0:
            gains[form] *= peer.repeats * known[peer.timing_key][form] / _estimated_gain(peer, form)
    return gains


def _time_whole(timer: Timer, driver: Driver, unit: Unit) -> dict[Form, float]:
    """What each form saves, with all the nodes that it needs."""
    entrants = _entrants(driver, unit, unit.forms)
    times = [each.milliseconds for each in timer.time_regions(entrants, rounds=(5, 40))]
    fp32, own = min(times[: -len(unit.forms)]), times[-len(unit.forms) :]
    return {form: fp32 - milliseconds for form, milliseconds in zip(unit.forms, own, strict=True)}


def _time_conv(timer: Timer, driver: Driver, unit: Conv) -> tuple[dict[Form, float], float]:
    """What each form saves but for its edges, and what it costs to take an element into a static region."""
    dense = [form for form in unit.forms if not form.is_static]
    fp32, static, *others = map(timer.profile, _entrants(driver, unit, [Form.STATIC, *dense]))
    before = sum(node.milliseconds for node in fp32 if "Conv" in node.op)
    after = sum(node.milliseconds for node in static if node.op not in _AT_EDGES)
    gains = {form: before - after for form in unit.forms if form.is_static}
    for form, nodes in zip(dense, others, strict=True):
        gains[form] = before - sum(node.milliseconds for node in nodes if node.op != "Transpose")
    around = sum(node.milliseconds for node in (*fp32, *static)) - before - after
    return gains, around / max(1, unit.input_size + unit.result_size)


def _entrants(driver: Driver, unit: Unit, forms: Sequence[Form]) -> list[Entrant]:
    """The unit's first group cut out, in fp32 as it is and at its fastest, and then in each form."""
    g = Builder(driver.context, graph_of(unit.nodes[0]), None)
    try:
        copy = ModelCopy(driver.model)
        patches = unit.faster_in_fp32(g, copy) + [unit.build_for_timing(g, copy, form) for form in forms]
        own = {*unit.timed_nodes, *(value.producer() for value in patches[0])}  # A bias may be in an Add.
        sides = [list(patches[0]), *(list(patch.values()) for patch in patches)]
        return [_entrant(driver.model, unit, results, own) for results in sides]
    finally:
        g.release()


def _entrant(model: Model, unit: Unit, results: Sequence[Value], own: Collection[Node | None]) -> Entrant:
    # A norm that has taken the smoothing in is there in fp32 too, so no side is timed with it.
    nodes = upstream(
        results, lambda node: node in own or (node.graph is None and not FOLDED.get(node.outputs[0]))
    )
    return region_entrant(model, nodes, results, lambda inputs: list(map(unit.data_for_timing, inputs)))
