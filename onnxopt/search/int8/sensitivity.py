"""How much of the noise in each unit reaches the outputs.

One model is made, in which any layer can be fed noise. A unit then costs one run, and no loading.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind
from onnxopt.graph.ops import LAYERS
from onnxopt.graph.values import FLOAT, Array, name_of
from onnxopt.job import Job
from onnxopt.rewrite import Builder, Outcome, Rule, Stage, op
from onnxopt.runtime.loading import runnable
from onnxopt.runtime.process import RunFailed
from onnxopt.search.int8.judge import Judge
from onnxopt.search.int8.split import SampleSplit
from onnxopt.search.int8.unit import Unit
from onnxopt.search.variants import VariantBuilder

# An error this large says only that the unit must stay as it is.
_RUINOUS = 10.0
# Rounded weights err alike at neighbouring positions, so pooling does not average all of the noise away.
_SYSTEMATIC = 0.2
_DOUBT = 0.3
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
    trials = split.calibration[: runs // len(groups)]
    inlets = {layer: f"noise:{name_of(layer.node)}" for unit in units for layer in unit.layers}
    names = {name_of(layer.node): name for layer, name in inlets.items()}
    squares = np.zeros(len(groups))
    variant = variants.build(lambda model: _inlet_rule(model, names))
    noisy = runnable(variant.file, job.reference.probes_for(variant.model))
    with job.runtime.session(noisy, optimized=True, threads=job.options.threads) as session:
        for sample, trial in enumerate(trials):
            quiet = job.reference.feed_of(trial) | dict.fromkeys(names.values(), np.zeros(1, np.float32))
            wanted = session.run(quiet)
            if not sample and judge.distance(wanted, session.run(quiet)):
                return found  # The model's own noise would drown ours.
            for index, group in enumerate(groups):
                job.progress(
                    f"int8: feeding noise to layer {index + 1} of {len(groups)}, on sample {sample + 1}"
                )
                noise = {
                    inlets[layer]: _noise(rng, unit.result_shape(layer, sample), layer.out_axis, _level(unit))
                    for unit in group
                    for layer in unit.layers
                }
                try:
                    squares[index] += min(judge.distance(wanted, session.run(quiet | noise)), _RUINOUS) ** 2
                except RunFailed:  # The noise has changed a size.
                    squares[index] += _RUINOUS**2
    assumed = [max(sum(found[unit] * _level(unit) for unit in group), _TINY) for group in groups]
    # With few outputs, one draw of noise may miss them by luck. So each unit is drawn to the median.
    ratios = (squares / assumed + _DOUBT * np.median(squares / assumed) / len(trials)) / len(trials)
    return {
        unit: found[unit] * float(ratio)
        for group, ratio in zip(groups, ratios, strict=True)
        for unit in group
    }


def _level(unit: Unit) -> float:
    """The noise to feed in: that of the unit's most accurate form."""
    return min(map(unit.noise, unit.forms))


def _noise(rng: np.random.Generator, shape: tuple[int, ...], axis: int, mean_square: float) -> Array:
    noise = rng.random(shape, np.float32) - np.float32(0.5)
    noise += _SYSTEMATIC * (rng.random((shape[axis], *[1] * (-axis - 1)), np.float32) - np.float32(0.5))
    return noise * np.float32(math.sqrt(12 * mean_square))


def _inlet_rule(model: Model, names: Mapping[str, str]) -> Rule:
    """The rule that adds a new input of the model to each named layer's result. It adds those inputs now."""
    inlets = {
        node: Value(name=names[name_of(node)], type=ir.TensorType(FLOAT))
        for node in model.graph
        if node.name in names
    }
    model.graph.inputs.extend(inlets.values())

    def add_noise(g: Builder, node: Node) -> Outcome:
        return (
            g.replace(g.op("Add", g.op(kind(node), *node.inputs, like=node), inlets[node]))
            if node in inlets
            else None
        )

    return Rule("add_noise", "int8", "", Stage.CONVERT, (op(LAYERS, name="node"),), add_noise)
