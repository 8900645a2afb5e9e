"""The milliseconds that each form of each unit saves."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.work import MOVE, multiply_adds, work
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind, upstream
from onnxopt.graph.values import readers
from onnxopt.job import Job
from onnxopt.rewrite import Builder
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.process import RunFailed
from onnxopt.runtime.timer import Entrant, Timer, region_entrant
from onnxopt.search.int8.conv import Conv
from onnxopt.search.int8.quantizable import Quantizable
from onnxopt.search.int8.smoothing import FOLDED
from onnxopt.search.int8.unit import Assignment, Form, Unit
from onnxopt.search.plan import ORIGINAL, Decision

# Where nothing may be timed, a typical core stands in: what int8 saves on a multiply-add, and what it
# costs to convert an element, in milliseconds.
_PER_PRODUCT = 1.2e-8
_PER_ELEMENT = 3e-7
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
    Form.STATIC: 0.75,
}


@dataclass(frozen=True)
class Costs:
    """The milliseconds that each form of each unit saves, and those that converting an element costs."""

    quantizable: Quantizable
    # A Conv's is that of its kernel alone: the conversions belong to the edges of its region.
    gains: Mapping[Unit, Mapping[Form, float]]
    per_element: float

    def pruned(self, assignment: Assignment) -> tuple[Assignment, float]:
        """The assignment without the regions whose edges cost more than they gain, and what it saves."""
        convs = {unit.layers[0].node: unit for unit in assignment if isinstance(unit, Conv)}
        kept = dict(assignment)
        edges = 0.0
        for region in self.quantizable.regions.of(convs) if convs else ():
            units = [convs[op.node] for op in region.ops if op.is_conv]
            cost = self.per_element * sum(self.quantizable.sizes[value] for value in region.edges)
            if sum(self.gains[unit][Form.STATIC] for unit in units) > cost:
                edges += cost
            else:
                kept = {unit: form for unit, form in kept.items() if unit not in units}
        return kept, sum(self.gains[unit][form] for unit, form in kept.items()) - edges


def estimated_milliseconds(units: Sequence[Unit]) -> float:
    """The time that a typical core takes to run the units in fp32."""
    weights = sum(math.prod(layer.stored_shape) for unit in units for layer in unit.layers)
    running = sum(work((layer.node for layer in unit.layers), unit.shape_of) for unit in units)
    return _PER_WORK * (running + MOVE * weights)


def estimated_costs(quantizable: Quantizable) -> Costs:
    """The costs by operation counts, which are the same on every machine."""

    def gain(unit: Unit, form: Form) -> float:
        results = sum(math.prod(unit.result_shape(layer, 0)) for layer in unit.layers)
        products = sum(multiply_adds(layer.node, unit.shape_of) for layer in unit.layers)
        saved = (products - _IDLE_TERMS * results) * _PER_PRODUCT - form.is_per_token * results * _PER_ELEMENT
        return saved if isinstance(unit, Conv) else saved - _PASSES[form] * _PER_ELEMENT * _input_size(unit)

    gains = {
        unit: {form: gain(unit, form) for form in unit.forms if form in _PASSES} for unit in quantizable.units
    }
    return Costs(quantizable, gains, _PER_ELEMENT)


def measured_costs(job: Job, quantizable: Quantizable, choices: Sequence[Decision]) -> Costs:
    """The costs on this machine, against fp32 with the tuner's choices. Equal units are timed once."""
    known: dict[Hashable, Mapping[Form, float]] = {}
    rates = []
    for unit in quantizable.units:
        if (key := _timing_key(unit)) in known:
            continue
        job.progress(f"int8: timing {unit.name}")
        try:
            if isinstance(unit, Conv):
                gain, rate = _time_conv(job.timer, quantizable.driver, unit)
                known[key] = {Form.STATIC: gain}
                rates.append((_input_size(unit), rate))
            else:
                known[key] = _time_dense(job.timer, quantizable.driver, unit)
        except RunFailed:
            known[key] = {}
    # On a small tensor the cost of calling a kernel is all that shows.
    largest = [rate for _, rate in sorted(rates)[len(rates) // 2 :]]
    # What the tuner gains on a layer that stays in fp32 is lost to int8.
    forgone = {
        each.node: max(0, each.milliseconds[ORIGINAL] - each.milliseconds[each.chosen])
        for each in reversed(choices)
        if each.chosen is not None
    }
    gains = {
        unit: {form: gain - forgone.get(unit.name, 0) for form, gain in known[_timing_key(unit)].items()}
        for unit in quantizable.units
    }
    return Costs(quantizable, gains, statistics.median(largest or [_PER_ELEMENT]))


def _input_size(unit: Unit) -> int:
    return math.prod(unit.seen.shapes[0])


def _timing_key(unit: Unit) -> Hashable:
    """A key that is equal for units that take the same time."""
    x = unit.layers[0].x
    layers = tuple((layer.stored_shape, unit.result_shape(layer, 0)) for layer in unit.layers)
    surroundings = () if isinstance(unit, Conv) else (kind(x.producer()), len(readers(x)))
    return unit.seen.shapes[0], layers, surroundings


def _time_dense(timer: Timer, driver: Driver, unit: Unit) -> dict[Form, float]:
    fp32, *others = timer.time_regions(_entrants(driver, unit, unit.forms), rounds=(5, 40))
    return {form: fp32.milliseconds - own.milliseconds for form, own in zip(unit.forms, others, strict=True)}


def _time_conv(timer: Timer, driver: Driver, unit: Unit) -> tuple[float, float]:
    """What the kernel saves, and what it costs to take an element from one side's layout to the other's."""
    fp32, int8 = map(timer.profile, _entrants(driver, unit, [Form.STATIC]))
    before, after = (sum(n.milliseconds for n in nodes if n.op.endswith("Conv")) for nodes in (fp32, int8))
    around = sum(node.milliseconds for node in (*fp32, *int8)) - before - after
    return before - after, around / max(
        1, _input_size(unit) + math.prod(unit.result_shape(unit.layers[0], 0))
    )


def _entrants(driver: Driver, unit: Unit, forms: Sequence[Form]) -> list[Entrant]:
    """The unit cut out, in fp32 and then in each form."""
    g = Builder(driver.context, driver.model.graph, None)
    try:
        patches = [unit.build_for_timing(g, form) for form in forms]
        own = {layer.node for layer in unit.layers}
        own |= {node for value in patches[0] if (node := value.producer())}
        sides = [list(patches[0]), *(list(patch.values()) for patch in patches)]
        return [_entrant(driver.model, unit, results, own) for results in sides]
    finally:
        g.release()


def _entrant(model: Model, unit: Unit, results: Sequence[Value], own: Collection[object]) -> Entrant:
    # A norm that has taken the smoothing in is there in fp32 too, so no side is timed with it.
    nodes = upstream(
        results, lambda node: node in own or (node.graph is None and not FOLDED.get(node.outputs[0]))
    )
    data = np.random.default_rng(0).random(unit.seen.shapes[0], np.float32)
    return region_entrant(model, nodes, results, lambda inputs: [data] * len(inputs))
