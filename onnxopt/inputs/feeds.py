"""Choosing the inputs that a model is checked and timed on."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxopt.errors import BadInput, unknown_name
from onnxopt.graph.model import Model
from onnxopt.graph.values import is_float, name_of, size
from onnxopt.inputs.generate import generate
from onnxopt.inputs.samples import Sample, check_shape
from onnxopt.inputs.sizes import VARIATIONS, Shapes, Sizes
from onnxopt.inputs.uses import switch_settings
from onnxopt.runtime.process import Feed, RunFailed, RuntimeLost

_MOST_SETTINGS = 4
_MOST_BRANCHES = 4


@dataclass(frozen=True)
class Trial:
    """An input that the original accepts, and what the original makes of it."""

    feed: Feed
    outputs: Feed
    is_real: bool
    activation_samples: Feed = field(default_factory=dict)
    # The fraction of the user's runs that it stands for. It is 0 for an input that is only checked.
    share: float = 0.0

    @property
    def shapes(self) -> Shapes:
        return {name: data.shape for name, data in self.feed.items() if isinstance(data, np.ndarray)}

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def check_given_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> None:
    inputs = {name_of(value): value for value in model.required_inputs}
    for name, shape in shapes.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        if any(extent < 0 for extent in shape):
            raise BadInput(f"--shape gives {name!r} a negative size. Give the size to check and time at.")
        check_shape(inputs[name], shape, "--shape")


def choose_trials(
    model: Model,
    samples: Mapping[str, Sample],
    shapes: Mapping[str, Sequence[int]],
    run: Callable[[Feed], Trial],
    *,
    needs_batch: bool = False,
) -> list[Trial]:
    """The first is the one to time at. Raises RunFailed if the original accepts no input at all.

    Where the user has set no batch size, the first has one row, or many with `needs_batch`.
    """
    given = {name: tuple(shape) for name, shape in shapes.items()}
    trials = [_real(label, sample, run) for label, sample in samples.items()]
    trials = _sharing(trials, given)
    trials.sort(key=lambda trial: not given.items() <= trial.shapes.items())
    maker = _Maker(model, run, trials[0].feed if trials else {})
    sizes = Sizes(model.required_inputs)
    if not trials or not given.items() <= trials[0].shapes.items():
        candidates = sizes.first(given, trials[0].shapes if trials else {})
        if needs_batch and not trials:
            candidates = (each for one in candidates for each in (sizes.batched(one, given), one))
        try:
            trials.insert(0, replace(maker.first_accepted(candidates, 0), share=1.0))
        except RunFailed as failure:
            if given and not isinstance(failure, RuntimeLost):
                raise BadInput(f"The original model fails at the given --shape: {failure}") from None
            raise
    base = {name: trials[0].shapes.get(name, shape) for name, shape in next(sizes.first({}, {})).items()}
    for variant, variation in enumerate(VARIATIONS, start=1):
        with contextlib.suppress(RunFailed):
            trials.append(maker.first_accepted(itertools.chain(sizes.near(base, variation), [base]), variant))
    for flipped in itertools.islice(_other_branches(model, trials), _MOST_BRANCHES):
        candidates = itertools.chain(sizes.near(base, VARIATIONS[0]), sizes.first({}, base))
        with contextlib.suppress(RunFailed):
            trials.append(maker.first_accepted(candidates, 1, flipped))
    return trials


def _sharing(trials: Sequence[Trial], given: Shapes) -> list[Trial]:
    """The trials, with the whole workload shared among those that have the given shapes."""
    shares = [trial.share if given.items() <= trial.shapes.items() else 0.0 for trial in trials]
    total = sum(shares) or 1.0
    return [replace(trial, share=share / total) for trial, share in zip(trials, shares, strict=True)]


def _real(label: str, sample: Sample, run: Callable[[Feed], Trial]) -> Trial:
    try:
        return replace(run(sample.feed), is_real=True, share=sample.share)
    except RuntimeLost:
        raise
    except RunFailed as failure:
        raise BadInput(f"The original model fails on {label}: {failure}") from None


def _other_branches(model: Model, trials: Sequence[Trial]) -> Iterator[Feed]:
    """Each setting of a switch that no trial has."""
    for value in model.required_inputs:
        seen = [trial.feed.get(name_of(value)) for trial in trials]
        for setting in switch_settings(value):
            if isinstance(seen[0], np.ndarray) and not any(np.all(data == setting) for data in seen):
                yield {name_of(value): np.full_like(seen[0], setting)}


@dataclass(frozen=True)
class _Maker:
    model: Model
    run: Callable[[Feed], Trial]
    # A sample of the user's, or nothing.
    example: Feed

    def first_accepted(self, candidates: Iterable[Shapes], variant: int, forced: Feed | None = None) -> Trial:
        failure: RunFailed | None = None
        for shapes in _distinct(candidates):
            try:
                trial = self.run(self._feed(shapes, variant, positive=variant == 0) | (forced or {}))
                # Outputs that are all NaN would match anything: a Log or a Sqrt may want positive inputs.
                if variant and not are_finite(trial.outputs.values()):
                    trial = self.run(self._feed(shapes, variant, positive=True) | (forced or {}))
            except RuntimeLost:
                raise
            except RunFailed as error:
                failure = failure or error
            else:
                return trial
        raise failure or RunFailed("no input to try")

    def _feed(self, shapes: Shapes, variant: int, *, positive: bool) -> Feed:
        feed = {}
        for value in self.model.required_inputs:
            name, real = name_of(value), self.example.get(name_of(value))
            if is_setting(name, shapes) and isinstance(real, np.ndarray) and size(value) is not None:
                feed[name] = real
            else:
                is_knob = is_setting(name, shapes) and len(shapes[name]) <= 1
                feed[name] = generate(value, shapes, variant, positive=positive or is_knob)
        if variant == len(VARIATIONS):
            defaults = (value for value in self.model.overridable if is_float(value))
            feed |= {name_of(v): np.asarray(v.const_value.numpy() * 0.9) for v in defaults if v.const_value}
        return feed


def _distinct(candidates: Iterable[Shapes]) -> Iterator[Shapes]:
    seen: list[Shapes] = []
    for shapes in candidates:
        if shapes not in seen:
            seen.append(shapes)
            yield shapes


def is_setting(name: str, shapes: Shapes) -> bool:
    """Whether an input is a few numbers beside others, such as a sample rate. Noise is no use there."""
    return len(shapes) > 1 and math.prod(shapes[name]) <= _MOST_SETTINGS


def are_finite(results: Iterable[Any]) -> bool:
    """Whether the float tensors among these results hold no NaN and no infinity."""
    arrays = (data for data in results if isinstance(data, np.ndarray))
    return all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f")
