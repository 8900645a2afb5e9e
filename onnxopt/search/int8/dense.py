"""Dense layers in int8 or int4: MatMul, Gemm, and 1x1 Conv with its channels last."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import as_affine
from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.values import Array, is_pinned, only_reader, readers, size
from onnxopt.rewrite import Builder
from onnxopt.rules.conv.common import channels_first
from onnxopt.search.int8.calibration import ActivationStats
from onnxopt.search.int8.channels_last import entering, leaving
from onnxopt.search.int8.coherence import coherent_excess
from onnxopt.search.int8.equalization import Equalization
from onnxopt.search.int8.linear import Linear
from onnxopt.search.int8.params import QuantParams
from onnxopt.search.int8.products import product, quantized, token_steps
from onnxopt.search.int8.rounding import round_blocks, round_weights
from onnxopt.search.int8.smoothing import Smoothing, balancing_divisors, can_rotate
from onnxopt.search.int8.summary import WeightSummary
from onnxopt.search.int8.table import Tie
from onnxopt.search.int8.unit import (
    INT4_BLOCKS,
    SOME,
    Form,
    Inlet,
    ModelCopy,
    Unit,
    mean_square,
    slices,
    some,
)
from onnxopt.search.int8.weights import BlockWeights, ChannelWeights, block_size

_STRENGTHS = (0.3, 0.5, 0.75)
# Fewer rows, as in some steps of decoding, show neither the peaks nor the correlations of the channels.
_LEAST_ROWS = 16
# Smoothing may cost a pass over the data. Where it is optional, it must cut the noise to this share.
_WORTH_A_PASS = 0.8
_TINY = 1e-12

# A layer's weights, and what they add to its bias.
_Numbers: TypeAlias = tuple[ChannelWeights | BlockWeights, Array]


class _Fit(NamedTuple):
    noise: float
    smoothing: Smoothing


@dataclass(frozen=True)
class Siblings:
    """The layers of one graph that read the same value, and what calibration saw of that value."""

    layers: Sequence[Linear]
    seen: ActivationStats


class Dense(Unit):
    """Dense layers that share an input or a weight, and with it their smoothing and their form.

    A table that is tied to one of them belongs here too, and is looked up in that layer's integers.
    """

    def __init__(
        self,
        siblings: Sequence[Siblings],
        forms: Sequence[Form],
        headroom: float,
        per_channel: bool,
        tie: Tie | None = None,
    ) -> None:
        self._siblings = sorted(siblings, key=lambda each: (not each.seen.is_timed, not each.seen.count))
        groups = [[layer.node for layer in each.layers] for each in self._siblings]
        super().__init__([*groups, *(tie.table.groups if tie else ())])
        self._headroom, self._per_channel, self._tie = headroom, per_channel, tie
        self._seen = ActivationStats.pooled([each.seen for each in self._siblings])
        self._distinct = {layer.key: layer for each in siblings for layer in each.layers}
        # Only the forms that turn out to be faster are worked out.
        self._rounded, self._fitted = functools.cache(self._round), functools.cache(self._fit)
        rows = self._seen.rows
        self._mean, self._rows = rows.mean(0), some(rows)
        self._loudest = rows[np.argsort(np.abs(rows).max(1))[-SOME // 4 :]]
        matrices = [layer.matrix for layer in self._distinct.values()]
        self._weights = WeightSummary.of(matrices, np.abs(self._seen.peaks).max(0))
        self._results = self._rows @ self._weights.rows.T
        self.power = self._mean_square(self._results)
        rotates = all(can_rotate(each.layers[0].x, rows.shape[1]) for each in siblings)
        self.forms = [form for form in forms if rotates or not form.rotates]
        # A few rows cannot show the outliers that hurt the coarser forms, and on so few those are no faster.
        if Form.BLOCKS in forms and not self._has_rows:
            self.forms = [form for form in self.forms if form.is_blockwise or form is Form.ROTATED_PER_TOKEN]
        # On many tokens, it is little more accurate than a scale per token, and much slower.
        if math.prod(self._seen.timed_shape[:-1]) >= _LEAST_ROWS:
            self.forms = [form for form in self.forms if form is not Form.ROTATED_BLOCKS]
        self._describe()

    def _describe(self) -> None:
        """Set what the search knows of any unit: its shapes, its inlets and its weights."""
        layers, shape = self._siblings[0].layers, self._seen.timed_shape
        self.shapes = {layers[0].x: shape}
        for layer in layers:
            self.shapes |= {given_inputs(layer.node)[1]: layer.matrix.shape}
            self.shapes |= {layer.node.outputs[0]: layer.result_shape(shape)}
        self.repeats = max(1, sum(each.seen.is_timed for each in self._siblings))
        # An output channel errs in proportion to its weights, and a query's are often scaled down.
        gains = dict(zip(self._distinct, self._weights.gains, strict=True))
        self.inlets = [
            Inlet(layer.node, [s and layer.result_shape(s) for s in each.seen.shapes], gain=gains[layer.key])
            for each in self._siblings
            for layer in each.layers
        ]
        stored = {layer.weight for layer in self._distinct.values()}
        self.weights_after = sum(layer.matrix.size for layer in self._distinct.values())
        if (tie := self._tie) is not None:
            gain = tie.table.power / max(self.power, _TINY)
            self.inlets += [Inlet(each.node, each.shapes, gain=gain) for each in tie.table.inlets]
            stored.add(tie.table.weight)
            self.holds_table = True
        self.weights_before = sum(size(weight) or 0 for weight in stored)

    @property
    def timing_key(self) -> Hashable:
        x = first_input(self.nodes[0])
        return super().timing_key, kind(x.producer()), len(readers(x))

    def noise(self, form: Form) -> float:
        return self._fitted(form).noise

    def _fit(self, form: Form) -> _Fit:
        """The best smoothing, and the noise that it leaves."""

        def best(tried: Iterable[Smoothing]) -> _Fit:
            fits = (_Fit(self._estimate(form, each, self._errors(form, each)), each) for each in tried)
            return min(fits, key=lambda fit: fit.noise)

        zeros = np.zeros_like(self._mean)
        unsmoothed = [Smoothing(zeros, self._signs(form), form.rotates)]
        can_smooth = self._has_rows or (len(self._rows) > 1 and not form.is_static)
        if form is Form.PER_TENSOR or not can_smooth:
            return best(unsmoothed)
        if not self._has_rows:
            plain, better = best(unsmoothed), self._cross_validated(form)
        elif self._is_conv and self._seen.halves():
            plain, better = (self._across_samples(form, centres) for centres in (False, True))
        elif form.is_blockwise:
            plain, better = best(unsmoothed), best(self._smoothings(form, zeros, self._seen))
        else:
            plain, better = (
                best(self._smoothings(form, zeros, self._seen)),
                best(self._smoothings(form, self._mean, self._seen)),
            )
        return better if better.noise < _WORTH_A_PASS * plain.noise else plain

    def _signs(self, form: Form) -> Array:
        """Random signs for a rotation: channels of one sign would all add up in the first of a block."""
        choices = np.array([-1, 1] if form.rotates else [1], np.float32)
        return np.random.default_rng(0).choice(choices, len(self._mean))

    def _smoothings(self, form: Form, centre: Array, seen: ActivationStats) -> Iterator[Smoothing]:
        # With one scale for all tokens, a raised channel that turns loud coarsens them all.
        floor = Equalization.floor if form.is_per_token or form.is_blockwise else 1.0
        for strength in _STRENGTHS:
            equalization = Equalization(seen.peaks - centre, self._weights.peaks, strength, floor)
            room = equalization.overshoot if form is Form.STATIC else 1
            yield Smoothing(centre, self._signs(form) * equalization.divisors, form.rotates, room)
        if form.rotates:
            yield self._balanced(form, seen.rows, centre)

    def _balanced(self, form: Form, rows: Array, centre: Array) -> Smoothing:
        divisors = balancing_divisors(rows - centre, self._weights.squares)
        return Smoothing(centre, self._signs(form) * divisors, form.rotates)

    def _cross_validated(self, form: Form) -> _Fit:
        """A smoothing from a few rows. It would flatter itself, so each half is judged by the other's."""
        zeros, errors = np.zeros_like(self._mean), np.empty_like(self._results)
        for half in (0, 1):
            fitted = self._balanced(form, self._rows[1 - half :: 2], zeros)
            errors[half::2] = self._errors(form, fitted)[half::2]
        smoothing = self._balanced(form, self._rows, zeros)
        return _Fit(self._estimate(form, smoothing, errors), smoothing)

    def _across_samples(self, form: Form, centres: bool) -> _Fit:
        """The best smoothing, with each half of the samples judged by the one that the other half gives.

        Which channels of a deep Conv are loud depends on what the image shows.
        """
        first, second = self._seen.halves()
        is_first = np.arange(len(self._rows)) * self._seen.row_count < first.row_count * len(self._rows)
        candidates = (
            self._smoothings(form, centres * seen.rows.mean(0), seen) for seen in (self._seen, first, second)
        )
        fits = []
        for whole, of_first, of_second in zip(*candidates, strict=True):
            errors = np.where(is_first[:, None], self._errors(form, of_second), self._errors(form, of_first))
            fits.append(_Fit(self._estimate(form, whole, errors), whole))
        return min(fits, key=lambda fit: fit.noise)

    @property
    def _is_conv(self) -> bool:
        return self._siblings[0].layers[0].is_conv

    @property
    def _has_rows(self) -> bool:
        return self._seen.count >= _LEAST_ROWS * len(self._mean)

    def _estimate(self, form: Form, smoothing: Smoothing, errors: Array) -> float:
        noise = self._mean_square(errors) + self._noise_of_tie(form, smoothing)
        if self._is_conv:
            noise += max(float(coherent_excess(errors) @ self._weights.shares), 0)
        return noise

    def _errors(self, form: Form, smoothing: Smoothing) -> Array:
        """The errors of a form's results, simulated on some rows and output channels."""
        rows, weights = smoothing.rows(self._rows), smoothing.weights(self._weights.rows)
        rounded = self._quantize(weights, form).values
        if form.is_blockwise:
            seen = round_blocks(rows, block_size(form, rows.shape[1])).values.reshape(len(rows), -1)
            return np.asarray(seen[:, : rows.shape[1]] @ rounded.T - self._results)
        params = self._params(form, smoothing)
        steps = token_steps(rows, params.zero) if form.is_per_token else 1
        bias = smoothing.rows(self._mean) @ (weights - rounded).T + self._weights.rows @ smoothing.centre
        return np.asarray((params.snap(rows / steps) * steps) @ rounded.T + bias - self._results)

    def _noise_of_tie(self, form: Form, smoothing: Smoothing) -> float:
        """The noise in the layer's results that is as large, relatively, as that in the table's rows."""
        if self._tie is None:
            return 0.0
        exact, factors = some(self._tie.layer.matrix), self._tie.factors
        restored = smoothing.restored(self._quantize(smoothing.weights(exact), form).values)
        return self.power * mean_square((restored - exact) * factors) / (mean_square(exact * factors) + _TINY)

    def _mean_square(self, rows: Array) -> float:
        """The mean square, with less weight on tokens whose results are outsize: a norm scales those down."""
        shares = self._weights.shares
        sizes = np.square(self._results) @ shares + _TINY
        return float((np.square(rows) @ shares * np.minimum(1, np.median(sizes) / sizes)).mean())

    def _params(self, form: Form, smoothing: Smoothing) -> QuantParams:
        """The input's scale and zero point. Of the dynamic forms, those per token use the zero point."""
        if form.is_per_token:
            rows = smoothing.rows(self._rows)
            params = QuantParams.spanning(np.median(rows.min(1)), np.median(rows.max(1)))
            return QuantParams(1, min(max(params.zero, 8), 247))
        extremes = smoothing.rows(
            np.concatenate([self._loudest, self._rows]) if form.rotates else self._seen.peaks
        )
        room = self._headroom * smoothing.overshoot if form is Form.STATIC else 1
        return QuantParams.spanning(room * extremes.min(), room * extremes.max())

    def _quantize(
        self, weights: Array, form: Form, rows: Array | None = None
    ) -> ChannelWeights | BlockWeights:
        """Smoothed weights, rounded. With `rows` of the input, the rounding errors are compensated."""
        if form.is_blockwise:
            return BlockWeights.of(weights, form, rows)
        guide = None if rows is None else rows[None]
        rounded = round_weights(weights[None], guide, per_channel=self._per_channel)
        return ChannelWeights(rounded.integers[0], rounded.scale.ravel())

    def _round(self, key: Hashable, form: Form) -> _Numbers:
        """A layer's weights, and the bias that makes up for the centring and for their mean error."""
        exact, smoothing = self._distinct[key].matrix, self._fitted(form).smoothing
        rows = smoothing.rows(self._seen.rows)
        # Compensation makes single weights less accurate, which a tied table would feel.
        is_compensated = self._has_rows and (self._tie is None or form in INT4_BLOCKS)
        blockwise, channelwise, corrections = [], [], []
        for outputs in slices(exact) if self._per_channel else [slice(None)]:
            weights = smoothing.weights(exact[outputs])
            part = self._quantize(weights, form, rows if is_compensated else None)
            if isinstance(part, BlockWeights):
                blockwise.append(part)
            else:
                channelwise.append(part)
                corrections.append(exact[outputs] @ smoothing.centre + (weights - part.values) @ rows.mean(0))
        if blockwise:
            return BlockWeights.joined(blockwise), np.zeros(len(exact))
        return ChannelWeights.joined(channelwise), np.concatenate(corrections)

    def build(self, g: Builder, copy: ModelCopy, group: int, form: Form) -> dict[Value, Value]:
        if self._tie is None or group < len(self._siblings):
            return self._build(g, copy, group, form, lambda layer: self._rounded(layer.key, form))
        lookup = copy.node(self.groups[group][0])
        rows = self._rounded(self._tie.layer.key, form)[0].look_up(g, copy, given_inputs(lookup)[1])
        return {lookup.outputs[0]: self._fitted(form).smoothing.build_restored(g, rows, self._tie.factors)}

    def build_for_timing(self, g: Builder, copy: ModelCopy, form: Form) -> dict[Value, Value]:
        """Replacements that repeat one row of weights, since rounding the real ones is slow."""

        def stand_in(layer: Linear) -> _Numbers:
            row, count = self._quantize(layer.matrix[:1], form), len(layer.bias)
            if isinstance(row, BlockWeights):
                return BlockWeights.joined([row] * count), np.zeros(count)
            return ChannelWeights.joined([row] * count), np.ones(count)

        return self._build(g, copy, 0, form, stand_in, alone=True)

    def _build(
        self,
        g: Builder,
        copy: ModelCopy,
        group: int,
        form: Form,
        numbers: Callable[[Linear], _Numbers],
        *,
        alone: bool = False,
    ) -> dict[Value, Value]:
        """The replacements for a group. A Conv takes its elementwise neighbours in, unless it is `alone`."""
        layers, smoothing = self._siblings[group].layers, self._fitted(form).smoothing
        nodes = [copy.node(layer.node) for layer in layers]
        x, spatial = first_input(nodes[0]), len(self._seen.timed_shape) - 2
        if layers[0].is_conv:
            x, smoothing = entering(g, nodes[0], spatial, smoothing, alone=alone)
        x = smoothing.build(g, x, is_private=not is_pinned(x) and set(readers(x)) == set(nodes))
        operands = () if form.is_blockwise else quantized(g, x, form, self._params(form, smoothing))
        replacements: dict[Value, Value] = {}
        for layer, node in zip(layers, nodes, strict=True):
            weights, correction = numbers(layer)
            result, bias = _with_bias(node, layer.bias + correction)
            if isinstance(weights, BlockWeights):
                y = weights.multiply(g, copy, x, bias)
            else:
                y = product(g, operands, form, self._stored(g, copy, layer, weights), weights.scale, bias)
            if layer.is_conv and not alone:
                replacements |= leaving(g, node, y, spatial)
            else:
                replacements[result] = channels_first(g, y, spatial) if layer.is_conv else y
        return replacements

    def _stored(self, g: Builder, copy: ModelCopy, layer: Linear, weights: ChannelWeights) -> Value:
        """The integers as [input, output]. A tied table's are stored by row, and transposed at load."""
        if self._tie is not None and layer.key == self._tie.layer.key:
            return g.op("Transpose", copy.constant(weights.integers), perm=[1, 0])
        return copy.constant(weights.transposed)


def _with_bias(node: Node, bias: Array) -> tuple[Value, Array]:
    """The layer's result and its bias, with the Add that follows a MatMul or a Gemm taken in."""
    result = node.outputs[0]
    reader = only_reader(result)
    after = as_affine(reader) if kind(reader) == "Add" and kind(node) != "Conv" else None
    if reader is not None and after is not None and (vectors := after.along(-1, len(bias))):
        result, bias = reader.outputs[0], bias + vectors[1]
    return result, bias.astype(np.float32)
