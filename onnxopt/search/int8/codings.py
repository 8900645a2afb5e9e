"""Choosing the grid of each value in a region, and where to equalize its channels."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import is_pinned, readers
from onnxopt.search.int8.balance import Balance
from onnxopt.search.int8.calibration import Calibration
from onnxopt.search.int8.conv import input_noise, output_noise
from onnxopt.search.int8.grid import Coding, search_grid
from onnxopt.search.int8.regions import SAME_GRID, Step, connected

_STRENGTHS = (0.5, 1.0)
# The share of the noise that equalizing must get down to: always, and where it costs a pass over the data.
_WORTH_THE_RISK, _WORTH_A_PASS = 0.7, 0.4
# A positive factor for each channel goes through these unchanged.
_PER_CHANNEL = frozenset({"Add", "AveragePool", "GlobalAveragePool", "MaxPool"})


def find_codings(steps: Sequence[Step], calibration: Calibration, headroom: float) -> dict[Value, Coding]:
    """Values that are linked by riders, such as all those of a residual stream, share their divisors."""
    chooser = _Chooser(steps, calibration, headroom)
    codings: dict[Value, Coding] = {}
    for riders in connected([step for step in steps if not step.is_conv]):
        codings |= chooser.best(list(dict.fromkeys(v for step in riders for v in step.values)), riders)
    for value in (value for step in steps for value in step.values):
        if value not in codings:
            codings |= chooser.best([value], [])
    return codings


class _Chooser:
    def __init__(self, steps: Sequence[Step], calibration: Calibration, headroom: float) -> None:
        self._headroom, self._patches = headroom, calibration.patches
        self._seen = {value: calibration.activations[value, 1] for step in steps for value in step.values}
        self._makers = {step.result: step for step in steps}
        self._nodes = {step.node for step in steps}

    def best(self, values: Sequence[Value], riders: Sequence[Step]) -> dict[Value, Coding]:
        plain = self._codings(values, riders, None)
        layouts = {(self._seen[value].peaks.shape, len(self._seen[value].shapes[0])) for value in values}
        is_clipped = any(self._ceiling(value) < np.inf for value in values)
        if is_clipped or len(layouts) > 1 or any(kind(step.node) not in _PER_CHANNEL for step in riders):
            return plain
        peaks = np.max([np.abs(self._seen[value].peaks) for value in values], 0)
        met = [np.abs(conv.weights()).max((1, 3)).ravel() for value in values for conv in self._convs(value)]
        weights = np.mean([each / (each.mean() or 1) for each in met], 0) if met else np.ones(1)
        before = list(self._noises(plain))

        def share(codings: dict[Value, Coding]) -> float:
            return statistics.fmean(a / (b or 1) for a, b in zip(self._noises(codings), before, strict=True))

        tried = [self._codings(values, riders, Balance(peaks, weights, strength)) for strength in _STRENGTHS]
        least, equalized = min(zip(map(share, tried), tried, strict=True), key=lambda pair: pair[0])
        # Convs take the divisors into their weights. Any other neighbour needs a Mul.
        is_free = all(
            v in self._makers and not is_pinned(v) and self._nodes.issuperset(readers(v)) for v in values
        )
        return equalized if least < (_WORTH_THE_RISK if is_free else _WORTH_A_PASS) else plain

    def _codings(
        self, values: Sequence[Value], riders: Sequence[Step], balance: Balance | None
    ) -> dict[Value, Coding]:
        divisors = np.ones(1, np.float32) if balance is None else balance.divisors
        room = self._headroom * (1 if balance is None else balance.overshoot)
        sources = {step.result: step.inputs[0] for step in riders if kind(step.node) in SAME_GRID}
        codings: dict[Value, Coding] = {}
        for value in values:
            if value in sources:
                codings[value] = codings[sources[value]]
                continue
            seen = self._seen[value]
            grid = search_grid(
                seen.rows / divisors, seen.peaks / divisors, seen.count, room, self._ceiling(value)
            )
            codings[value] = Coding(grid, divisors, len(seen.shapes[0]) - 2)
        return codings

    def _ceiling(self, value: Value) -> float:
        return self._makers[value].ceiling if value in self._makers else np.inf

    def _convs(self, value: Value) -> list[Layer]:
        return [layer for node in readers(value) if node in self._nodes and (layer := as_layer(node))]

    def _noises(self, codings: dict[Value, Coding]) -> Iterator[float]:
        for value, coding in codings.items():
            noises = [input_noise(conv, self._patches[conv], coding) for conv in self._convs(value)]
            yield from noises or [output_noise(self._seen[value], coding)]
