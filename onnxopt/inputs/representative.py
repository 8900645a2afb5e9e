"""Choosing a few samples that stand for many."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnxopt.graph.values import Array
from onnxopt.inputs.samples import Sample
from onnxopt.runtime.process import Feed

# Sizes matter most. A switch counts as much as a size that is seven times another.
_SWITCH_WEIGHT, _MAGNITUDE_WEIGHT = 2.0, 0.25


def representatives(samples: Mapping[str, Sample], count: int) -> dict[str, Sample]:
    """At most `count` samples: first the typical ones, and then those that are least like them.

    Each takes over the shares of the others that are nearest to it.
    """
    if len(samples) <= count:
        return dict(samples)
    labels, shares = list(samples), np.array([sample.share for sample in samples.values()])
    distances = _distances([sample.feed for sample in samples.values()])
    chosen: list[int] = []
    nearest = np.full(len(labels), distances.max() + 1)
    while len(chosen) < count:
        # A greedy step of k-medoids, or of farthest-point sampling.
        is_typical = 2 * len(chosen) < count
        gain = np.maximum(nearest - distances, 0) @ shares if is_typical else nearest.copy()
        gain[chosen] = -1
        chosen.append(int(gain.argmax()))
        nearest = np.minimum(nearest, distances[chosen[-1]])
    owners = distances[chosen].argmin(axis=0)
    owners[chosen] = range(count)
    totals = np.bincount(owners, shares, count).tolist()
    return {labels[i]: replace(samples[labels[i]], share=s) for i, s in zip(chosen, totals, strict=True)}


def _distances(feeds: list[Feed]) -> Array:
    """For each pair of feeds, how unlike they are. Equal traits, as of a cache's layers, count once."""
    traits = [dict(_traits(feed)) for feed in feeds]
    keys = list(dict.fromkeys(key for each in traits for key in each))
    points = np.array([[0.0, *(each.get(key, 0.0) for key in keys)] for each in traits])
    return np.array([np.abs(points - point).max(axis=1) for point in points])


def _traits(feed: Feed) -> Iterator[tuple[tuple[str, object], float]]:
    """The numbers that tell one input from another: sizes, switches, magnitudes and padding."""
    for name, data in feed.items():
        shape = data.shape if isinstance(data, np.ndarray) else [len(data)] if data is not None else []
        yield from (((name, axis), math.log1p(size)) for axis, size in enumerate(shape))
        if not isinstance(data, np.ndarray) or data.dtype.kind not in "biuf" or not data.size:
            continue
        if data.size == 1 and data.dtype.kind == "b":
            yield (name, "switch"), _SWITCH_WEIGHT * bool(data.item())
        else:
            peak = float(np.abs(data).max(initial=0, where=np.isfinite(data)))
            yield (name, "magnitude"), _MAGNITUDE_WEIGHT * math.log(max(peak, 1e-6))
            yield (name, "nonzero"), np.count_nonzero(data) / data.size
