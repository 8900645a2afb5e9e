"""Choosing the inputs that a model is checked and timed on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxopt.errors import BadInput, unknown_name
from onnxopt.graph.model import Model
from onnxopt.graph.values import is_float, name_of
from onnxopt.runtime.generate import generate
from onnxopt.runtime.process import Feed, RunFailed, RuntimeLost
from onnxopt.runtime.samples import check_shape
from onnxopt.runtime.sizes import OTHER_SIZES, Shapes, Sizes


@dataclass(frozen=True)
class Trial:
    """An input that the original accepts, and what the original makes of it."""

    feed: Feed
    outputs: Feed
    is_real: bool

    @property
    def shapes(self) -> Shapes:
        return {name: data.shape for name, data in self.feed.items() if isinstance(data, np.ndarray)}


def check_given_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> None:
    inputs = {name_of(value): value for value in model.required_inputs}
    for name, shape in shapes.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        if any(size < 0 for size in shape):
            raise BadInput(f"--shape gives {name!r} a negative size. Give the size to check and time at.")
        check_shape(inputs[name], shape, "--shape")


def choose_trials(
    model: Model,
    samples: Mapping[str, Feed],
    shapes: Mapping[str, Sequence[int]],
    run: Callable[[Feed], Trial],
) -> list[Trial]:
    """The first is the one to time at. Raises RunFailed if the original accepts no input at all."""
    trials = []
    for label, feed in samples.items():
        try:
            trial = run(feed)
        except RuntimeLost:
            raise
        except RunFailed as failure:
            raise BadInput(f"The original model fails on {label}: {failure}") from None
        trials.append(Trial(trial.feed, trial.outputs, is_real=True))
    maker = _Maker(model, run, trials[0].feed if trials else {})
    sizes = Sizes(model.required_inputs)
    wanted = {name: tuple(shape) for name, shape in shapes.items()}
    trials.sort(key=lambda trial: not wanted.items() <= trial.shapes.items())
    if not trials or not wanted.items() <= trials[0].shapes.items():
        try:
            trials.insert(0, maker.first_accepted(sizes.first(wanted), 0))
        except RunFailed as failure:
            if wanted and not isinstance(failure, RuntimeLost):
                raise BadInput(f"The original model fails at the given --shape: {failure}") from None
            raise
    base = next(sizes.first({})) | {
        name: trials[0].shapes[name] for name in maker.names & trials[0].shapes.keys()
    }
    for variant, (batch, resizings) in enumerate(OTHER_SIZES, start=1):
        try:
            trials.append(
                maker.first_accepted(itertools.chain(sizes.near(base, batch, resizings), [base]), variant)
            )
        except RunFailed:
            continue
    return trials


class _Maker:
    def __init__(self, model: Model, run: Callable[[Feed], Trial], example: Feed) -> None:
        self._model, self._run, self._example = model, run, example
        self.names = {name_of(value) for value in model.required_inputs}

    def first_accepted(self, candidates: Iterable[Shapes], variant: int) -> Trial:
        failure: RunFailed | None = None
        for shapes in _distinct(candidates):
            try:
                trial = self._run(self._feed(shapes, variant, positive=variant == 0))
                # Outputs that are all NaN would match anything: a Log or a Sqrt may want positive inputs.
                return (
                    trial
                    if _is_finite(trial) or not variant
                    else self._run(self._feed(shapes, variant, positive=True))
                )
            except RuntimeLost:
                raise
            except RunFailed as error:
                failure = failure or error
        raise failure or RunFailed("no input to try")

    def _feed(self, shapes: Shapes, variant: int, *, positive: bool) -> Feed:
        feed = {}
        for value in self._model.required_inputs:
            name, real = name_of(value), self._example.get(name_of(value))
            # A few numbers of a fixed size are settings, such as a sample rate. Noise there is no use.
            is_setting = (
                isinstance(real, np.ndarray)
                and real.size <= 4
                and value.shape is not None
                and value.shape.is_static()
            )
            is_knob = len(shapes[name]) <= 1 and sum(shapes[name]) <= 4 and len(shapes) > 1
            feed[name] = (
                real
                if is_setting and len(shapes) > 1
                else generate(value, shapes, variant, positive=positive or is_knob)
            )
        if variant == len(OTHER_SIZES):
            defaults = (value for value in self._model.overridable if is_float(value))
            feed |= {name_of(v): np.asarray(v.const_value.numpy() * 0.9) for v in defaults if v.const_value}
        return feed


def _distinct(candidates: Iterable[Shapes]) -> Iterator[Shapes]:
    seen: list[Shapes] = []
    for shapes in candidates:
        if shapes not in seen:
            seen.append(shapes)
            yield shapes


def _is_finite(trial: Trial) -> bool:
    arrays = (data for data in trial.outputs.values() if isinstance(data, np.ndarray))
    return all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f")
