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
from onnxopt.inputs.generate import generate, generate_map
from onnxopt.inputs.ranks import sizes_by_rank
from onnxopt.inputs.representative import representatives
from onnxopt.inputs.samples import Sample, check_shape
from onnxopt.inputs.sizes import VARIATIONS, Shapes, Sizes, distinct
from onnxopt.inputs.uses import switch_settings, uses_of
from onnxopt.runtime.process import Feed, RunFailed, RuntimeLost

HOW_TO_GIVE_INPUTS = (
    "Give the input's sizes with --shape or its data with --sample, "
    "or keep the inputs of your own program with `onnxopt record`"
)
_MOST_SETTINGS = 4
_MOST_BRANCHES = 4
# Where integers have a meaning that we do not see, they are capped at these in turn, for a few shapes.
_CAPS, _SHAPES_FOR_A_CAP = (1, 0), 4
# An input that is only checked may have this many elements, or else twice those of the first.
_CHEAP_ELEMENTS = 2**17
# A decoder reads a prompt once, and then writes some dozens of tokens.
_PREFILL_SHARE = 1 / 64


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
        return _shapes_of(self.feed)

    @property
    def elements(self) -> int:
        return _elements(self.shapes)


@dataclass(frozen=True)
class Request:
    """What the user has said about a model's inputs, and what the command needs of them."""

    samples: Mapping[str, Sample] = field(default_factory=dict)
    # One entry for each size to time at, with the shapes of some inputs.
    sizes: Sequence[Mapping[str, Sequence[int]]] = ()
    # Whether a generated input should have many rows, where the user has set no batch size.
    needs_batch: bool = False
    # How many samples are used for each size. None stands for all.
    most_samples: int | None = None


def check_given_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """Raise BadInput if the shapes do not fit the model's inputs."""
    inputs = {name_of(value): value for value in model.required_inputs}
    for name, shape in shapes.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        if any(extent < 0 for extent in shape):
            raise BadInput(f"--shape gives {name!r} a negative size. Give the size to check and time at.")
        check_shape(inputs[name], shape, "--shape")


def choose_trials(
    model: Model, request: Request, run: Callable[[Feed], Trial], reload: Callable[[], Model]
) -> tuple[list[Trial], Sizes]:
    """The trials, of which the first is the one to time at, and what proposes more shapes like theirs.

    `reload` makes a fresh copy of the model. Raises RunFailed if the original accepts no input at all.
    """
    asked = [{name: tuple(shape) for name, shape in each.items()} for each in request.sizes] or [{}]
    real = [_real(label, sample, run) for label, sample in _shared_out(request, asked).items()]
    example = real[0].shapes if real else {}
    failure: RunFailed | None = None
    for sizes in sizes_by_rank(model, reload, example | asked[0]):
        generator = _TrialGenerator(model, sizes, run, real[0].feed if real else {})
        try:
            trials = generator.workload(real, asked, needs_batch=request.needs_batch)
        except RuntimeLost:
            raise
        except RunFailed as error:
            failure = failure or error
        else:
            trials += [trial for trial in real if not trial.share]
            return trials + generator.variations(trials), sizes
    assert failure is not None
    raise BadInput(f"The original model fails at the given --shape: {failure}") if any(asked) else failure


def _shapes_of(feed: Feed) -> Shapes:
    return {name: data.shape for name, data in feed.items() if isinstance(data, np.ndarray)}


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _has(feed: Feed, given: Shapes) -> bool:
    return given.items() <= _shapes_of(feed).items()


def _shared_out(request: Request, asked: Sequence[Shapes]) -> dict[str, Sample]:
    """The samples to use. Each size that is asked for has an equal share, which its samples divide."""
    left = dict(request.samples)
    chosen: dict[str, Sample] = {}
    for given in (*asked, None):
        own = {label: left.pop(label) for label in list(left) if _has(left[label].feed, given or {})}
        own = representatives(own, request.most_samples or len(own))
        scale = 0.0 if given is None else 1 / len(asked) / (sum(each.share for each in own.values()) or 1)
        ranked = sorted(own.items(), key=lambda item: -item[1].share)
        chosen |= {label: replace(sample, share=sample.share * scale) for label, sample in ranked}
    return chosen


def _real(label: str, sample: Sample, run: Callable[[Feed], Trial]) -> Trial:
    try:
        return replace(run(sample.feed), is_real=True, share=sample.share)
    except RuntimeLost:
        raise
    except RunFailed as failure:
        raise BadInput(f"The original model fails on {label}: {failure}") from None


