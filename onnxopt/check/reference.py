"""The check of a model against the original, from end to end."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxopt.check.activations import activation_samples, sampled_value
from onnxopt.check.blank import is_constant, saturated, shows_nothing
from onnxopt.check.compare import Difference, Tolerance, worst
from onnxopt.check.noise import explains
from onnxopt.check.original import Adapter as Adapter
from onnxopt.check.original import Original
from onnxopt.check.probes import before_saturation, probed_value
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.values import name_of
from onnxopt.inputs.edges import EdgeCase
from onnxopt.inputs.feeds import HOW_TO_GIVE_INPUTS, Trial, are_finite, real_if_any
from onnxopt.inputs.samples import fits
from onnxopt.runtime.loading import Probes, runnable
from onnxopt.runtime.process import Feed, RunFailed, Runnable, Session

# No model was made for an edge case, so it may round this many times worse there.
_EDGE_SLACK = 10
# For activation samples. They miss the few large elements that set a deep layer's rounding error.
_INNER = Tolerance(slack=10)


@dataclass(frozen=True)
class Verdict:
    """The outcome of a check."""

    error: float = 0.0
    problem: str | None = None
    # Why the check proves nothing: a correct rewrite may cause the problem too, or a wrong one cause none.
    excuse: str | None = None
    notes: tuple[str, ...] = ()
    # The inputs that it rests on: with a problem, those that show it.
    trials: Sequence[Trial] = ()
    # An inner value that differs, though the outputs agree. Equal models can differ in that way too.
    doubt: str | None = None

    @property
    def failed(self) -> bool:
        return self.problem is not None and self.excuse is None


@dataclass(frozen=True)
class _CheckSettings:
    """What one run of a model is held to."""

    tolerance: Tolerance
    optimized: bool
    tried: Sequence[Trial]
    # The ordinary trials whose results count. The others only have to run.
    judged: Sequence[Trial]
    edge_cases: Sequence[EdgeCase]

    @property
    def level(self) -> str:
        return f"with the runtime's optimizations {'on' if self.optimized else 'off'}"


class Reference(Original):
    """The original, as the judge of other models."""

    def check(
        self,
        source: Source,
        model: Model,
        tolerance: Tolerance,
        levels: Sequence[bool] = (False, True),
        *,
        samples_only: bool = False,
        only: Sequence[Trial] | None = None,
    ) -> Verdict:
        """The verdict on another model, with the runtime's optimizations off and then on.

        With `samples_only`, generated inputs only have to run, unless there are no others. With `only`,
        just those trials are judged, and no edge case.
        """
        probes = self.probes_for(model, self._discontinuities.deciding)
        verdicts: list[Verdict] = []
        judged = real_if_any(self.trials) if samples_only else self.trials
        judged, cases = (judged, self._edge_cases_for(model, tolerance)) if only is None else (list(only), [])
        for optimized in levels:
            # More outputs would change what the runtime fuses, and so what is checked.
            if not optimized:
                added = probes + activation_samples(model, self._sampled)
            else:
                added = Probes(is_random=probes.is_random) if verdicts else self.probes_for(model)
            # Another scale tests the arithmetic, and one level is enough for that.
            due = [case for case in cases if case.edge == "empty" or not verdicts]
            settings = _CheckSettings(tolerance, optimized, only or self.trials, judged, due)
            verdict = self._check_level(runnable(source, added), settings)
            if optimized and verdict.excuse is not None and self._discontinuities.deciding:
                # Only the floats before a flip tell a near tie from a fault that shows at this level alone.
                probed = self._check_level(runnable(source, probes), settings)
                verdict = probed if probed.failed else verdict
            if verdict.failed:
                return verdict
            verdicts.append(verdict)
        if excused := [verdict for verdict in verdicts if verdict.problem is not None]:
            return excused[0]
        verdict = replace(
            verdicts[0],
            error=max(verdict.error for verdict in verdicts),
            notes=tuple(note for verdict in verdicts for note in verdict.notes),
        )
        return self._discounting_uninformative(verdict, () if verdict.doubt else probes.outputs)

    def check_loading(self, source: Source) -> Verdict:
        """The verdict where the original does not run: if it loads, so must the other."""
        excuse = f"the original does not run: {self.failure}"
        for optimized in (False, True):
            if self._runtime.failure(runnable(self._source), [], optimized=optimized) is not None:
                break
            if (refusal := self._runtime.failure(runnable(source), [], optimized=optimized)) is not None:
                return Verdict(np.inf, f"the model does not load: {refusal}")
            excuse = f"no input was found that the original takes ({self.failure}). {HOW_TO_GIVE_INPUTS}"
        return Verdict(excuse=excuse)

    def large_cases(self) -> list[EdgeCase]:
        """The inputs on which narrow numbers must stay finite: none if samples tell the real range."""
        if any(trial.is_real for trial in self.trials):
            return []
        return [case for case in self.edge_cases if case.edge == "large"]

    def _edge_cases_for(self, model: Model, tolerance: Tolerance) -> list[EdgeCase]:
        """The edge cases that the model's interface can express: --broadcast takes one row, never none."""

        def is_expressible(case: EdgeCase) -> bool:
            shapes = replace(case.trial, feed=self.feed_of(case.trial)).shapes
            return all(fits(v, shapes[name_of(v)]) for v in model.required_inputs if v.name in shapes)

        return list(filter(is_expressible, self.edge_cases if _is_exact(tolerance) else self.large_cases()))

    def _check_level(self, candidate: Runnable, settings: _CheckSettings) -> Verdict:
        try:
            with self._runtime.session(candidate, optimized=settings.optimized) as session:
                results = {id(trial): session.run(self.feed_of(trial)) for trial in settings.tried}
                at_edges = [(case, self._attempt(session, case)) for case in settings.edge_cases]
        except RunFailed as failure:
            if not settings.optimized or not isinstance(self._optimized_original, RunFailed):
                return Verdict(np.inf, f"the model does not run {settings.level}: {failure}")
            note = f"The runtime's optimizations break the original itself: {self._optimized_original}"
            return Verdict(notes=(note,), trials=settings.judged)
        verdict = self._judge([results[id(trial)] for trial in settings.judged], settings)
        for case, result in at_edges:
            if verdict.failed:
                break
            found = self._judge_edge(case, result, settings)
            if found.failed or (found.problem and not verdict.problem):
                verdict = found
            elif not verdict.problem:
                verdict = replace(verdict, trials=[*verdict.trials, *found.trials])
        return verdict

    def _attempt(self, session: Session, case: EdgeCase) -> Feed | RunFailed:
        try:
            return session.run(self.feed_of(case.trial))
        except RunFailed as failure:
            return failure

    def _judge(self, results: Sequence[Feed], settings: _CheckSettings) -> Verdict:
        """The verdict on the results of the ordinary trials."""
        pairs = list(zip(settings.judged, results, strict=True))
        by_trial = [self._differences(trial, result, settings.tolerance) for trial, result in pairs]
        differences = _worst_by_name(by_trial)
        error, notes, problems, doubts = 0.0, [], [], []
        for name, difference in differences.items():
            if difference.problem is None:
                error = max(error, difference.error)
            elif self._is_only_inner(name, differences, pairs, settings.tolerance):
                doubts.append(f"{name} {difference.problem}")
            elif settings.optimized and (fault := self._runtime_fault(name, difference)) is not None:
                notes.append(f"With its optimizations on, the runtime changes the original too: {fault}.")
            else:
                shown = (found.get(name, Difference()).problem for found in by_trial)
                witnesses = [trial for trial, problem in zip(settings.judged, shown, strict=True) if problem]
                problem = f"{name} {difference.problem}, {settings.level}"
                excuse = self._excuse(name, difference) or self._ill_conditioning(name, difference)
                problems.append(Verdict(difference.error, problem, excuse, trials=witnesses))
        if problems:
            return max(problems, key=lambda verdict: verdict.failed)
        inner = _worst_by_name(
            {name: _INNER.compare(want, result[name]) for name, want in wanted if name in result}
            for wanted, result in ((trial.activation_samples.items(), result) for trial, result in pairs)
        )
        doubts += [f"{sampled_value(name)} {each.problem}" for name, each in inner.items() if each.problem]
        return Verdict(error, notes=tuple(notes[:1]), trials=settings.judged, doubt=next(iter(doubts), None))

    def _judge_edge(self, case: EdgeCase, result: Feed | RunFailed, settings: _CheckSettings) -> Verdict:
        """The verdict on one edge case. It rests on no trial if the original is unreliable there."""
        trial, where = case.trial, f"on {case.description}, {settings.level}"
        if isinstance(result, RunFailed):
            again = self._rerun([trial], self._plain, optimized=settings.optimized)
            problem = f"the model does not run {where}: {result}"
            return Verdict() if isinstance(again, RunFailed) else Verdict(np.inf, problem, trials=[trial])
        if not _is_exact(settings.tolerance):
            if are_finite(result.get(name) for name in self.output_names):
                return Verdict()
            return Verdict(np.inf, f"an output is not finite {where}", trials=[trial])
        differences = {
            name: each for name, each in self._edge_differences(trial, result).items() if each.problem
        }
        if differences.keys().isdisjoint(self.output_names):
            return Verdict(trials=[trial])
        for optimized in (False, True):
            again = self._rerun([trial], self._probes, optimized=optimized, perturb=not optimized)
            noise = {} if isinstance(again, RunFailed) else self._edge_differences(trial, again[0])
            differences = {
                name: each
                for name, each in differences.items()
                if not explains(noise.get(name, Difference()), each, _EDGE_SLACK)
            }
            if differences.keys().isdisjoint(self.output_names):
                return Verdict()
        problems = (
            Verdict(each.error, f"{name} {each.problem}, {where}", self._excuse(name, each), trials=[trial])
            for name, each in differences.items()
        )
        return max(problems, key=lambda verdict: verdict.failed)

    def _edge_differences(self, trial: Trial, result: Feed) -> dict[str, Difference]:
        """The differences in the outputs and the deciding floats, unless they are random or empty."""
        wanted, tolerance = self.outputs_of(trial), Tolerance(slack=_EDGE_SLACK)
        return {
            name: self.measure.compare(name, wanted, result, tolerance, is_unusual=True)
            for name in wanted
            if name in result and name == probed_value(name) and name not in self._noisy
            if not all(
                isinstance(side[name], np.ndarray) and not side[name].size for side in (wanted, result)
            )
        }

    def _differences(self, trial: Trial, result: Feed, tolerance: Tolerance) -> dict[str, Difference]:
        """The difference in each output, and in each probe that both models have."""
        wanted, found = self.outputs_of(trial), {}
        # A caller's absolute limits are in the units of the outputs.
        for name in wanted if tolerance.is_relative else self.output_names:
            if name in result:
                found[name] = self.measure.compare(name, wanted, result, tolerance)
            elif name in self.output_names:
                found[name] = Difference(np.inf, "is missing", is_certain=True)
        return found

    def _is_only_inner(
        self,
        name: str,
        differences: Mapping[str, Difference],
        pairs: Sequence[tuple[Trial, Feed]],
        tolerance: Tolerance,
    ) -> bool:
        """Whether a probe differs in a way that need not ever reach an output."""
        if name in self.output_names:
            return False
        if (output := probed_value(name)) == name:
            # Another tool may have given the name to another value, which decides the same.
            return not any(differences[each].problem for each in self._discontinuities.outputs)
        if differences[output].problem or differences[name].is_certain:
            return False
        # A Clip or a mask may differ where the output is at its limit, if the rest shows the models alike.
        is_shown = False
        for trial, result in pairs:
            wanted = self.outputs_of(trial)
            if wanted[name].shape != result[name].shape:
                return False
            flat = saturated(wanted[output]) & saturated(result[output])
            sides = ({name: np.where(flat, 0, side[name])} for side in (wanted, result))
            if self.measure.compare(name, next(sides), next(sides), tolerance).problem:
                return False
            # A probe repeats the pieces of its output that do not saturate, and those show nothing here.
            saturating = (wanted[name] != wanted[output]) | all(self._saturations[output])
            is_shown |= bool((saturating & ~flat).any())
        return is_shown

    def _discounting_uninformative(self, verdict: Verdict, probes: Sequence[str]) -> Verdict:
        """The verdict on a model whose results all matched, less what any model would have matched."""
        trials = [
            *self.trials,
            *(trial for trial in verdict.trials if all(trial is not t for t in self.trials)),
        ]

        def why_uninformative(name: str) -> str | None:
            results = [trial.outputs[name] for trial in trials]
            if all(map(shows_nothing, results)):
                return "empty or not finite"
            witnesses = [
                before_saturation(name),
                *(self._discontinuities.deciding * (name in self._discontinuities.outputs)),
            ]
            shown = [results, *([t.outputs[w] for t in trials] for w in witnesses if w in probes)]
            return "constant" if name in self._data_dependent and all(map(is_constant, shown)) else None

        blank = {name: why for name in self.output_names if (why := why_uninformative(name))}
        reason = ", or ".join(dict.fromkeys(blank.values()))
        if blank and blank.keys() >= set(self._data_dependent or self.output_names):
            return Verdict(
                excuse=f"the outputs are {reason} on every input that was tried", trials=self.trials
            )
        if blank:
            note = f"{reason.capitalize()} on every input, and so unproven: {', '.join(blank)}."
            return replace(verdict, notes=(*verdict.notes, note))
        return verdict

    def _runtime_fault(self, name: str, difference: Difference) -> str | None:
        """How the runtime's optimizations change the original, if that accounts for the difference."""
        fault = self._noise(name, perturb=False)
        return f"{name} {fault.problem}" if fault.problem and explains(fault, difference) else None

    def _excuse(self, name: str, difference: Difference) -> str | None:
        """What in the graph may cause this difference between equal models."""
        if difference.is_certain:
            return None
        if (output := probed_value(name)) in (fragile := self._discontinuities.outputs):
            return f"{output} comes after {fragile[output]}, whose result a rounding error can flip"
        return "the model draws random numbers" if output in self._noisy else None

    def _ill_conditioning(self, name: str, difference: Difference) -> str | None:
        for perturb in () if difference.is_certain else (False, True):
            if explains(noise := self._noise(name, perturb=perturb), difference):
                return f"the model is ill-conditioned: it disagrees with itself by {noise.error:.1e}"
        return None

    def _noise(self, output: str, *, perturb: bool) -> Difference:
        """How far the original moves with the runtime's optimizations on, or with its inputs perturbed."""
        if perturb:
            differences = self._perturbed_original
        else:
            differences = self._optimized_original if output in self.output_names else self._optimized_probes
        return Difference() if isinstance(differences, RunFailed) else differences.get(output, Difference())

    @property
    def _plain(self) -> Probes:
        """No probes, but the outputs that --keep has added."""
        return Probes(outputs=tuple(self.output_names), is_random=self._probes.is_random)

    @functools.cached_property
    def _optimized_original(self) -> dict[str, Difference] | RunFailed:
        return self._disagreement(self._plain, optimized=True)

    @functools.cached_property
    def _optimized_probes(self) -> dict[str, Difference] | RunFailed:
        return self._disagreement(self._probes, optimized=True)

    @functools.cached_property
    def _perturbed_original(self) -> dict[str, Difference] | RunFailed:
        return self._disagreement(self._probes, optimized=False)

    def _disagreement(self, probes: Probes, *, optimized: bool) -> dict[str, Difference] | RunFailed:
        """How the original differs from itself: with the runtime's optimizations on, or else perturbed."""
        results = self._rerun(self.trials, probes, optimized=optimized, perturb=not optimized)
        if isinstance(results, RunFailed):
            return results
        pairs = zip(self.trials, results, strict=True)
        return _worst_by_name(self._differences(trial, result, Tolerance()) for trial, result in pairs)


def _is_exact(tolerance: Tolerance) -> bool:
    return tolerance.is_relative and not tolerance.is_lossy


def _worst_by_name(by_trial: Iterable[Mapping[str, Difference]]) -> dict[str, Difference]:
    found: dict[str, Difference] = {}
    for differences in by_trial:
        found |= {name: worst([found.get(name, each), each]) for name, each in differences.items()}
    return found
