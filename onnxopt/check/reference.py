"""The original model's results, and the check of another model against them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxopt.check.activations import layer_inputs, sketched_value, sketches
from onnxopt.check.compare import Difference, Tolerance, shows_nothing, worst
from onnxopt.check.probes import before_saturation, find_probes, fragility, noisy_values, probed_value
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.values import name_of
from onnxopt.inputs.feeds import Trial, choose_trials
from onnxopt.runtime.loading import Probes, runnable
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
    # Why the check proves nothing: a correct rewrite may cause the problem too, or a wrong one cause none.
    excuse: str | None = None
    notes: tuple[str, ...] = ()
    # The inputs that it rests on: with a problem, those that show it.
    trials: Sequence[Trial] = ()
    # An inner value that differs, though the outputs agree. Rounding can cause that too.
    doubt: str | None = None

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
        *,
        needs_batch: bool = False,
        looks_inside: bool = False,
    ) -> None:
        self._runtime, self._source, self._adapter = runtime, source, adapter
        self.output_names = [name_of(value) for value in model.graph.outputs]
        self._fragility = fragility(model)
        self._probes = find_probes(model, self._fragility.deciding)
        self._noisy = noisy_values(model) if self._probes.is_random else set()
        self._sketched = set(layer_inputs(model) if looks_inside else ())
        inner = sketches(model, self._sketched)

        def trial_of(feed: Feed, results: Feed) -> Trial:
            seen = {name: results.pop(name) for name in inner.outputs}
            return Trial(feed, results, is_real=False, sketches=seen)

        # The first is the one to time at.
        self.trials: list[Trial] = []
        # Why the original cannot be run, if it cannot.
        self.failure: str | None = None
        try:
            probed = runnable(source, self._probes + inner)
            with runtime.session(probed, optimized=False) as session:

                def run(wanted: Feed) -> Trial:
                    feed = adapter.constrain(wanted)
                    return trial_of(feed, session.run(feed))

                self.trials = choose_trials(model, samples, shapes, run, needs_batch=needs_batch)
            if self._probes.is_random:  # The inputs that were tried and rejected have used up some noise.
                results = self._run(probed, [trial.feed for trial in self.trials], optimized=False)
                pairs = zip(self.trials, results, strict=True)
                self.trials = [replace(trial_of(t.feed, r), is_real=t.is_real) for t, r in pairs]
        except RunFailed as failure:
            self.failure, self.trials = str(failure), []

    def feed_of(self, trial: Trial) -> Feed:
        """As a result takes it."""
        return self._adapter.feed(trial.feed)

    def outputs_of(self, trial: Trial) -> Feed:
        """As a result should give them."""
        return self._adapter.outputs(trial.outputs)

    def check(
        self, source: Source, model: Model, tolerance: Tolerance, levels: Sequence[bool] = (False, True)
    ) -> Verdict:
        """Compare another model, with the runtime's optimizations off and then on."""
        probes, verdicts = find_probes(model, self._fragility.deciding), []
        inner = sketches(model, self._sketched)
        for optimized in levels:
            # More outputs would change what the runtime fuses, and so what is checked.
            candidate = runnable(source, Probes(is_random=probes.is_random) if optimized else probes + inner)
            verdict = self._check_level(candidate, tolerance, optimized=optimized)
            if optimized and verdict.excuse is not None and self._fragility.deciding:
                # Only the floats before a flip tell a near tie from a fault that shows at this level alone.
                probed = self._check_level(runnable(source, probes), tolerance, optimized=True)
                verdict = probed if probed.failed else verdict
            if verdict.failed:
                return verdict
            verdicts.append(verdict)
        if excused := [verdict for verdict in verdicts if verdict.problem is not None]:
            return excused[0]
        blank = [n for n in self.output_names if all(shows_nothing(t.outputs[n]) for t in self.trials)]
        if blank == self.output_names:
            excuse = "the outputs are empty or not finite on every input that was tried"
            return Verdict(excuse=excuse, trials=self.trials)
        notes = [note for verdict in verdicts for note in verdict.notes]
        notes += [f"Empty or not finite on every input, and so unproven: {', '.join(blank)}."] * bool(blank)
        error = max(verdict.error for verdict in verdicts)
        return replace(verdicts[0], error=error, notes=tuple(notes), trials=self.trials)

    def check_loading(self, source: Source) -> Verdict:
        """All that can be said where the original does not run: if it loads, so must the other."""
        excuse = f"the original does not run: {self.failure}"
        for optimized in (False, True):
            if self._runtime.failure(runnable(self._source), [], optimized=optimized) is not None:
                break
            if (refusal := self._runtime.failure(runnable(source), [], optimized=optimized)) is not None:
                return Verdict(np.inf, f"the model does not load: {refusal}")
        return Verdict(excuse=excuse)

    def _check_level(self, candidate: Runnable, tolerance: Tolerance, *, optimized: bool) -> Verdict:
        level = f"with the runtime's optimizations {'on' if optimized else 'off'}"
        try:
            results = self._run(candidate, [self.feed_of(t) for t in self.trials], optimized=optimized)
        except RunFailed as failure:
            if not optimized or not isinstance(self._optimized_original, RunFailed):
                return Verdict(np.inf, f"the model does not run {level}: {failure}")
            note = f"The runtime's optimizations break the original itself: {self._optimized_original}"
            return Verdict(notes=(note,))
        by_trial = self._differences([self.outputs_of(t) for t in self.trials], results, tolerance)
        error, notes, problems = 0.0, [], []
        for name, difference in _worst_by_name(by_trial).items():
            if difference.problem is None:
                error = max(error, difference.error)
            elif optimized and (fault := self._runtime_fault(name, difference)) is not None:
                notes.append(f"With its optimizations on, the runtime changes the original too: {fault}.")
            else:
                pairs = zip(self.trials, by_trial, strict=True)
                witnesses = [trial for trial, found in pairs if found.get(name, Difference()).problem]
                problem, excuse = f"{name} {difference.problem}, {level}", self._excuse(name, difference)
                problems.append(Verdict(difference.error, problem, excuse, trials=witnesses))
        if problems:
            return max(problems, key=lambda verdict: verdict.failed)
        inner = _worst_by_name(self._differences([t.sketches for t in self.trials], results, tolerance))
        doubts = (f"{sketched_value(name)} {each.problem}" for name, each in inner.items() if each.problem)
        return Verdict(error, notes=tuple(notes[:1]), doubt=next(doubts, None))

    def _run(self, model: Runnable, feeds: Sequence[Feed], *, optimized: bool) -> list[Feed]:
        with self._runtime.session(model, optimized=optimized) as session:
            return [session.run(feed) for feed in feeds]

    def _differences(
        self, wanted: Sequence[Feed], results: Sequence[Feed], tolerance: Tolerance
    ) -> list[dict[str, Difference]]:
        """In each trial: for each output, and for each probe that both models have."""
        by_trial = []
        for outputs, result in zip(wanted, results, strict=True):
            found = {}
            for name, want in outputs.items():
                # A Sigmoid's results lie between 0 and 1, even where this input makes them all tiny.
                least_scale = float(before_saturation(name) in outputs)
                if name in result:
                    found[name] = tolerance.compare(want, result[name], least_scale=least_scale)
                elif name in self.output_names:
                    found[name] = Difference(np.inf, "is missing", is_certain=True)
            by_trial.append(found)
        return by_trial

    def _runtime_fault(self, name: str, difference: Difference) -> str | None:
        """How the runtime's optimizations change the original, if that accounts for the difference."""
        fault = self._noise(name, nudge=False)
        return f"{name} {fault.problem}" if fault.problem and _explains(fault, difference) else None

    def _excuse(self, name: str, difference: Difference) -> str | None:
        if difference.is_certain:
            return None
        if (output := probed_value(name)) in (fragile := self._fragility.outputs):
            return f"{output} comes after {fragile[output]}, whose result a rounding error can flip"
        if output in self._noisy:
            return "the model draws random numbers"
        for nudge in (False, True):
            if _explains(noise := self._noise(name, nudge=nudge), difference):
                return f"the model is ill-conditioned: it disagrees with itself by {noise.error:.1e}"
        return None

    def _noise(self, output: str, *, nudge: bool) -> Difference:
        """How far the original moves with the runtime's optimizations on, or with its inputs nudged."""
        if nudge:
            differences = self._nudged_original
        else:
            differences = self._optimized_original if output in self.output_names else self._optimized_probes
        return Difference() if isinstance(differences, RunFailed) else differences.get(output, Difference())

    @functools.cached_property
    def _optimized_original(self) -> dict[str, Difference] | RunFailed:
        probes = Probes(outputs=tuple(self.output_names), is_random=self._probes.is_random)
        return self._rerun(probes, [trial.feed for trial in self.trials], optimized=True)

    @functools.cached_property
    def _optimized_probes(self) -> dict[str, Difference] | RunFailed:
        return self._rerun(self._probes, [trial.feed for trial in self.trials], optimized=True)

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
        return _worst_by_name(
            self._differences([trial.outputs for trial in self.trials], results, Tolerance())
        )


def _worst_by_name(by_trial: Sequence[Mapping[str, Difference]]) -> dict[str, Difference]:
    names = dict.fromkeys(name for found in by_trial for name in found)
    return {name: worst([found[name] for found in by_trial if name in found]) for name in names}


def _explains(noise: Difference, difference: Difference) -> bool:
    """Whether the original's disagreement with itself is large enough to account for a difference."""
    return noise.error > 0 and _NOISE_MARGIN * noise.error >= difference.error
