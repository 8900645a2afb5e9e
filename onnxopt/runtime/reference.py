"""The original model's results, and the check of another model against them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxopt.graph.model import Model
from onnxopt.graph.source import Source
from onnxopt.runtime.compare import Difference, Tolerance, worst
from onnxopt.runtime.feeds import Trial, choose_trials
from onnxopt.runtime.probes import Probes, before_saturation, find_probes, fragility, runnable
from onnxopt.runtime.process import Feed, RunFailed, Runnable, Runtime

# About ten times the rounding error of one float32 operation.
_NUDGE = 1e-6


@dataclass(frozen=True)
class Verdict:
    error: float = 0.0
    problem: str | None = None
    # Why the problem proves nothing, where the model is such that a correct rewrite may cause it too.
    excuse: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def failed(self) -> bool:
        return self.problem is not None and self.excuse is None


class Reference:
    """The original with the runtime's optimizations off."""

    def __init__(
        self,
        runtime: Runtime,
        source: Source,
        model: Model,
        samples: Mapping[str, Feed],
        shapes: Mapping[str, Sequence[int]],
    ) -> None:
        self._runtime, self._source = runtime, source
        self._outputs = [value.name for value in model.graph.outputs]
        self._fragility = fragility(model)
        self._probes = find_probes(model, self._fragility.deciding)
        self.trials: list[Trial] = []
        # Why the original cannot be run, if it cannot.
        self.failure: str | None = None
        try:
            probed = runnable(source, self._probes)
            with runtime.session(probed, optimized=False) as session:
                self.trials = choose_trials(
                    model, samples, shapes, lambda feed: Trial(feed, session.run(feed), False)
                )
            if self._probes.is_random:  # The inputs that were tried and rejected have used up some noise.
                results = self._run(probed, optimized=False)
                self.trials = [replace(t, outputs=r) for t, r in zip(self.trials, results, strict=True)]
        except RunFailed as failure:
            self.failure, self.trials = str(failure), []

    def check(self, source: Source, model: Model, tolerance: Tolerance) -> Verdict:
        """Compare another model, with the runtime's optimizations off and then on."""
        error, notes = 0.0, []
        for optimized in (False, True):
            level = f"with the runtime's optimizations {'on' if optimized else 'off'}"
            # More outputs would change what the runtime fuses, and so what is checked.
            probes = (
                Probes(is_random=self._probes.is_random)
                if optimized
                else find_probes(model, self._fragility.deciding)
            )
            try:
                differences = self._differences(
                    self._run(runnable(source, probes), optimized=optimized), tolerance
                )
            except RunFailed as failure:
                differences = {"it": Difference(np.inf, f"does not run: {failure}")}
            wrong = {name: d for name, d in differences.items() if d.problem is not None}
            if wrong and optimized and self._self_disagreement is not None:
                notes.append(
                    f"The runtime's optimizations break the original itself: {self._self_disagreement}."
                )
            elif wrong:
                name = min(wrong, key=self._fragility.outputs.__contains__)
                excuse = None if name == "it" and "it" not in self._outputs else self._excuse(name)
                return Verdict(wrong[name].error, f"{name} {wrong[name].problem}, {level}", excuse)
            else:
                error = max(error, worst(list(differences.values())).error)
        return Verdict(error, notes=tuple(notes))

    def _run(self, model: Runnable, *, optimized: bool, feeds: Sequence[Feed] = ()) -> list[Feed]:
        with self._runtime.session(model, optimized=optimized) as session:
            return [session.run(feed) for feed in feeds or [trial.feed for trial in self.trials]]

    def _differences(self, results: Sequence[Feed], tolerance: Tolerance) -> dict[str, Difference]:
        """The worst over all trials, for each output, and for each probe that both models have."""
        found: dict[str, list[Difference]] = {}
        for trial, result in zip(self.trials, results, strict=True):
            for name, want in trial.outputs.items():
                # A Sigmoid's results lie between 0 and 1, even where this input makes them all tiny.
                least_scale = float(before_saturation(name) in trial.outputs)
                if name in result:
                    found.setdefault(name, []).append(
                        tolerance.compare(want, result[name], least_scale=least_scale)
                    )
                elif name in self._outputs:
                    found[name] = [Difference(np.inf, "is missing")]
        return {name: worst(differences) for name, differences in found.items()}

    def _excuse(self, output: str) -> str | None:
        if output in self._fragility.outputs:
            return (
                f"{output} comes after a {self._fragility.outputs[output]}, which a rounding error can flip"
            )
        if self._probes.is_random:
            return "the model draws random numbers"
        if (sign := self._self_disagreement or self._nudged_disagreement) is not None:
            return f"the model is ill-conditioned, and disagrees with itself: {sign}"
        return None

    @functools.cached_property
    def _self_disagreement(self) -> str | None:
        return self._disagreement(Probes(is_random=self._probes.is_random), optimized=True)

    @functools.cached_property
    def _nudged_disagreement(self) -> str | None:
        rng = np.random.default_rng(0)

        def nudged(data: object) -> object:
            if not isinstance(data, np.ndarray) or data.dtype != np.float32:
                return data
            return np.asarray(data * rng.uniform(1 - _NUDGE, 1 + _NUDGE, data.shape), np.float32)

        feeds = [{name: nudged(data) for name, data in trial.feed.items()} for trial in self.trials]
        return self._disagreement(self._probes, optimized=False, feeds=feeds)

    def _disagreement(self, probes: Probes, *, optimized: bool, feeds: Sequence[Feed] = ()) -> str | None:
        try:
            results = self._run(runnable(self._source, probes), optimized=optimized, feeds=feeds)
        except RunFailed as failure:
            return str(failure)
        differences = self._differences(results, Tolerance())
        return next((f"{name} {d.problem}" for name, d in differences.items() if d.problem), None)
