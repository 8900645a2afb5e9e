"""Choosing the scale and zero point of each value in a region, and where to equalize its channels.

This is cross-layer equalization: the Conv before a value divides each channel by a constant, and the Convs
after it multiply it back.
"""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import as_affine
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import Array, is_pinned, readers
from onnxopt.search.int8.calibration import Calibration
from onnxopt.search.int8.equalization import Equalization
from onnxopt.search.int8.params import Encoding, search_params
from onnxopt.search.int8.regions import SAME_PARAMS, RegionOp, connected
from onnxopt.search.int8.static import Kernel, output_noise

_STRENGTHS = (0.5, 1.0)
# The share of the noise that equalizing must get down to: always, and where it costs a pass over the data.
_WORTH_THE_RISK, _WORTH_A_PASS = 0.7, 0.4
# A positive factor for each channel goes through these unchanged.
_PER_CHANNEL = frozenset(
    {"Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "PRelu", "Resize"}
)
# A part of a Concat that others read too takes the Concat's scale if that is at most so much coarser.
_COARSER = 1.6


def find_encodings(
    ops: Sequence[RegionOp], kernels: Mapping[Node, Kernel], calibration: Calibration, headroom: float
) -> dict[Value, Encoding]:
    """The encoding of each value that the ops read or make.

    Values that passthrough ops link, such as all those of a residual stream, share their divisors.
    """
    chooser = _Chooser(ops, kernels, calibration, headroom)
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

    def __init__(
        self,
        ops: Sequence[RegionOp],
        kernels: Mapping[Node, Kernel],
        calibration: Calibration,
        headroom: float,
    ) -> None:
        self._headroom, self._kernels = headroom, kernels
        self._seen = {value: calibration.activations[value, 1] for op in ops for value in op.values}
        self._makers = {op.result: op for op in ops}
        self._ops = {node: op for op in ops for node in op.nodes}
        convs = [op for op in ops if op.is_conv]
        uses = Counter(kernels[op.node].layer.weight for op in convs)
        # A weight that several Convs read is stored once, so it can take in the divisors of none.
        self._plain = {v for op in convs if uses[kernels[op.node].layer.weight] > 1 for v in op.values}
        self._plain |= {op.result for op in ops if op.high < np.inf}

    def best(self, values: Sequence[Value], passthrough_ops: Sequence[RegionOp]) -> dict[Value, Encoding]:
        plain = self._encodings(values, passthrough_ops, None)
        layouts = {(self._seen[value].peaks.shape, len(self._seen[value].timed_shape)) for value in values}
        mixes = any(kind(op.node) not in _PER_CHANNEL or as_affine(op.node) for op in passthrough_ops)
        if mixes or len(layouts) > 1 or not self._plain.isdisjoint(values):
            return plain
        peaks = np.max([np.abs(self._seen[value].peaks) for value in values], 0)
        met = [np.abs(k.layer.weights()).max((1, 3)).ravel() for value in values for k in self._convs(value)]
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
        is_free = all(value in self._makers and self._reading(value) is not None for value in values)
        return equalized if least < (_WORTH_THE_RISK if is_free else _WORTH_A_PASS) else plain

    def _encodings(
        self, values: Sequence[Value], passthrough_ops: Sequence[RegionOp], equalization: Equalization | None
    ) -> dict[Value, Encoding]:
        divisors = np.ones(1, np.float32) if equalization is None else equalization.divisors
        room = self._headroom * (1 if equalization is None else equalization.overshoot)
        origins = {value: value for value in values}
        for op in passthrough_ops:
            if kind(op.node) in SAME_PARAMS:
                origins[op.result] = origins[op.inputs[0]]
        encodings = {value: self._encoding(value, divisors, room) for value in set(origins.values())}
        # A Concat of parts that have its own scale is a plain copy.
        settled: set[Value] = set()
        for op in (op for op in reversed(passthrough_ops) if kind(op.node) == "Concat"):
            whole = encodings[op.result]
            for part in dict.fromkeys(origins[each] for each in op.inputs):
                copies = [value for value in values if origins[value] is part]
                is_cheap = self._go_only_into(copies, op) or self._is_as_fine(whole, encodings[part])
                if part not in settled and is_cheap and self._keeps_clamp(part, whole):
                    encodings[part] = whole
                    settled.add(part)
        return {value: encodings[origins[value]] for value in values}

    def _encoding(self, value: Value, divisors: Array, room: float) -> Encoding:
        seen, floor = self._seen[value], min((op.floor for op in self._reading(value) or ()), default=-np.inf)
        rows, peaks = (np.maximum(data, floor) / divisors for data in (seen.rows, seen.peaks))
        ceiling = self._makers[value].high if value in self._makers else np.inf
        params = search_params(rows, peaks, seen.count, room, ceiling)
        return Encoding(params, divisors, len(seen.timed_shape) - 2, floor)

    def _go_only_into(self, values: Sequence[Value], concat: RegionOp) -> bool:
        """Whether nothing but the Concat sees the values. A part of a Split may leave the region."""

        def stays(op: RegionOp) -> bool:
            return op is concat or (kind(op.node) in SAME_PARAMS and set(op.node.outputs) <= set(values))

        return all(ops is not None and all(map(stays, ops)) for ops in map(self._reading, values))

    def _is_as_fine(self, other: Encoding, own: Encoding) -> bool:
        """Whether the other encoding holds a value's range, in steps that are not much larger."""
        (low, high), needed = other.params.bounds, np.divide(own.params.bounds, self._headroom)
        return low <= needed[0] and needed[1] <= high and other.params.scale <= _COARSER * own.params.scale

    def _keeps_clamp(self, value: Value, encoding: Encoding) -> bool:
        """Whether rounding to the encoding still does the work of the Relu or Clip that makes the value."""
        maker, (low, high) = self._makers.get(value), encoding.params.bounds
        return maker is None or (maker.low <= low and high - encoding.params.scale / 2 < maker.high)

    def _reading(self, value: Value) -> list[RegionOp] | None:
        """The ops that read the value, or None if anything else does."""
        nodes = readers(value)
        if is_pinned(value) or any(node not in self._ops for node in nodes):
            return None
        return list(dict.fromkeys(self._ops[node] for node in nodes))

    def _convs(self, value: Value) -> list[Kernel]:
        return [self._kernels[node] for node in readers(value) if node in self._kernels]

    def _noises(self, encodings: dict[Value, Encoding]) -> Iterator[float]:
        for value, encoding in encodings.items():
            noises = [kernel.input_noise(encoding) for kernel in self._convs(value)]
            yield from noises or [output_noise(self._seen[value], encoding)]
