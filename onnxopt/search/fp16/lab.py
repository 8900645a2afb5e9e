"""Runs of the model just before its conversion: the ranges of its values, and the error of a plan."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Sequence

import numpy as np
import onnx
from onnx_ir import Value

from onnxopt.check.compare import Budget
from onnxopt.check.probes import before_saturation, find_probes, fragility
from onnxopt.graph.nodes import kind
from onnxopt.graph.slots import takes_half
from onnxopt.graph.values import is_constant, is_float, name_of, size
from onnxopt.job import Job
from onnxopt.runtime.loading import probed, runnable
from onnxopt.runtime.process import Feed, RunFailed, Runnable
from onnxopt.search.fp16.convert import conversion
from onnxopt.search.fp16.emulation import round_to_half
from onnxopt.search.fp16.flow import Flow, is_single
from onnxopt.search.fp16.plan import Plan
from onnxopt.search.fp16.ranges import RANGES, report_peaks
from onnxopt.search.snapshot import Snapshot

# Probabilities that are all smaller than this are judged against this, and not against themselves.
_LEAST_PROBABILITY = 0.01
# Loading a node takes about as long as computing this many elements.
_ELEMENTS_PER_NODE = 100_000


class Lab:
    """Raises RunFailed if the model does not run.

    Errors are taken against this very model in fp32, so a fault of another rule is not blamed on half.
    """

    def __init__(self, job: Job, flow: Flow, start: Snapshot) -> None:
        self._job, self._flow, self._start = job, flow, start
        model, reference = flow.model, job.reference
        self._feeds = [reference.feed_of(trial) for trial in reference.trials]
        fragile = fragility(model)
        # A rounding error may flip these, so the floats before them are judged instead.
        flipping = [
            value for value in model.graph.outputs if value.name in fragile.outputs and not is_float(value)
        ]
        before = flow.backward(dict.fromkeys(flipping, ""), lambda step: not any(map(is_float, step.outputs)))
        self._deciding = {*fragile.deciding, *(name_of(value) for value in before if is_single(value))}
        self._probes = find_probes(model, self._deciding)
        outputs = [name_of(value) for value in model.graph.outputs if value not in flipping]
        self._judged = [*outputs, *self._probes.outputs]
        self.trials = range(len(self._feeds))

        self._proto = probed(start.file, self._probes)
        proto = copy.deepcopy(self._proto)
        names = report_peaks(
            proto, {name_of(v) for v in model.values() if is_single(v) and not is_constant(v)}
        )
        results = self._run(self._runnable(proto), self.trials)
        self._wanted = {tuple(self.trials): results}
        ranges = np.array([result.get(RANGES, ()) for result in results]).reshape(len(results), len(names), 2)
        # The largest magnitude of each float, over the inputs on which it is finite.
        peaks = np.where(np.isfinite(ranges[..., 0]), ranges[..., 0], 0).max(axis=0, initial=0)
        self.peaks: dict[str, float] = dict(zip(names, peaks.tolist(), strict=True))
        fixed = sum(size(value) or 0 for value in flow.readers if is_constant(value))
        fixed += _ELEMENTS_PER_NODE * len(flow.steps)
        # What one run on each input costs, in elements. Unlike a time, it is the same on every machine.
        self.costs = [fixed + int(count) for count in ranges[..., 1].sum(axis=1)]

    def emulated_errors(
        self, plan: Plan, trials: Sequence[int], spared: Collection[Value] = ()
    ) -> list[float]:
        """The error on each of these inputs in true half. The nodes do not round the `spared` weights."""
        values, operands = set(plan.weights), {}
        for step in self._flow.steps:
            if (node := step.node).name in plan.nodes:
                values.update(name_of(value) for value in step.outputs if is_single(value))
                operands[name_of(node)] = [
                    index
                    for index, value in enumerate(node.inputs[: 1 if kind(node) == "Resize" else None])
                    if is_single(value) and takes_half(node, index) and value not in spared
                ]
        proto = copy.deepcopy(self._proto)
        round_to_half(proto, values, operands)
        return self._errors(self._runnable(proto), trials)

    def native_error(self, plan: Plan) -> float:
        """The error of the converted model as this runtime computes it, which rounds in fewer places."""
        driver = self._start.copy()
        driver.run_rules([conversion(plan)])
        file = self._job.on_disk(driver.model)
        half = runnable(file, find_probes(driver.model, self._deciding))
        return max(self._errors(half, self.trials, optimized=True))

    def _errors(self, model: Runnable, trials: Sequence[int], *, optimized: bool = False) -> list[float]:
        key = tuple(trials)
        if key not in self._wanted:  # The noise of a random op depends on the runs before.
            self._wanted[key] = self._run(self._runnable(self._proto), trials)
        try:
            results = self._run(model, trials, optimized=optimized)
        except RunFailed:
            return [math.inf] * len(trials)
        return [self._error(want, got) for want, got in zip(self._wanted[key], results, strict=True)]

    def _error(self, want: Feed, got: Feed) -> float:
        errors = [0.0]
        for name in (name for name in self._judged if name in got):
            is_saturating = before_saturation(name) in want
            least = min(1, _LEAST_PROBABILITY * math.sqrt(want[name].size)) if is_saturating else 0
            errors.append(Budget(math.inf).compare(want[name], got[name], least_scale=least).error)
        return max(errors)

    def _runnable(self, proto: onnx.ModelProto) -> Runnable:
        return Runnable(proto.SerializeToString(), self._start.file.folder)

    def _run(self, model: Runnable, trials: Sequence[int], *, optimized: bool = False) -> list[Feed]:
        job = self._job
        with job.runtime.session(model, optimized=optimized, threads=job.options.threads) as session:
            return [session.run(self._feeds[trial]) for trial in trials]
