"""The few sizes that stand for all of the user's runs, in tuning and in the report."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxopt.inputs.axes import Shapes
from onnxopt.inputs.feeds import Trial
from onnxopt.runtime.process import Feed

# Each size adds to the time of every measurement.
_MOST_SIZES = 3
# Samples whose dims are all within this factor of each other's are tuned as one.
_SIMILAR = 1.8
# Samples get a size of their own if they have this share of the runs, or of the elements that are fed.
_LEAST_SHARE = 0.1


@dataclass(frozen=True)
class WorkloadSize:
    """One input, and the runs that it stands for."""

    trial: Trial
    # The trial's inputs, as the optimized model takes them.
    feed: Feed
    # Its fraction of the runs.
    share: float
    # A decoder's "prefill" or "decoding step". It is empty for other models.
    label: str = ""

    @property
    def shapes(self) -> Shapes:
        """The shapes that the original is given."""
        return self.trial.shapes


@dataclass(frozen=True)
class Workload:
    """The sizes that a model is tuned and timed at. The one with the most work comes first."""

    sizes: Sequence[WorkloadSize]

    @classmethod
    def of(
        cls,
        trials: Sequence[Trial],
        feed_of: Callable[[Trial], Feed],
        label_of: Callable[[Shapes], str | None],
        *,
        keeps_every_size: bool = False,
    ) -> Workload:
        """The workload of trials that have shares. Trials with different labels never share a size."""
        by_label: dict[str, list[Trial]] = defaultdict(list)
        for trial in trials:
            by_label[label_of(trial.shapes) or ""].append(trial)
        sizes = []
        for label, group in by_label.items():
            if keeps_every_size:
                chosen = list({str(trial.shapes): trial for trial in reversed(group)}.values())
            else:
                chosen = _representatives(group, max(1, _MOST_SIZES // len(by_label)))
            for trial, followers in zip(chosen, _clusters(group, chosen), strict=True):
                sizes.append(WorkloadSize(trial, feed_of(trial), sum(t.share for t in followers), label))
        return cls(sorted(sizes, key=lambda size: -size.share * size.trial.elements))

    @property
    def main(self) -> WorkloadSize:
        return self.sizes[0]


def _representatives(trials: Sequence[Trial], most: int) -> list[Trial]:
    """Up to `most` trials that the others are near to: a weighted k-medoids, by farthest points."""
    chosen = [_medoid(trials)]
    runs, elements = sum(t.share for t in trials), sum(t.share * t.elements for t in trials)
    while len(chosen) < most:
        far = [t for t in trials if min(_distance(t, each) for each in chosen) > math.log(_SIMILAR)]
        has_runs = sum(t.share for t in far) >= _LEAST_SHARE * runs
        if not far or not (has_runs or sum(t.share * t.elements for t in far) >= _LEAST_SHARE * elements):
            break
        chosen = [_medoid(cluster) for cluster in _clusters(trials, [*chosen, _medoid(far)])]
    return chosen


def _clusters(trials: Sequence[Trial], centres: Sequence[Trial]) -> list[list[Trial]]:
    """For each centre, the trials that are nearest to it."""
    clusters: list[list[Trial]] = [[] for _ in centres]
    for trial in trials:
        distances = [_distance(trial, centre) for centre in centres]
        clusters[distances.index(min(distances))].append(trial)
    return clusters


def _medoid(trials: Sequence[Trial]) -> Trial:
    return min(trials, key=lambda one: sum(other.share * _distance(one, other) for other in trials))


def _distance(one: Trial, other: Trial) -> float:
    """The logarithm of the largest ratio between their dims. An empty dim counts as a half."""
    theirs = other.shapes
    ratios = (
        (a or 0.5) / (b or 0.5)
        for name, shape in one.shapes.items()
        for a, b in zip(shape, theirs.get(name, ()), strict=False)
    )
    return max((abs(math.log(ratio)) for ratio in ratios), default=0.0)
