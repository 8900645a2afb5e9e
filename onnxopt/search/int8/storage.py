"""Narrow storage for the weights that still compute in fp32. The runtime widens them at load."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from onnx_ir import DataType, Graph, Value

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
    stored_bytes,
)
from onnxopt.job import Job
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Outcome, Rule, Stage, rule
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.process import RunFailed
from onnxopt.search.int8.judge import Judge, Score
from onnxopt.search.int8.unit import mean_square, some
from onnxopt.search.variants import VariantBuilder

# The type in which each weight is stored, by its name.
Types: TypeAlias = Mapping[str, Literal["int8", "fp16"]]

_READERS = CONTRACTIONS | RECURRENT | VIEWS | {"Gather"}
# The shares of the weights' bytes that are tried in int8, with the rest in fp16.
_INT8_SHARES = (1.0, 0.75, 0.4)
# A smaller saving, in bytes or as a share of the file, is not worth an error.
_LEAST_BYTES, _LEAST_SHARE = 256 * 1024, 0.05
# int8 must save this share of the file more than fp16 does.
_LEAST_INT8_SHARE = 0.05
# Each block of int8 weights has a scale, in a byte that counts sixteenths of an octave below the largest.
# That takes an eighth more room than a scale for each channel, and errs half as much or less.
_BLOCK, _STEPS_PER_OCTAVE = 8, 16
_SAVED_BYTES = {"int8": 3 - 1 / _BLOCK, "fp16": 2}
# For fewer weights than this, the nodes and the table of scales take what int8 saves over fp16.
_LEAST_INT8_SIZE = 4096
_HALF = np.finfo(np.float16)
_TINY = 1e-25


@dataclass(frozen=True)
class Storage:
    """The types that were chosen, and the model's errors with them."""

    types: Types
    score: Score


def choose_storage(
    job: Job, driver: Driver, judge: Judge, kept: Collection[str], *, was_half: bool, is_admitted: bool
) -> Storage | None:
    """The narrowest storage of the driver's model that fits the budget, if it is worth having.

    `kept` names nodes and weights to leave alone. A model that `was_half` is never left wider than it came.
    The narrowest `is_admitted` if the search has shown its margin, so that only the samples have to fit.
    """
    if not (tries := _Weights(driver.model, kept).tries(was_half=was_half)):
        return None
    variants, budget = VariantBuilder(job, driver), job.options.error_budget
    for types in tries:
        score = _score(job, variants.copy(), judge, types)
        if (score.worst if is_admitted and types is tries[0] else score.needs) <= budget:
            return Storage(types, score)
        if was_half and "int8" not in types.values() and math.isfinite(score.needs):
            return Storage(types, score)
    return None


@dataclass(frozen=True)
class Fit:
    """How a model fares with all its fp32 weights in int8."""

    is_inside: bool
    # What that saves over fp16.
    saved_bytes: float


def narrowest_fit(job: Job, model: Model, judge: Judge, kept: Collection[str]) -> Fit | None:
    """Try the narrowest storage on a model, which this changes. None if int8 is not worth having."""
    weights = _Weights(model, kept)
    if not (tries := weights.tries(was_half=False)) or "int8" not in tries[0].values():
        return None
    needs = _score(job, job.driver(model), judge, tries[0]).needs
    return Fit(needs <= job.options.error_budget, weights.saved_over_half(tries[0]))


def _score(job: Job, driver: Driver, judge: Judge, types: Types) -> Score:
    job.progress(f"{job.options.precision}: storing {len(types)} more weights narrowly")
    driver.run_rules([storage_rule(types)])
    try:
        return judge.score(job.on_disk(driver.model), driver.model)
    except RunFailed:
        return Score()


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
                replacements[old] = _in_int8(g, exact)
        return g.replace_values(replacements, note=f"{len(replacements):,} weights") if replacements else None

    return store_narrowly


