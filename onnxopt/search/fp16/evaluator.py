"""Runs of the model before its conversion: the ranges of its values, and the error of an assignment."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Sequence

import numpy as np
import onnx
from onnx_ir import Value

from onnxopt.check.probes import discontinuities, find_probes
from onnxopt.graph.nodes import kind
from onnxopt.graph.slots import takes_half
from onnxopt.graph.values import is_constant, is_float, name_of, size
from onnxopt.inputs.feeds import are_finite
from onnxopt.job import Job
from onnxopt.runtime.loading import probed, runnable
from onnxopt.runtime.process import Feed, RunFailed, Runnable
from onnxopt.search.fp16.convert import conversion
from onnxopt.search.fp16.emulation import round_to_half
from onnxopt.search.fp16.flow import Flow, is_single
from onnxopt.search.fp16.ranges import RANGES, report_peaks
from onnxopt.search.plan import Fp16Assignment
from onnxopt.search.variants import VariantBuilder

# Loading a node takes about as long as computing this many elements.
_ELEMENTS_PER_NODE = 100_000


class Evaluator:
    """Measures the ranges and the errors of assignments. Raises RunFailed if the model does not run.

    Errors are taken against this very model in fp32, so a fault of another rule is not blamed on half.
    """

    def __init__(self, job: Job, flow: Flow, variants: VariantBuilder) -> None:
        self._job, self._flow, self._variants = job, flow, variants
        model, reference = flow.model, job.reference
        # On the large inputs, which come last, the outputs only have to stay finite.
        trials = [*reference.trials, *(case.trial for case in reference.large_cases())]
        self._feeds, self._ordinary = [reference.feed_of(trial) for trial in trials], len(reference.trials)
        fragile = discontinuities(model)
        # A rounding error may flip these, so the floats before them are judged too.
        flipping = [
            value for value in model.graph.outputs if value.name in fragile.outputs and not is_float(value)
        ]
        before = flow.backward(dict.fromkeys(flipping, ""), lambda step: not any(map(is_float, step.outputs)))
        self._deciding = {*fragile.deciding, *(name_of(value) for value in before if is_single(value))}
        self._probes = find_probes(model, self._deciding)
        self.trials = range(len(self._feeds))

        self._proto = probed(variants.file, self._probes)
        proto = copy.deepcopy(self._proto)
        names = report_peaks(
            proto, {name_of(v) for v in model.values() if is_single(v) and not is_constant(v)}
        )
        results = self._run(self._runnable(proto), self.trials)
        self._wanted = {tuple(self.trials): results}
        ranges = np.array([result.get(RANGES, ()) for result in results]).reshape(len(results), len(names), 2)
        peaks = np.where(np.isfinite(ranges[..., 0]), ranges[..., 0], 0)
        # The largest magnitude of each float: on the ordinary inputs on which it is finite, and on the large.
        self.peaks, self.large_peaks = (
            dict(zip(names, rows.max(axis=0, initial=0).tolist(), strict=True))
            for rows in np.split(peaks, [self._ordinary])
        )
        self.large_trials = self.trials[self._ordinary :]
        fixed = sum(size(value) or 0 for value in flow.readers if is_constant(value))
        fixed += _ELEMENTS_PER_NODE * len(flow.steps)
        # What one run on each input costs, in elements. Unlike a time, it is the same on every machine.
        self.costs = [fixed + int(count) for count in ranges[..., 1].sum(axis=1)]

    def emulated_errors(
        self, assignment: Fp16Assignment, trials: Sequence[int], spared: Collection[Value] = ()
    ) -> list[float]:
        """The error on each of these inputs in true half. The nodes do not round the `spared` weights."""
        values, operands = set(assignment.weights), {}
        for step in self._flow.steps:
            if (node := step.node).name in assignment.node_set:
                values.update(name_of(value) for value in step.outputs if is_single(value))
                operands[name_of(node)] = [
                    index
                    for index, value in enumerate(node.inputs[: 1 if kind(node) == "Resize" else None])
                    if is_single(value) and takes_half(node, index) and value not in spared
                ]
        proto = copy.deepcopy(self._proto)
        round_to_half(proto, values, operands)
        return self._errors(self._runnable(proto), trials)

    def native_error(self, assignment: Fp16Assignment) -> float:
        """The error of the converted model as this runtime computes it, which rounds in fewer places."""
        variant = self._variants.build(lambda _: conversion(assignment))
        half = runnable(variant.file, find_probes(variant.model, self._deciding))
        return max(self._errors(half, self.trials, optimized=True))

    def _errors(self, model: Runnable, trials: Sequence[int], *, optimized: bool = False) -> list[float]:
        key = tuple(trials)
        if key not in self._wanted:  # The noise of a random op depends on the runs before.
            self._wanted[key] = self._run(self._runnable(self._proto), trials)
        try:
            results = self._run(model, trials, optimized=optimized)
        except RunFailed:
            return [math.inf] * len(trials)
        return [self._error(*each) for each in zip(trials, self._wanted[key], results, strict=True)]

    def _error(self, trial: int, want: Feed, got: Feed) -> float:
        if trial >= self._ordinary:
            names = self._job.reference.output_names
            is_lost = are_finite(map(want.get, names)) and not are_finite(map(got.get, names))
            return math.inf if is_lost else 0.0
        return self._job.reference.measure.error(want, got, want.keys() - {RANGES})

    def _runnable(self, proto: onnx.ModelProto) -> Runnable:
        return Runnable(proto.SerializeToString(), self._variants.file.folder)

    def _run(self, model: Runnable, trials: Sequence[int], *, optimized: bool = False) -> list[Feed]:
        job = self._job
        with job.runtime.session(model, optimized=optimized, threads=job.options.threads) as session:
            return [session.run(self._feeds[trial]) for trial in trials]
