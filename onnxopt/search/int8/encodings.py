"""Choosing the scale and zero point of each value in a region, and where to equalize its channels.

This is cross-layer equalization: the Conv before a value divides each channel by a constant, and the Convs
after it multiply it back.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import is_pinned, readers
from onnxopt.search.int8.calibration import Calibration
from onnxopt.search.int8.conv import input_noise, output_noise
from onnxopt.search.int8.equalization import Equalization
from onnxopt.search.int8.params import Encoding, search_params
from onnxopt.search.int8.regions import SAME_PARAMS, RegionOp, as_line, connected

_STRENGTHS = (0.5, 1.0)
# The share of the noise that equalizing must get down to: always, and where it costs a pass over the data.
_WORTH_THE_RISK, _WORTH_A_PASS = 0.7, 0.4
# A positive factor for each channel goes through these unchanged.
_PER_CHANNEL = frozenset({"Add", "AveragePool", "GlobalAveragePool", "MaxPool", "Resize"})


def find_encodings(
    ops: Sequence[RegionOp], calibration: Calibration, headroom: float
) -> dict[Value, Encoding]:
    """The encoding of each value that the ops read or make.

    Values that passthrough ops link, such as all those of a residual stream, share their divisors.
    """
    chooser = _Chooser(ops, calibration, headroom)
    encodings: dict[Value, Encoding] = {}
    for passthrough_ops in connected([op for op in ops if not op.is_conv]):
        encodings |= chooser.best(
            list(dict.fromkeys(v for op in passthrough_ops for v in op.values)), passthrough_ops
        )
    for value in (value for op in ops for value in op.values):
        if value not in encodings:
            encodings |= chooser.best([value], [])
    return encodings


class _Chooser:
    """Encodes linked values plainly, or with equalized channels where that cuts the noise enough."""

    def __init__(self, ops: Sequence[RegionOp], calibration: Calibration, headroom: float) -> None:
        self._headroom, self._patches = headroom, calibration.patches
        self._seen = {value: calibration.activations[value, 1] for op in ops for value in op.values}
        self._makers = {op.result: op for op in ops}
        self._nodes = {op.node for op in ops}

    def best(self, values: Sequence[Value], passthrough_ops: Sequence[RegionOp]) -> dict[Value, Encoding]:
        plain = self._encodings(values, passthrough_ops, None)
        layouts = {(self._seen[value].peaks.shape, len(self._seen[value].timed_shape)) for value in values}
        is_clipped = any(self._ceiling(value) < np.inf for value in values)
        mixes = any(kind(op.node) not in _PER_CHANNEL or as_line(op.node) for op in passthrough_ops)
        if is_clipped or len(layouts) > 1 or mixes:
            return plain
        peaks = np.max([np.abs(self._seen[value].peaks) for value in values], 0)
        met = [np.abs(conv.weights()).max((1, 3)).ravel() for value in values for conv in self._convs(value)]
        weights = np.mean([each / (each.mean() or 1) for each in met], 0) if met else np.ones(1)
        before = list(self._noises(plain))

        def share(encodings: dict[Value, Encoding]) -> float:
            return statistics.fmean(
                a / (b or 1) for a, b in zip(self._noises(encodings), before, strict=True)
            )

        tried = [
            self._encodings(values, passthrough_ops, Equalization(peaks, weights, strength))
            for strength in _STRENGTHS
        ]
        least, equalized = min(zip(map(share, tried), tried, strict=True), key=lambda pair: pair[0])
        # Convs take the divisors into their weights. Any other neighbour needs a Mul.
        is_free = all(
            v in self._makers and not is_pinned(v) and self._nodes.issuperset(readers(v)) for v in values
        )
        return equalized if least < (_WORTH_THE_RISK if is_free else _WORTH_A_PASS) else plain

    def _encodings(
        self, values: Sequence[Value], passthrough_ops: Sequence[RegionOp], equalization: Equalization | None
    ) -> dict[Value, Encoding]:
        divisors = np.ones(1, np.float32) if equalization is None else equalization.divisors
        room = self._headroom * (1 if equalization is None else equalization.overshoot)
        sources = {op.result: op.inputs[0] for op in passthrough_ops if kind(op.node) in SAME_PARAMS}
        encodings: dict[Value, Encoding] = {}
        for value in values:
            if value in sources:
                encodings[value] = encodings[sources[value]]
                continue
            seen = self._seen[value]
            params = search_params(
                seen.rows / divisors, seen.peaks / divisors, seen.count, room, self._ceiling(value)
            )
            encodings[value] = Encoding(params, divisors, len(seen.timed_shape) - 2)
        return encodings

    def _ceiling(self, value: Value) -> float:
        return self._makers[value].ceiling if value in self._makers else np.inf

    def _convs(self, value: Value) -> list[Layer]:
        return [layer for node in readers(value) if node in self._nodes and (layer := as_layer(node))]

    def _noises(self, encodings: dict[Value, Encoding]) -> Iterator[float]:
        for value, encoding in encodings.items():
            noises = [input_noise(conv, self._patches[conv], encoding) for conv in self._convs(value)]
            yield from noises or [output_noise(self._seen[value], encoding)]