def _matrices(model: Model, kept: Collection[str]) -> Iterator[Value]:
    for value in model.values():
        is_matrix = is_constant(value) and value.dtype == FLOAT and (rank(value) or 0) >= 2
        if is_matrix and (size(value) or 0) > SMALL and not is_pinned(value) and value.name not in kept:
            nodes = readers(value)
            if nodes and all(kind(node) in _READERS and node.name not in kept for node in nodes):
                yield value


class _Weights:
    """The weights of a model that could be stored narrowly."""

    def __init__(self, model: Model, kept: Collection[str]) -> None:
        found = {name_of(value): np.asarray(constant(value)) for value in _matrices(model, kept)}
        peaks = {name: float(max(-exact.min(), exact.max())) for name, exact in found.items()}
        self._finite = {name: exact for name, exact in found.items() if math.isfinite(peaks[name])}
        self._in_half: Types = {
            name: "fp16" for name in self._finite if 2**10 * _HALF.tiny <= peaks[name] <= _HALF.max
        }
        self._model_bytes = sum(map(stored_bytes, model.values()))

    def tries(self, *, was_half: bool) -> list[Types]:
        """The types that save enough, the narrowest first. int8 goes first where it errs least per byte."""
        weights = {name: exact for name, exact in self._finite.items() if exact.size >= _LEAST_INT8_SIZE}
        order = sorted(weights, key=lambda name: _relative_noise(weights[name]) / weights[name].size)
        totals = np.cumsum([0, *(weights[name].size for name in order)])
        counts = dict.fromkeys(int(np.searchsorted(totals, share * totals[-1])) for share in _INT8_SHARES)
        mixed: list[Types] = [{**self._in_half, **dict.fromkeys(order[:count], "int8")} for count in counts]
        # The error of int8 is a risk on unseen inputs, and that of fp16 next to none.
        daring = [
            each for each in mixed if self.saved_over_half(each) >= _LEAST_INT8_SHARE * self._model_bytes
        ]
        least = 1 if was_half else max(_LEAST_BYTES, _LEAST_SHARE * self._model_bytes)
        return [types for types in (*daring, self._in_half) if self._saved_bytes(types) >= least]

    def saved_over_half(self, types: Types) -> float:
        return self._saved_bytes(types) - self._saved_bytes(self._in_half)

    def _saved_bytes(self, types: Types) -> float:
        return sum(self._finite[name].size * _SAVED_BYTES[stored] for name, stored in types.items())


def _in_int8(g: Builder, exact: Array) -> Value:
    """The nodes that make floats of the rounded weights. They are few, as the runtime holds all results."""
    blocks = _blocks(exact)
    least = np.maximum(_peaks(blocks) / 127, np.float32(_TINY))
    scales = (least.max() * 2 ** (-np.arange(256) / _STEPS_PER_OCTAVE)).astype(np.float32)
    codes = np.minimum(_STEPS_PER_OCTAVE * (np.log2(least.max()) - np.log2(least)), 255).astype(np.uint8)
    integers = g.op("Cast", np.rint(blocks / scales[codes]).astype(np.int8), to=FLOAT)
    floats = g.op("Mul", integers, g.op("Gather", scales, g.op("Cast", codes, to=DataType.INT32)))
    if blocks.size > exact.size:
        floats = g.op("Slice", g.op("Reshape", floats, [-1]), starts=[0], ends=[exact.size])
    return g.op("Reshape", floats, list(exact.shape))


def _blocks(exact: Array) -> Array:
    return np.pad(exact.ravel(), (0, -exact.size % _BLOCK)).reshape(-1, _BLOCK)


def _peaks(blocks: Array) -> Array:
    """The largest magnitude in each block. NumPy is slow to reduce a short last axis."""
    return np.asarray(functools.reduce(np.maximum, np.abs(blocks.T))[:, None])


def _relative_noise(exact: Array) -> float:
    rows = some(exact)
    return mean_square(_peaks(_blocks(rows))) / (mean_square(rows) or 1)
