"""The original model's results, and the check of another model against them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxopt.graph.model import Model
from onnxopt.graph.source import Source
from onnxopt.graph.values import name_of
from onnxopt.runtime.compare import Difference, Tolerance, worst
from onnxopt.runtime.feeds import Trial, choose_trials
from onnxopt.runtime.probes import Probes, before_saturation, find_probes, fragility, runnable
from onnxopt.runtime.process import Feed, RunFailed, Runnable, Runtime

# About ten times the rounding error of one float32 operation.
_NUDGE = 1e-6
# An error within this many times the original's disagreement with itself may be mere rounding.
_NOISE_MARGIN = 20


@dataclass(frozen=True)
class Adapter:
    """Bridges a change of interface. See `Conversion` for what each step does."""

    constrain: Callable[[Feed], Feed] = dict
    feed: Callable[[Feed], Feed] = dict
    outputs: Callable[[Feed], Feed] = dict


@dataclass(frozen=True)
class Verdict:
    error: float = 0.0
    problem: str | None = None
    # Why the problem proves nothing, where the model is such that a correct rewrite may cause it too.
    excuse: str | None = None
    notes: tuple[str, ...] = ()
    # The inputs that it rests on.
    trials: Sequence[Trial] = ()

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
        adapter: Adapter,
    ) -> None:
        self._runtime, self._source, self.adapter = runtime, source, adapter
        self.output_names = [name_of(value) for value in model.graph.outputs]
        self._fragility = fragility(model)
        self._probes = find_probes(model, self._fragility.deciding)
        # The first is the one to time at.
        self.trials: list[Trial] = []
        # Why the original cannot be run, if it cannot.
        self.failure: str | None = None
        try:
            probed = runnable(source, self._probes)
            with runtime.session(probed, optimized=False) as session:

                def run(wanted: Feed) -> Trial:
                    feed = adapter.constrain(wanted)
                    return Trial(feed, session.run(feed), is_real=False)

                self.trials = choose_trials(model, samples, shapes, run)
            if self._probes.is_random:  # The inputs that were tried and rejected have used up some noise.
                results = self._run(probed, [trial.feed for trial in self.trials], optimized=False)
                self.trials = [replace(t, outputs=r) for t, r in zip(self.trials, results, strict=True)]
        except RunFailed as failure:
            self.failure, self.trials = str(failure), []

    def check(
        self, source: Source, model: Model, tolerance: Tolerance, levels: Sequence[bool] = (False, True)
    ) -> Verdict:
        """Compare another model, with the runtime's optimizations off and then on."""
        error, notes = 0.0, []
        feeds = [self.adapter.feed(trial.feed) for trial in self.trials]
        wanted = [self.adapter.outputs(trial.outputs) for trial in self.trials]
        probes = find_probes(model, self._fragility.deciding)
        for optimized in levels:
            level = f"with the runtime's optimizations {'on' if optimized else 'off'}"
            # More outputs would change what the runtime fuses, and so what is checked.
            candidate = runnable(source, Probes(is_random=probes.is_random) if optimized else probes)
            try:
                differences = self._differences(
                    wanted, self._run(candidate, feeds, optimized=optimized), tolerance
                )
            except RunFailed as failure:
                if not optimized or not isinstance(self._optimized_original, RunFailed):
                    return Verdict(np.inf, f"the model does not run {level}: {failure}")
                notes.append(
                    f"The runtime's optimizations break the original itself: {self._optimized_original}"
                )
                continue
            wrong = [(name, d) for name, d in differences.items() if d.problem is not None]
            if not wrong:
                error = max(error, worst(list(differences.values())).error)
            elif optimized and all(self._noise(name, nudge=False).problem for name, _ in wrong):
                name = wrong[0][0]
                fault = f"{name} {self._noise(name, nudge=False).problem}"
                notes.append(f"With its optimizations on, the runtime changes the original too: {fault}.")
            else:
                verdicts = [
                    Verdict(d.error, f"{n} {d.problem}, {level}", self._excuse(n, d)) for n, d in wrong
                ]
                return max(verdicts, key=lambda verdict: verdict.failed)
        return Verdict(error, notes=tuple(notes), trials=self.trials)

    def _run(self, model: Runnable, feeds: Sequence[Feed], *, optimized: bool) -> list[Feed]:
        with self._runtime.session(model, optimized=optimized) as session:
            return [session.run(feed) for feed in feeds]

    def _differences(
        self, wanted: Sequence[Feed], results: Sequence[Feed], tolerance: Tolerance
    ) -> dict[str, Difference]:
        """The worst over all trials, for each output, and for each probe that both models have."""
        found: dict[str, list[Difference]] = {}
        for outputs, result in zip(wanted, results, strict=True):
            for name, want in outputs.items():
                # A Sigmoid's results lie between 0 and 1, even where this input makes them all tiny.
                least_scale = float(before_saturation(name) in outputs)
                if name in result:
                    found.setdefault(name, []).append(
                        tolerance.compare(want, result[name], least_scale=least_scale)
                    )
                elif name in self.output_names:
                    found[name] = [Difference(np.inf, "is missing")]
        return {name: worst(differences) for name, differences in found.items()}

    def _excuse(self, output: str, difference: Difference) -> str | None:
        if output in self._fragility.outputs:
            return (
                f"{output} comes after a {self._fragility.outputs[output]}, which a rounding error can flip"
            )
        if self._probes.is_random:
            return "the model draws random numbers"
        for nudge in (False, True):
            noise = self._noise(output, nudge=nudge)
            if noise.error and _NOISE_MARGIN * noise.error >= difference.error:
                return f"the model is ill-conditioned: it disagrees with itself by {noise.error:.1e}"
        return None

    def _noise(self, output: str, *, nudge: bool) -> Difference:
        """How far the original moves with the runtime's optimizations on, or with its inputs nudged."""
        differences = self._nudged_original if nudge else self._optimized_original
        return Difference() if isinstance(differences, RunFailed) else differences.get(output, Difference())

    @functools.cached_property
    def _optimized_original(self) -> dict[str, Difference] | RunFailed:
        probes = Probes(outputs=tuple(self.output_names), is_random=self._probes.is_random)
        return self._rerun(probes, [trial.feed for trial in self.trials], optimized=True)

    @functools.cached_property
    def _nudged_original(self) -> dict[str, Difference] | RunFailed:
        rng = np.random.default_rng(0)

        def nudged(data: object) -> object:
            if not isinstance(data, np.ndarray) or data.dtype != np.float32:
                return data
            return np.asarray(data * rng.uniform(1 - _NUDGE, 1 + _NUDGE, data.shape), np.float32)

        feeds = [{name: nudged(data) for name, data in trial.feed.items()} for trial in self.trials]
        return self._rerun(self._probes, feeds, optimized=False)

    def _rerun(
        self, probes: Probes, feeds: Sequence[Feed], *, optimized: bool
    ) -> dict[str, Difference] | RunFailed:
        try:
            results = self._run(runnable(self._source, probes), feeds, optimized=optimized)
        except RunFailed as failure:
            return failure
        return self._differences([trial.outputs for trial in self.trials], results, Tolerance())
