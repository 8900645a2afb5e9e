"""Inputs at the edges: of another scale, or empty. They are only checked, and never timed or tuned on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from onnx_ir import Value

from onnxopt.errors import BadInput
from onnxopt.graph.model import Model
from onnxopt.graph.values import Array, is_float, name_of
from onnxopt.inputs.axes import Axes, Shapes
from onnxopt.inputs.feeds import Trial, are_finite, is_setting
from onnxopt.inputs.uses import decides_a_size, uses_of
from onnxopt.runtime.process import Feed, RunFailed

Edge: TypeAlias = Literal["large", "small", "revealing", "empty"]
_Noise: TypeAlias = Callable[[np.random.Generator, tuple[int, ...]], Array]

_SCALES: Sequence[tuple[Edge, str, _Noise]] = (
    ("large", "pixels from 0 to 255", lambda rng, shape: rng.integers(0, 256, shape)),
    ("large", "an input of scale 30", lambda rng, shape: rng.normal(0, 30, shape)),
    ("small", "an input of scale 0.01", lambda rng, shape: rng.normal(0, 0.01, shape)),
)
# For an output that has stayed empty or zero, as a detector's does on noise.
_REVEALING: Sequence[tuple[str, _Noise]] = (
    ("patches of colour", lambda rng, shape: _patches(rng.random, shape)),
    ("patches of scale 100", lambda rng, shape: 100 * _patches(rng.standard_normal, shape)),
    ("an input of scale 300", lambda rng, shape: rng.normal(0, 300, shape)),
    ("an input of scale 10,000", lambda rng, shape: rng.normal(0, 10_000, shape)),
)
_PATCHES_ALONG_AN_AXIS = 8
# A model that takes only large inputs is tried at fewer scales, so that its check is not slowed.
_MOST_SCALED_ELEMENTS = 2**18
_MOST_EMPTY = 4


@dataclass(frozen=True)
class EdgeCase:
    edge: Edge
    # What the input is, for messages.
    description: str
    trial: Trial


class Edges:
    """Makes a model's edge cases. It keeps no hold on the model, which may be rewritten meanwhile."""

    def __init__(self, model: Model, axes: Axes) -> None:
        self._axes = axes
        self._signals = [name_of(value) for value in model.required_inputs if _is_signal(value)]
        self._outputs = [name_of(value) for value in model.graph.outputs]

    def cases(self, trials: Sequence[Trial], run: Callable[[Feed], Trial]) -> list[EdgeCase]:
        """The edge cases that the original accepts, made from its smallest ordinary trial."""
        whole = [trial for trial in trials if all(map(all, trial.shapes.values()))] or trials
        base = min(whole, key=lambda trial: (trial.is_real, trial.elements))

        def accepted(feed: Feed) -> Trial | None:
            try:
                return run(feed)
            except (RunFailed, BadInput):  # Such as a crash, or a result that --io-precision cannot hold.
                return None

        cases = list(self._scaled(base, accepted))
        cases += self._revealing(base, accepted, [*trials, *(case.trial for case in cases)])
        # The empty ones come last, as they may crash the runtime.
        return [*cases, *self._empty(base, accepted)]

    def _with_noise(self, base: Trial, shapes: Shapes, noise: _Noise, rng: np.random.Generator) -> Feed:
        # Settings keep their values, unless the model has nothing else.
        signals = [name for name in self._signals if not is_setting(name, base.shapes)] or self._signals
        feed = _cropped(base.feed, shapes)
        return feed | {name: np.asarray(noise(rng, shapes[name]), feed[name].dtype) for name in signals}

    def _scaled(self, base: Trial, accepted: Callable[[Feed], Trial | None]) -> Iterator[EdgeCase]:
        rng, spent, single_row = np.random.default_rng(0), 0, self._axes.single_row(base.shapes)
        smaller = [single_row] if single_row != base.shapes else []
        for edge, description, noise in _SCALES if self._signals else ():
            for shapes in (*smaller, base.shapes):
                if (trial := accepted(self._with_noise(base, shapes, noise, rng))) is None:
                    continue
                # Models are equivalent over finite values only.
                if are_finite(trial.outputs.values()):
                    yield EdgeCase(edge, description, trial)
                spent += trial.elements
                if spent + trial.elements > _MOST_SCALED_ELEMENTS:
                    return
                break

    def _revealing(
        self, base: Trial, accepted: Callable[[Feed], Trial | None], known: Sequence[Trial]
    ) -> Iterator[EdgeCase]:
        """The first input that brings out an output which all known trials leave empty or zero."""
        silent = [name for name in self._outputs if all(_is_silent(each.outputs[name]) for each in known)]
        rng = np.random.default_rng(0)
        for description, noise in _REVEALING if silent and self._signals else ():
            trial = accepted(self._with_noise(base, base.shapes, noise, rng))
            if trial is None or not are_finite(trial.outputs.values()):
                continue
            if not all(_is_silent(trial.outputs[name]) for name in silent):
                yield EdgeCase("revealing", description, trial)
                return

    def _empty(self, base: Trial, accepted: Callable[[Feed], Trial | None]) -> Iterator[EdgeCase]:
        for shapes in itertools.islice(self._axes.emptied(base.shapes), _MOST_EMPTY):
            if (trial := accepted(_cropped(base.feed, shapes))) is not None:
                name = next(name for name in shapes if shapes[name] != base.shapes[name])
                yield EdgeCase("empty", f"an empty input ({name} of shape {list(shapes[name])})", trial)


def _is_signal(value: Value) -> bool:
    """Whether an input holds measurements, which may have any scale."""
    uses = uses_of(value)
    return is_float(value) and not (uses.is_mask or uses.tables or uses.vocabularies or decides_a_size(value))


def _is_silent(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind in "biuf" and not data.any()


def _patches(draw: Callable[[tuple[int, ...]], Array], shape: tuple[int, ...]) -> Array:
    """Noise that is constant over blocks, and so is not averaged away by a network's first layers."""
    coarse = draw(tuple(min(size, _PATCHES_ALONG_AN_AXIS) for size in shape))
    places = (np.arange(size) * few // size for size, few in zip(shape, coarse.shape, strict=True))
    return np.asarray(coarse[np.ix_(*places)])


def _cropped(feed: Feed, shapes: Shapes) -> Feed:
    return feed | {name: np.array(feed[name][(*map(slice, shape), ...)]) for name, shape in shapes.items()}
