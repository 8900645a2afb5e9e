"""The original model's results, which every other model is held against."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx.inliner

from onnxopt.check.activations import activation_samples, layer_inputs
from onnxopt.check.measure import Measure
from onnxopt.check.noise import perturbed
from onnxopt.check.parts import Part, joined_parts
from onnxopt.check.probes import (
    data_dependent_outputs,
    discontinuities,
    find_probes,
    noisy_values,
    saturations,
)
from onnxopt.check.ties import decisions
from onnxopt.errors import BadInput
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.values import name_of
from onnxopt.inputs.edges import EdgeCase, Edges
from onnxopt.inputs.feeds import Request, Trial, choose_trials
from onnxopt.inputs.sizes import Sizes
from onnxopt.runtime.loading import Probes, runnable
from onnxopt.runtime.process import RUN_SECONDS, Feed, RunFailed, Runnable, Runtime, RuntimeLost, Session

# An edge case is small, so one that takes longer than this has sent the original into an endless loop.
_EDGE_SECONDS = 20.0
_TRIALS_TO_RERUN = 3


@dataclass(frozen=True)
class Adapter:
    """Bridges a change of interface. See `Conversion` for what each step does."""

    constrain: Callable[[Feed], Feed] = dict
    feed: Callable[[Feed], Feed] = dict
    outputs: Callable[[Feed], Feed] = dict
    expected: Callable[[Feed, Feed], Feed] = lambda _, outputs: outputs


class Original:
    """The inputs that the original accepts, and its results on them with the runtime's optimizations off."""

    def __init__(
        self,
        runtime: Runtime,
        source: Source,
        model: Model,
        request: Request,
        adapter: Adapter,
        *,
        looks_inside: bool = False,
    ) -> None:
        """Run the original. `looks_inside` samples its activations, which our own rewrites keep."""
        self._runtime, self._source, self._adapter = runtime, source, adapter
        self.output_names = [name_of(value) for value in model.graph.outputs]
        self._data_dependent = data_dependent_outputs(model)
        self._discontinuities, self._saturations = discontinuities(model), saturations(model)
        self._probes = find_probes(model, self._discontinuities.deciding)
        self._noisy = noisy_values(model) if self._probes.is_random else set()
        self._joined = {name_of(value): joined_parts(value) for value in model.graph.outputs}
        self._decisions = decisions(model)
        self._sampled = set(layer_inputs(model) if looks_inside else ())
        self._inner = activation_samples(model, self._sampled)
        # The ordinary inputs. The first is the one to time at.
        self.trials: list[Trial] = []
        # It proposes more shapes like theirs, if there are any.
        self.sizes: Sizes
        self._edge_cases: list[EdgeCase] | None = None
        # Why the original cannot be run, if it cannot.
        self.failure: str | None = None
        try:
            probed = runnable(source, self._probes + self._inner)
            with self._session(probed) as session:
                run = functools.partial(self._trial, session)
                self.trials, self.sizes = choose_trials(model, request, run, lambda: _inlined(source))
                self._edges = Edges(model, self.sizes.axes)
                if looks_inside:  # That spares loading the original again.
                    self._try_edges(session)
            if self._probes.is_random:  # The inputs that were tried and rejected have used up some noise.
                with runtime.session(probed, optimized=False) as session:
                    self.trials = [
                        replace(self._trial(session, t.feed), is_real=t.is_real, share=t.share)
                        for t in self.trials
                    ]
        except RunFailed as failure:
            self.failure, self.trials = str(failure), []

    @property
    def workload(self) -> list[Trial]:
        """The trials that stand for the user's runs. Their shares add up to 1."""
        return [trial for trial in self.trials if trial.share]

    def feed_of(self, trial: Trial) -> Feed:
        """The trial's inputs, as a result takes them."""
        return self._adapter.feed(trial.feed)

    def outputs_of(self, trial: Trial) -> Feed:
        """The trial's outputs and probes, as a result should give them."""
        return self._adapter.outputs(trial.outputs)

    def adapted(self, feed: Feed, outputs: Feed) -> Feed:
        """Outputs of the original on a feed, as a result should give them."""
        return self._adapter.outputs(self._adapter.expected(feed, outputs))

    def probes_for(self, model: Model, deciding: Collection[str] = ()) -> Probes:
        """The probes of another model that can be compared with the original's."""
        return find_probes(model, deciding, like=self._saturations)

    @property
    def edge_cases(self) -> list[EdgeCase]:
        """Inputs of other scales, and empty ones."""
        if self._edge_cases is None and self.trials:
            self._edge_cases = []
            with (
                contextlib.suppress(RunFailed),
                self._session(runnable(self._source, self._probes)) as session,
            ):
                self._try_edges(session)
        return self._edge_cases or []

    @functools.cached_property
    def measure(self) -> Measure:
        """The measure of error for any model that stands in for this one."""
        trials = [Trial(self.feed_of(trial), self.outputs_of(trial), trial.is_real) for trial in self.trials]
        joined = {name: [self._adapted(name, part) for part in parts] for name, parts in self._joined.items()}

        def rerun() -> list[Feed]:
            results = self._rerun(self.trials[:_TRIALS_TO_RERUN], self._probes, optimized=True, perturb=True)
            return [] if isinstance(results, RunFailed) else results

        return Measure(trials, self.output_names, joined, self._decisions, rerun)

    def _adapted(self, name: str, part: Part) -> Part:
        """The part in a result's form of the output, whose axes may be in another order."""
        shape = [1] * np.ndim(self.trials[0].outputs[name])
        shape[part.axis] = 2
        moved = self._adapter.outputs({name: np.zeros(shape, np.float32)})[name]
        return replace(part, axis=moved.shape.index(2))

    def _trial(self, session: Session, wanted: Feed, seconds: float = RUN_SECONDS) -> Trial:
        feed = self._adapter.constrain(wanted)
        results = self._adapter.expected(feed, session.run(feed, seconds))
        inner = {name: results.pop(name) for name in self._inner.outputs if name in results}
        return Trial(feed, results, is_real=False, activation_samples=inner)

    def _try_edges(self, session: Session) -> None:
        def run(feed: Feed) -> Trial:
            trial = self._trial(session, feed, _EDGE_SECONDS)
            self.outputs_of(trial)  # It raises if the result's interface cannot hold them.
            return replace(trial, activation_samples={})

        self._edge_cases = self._edges.cases(self.trials, run)

    @contextlib.contextmanager
    def _session(self, model: Runnable) -> Iterator[Session]:
        """A session of the original. An empty input may damage the runtime, and crash it only on closing."""
        try:
            with self._runtime.session(model, optimized=False) as session:
                yield session
        except RuntimeLost:
            if not self._edge_cases:
                raise
            self._edge_cases = [case for case in self._edge_cases if case.edge != "empty"]

    def _rerun(
        self, trials: Sequence[Trial], probes: Probes, *, optimized: bool, perturb: bool = False
    ) -> list[Feed] | RunFailed:
        """The original's results with other rounding, as a result should give them."""
        feeds = [
            {name: perturbed(data) if perturb else data for name, data in t.feed.items()} for t in trials
        ]
        try:
            results = self._run(runnable(self._source, probes), feeds, optimized=optimized)
        except RunFailed as failure:
            return failure
        return list(map(self._adapter.outputs, results))

    def _run(self, model: Runnable, feeds: Sequence[Feed], *, optimized: bool) -> list[Feed]:
        with self._runtime.session(model, optimized=optimized) as session:
            return [self._adapter.expected(feed, session.run(feed)) for feed in feeds]


def _inlined(source: Source) -> Model:
    """A fresh copy of the model, with its functions inlined where that needs no copy of external weights."""
    model = load(source)
    if model.ir.functions and not source.contents.has_external_data:
        with contextlib.suppress(RuntimeError, BadInput, onnx.checker.ValidationError):
            return load(Source(onnx.inliner.inline_local_functions(source.read())))
    return model
