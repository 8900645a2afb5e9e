"""Inputs at the edges: of another scale, or empty. They are only checked, and never timed or tuned on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from onnxopt.errors import BadInput
from onnxopt.graph.model import Model
from onnxopt.graph.values import Array, is_float, name_of
from onnxopt.inputs.feeds import Trial, are_finite, is_setting
from onnxopt.inputs.sizes import Shapes, Sizes
from onnxopt.inputs.uses import decides_a_size, uses_of
from onnxopt.runtime.process import Feed, RunFailed

Edge: TypeAlias = Literal["large", "small", "empty"]
_Noise: TypeAlias = Callable[[np.random.Generator, tuple[int, ...]], Array]

_SCALES: Sequence[tuple[Edge, str, _Noise]] = (
    ("large", "pixels from 0 to 255", lambda rng, shape: rng.integers(0, 256, shape)),
    ("large", "an input of scale 30", lambda rng, shape: rng.normal(0, 30, shape)),
    ("small", "an input of scale 0.01", lambda rng, shape: rng.normal(0, 0.01, shape)),
)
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

    def __init__(self, model: Model) -> None:
        self._sizes = Sizes(model.required_inputs)
        self._signals = [
            name_of(value)
            for value in model.required_inputs
            if is_float(value) and not (uses_of(value).is_mask or decides_a_size(value))
        ]

    def cases(self, trials: Sequence[Trial], run: Callable[[Feed], Trial]) -> list[EdgeCase]:
        """Those that the original accepts, made from the smallest of its ordinary trials."""
        whole = [trial for trial in trials if all(map(all, trial.shapes.values()))] or trials
        base = min(whole, key=lambda trial: (trial.is_real, trial.elements))

        def accepted(feed: Feed) -> Trial | None:
            try:
                return run(feed)
            except (RunFailed, BadInput):  # Such as a crash, or a result that --io-precision cannot hold.
                return None

        # The empty ones come last, as they may crash the runtime.
        return [*self._scaled(base, accepted), *self._empty(base, accepted)]

    def _scaled(self, base: Trial, accepted: Callable[[Feed], Trial | None]) -> Iterator[EdgeCase]:
        # Settings keep their values, unless the model has nothing else.
        signals = [name for name in self._signals if not is_setting(name, base.shapes)] or self._signals
        rng, spent, single_row = np.random.default_rng(0), 0, self._sizes.single_row(base.shapes)
        smaller = [single_row] if single_row != base.shapes else []
        for edge, description, noise in _SCALES if signals else ():
            for shapes in (*smaller, base.shapes):
                feed = _cropped(base.feed, shapes)
                feed |= {name: np.asarray(noise(rng, shapes[name]), feed[name].dtype) for name in signals}
                if (trial := accepted(feed)) is None:
                    continue
                # Models are equivalent over finite values only.
                if are_finite(trial.outputs.values()):
                    yield EdgeCase(edge, description, trial)
                spent += trial.elements
                if spent + trial.elements > _MOST_SCALED_ELEMENTS:
                    return
                break

    def _empty(self, base: Trial, accepted: Callable[[Feed], Trial | None]) -> Iterator[EdgeCase]:
        for shapes in itertools.islice(self._sizes.emptied(base.shapes), _MOST_EMPTY):
            if (trial := accepted(_cropped(base.feed, shapes))) is not None:
                name = next(name for name in shapes if shapes[name] != base.shapes[name])
                yield EdgeCase("empty", f"an empty input ({name} of shape {list(shapes[name])})", trial)


def _cropped(feed: Feed, shapes: Shapes) -> Feed:
    return feed | {name: np.array(feed[name][(*map(slice, shape), ...)]) for name, shape in shapes.items()}
