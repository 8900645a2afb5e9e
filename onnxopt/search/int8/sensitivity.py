"""How much of the noise in each unit reaches the outputs.

One model is made, in which any layer can be fed noise. A unit then costs one run, and no loading.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.analysis.work import Shape
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import FLOAT, Array, name_of
from onnxopt.job import Job
from onnxopt.rewrite import ANY_OP, Builder, Outcome, Rule, Stage, op
from onnxopt.runtime.loading import runnable
from onnxopt.runtime.process import RunFailed
from onnxopt.search.int8.judge import Judge
from onnxopt.search.int8.split import SampleSplit
from onnxopt.search.int8.unit import Inlet, ModelCopy, Unit, holders
from onnxopt.search.variants import VariantBuilder

# An error this large says only that the unit must stay as it is.
_RUINOUS = 10.0
_DOUBT = 0.3
# With fewer output values than this, one draw of noise says little, so each sample is gone over again.
_FEW_OUTPUTS, _PASSES_FOR_FEW = 32, 3
_TINY = 1e-30


def assumed_sensitivities(units: Sequence[Unit]) -> dict[Unit, float]:
    """The squared output error for each unit of noise, if a relative error went through unchanged."""
    return {unit: 1 / max(unit.power, _TINY) for unit in units}


def measured_sensitivities(
    job: Job, variants: VariantBuilder, units: Sequence[Unit], split: SampleSplit, judge: Judge, runs: int
) -> dict[Unit, float]:
    """The squared output error for each unit of noise, measured in about `runs` runs.

    With fewer runs than units, neighbours share one. With more, each unit is tried on several samples.
    """
    rng, found = np.random.default_rng(0), assumed_sensitivities(units)
    size = math.ceil(len(units) / runs)
    groups = [units[start : start + size] for start in range(0, len(units), size)]
    rounds = runs // len(groups)
    names = {inlet: f"noise:{name_of(inlet.node)}" for unit in units for inlet in unit.inlets}
    squares, tries = np.zeros(len(groups)), np.zeros(len(groups))
    variant = variants.build(lambda model: _inlet_rule(model, names))
    noisy = runnable(variant.file, job.reference.probes_for(variant.model))
    with job.runtime.session(noisy, optimized=True, threads=job.options.threads) as session:
        for sample, trial in list(enumerate(split.calibration)) * _passes(job, split):
            due = [at for at, group in enumerate(groups) if tries[at] < rounds and _runs_on(group, sample)]
            if not due:
                continue
            quiet = job.reference.feed_of(trial) | dict.fromkeys(names.values(), np.zeros(1, np.float32))
            wanted = session.run(quiet)
            if not tries.any() and judge.distance(wanted, session.run(quiet)):
                return found  # The model's own noise would drown ours.
            for index in due:
                job.progress(f"Feeding noise to layer {index + 1} of {len(groups)}, on sample {sample + 1}")
                noise = {
                    names[inlet]: _noise(rng, inlet, shape, _level(unit))
                    for unit in groups[index]
                    for inlet in unit.inlets
                    if (shape := inlet.shapes[sample]) is not None
                }
                tries[index] += 1
                try:
                    squares[index] += min(judge.distance(wanted, session.run(quiet | noise)), _RUINOUS) ** 2
                except RunFailed:  # The noise has changed a size.
                    squares[index] += _RUINOUS**2
    assumed = [max(sum(found[unit] * _level(unit) for unit in group), _TINY) for group in groups]
    measured = squares / assumed / tries
    # With few outputs, one draw of noise may miss them by luck. So each unit is drawn to the median.
    ratios = measured + _DOUBT * np.median(measured) / tries
    return {
        unit: found[unit] * float(ratio)
        for group, ratio in zip(groups, ratios, strict=True)
        for unit in group
    }


def _passes(job: Job, split: SampleSplit) -> int:
    outputs = split.calibration[0].outputs
    sizes = (
        np.size(outputs[name])
        for name in job.reference.output_names
        if isinstance(outputs.get(name), np.ndarray)
    )
    return _PASSES_FOR_FEW if sum(sizes) < _FEW_OUTPUTS else 1


def _runs_on(units: Sequence[Unit], sample: int) -> bool:
    return any(inlet.shapes[sample] is not None for unit in units for inlet in unit.inlets)


def _level(unit: Unit) -> float:
    """The noise to feed in: that of the unit's most accurate form."""
    return min(map(unit.noise, unit.forms))


def _noise(rng: np.random.Generator, inlet: Inlet, shape: Shape, mean_square: float) -> Array:
    channels = (shape[inlet.axis], *[1] * (-inlet.axis - 1))
    # In a loop, the shape may be another in each trip.
    is_in_a_loop = "Loop" in map(kind, holders(inlet.node))
    noise = rng.random(channels if is_in_a_loop else shape, np.float32) - np.float32(0.5)
    noise += inlet.coherent * (rng.random(channels, np.float32) - np.float32(0.5))
    return np.asarray(
        noise * np.sqrt(12 * mean_square * np.reshape(inlet.gain, (-1, *channels[1:])), dtype=np.float32)
    )


def _inlet_rule(model: Model, names: Mapping[Inlet, str]) -> Rule:
    """The rule that adds a new input of the model at each inlet. It adds those inputs now."""
    copy = ModelCopy(model)
    inlets = {
        copy.node(inlet.node): (inlet, Value(name=name, type=ir.TensorType(FLOAT)))
        for inlet, name in names.items()
    }
    model.graph.inputs.extend(noise for _, noise in inlets.values())

    def add_noise(g: Builder, node: Node) -> Outcome:
        if node not in inlets:
            return None
        inlet, noise = inlets[node]
        if inlet.is_input:
            new = g.node(kind(node), g.op("Add", node.inputs[0], noise), *node.inputs[1:], like=node)
            return g.replace(*(b if a.name else None for a, b in zip(node.outputs, new.outputs, strict=True)))
        return g.replace(g.op("Add", g.op(kind(node), *node.inputs, like=node), noise))

    return Rule("add_noise", "int8", "", Stage.CONVERT, (op(ANY_OP, name="node"),), add_noise)