@dataclass
class _TrialGenerator:
    """Generates inputs until the original accepts one."""

    model: Model
    sizes: Sizes
    run: Callable[[Feed], Trial]
    # A sample of the user's, or nothing.
    example: Feed
    # What integers are capped at, if the model has taken no others.
    _cap: int | None = None

    def workload(self, real: Sequence[Trial], asked: Sequence[Shapes], *, needs_batch: bool) -> list[Trial]:
        """For each size that is asked for, the samples that have it, or else a generated input."""
        trials: list[Trial] = []
        left = [trial for trial in real if trial.share]
        for given in asked:
            own = [trial for trial in left if _has(trial.feed, given)]
            left = [trial for trial in left if not _has(trial.feed, given)]
            trials += own or [replace(self._first(given, needs_batch and not real), share=1 / len(asked))]
        if not real and not any(asked) and self.sizes.axes.phase(trials[0].shapes) == "decoding step":
            with contextlib.suppress(RunFailed):
                prefill = replace(self._prefill(trials[0]), share=_PREFILL_SHARE)
                return [replace(trials[0], share=1 - _PREFILL_SHARE), prefill]
        return trials

    def variations(self, known: Sequence[Trial]) -> list[Trial]:
        """Inputs of other sizes than the first, and inputs that take the branches that none has taken."""
        sizes, trials = self.sizes, []
        base = {name: known[0].shapes.get(name, shape) for name, shape in sizes.axes.shapes({}).items()}
        most = max(2 * _elements(base), _CHEAP_ELEMENTS)
        for variant, variation in enumerate(VARIATIONS, start=1):
            cheap = (each for each in sizes.near(base, variation) if _elements(each) <= most)
            with contextlib.suppress(RunFailed):
                trials.append(self._accepted(itertools.chain(cheap, [base]), variant))
        for flipped in itertools.islice(self._other_branches([*known, *trials]), _MOST_BRANCHES):
            candidates = itertools.chain(sizes.near(base, VARIATIONS[0]), sizes.first({}, base))
            with contextlib.suppress(RunFailed):
                trials.append(self._accepted(candidates, 1, flipped))
        return trials

    def _first(self, given: Shapes, needs_batch: bool) -> Trial:
        def candidates() -> Iterator[Shapes]:
            for shapes in self.sizes.first(given, _shapes_of(self.example)):
                yield from (self.sizes.batched(shapes, given), shapes) if needs_batch else [shapes]

        has_integers = any(v.dtype and v.dtype.is_integer() for v in self.model.required_inputs)
        for self._cap in (None, *_CAPS) if has_integers else ():
            try:
                return self._accepted(itertools.islice(distinct(candidates()), _SHAPES_FOR_A_CAP), 0)
            except RuntimeLost:
                raise
            except RunFailed:
                continue
        self._cap = None
        return self._accepted(candidates(), 0)

    def _prefill(self, step: Trial) -> Trial:
        # A merged decoder is told that it has no cache yet.
        switches = (name_of(v) for v in self.model.required_inputs if switch_settings(v) == [1, 0])
        off = {name: np.zeros_like(step.feed[name]) for name in switches if "cache" in name}
        return self._accepted(self.sizes.prefill(step.shapes), 0, off)

    def _other_branches(self, trials: Sequence[Trial]) -> Iterator[Feed]:
        """Each setting of a switch that no trial has."""
        for value in self.model.required_inputs:
            seen = [trial.feed.get(name_of(value)) for trial in trials]
            for setting in switch_settings(value):
                if isinstance(seen[0], np.ndarray) and not any(np.all(data == setting) for data in seen):
                    yield {name_of(value): np.full_like(seen[0], setting)}

    def _accepted(self, candidates: Iterable[Shapes], variant: int, forced: Feed | None = None) -> Trial:
        """The trial at the first of the shapes that the original takes. Raises the first failure if none."""
        failure: RunFailed | None = None
        for shapes in distinct(candidates):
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
            is_few_numbers = is_setting(name, shapes)
            if (declared := self.model.unsupported.types.get(name)) is not None:
                feed[name] = generate_map(value, declared, variant)
            elif (
                is_few_numbers
                and real is not None
                and size(value) is not None
                and not uses_of(value).is_length
            ):
                feed[name] = real
            else:
                data = generate(
                    value, shapes, variant, positive=positive or (is_few_numbers and len(shapes[name]) <= 1)
                )
                feed[name] = data if switch_settings(value) else self._capped(data)
        if variant == len(VARIATIONS):
            defaults = (value for value in self.model.overridable if is_float(value))
            feed |= {name_of(v): np.asarray(v.const_value.numpy() * 0.9) for v in defaults if v.const_value}
        return feed

    def _capped(self, data: Any) -> Any:
        if self._cap is None or not isinstance(data, np.ndarray) or data.dtype.kind not in "iu":
            return data
        return np.asarray(np.minimum(data, self._cap) if data.size == 1 else data % (self._cap + 1))


def is_setting(name: str, shapes: Shapes) -> bool:
    """Whether an input is a few numbers beside others, such as a sample rate. Noise is no use there."""
    return len(shapes) > 1 and math.prod(shapes[name]) <= _MOST_SETTINGS


def are_finite(results: Iterable[Any]) -> bool:
    """Whether the float tensors among these results hold no NaN and no infinity."""
    arrays = (data for data in results if isinstance(data, np.ndarray))
    return all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f")


def real_if_any(trials: Sequence[Trial]) -> list[Trial]:
    """The user's samples among the trials, or all of them if there is none."""
    return [trial for trial in trials if trial.is_real] or list(trials)
