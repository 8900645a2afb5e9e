"""The user's samples: some to calibrate on, and the others to judge by."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxopt.graph.model import Model
from onnxopt.graph.values import static_dim
from onnxopt.inputs.feeds import Trial
from onnxopt.runtime.process import Feed

_MOST_CALIBRATION = 16
# With fewer samples than this on either side, the user is warned.
_ENOUGH = 3


@dataclass(frozen=True)
class SampleSplit:
    """The samples that calibrate, and the held-out ones on which the error is judged."""

    calibration: Sequence[Trial]
    held_out: Sequence[Trial]
    # The samples, as they were given, that are not held out. They can only speak against a model.
    others: Sequence[Trial]

    @classmethod
    def of(cls, trials: Sequence[Trial], original: Model) -> SampleSplit:
        """Every second real sample calibrates. A single one is split along its batch, if it can be."""
        given = [trial for trial in trials if trial.is_real]
        parts = _rows(given[0], original) if len(given) == 1 else given
        # In the order of their sizes, both halves get the same mix, as of a decoder's prefills and steps.
        even = sorted(parts, key=lambda trial: trial.elements)[::2]
        calibration = even[:: math.ceil(len(even) / _MOST_CALIBRATION)]
        held_out = _without(parts, calibration) or parts
        return cls(calibration, held_out, _without(given, held_out))

    @property
    def is_circular(self) -> bool:
        """Whether the one sample has to serve both ends."""
        return self.calibration[0] is self.held_out[0]

    @property
    def headroom(self) -> float:
        """How much wider than the calibrated range that of an unseen input is taken to be."""
        return 1 + 0.4 / len(self.calibration)

    @property
    def warning(self) -> str | None:
        if len(self.held_out) >= _ENOUGH:
            return None
        basis = (
            "one sample served both to calibrate and to judge"
            if self.is_circular
            else f"{len(self.calibration)} to calibrate on and {len(self.held_out)} to judge by"
        )
        return (
            f"The evidence is thin: {basis}. The error is held well below the budget, "
            "but other inputs may exceed it. Give 8 or more varied samples."
        )


def _without(trials: Sequence[Trial], taken: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if all(trial is not each for each in taken)]


def _rows(trial: Trial, original: Model) -> list[Trial]:
    """A batch as two halves, if all inputs and outputs have its axis in front."""
    arrays = [*trial.feed.values(), *trial.outputs.values()]
    sizes = {len(data) if isinstance(data, np.ndarray) and data.ndim else 0 for data in arrays}
    is_fixed = any(static_dim(value, 0) is not None for value in original.required_inputs)
    if is_fixed or len(sizes) != 1 or (batch := sizes.pop()) < 2:
        return [trial]

    def part(side: Feed, rows: slice) -> Feed:
        return {name: data[rows] for name, data in side.items()}

    halves = slice(batch // 2), slice(batch // 2, None)
    return [Trial(part(trial.feed, half), part(trial.outputs, half), is_real=True) for half in halves]
