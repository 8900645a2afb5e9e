"""The inputs for which a model takes its tuned branch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxopt.inputs.axes import Shapes
from onnxopt.runtime.process import Feed

# Without samples: above pixels from 0 to 255, and below the -999 and -9999 that stand for "no data".
_DEFAULT_PEAK = 512.0
# An input's usual magnitude is this quantile of its numbers, and its peak may be this many times as large.
_USUAL_QUANTILE, _PEAK_OVER_USUAL = 0.9, 32
# A sample's own peak raises the limit, unless it is so far above the usual that it must mean "no data".
_NO_DATA_OVER_USUAL = 500


@dataclass(frozen=True)
class SizeBound:
    """Limits on the product of some dims of one input. None stands for no limit."""

    input: str
    axes: list[int]
    least: int | None = None
    most: int | None = None

    def extent(self, shapes: Shapes) -> int:
        """The product of the dims."""
        return math.prod(shapes[self.input][axis] for axis in self.axes)

    def admits(self, shapes: Shapes) -> bool:
        extent = self.extent(shapes)
        return extent >= (self.least or 0) and (self.most is None or extent <= self.most)

    def __str__(self) -> str:
        dims = "×".join(f"{self.input}[{axis}]" for axis in self.axes)
        lower = "" if self.least is None else f"{self.least:,} ≤ "
        return lower + dims + ("" if self.most is None else f" ≤ {self.most:,}")


@dataclass(frozen=True)
class Guard:
    """Some choices, and the envelope of sizes and magnitudes outside which the model does without them."""

    # The ids of the choices.
    choices: list[str]
    sizes: list[SizeBound] = field(default_factory=list)
    # By input: the magnitude that its numbers must stay below. A NaN does not.
    peaks: dict[str, float] = field(default_factory=dict)

    def admits_magnitudes(self, feed: Feed) -> bool:
        return all((np.abs(feed[name]) < limit).all() for name, limit in self.peaks.items())

    def __str__(self) -> str:
        peaks = (f"|{name}| < {limit:g}" for name, limit in self.peaks.items())
        return ", ".join((*map(str, self.sizes), *peaks))


def peak_limit(samples: Sequence[np.ndarray]) -> float:
    """A power of two that the ordinary numbers of an input stay well below, judging by its real samples."""
    limits = []
    for sample in samples:
        magnitudes = np.abs(sample[np.isfinite(sample) & (sample != 0)]).astype(np.float64)
        if magnitudes.size:
            usual = _usual_magnitude(magnitudes)
            ordinary = magnitudes[magnitudes < _NO_DATA_OVER_USUAL * usual]
            limits.append(max(_PEAK_OVER_USUAL * usual, 2 * ordinary.max()))
    if not limits:
        return _DEFAULT_PEAK
    return min(2.0 ** math.ceil(math.log2(max(limits))), float(np.finfo(np.float32).max))


def _usual_magnitude(magnitudes: np.ndarray) -> float:
    """The peak is left out, however often it occurs: a whole region may be marked as "no data"."""
    below_peak = magnitudes[magnitudes < magnitudes.max()]
    return float(np.quantile(below_peak if below_peak.size else magnitudes, _USUAL_QUANTILE))
