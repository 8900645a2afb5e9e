"""Realistic inputs. Each maker is a function from a `Draw` to a feed, named by the manifest."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from scripts.feeds import Feed
from scripts.manifest import Model, Shapes

T = TypeVar("T")


class Draw:
    """A request for one sample: its model, its size, and which half of the source material it may use."""

    def __init__(self, model: Model, shapes: Shapes, *, heldout: bool, seed: int) -> None:
        self.model = model
        self.shapes = shapes
        self.heldout = heldout
        self.random = np.random.default_rng([heldout, seed])
        self._turn = seed

    @property
    def shape(self) -> list[int]:
        """The shape of the first input, which for most models is the only one."""
        return next(iter(self.shapes.values()))

    def feed(self, rows: Sequence[np.ndarray], dtype: type = np.float32) -> Feed:
        """The feed of a model with one input."""
        (name,) = self.shapes
        return {name: np.stack(rows).astype(dtype)}

    def half(self, material: Sequence[T]) -> Sequence[T]:
        """Calibration takes the even items and held-out samples the odd ones, so they share nothing."""
        return material[self.heldout :: 2]

    def next_of(self, choices: Sequence[T]) -> T:
        """Choose in turn, so that a few samples cover every choice."""
        self._turn += 1
        return choices[(self._turn - 1) % len(choices)]
