"""The one measure of error, for the exact check, `verify`, and the fp16 and int8 searches.

A `Tolerance` says how far two tensors may differ. The measure applies it to each output as a whole and part
by part, with what the original's own results tell about scales and batches.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import numpy as np

from onnxopt.check.compare import Budget, Difference, Scale, Tolerance, rows_of, worst
from onnxopt.check.parts import Part, is_own_quantity, ordinary, quiet_parts
from onnxopt.check.probes import before_saturation, probed_value
from onnxopt.check.ties import Discretization
from onnxopt.graph.values import Array
from onnxopt.inputs.feeds import Trial, real_if_any
from onnxopt.runtime.process import Feed

_UNLIMITED = Budget(math.inf)
_USUAL_LOGIT, _MOST_MAGNIFICATION = 5.0, 10.0


@dataclass
class _Profile:
    """What the original's results tell about one output."""

    scale: Scale = field(default_factory=Scale)
    parts: dict[Part, Scale] = field(default_factory=dict)


@dataclass
class Measure:
    # The original's ordinary trials, in the form in which a result takes and gives them.
    trials: Sequence[Trial]
    output_names: Sequence[str]
    # By output: the parts that the graph shows, and how integers come from floats.
    joined: Mapping[str, Sequence[Part]]
    decisions: Mapping[str, Discretization]
    # The outputs of the first few trials again, with other rounding. It is called at most once.
    rerun: Callable[[], Sequence[Feed]]
    _profiles: dict[str, _Profile] = field(default_factory=dict)
    _is_own: dict[tuple[str, Part], bool] = field(default_factory=dict)

    def error(self, wanted: Feed, got: Feed, names: Collection[str]) -> float:
        """The least `--max-error` under which these outputs and probes would pass."""
        shared = (name for name in names if name in wanted and name in got)
        return max((self.compare(name, wanted, got, _UNLIMITED).error for name in shared), default=0.0)

    def compare(
        self, name: str, wanted: Feed, got: Feed, tolerance: Tolerance, *, is_unusual: bool = False
    ) -> Difference:
        """The difference in one output or probe. `is_unusual` is for an input of another scale."""
        want, result, profile = wanted[name], got[name], self._profile(name)
        if not tolerance.is_lossy and (logits := wanted.get(before_saturation(name))) is not None:
            tolerance = replace(tolerance, slack=max(tolerance.slack, _magnification(want, logits)))
        # Rounding errors shrink with the values, so an exact check needs no floor on an ordinary input.
        has_floor = tolerance.is_lossy or is_unusual
        whole = tolerance.compare(
            want, result, profile.scale if has_floor else replace(profile.scale, usual=0)
        )
        if whole.error in (0, math.inf) or not tolerance.is_relative:
            return whole
        if not _are_floats(want):
            return self._allowing_near_ties(name, wanted, result, tolerance, whole)
        found = [whole]
        for part, scale in profile.parts.items():
            if part.fits(want):
                each = tolerance.compare(part.of(want), part.of(result), scale)
                # Telling a part from noise takes a run, so that is left until it matters.
                matters = each.error > whole.error if tolerance.is_lossy else each.problem is not None
                if matters and (scale.is_bounded or self._is_own_quantity(name, part)):
                    found.append(replace(each, problem=each.problem and f"{part} {each.problem}"))
        return worst(found)

    def _allowing_near_ties(
        self, name: str, wanted: Feed, labels: Array, tolerance: Tolerance, flips: Difference
    ) -> Difference:
        """A label may flip to one whose score in the original is the same, within the budget."""
        decision = self.decisions.get(name)
        if not tolerance.is_lossy or decision is None or decision.scores not in wanted:
            return flips
        want, got = (decision.as_floats(side, wanted[decision.scores]) for side in (wanted[name], labels))
        if want is None or got is None:
            return flips
        regret = tolerance.compare(want, got, Scale(batch_axis=self._profile(name).scale.batch_axis))
        return min(flips, regret, key=lambda difference: difference.error)

    def _profile(self, name: str) -> _Profile:
        if name not in self._profiles:
            results = [trial.outputs.get(name) for trial in self.trials]
            is_known = all(isinstance(data, np.ndarray) for data in results)
            self._profiles[name] = self._make_profile(name) if is_known else _Profile()
        return self._profiles[name]

    def _make_profile(self, name: str) -> _Profile:
        results, axis = [trial.outputs[name] for trial in self.trials], self._batch_axis(name)
        if not _are_floats(results[0]):
            return _Profile(Scale(batch_axis=axis))
        usual = [trial.outputs for trial in real_if_any(self.trials)]
        probe = before_saturation(name)

        def scale_of(pick: Callable[[Array], Array]) -> Scale:
            # Where nothing saturates, a probe repeats its output.
            pairs = ((each[name], each[probe]) for each in usual if probe in each)
            is_bounded = any(not np.array_equal(pick(a), pick(b), equal_nan=True) for a, b in pairs)
            return Scale(_usual_size([pick(each[name]) for each in usual], axis), is_bounded, axis)

        whole = scale_of(lambda data: data)
        if probed_value(name) not in self.output_names:
            return _Profile(whole)
        parts = [*self.joined.get(probed_value(name), ()), *quiet_parts(results, axis)]
        scales = {part: scale_of(part.of) for part in parts if all(map(part.fits, results))}
        # A part that is always zero has no scale of its own.
        return _Profile(whole, {part: s for part, s in scales.items() if s.usual or s.is_bounded})

    def _batch_axis(self, name: str) -> int | None:
        """The first axis of the output that is always as long as the first axis of an input."""
        shapes = [trial.outputs[name].shape for trial in self.trials]
        inputs = self.trials[0].shapes
        # A lone vector is a signal, unless each of its elements gives a row of the output.
        batched = [each for each, shape in inputs.items() if len(shape) > 1]
        batched += [each for each, shape in inputs.items() if len(shape) == 1 and len(shapes[0]) > 1]
        batches = [[trial.shapes.get(each, ())[:1] for trial in self.trials] for each in batched]
        for axis in range(len(shapes[0])):
            lengths = [shape[axis : axis + 1] for shape in shapes]
            if lengths in batches and max(lengths) > (1,):
                return axis
        return None

    def _is_own_quantity(self, name: str, part: Part) -> bool:
        if (name, part) not in self._is_own:
            results = [trial.outputs[name] for trial in self.trials]
            self._is_own[name, part] = is_own_quantity(part, results, [each[name] for each in self._reruns])
        return self._is_own[name, part]

    @functools.cached_property
    def _reruns(self) -> Sequence[Feed]:
        return self.rerun()


def _are_floats(data: Any) -> TypeGuard[Array]:
    return isinstance(data, np.ndarray) and data.dtype.kind == "f"


def _magnification(output: Any, logits: Any) -> float:
    """How many times the usual rounding error a final Softmax or Sigmoid may show, given its logits.

    Logits are rounded at their own scale, and an output between 0 and 1 moves about as far as they do.
    """
    if not _are_floats(output) or np.shape(logits) != output.shape:
        return 0.0
    peak = np.abs(ordinary(logits)).max(initial=0, where=logits != output)
    return min(float(peak) / _USUAL_LOGIT, _MOST_MAGNIFICATION)


def _usual_size(results: Sequence[Array], batch_axis: int | None) -> float:
    """The median, over the rows that are not all zero, of their root mean square."""
    rows = (rows_of(ordinary(data), batch_axis) for data in results if data.size)
    sizes = [
        size for each in rows for size in np.sqrt(np.square(each, dtype=np.float64).mean(axis=1)) if size
    ]
    return float(np.median(sizes)) if sizes else 0.0
