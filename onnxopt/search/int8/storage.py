"""Narrow storage for the weights that still compute in fp32. The runtime widens them at load."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from onnx_ir import Graph, Value

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind
from onnxopt.graph.ops import CONTRACTIONS, RECURRENT, VIEWS
from onnxopt.graph.values import (
    FLOAT,
    SMALL,
    Array,
    constant,
    is_constant,
    is_pinned,
    name_of,
    rank,
    readers,
    size,
)
from onnxopt.graph.values import stored_bytes as bytes_of
from onnxopt.job import Job
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Outcome, Rule, Stage, rule
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.process import RunFailed
from onnxopt.search.int8.judge import Judge, Score
from onnxopt.search.int8.unit import mean_square
from onnxopt.search.variants import VariantBuilder

# The type in which each weight is stored, by its name.
Types: TypeAlias = Mapping[str, Literal["int8", "fp16"]]

_READERS = CONTRACTIONS | RECURRENT | VIEWS | {"Gather"}
# The shares of the weights' bytes that are tried in int8, with the rest in fp16.
_INT8_SHARES = (1.0, 0.75, 0.4, 0.0)
# A smaller saving, in bytes or as a share of the file, is not worth an error.
_LEAST_BYTES, _LEAST_SHARE = 256 * 1024, 0.05
# int8 must save this share of the file more than fp16 does.
_LEAST_INT8_SHARE = 0.08
# A slice with fewer weights than this would spend too much on its scale.
_LEAST_SLICE = 16
_HALF = np.finfo(np.float16)
_TINY = 1e-20


@dataclass(frozen=True)
class Storage:
    """The types that were chosen, and the model's errors with them."""

    types: Types
    score: Score


def choose_storage(
    job: Job, driver: Driver, judge: Judge, kept: Collection[str], *, was_half: bool
) -> Storage | None:
    """The narrowest storage of the driver's model that fits the budget, if it is worth having.

    `kept` names nodes and weights to leave alone. A model that `was_half` is never left wider than it came.
    """
    weights = {name_of(value): np.asarray(constant(value)) for value in _weights(driver.model, kept)}
    whole = sum(bytes_of(value) for value in driver.model.values())
    least = 1 if was_half else max(_LEAST_BYTES, _LEAST_SHARE * whole)
    tries = _tries(weights)
    # The error of int8 is a risk on unseen inputs, and that of fp16 next to none.
    in_half = _saved_bytes(weights, tries[-1])
    tries = [
        each for each in tries[:-1] if _saved_bytes(weights, each) >= in_half + _LEAST_INT8_SHARE * whole
    ] + tries[-1:]
    if not (tries := [types for types in tries if _saved_bytes(weights, types) >= least]):
        return None
    variants = VariantBuilder(job, driver)
    for types in tries:
        job.progress(f"{job.options.precision}: storing {len(types)} more weights narrowly")
        copy = variants.copy()
        copy.run_rules([storage_rule(types)])
        try:
            score = judge.score(job.on_disk(copy.model), copy.model)
        except RunFailed:
            continue
        if score.needs <= job.options.error_budget or (was_half and "int8" not in types.values()):
            return Storage(types, score)
    return None


def storage_rule(types: Types) -> Rule:
    """The rule that stores each named weight in its type."""

    @rule(WHOLE_GRAPH, stage=Stage.CONVERT)
    def store_narrowly(g: Builder, graph: Graph) -> Outcome:
        """w ≈ scale · Cast(round(w / scale)), or Cast(half(w)). DequantizeLinear would not fold at load."""
        replacements = {}
        for old in (value for value in graph.initializers.values() if value.name in types):
            exact = np.asarray(constant(old))
            if types[name_of(old)] == "fp16":
                replacements[old] = g.op("Cast", exact.astype(np.float16), to=FLOAT)
            else:
                integers, scale = _rounded(exact)
                replacements[old] = g.op("Mul", g.op("Cast", integers, to=FLOAT), scale)
        return g.replace_values(replacements, note=f"{len(replacements):,} weights") if replacements else None

    return store_narrowly


def _weights(model: Model, kept: Collection[str]) -> Iterator[Value]:
    for value in model.values():
        is_matrix = is_constant(value) and value.dtype == FLOAT and (rank(value) or 0) >= 2
        if is_matrix and (size(value) or 0) > SMALL and not is_pinned(value) and value.name not in kept:
            nodes = readers(value)
            if nodes and all(kind(node) in _READERS and node.name not in kept for node in nodes):
                yield value


def _tries(weights: Mapping[str, Array]) -> list[Types]:
    """Types for the weights, the narrowest first. Those that save most for their error take int8 first."""
    peaks = {name: float(max(-exact.min(), exact.max())) for name, exact in weights.items()}
    finite = [name for name, peak in peaks.items() if math.isfinite(peak)]
    in_half: Types = {name: "fp16" for name in finite if 2**10 * _HALF.tiny <= peaks[name] <= _HALF.max}
    order = sorted(finite, key=lambda name: _relative_noise(weights[name]) / weights[name].size)
    totals = np.cumsum([0, *(weights[name].size for name in order)])
    counts = dict.fromkeys(int(np.searchsorted(totals, share * totals[-1])) for share in _INT8_SHARES)
    return [{**in_half, **dict.fromkeys(order[:count], "int8")} for count in counts]


def _saved_bytes(weights: Mapping[str, Array], types: Types) -> int:
    return sum(weights[name].size * (3 if stored == "int8" else 2) for name, stored in types.items())


def _scale(exact: Array) -> Array:
    """A scale for each slice along the axis where that makes the steps the finest."""
    sizes, axes = np.abs(exact), range(exact.ndim)
    peaks = [
        sizes.max(tuple(other for other in axes if other != axis), keepdims=True)
        for axis in axes
        if exact.size // exact.shape[axis] >= _LEAST_SLICE
    ]
    finest = min(peaks, key=mean_square, default=sizes.max(keepdims=True))
    return np.asarray(np.maximum(finest / 127, _TINY), np.float32)


def _rounded(exact: Array) -> tuple[Array, Array]:
    scale = _scale(exact)
    return np.rint(exact / scale).astype(np.int8), scale


def _relative_noise(exact: Array) -> float:
    return mean_square(_scale(exact)) / (mean_square(exact) or 1)
