"""The milliseconds that each form of each unit saves."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx_ir import Value

from onnxopt.graph.cut import cut_out
from onnxopt.graph.nodes import kind, upstream
from onnxopt.graph.values import readers
from onnxopt.rewrite import Builder
from onnxopt.runtime.process import Feed, RunFailed, Runnable
from onnxopt.runtime.profile import profile
from onnxopt.runtime.timing import race
from onnxopt.search.choices.plan import ORIGINAL
from onnxopt.search.int8.conv import Conv
from onnxopt.search.int8.smoothing import FOLDED
from onnxopt.search.int8.survey import Survey
from onnxopt.search.int8.unit import Assignment, Form, Unit
from onnxopt.search.int8.workbench import Workbench

# Where nothing may be timed, a typical core stands in: what int8 saves on a multiply-add, and what it
# costs to convert an element, in milliseconds.
_PER_PRODUCT = 1.2e-8
_PER_ELEMENT = 3e-7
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
    survey: Survey
    # A Conv's is that of its kernel alone: the conversions belong to the edges of its region.
    gains: Mapping[Unit, Mapping[Form, float]]
    per_element: float

    def pruned(self, assignment: Assignment) -> tuple[Assignment, float]:
        """The assignment without the regions whose edges cost more than they gain, and what it saves."""
        convs = {unit.layers[0].node: unit for unit in assignment if isinstance(unit, Conv)}
        kept = dict(assignment)
        edges = 0.0
        for region in self.survey.regions.of(convs) if convs else ():
            units = [convs[step.node] for step in region.steps if step.is_conv]
            cost = self.per_element * sum(self.survey.sizes[value] for value in region.edges)
            if sum(self.gains[unit][Form.STATIC] for unit in units) > cost:
                edges += cost
            else:
                kept = {unit: form for unit, form in kept.items() if unit not in units}
        return kept, sum(self.gains[unit][form] for unit, form in kept.items()) - edges


def estimated_costs(survey: Survey) -> Costs:
    def gain(unit: Unit, form: Form) -> float:
        results = [math.prod(unit.result_shape(layer, 0)) for layer in unit.layers]
        depth = math.prod(unit.layers[0].stored_shape) // unit.layers[0].out_channels
        # A short sum leaves most of an int8 kernel idle, as in a depthwise Conv.
        saved = sum(results) * (depth - 25) * _PER_PRODUCT - form.is_per_token * sum(results) * _PER_ELEMENT
        return saved if isinstance(unit, Conv) else saved - _PASSES[form] * _PER_ELEMENT * _input_size(unit)

    gains = {
        unit: {form: gain(unit, form) for form in unit.forms if form in _PASSES} for unit in survey.units
    }
    return Costs(survey, gains, _PER_ELEMENT)


def measured_costs(bench: Workbench, survey: Survey) -> Costs:
    """Units of one shape are timed once."""
    known: dict[Hashable, Mapping[Form, float]] = {}
    rates = []
    for unit in survey.units:
        if (key := _shape_of(unit)) in known:
            continue
        bench.job.progress(f"int8: timing {unit.name}")
        try:
            if isinstance(unit, Conv):
                gain, rate = _time_conv(bench, unit)
                known[key] = {Form.STATIC: gain}
                rates.append((_input_size(unit), rate))
            else:
                known[key] = _time_dense(bench, unit)
        except RunFailed:
            known[key] = {}
    # On a small tensor the cost of calling a kernel is all that shows.
    largest = [rate for _, rate in sorted(rates)[len(rates) // 2 :]]
    # What the tuner gains on a layer that stays in fp32 is lost to int8.
    forgone = {
        each.node: max(0, each.milliseconds[ORIGINAL] - each.milliseconds[each.chosen or ""])
        for each in reversed(bench.fp32_choices)
    }
    gains = {
        unit: {form: gain - forgone.get(unit.name, 0) for form, gain in known[_shape_of(unit)].items()}
        for unit in survey.units
    }
    return Costs(survey, gains, statistics.median(largest or [_PER_ELEMENT]))


def _input_size(unit: Unit) -> int:
    return math.prod(unit.seen.shapes[0])


def _shape_of(unit: Unit) -> Hashable:
    x = unit.layers[0].x
    layers = tuple((layer.stored_shape, unit.result_shape(layer, 0)) for layer in unit.layers)
    surroundings = () if isinstance(unit, Conv) else (kind(x.producer()), len(readers(x)))
    return unit.seen.shapes[0], layers, surroundings


def _time_dense(bench: Workbench, unit: Unit) -> dict[Form, float]:
    job, forms = bench.job, unit.forms
    times = race(job.runtime, _entrants(bench, unit, forms), job.options.threads, seconds=0.2, rounds=(5, 40))
    # Whatever disturbs a short run only adds to it.
    fp32, *others = (1000 * min(column) for column in zip(*times.rounds, strict=True))
    return {form: fp32 - time for form, time in zip(forms, others, strict=True)}


def _time_conv(bench: Workbench, unit: Unit) -> tuple[float, float]:
    """What the kernel saves, and what it costs to take an element from one side's layout to the other's."""
    job = bench.job
    fp32, int8 = (
        profile(job.runtime, *entrant, job.options.threads)
        for entrant in _entrants(bench, unit, [Form.STATIC])
    )
    before, after = (sum(n.milliseconds for n in nodes if n.op.endswith("Conv")) for nodes in (fp32, int8))
    around = sum(node.milliseconds for node in (*fp32, *int8)) - before - after
    return before - after, around / max(
        1, _input_size(unit) + math.prod(unit.result_shape(unit.layers[0], 0))
    )


def _entrants(bench: Workbench, unit: Unit, forms: Sequence[Form]) -> list[tuple[Runnable, Feed]]:
    """The unit cut out, in fp32 and then in each form."""
    g = Builder(bench.original.context, bench.original.model.graph, None)
    try:
        patches = [unit.build(g, unit.layers, form, mock=True) for form in forms]
        own = {layer.node for layer in unit.layers}
        own |= {node for value in patches[0] if (node := value.producer())}
        sides = [list(patches[0]), *(list(patch.values()) for patch in patches)]
        return [_entrant(bench, unit, results, own) for results in sides]
    finally:
        g.release()


def _entrant(
    bench: Workbench, unit: Unit, results: Sequence[Value], own: Collection[object]
) -> tuple[Runnable, Feed]:
    # A norm that has taken the smoothing in is there in fp32 too, so no side is timed with it.
    nodes = upstream(
        results, lambda node: node in own or (node.graph is None and not FOLDED.get(node.outputs[0]))
    )
    cut = cut_out(bench.original.model, nodes, results)
    data = np.random.default_rng(0).random(unit.seen.shapes[0], np.float32)
    for info in cut.proto.graph.input:
        info.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, data.shape))
    return Runnable(cut.proto.SerializeToString()), dict.fromkeys(cut.inputs, data)
