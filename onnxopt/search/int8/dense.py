"""MatMul and Gemm in int8."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.affine import as_affine
from onnxopt.analysis.layer import Layer
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import Array, only_reader, rank
from onnxopt.rewrite import Builder
from onnxopt.search.int8.calibration import ActivationStats
from onnxopt.search.int8.equalization import Equalization
from onnxopt.search.int8.params import QuantParams, stored_as
from onnxopt.search.int8.rounding import Rounded, round_blocks, round_weights
from onnxopt.search.int8.smoothing import Smoothing, can_rotate
from onnxopt.search.int8.unit import SOME, Form, Unit, some

_PRODUCT = "com.microsoft.MatMulIntegerToFloat"
_BLOCK = 128
_UNSMOOTHED = (Form.PER_TENSOR, Form.BLOCKS)
_STRENGTHS = (0.3, 0.5, 0.75)
# Fitted to fewer rows, as in one step of decoding, a smoothing would only flatter its own estimate.
_LEAST_ROWS = 16
# Taking the channels' means out may cost a pass over the data, so it must cut the noise to this share.
_WORTH_A_PASS = 0.8
_TINY = 1e-12


class Dense(Unit):
    """The MatMuls and Gemms that read one value, and so share its quantization."""

    def __init__(
        self,
        layers: Sequence[Layer],
        seen: ActivationStats,
        forms: Sequence[Form],
        headroom: float,
        per_channel: bool,
    ) -> None:
        super().__init__(layers, seen)
        self._headroom, self._per_channel = headroom, per_channel
        # Only the forms that turn out to be faster are worked out.
        self._rounded, self._fitted = functools.cache(self._round), functools.cache(self._fit)
        rows = seen.rows
        self._mean, self._rows = rows.mean(0), some(rows)
        self._loudest = rows[np.argsort(np.abs(rows).max(1))[-SOME // 4 :]]
        self._weights = some(np.concatenate([some(layer.matrix().T) for layer in layers]))
        self._results = self._rows @ self._weights.T
        self.power = self._mean_square(self._results)
        self.forms = [form for form in forms if can_rotate(layers[0]) or not form.rotates]

    def noise(self, form: Form) -> float:
        return self._fitted(form)[0]

    def result_shape(self, layer: Layer, sample: int) -> tuple[int, ...]:
        return (*self.seen.shapes[sample][:-1], layer.out_channels)

    def _fit(self, form: Form) -> tuple[float, Smoothing]:
        """The best smoothing, and the noise that it leaves."""

        def best(tried: Iterable[Smoothing]) -> tuple[float, Smoothing]:
            return min(((self._estimate(form, each), each) for each in tried), key=lambda pair: pair[0])

        zeros, largest = np.zeros_like(self._mean), np.abs(self._weights).max(0)
        if form in _UNSMOOTHED:
            return best([Smoothing(zeros, zeros + 1)])
        # Channels of one sign would all add up in the first channel of a rotated block.
        signs = (
            np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(zeros)) if form.rotates else 1
        )

        if self.seen.count < _LEAST_ROWS * len(zeros):
            return best([Smoothing(zeros, zeros + signs, form.rotates)])

        # With one scale for all tokens, a raised channel that turns loud coarsens them all.
        floor = Equalization.floor if form.is_per_token else 1.0

        def around(centre: Array) -> Iterator[Smoothing]:
            for strength in _STRENGTHS:
                equalization = Equalization(self.seen.peaks - centre, largest, strength, floor)
                room = equalization.overshoot if form is Form.STATIC else 1
                yield Smoothing(centre, signs * equalization.divisors, form.rotates, room)

        scaled, centred = best(around(zeros)), best(around(self._mean))
        return centred if centred[0] < _WORTH_A_PASS * scaled[0] else scaled

    def _estimate(self, form: Form, smoothing: Smoothing) -> float:
        """The noise of a form, simulated on some rows and output channels."""
        rows, weights = smoothing.rows(self._rows), smoothing.weights(self._weights)
        if form is Form.BLOCKS:
            seen, rounded = (
                round_blocks(side, _BLOCK).values.reshape(len(side), -1)[:, : side.shape[1]]
                for side in (rows, weights)
            )
            return self._mean_square(seen @ rounded.T - self._results)
        rounded = round_weights(weights[None], per_channel=self._per_channel).values[0]
        params = self._params(form, smoothing)
        steps = _token_steps(rows, params.zero) if form.is_per_token else 1
        bias = smoothing.rows(self._mean) @ (weights - rounded).T + self._weights @ smoothing.centre
        return self._mean_square((params.snap(rows / steps) * steps) @ rounded.T + bias - self._results)

    def _mean_square(self, rows: Array) -> float:
        """The mean square, with less weight on tokens whose results are outsize: a norm scales those down."""
        sizes = np.square(self._results).mean(1) + _TINY
        return float((np.square(rows).mean(1) * np.minimum(1, np.median(sizes) / sizes)).mean())

    def _params(self, form: Form, smoothing: Smoothing) -> QuantParams:
        """The input's scale and zero point. Of the dynamic forms, those per token use the zero point."""
        if form.is_per_token:
            rows = smoothing.rows(self._rows)
            params = QuantParams.spanning(np.median(rows.min(1)), np.median(rows.max(1)))
            return QuantParams(1, min(max(params.zero, 8), 247))
        extremes = smoothing.rows(
            np.concatenate([self._loudest, self._rows]) if form.rotates else self.seen.peaks
        )
        room = self._headroom * smoothing.overshoot if form is Form.STATIC else 1
        return QuantParams.spanning(room * extremes.min(), room * extremes.max())

    def _round(self, index: int, form: Form) -> tuple[Rounded, Array]:
        """A layer's weights, and the bias that makes up for the centring and for their mean error."""
        exact, smoothing = self.layers[index].matrix().T, self._fitted(form)[1]
        weights, rows = smoothing.weights(exact), smoothing.rows(self.seen.rows)
        rounded = round_weights(weights[None], rows[None], per_channel=self._per_channel)
        return rounded, exact @ smoothing.centre + (weights - rounded.values[0]) @ rows.mean(0)

    def build(self, g: Builder, layers: Sequence[Layer], form: Form) -> dict[Value, Value]:
        return self._build(g, layers, form, lambda index: self._rounded(index, form))

    def build_for_timing(self, g: Builder, form: Form) -> dict[Value, Value]:
        """Replacements whose weights are all ones, since rounding the real ones is slow."""
        return self._build(g, self.layers, form, lambda index: _all_ones(self.layers[index]))

    def _build(
        self, g: Builder, layers: Sequence[Layer], form: Form, numbers: Callable[[int], tuple[Rounded, Array]]
    ) -> dict[Value, Value]:
        smoothing = self._fitted(form)[1]
        x = layers[0].x if form in _UNSMOOTHED else smoothing.build(g, layers)
        operands = _quantized(g, x, form, self._params(form, smoothing))
        replacements = {}
        for index, layer in enumerate(layers):
            result, bias = _with_bias(layer)
            if form is Form.BLOCKS:
                replacements[result] = _blockwise(g, x, layer, bias)
            else:
                rounded, correction = numbers(index)
                replacements[result] = _product(
                    g, operands, form, rounded, bias + correction.astype(np.float32)
                )
        return replacements


def _all_ones(layer: Layer) -> tuple[Rounded, Array]:
    ones = np.ones((1, layer.out_channels, 1), np.float32)
    return Rounded(
        np.ones((1, layer.in_channels, layer.out_channels), np.int8).swapaxes(1, 2), ones
    ), ones.ravel()


def _with_bias(layer: Layer) -> tuple[Value, Array]:
    """The layer's result and its bias, with the Add that follows taken in."""
    result, bias = layer.node.outputs[0], np.broadcast_to(layer.bias().ravel(), layer.out_channels)
    reader = only_reader(result)
    after = as_affine(reader) if kind(reader) == "Add" else None
    if reader is not None and after is not None and (vectors := after.along(-1, layer.out_channels)):
        result, bias = reader.outputs[0], bias + vectors[1]
    return result, bias.astype(np.float32)


def _token_steps(rows: Array, zero: int) -> Array:
    up, down = rows.max(1, keepdims=True) / (255 - zero), rows.min(1, keepdims=True) / -zero
    return np.asarray(np.maximum(np.maximum(up, down), _TINY))


def _quantized(g: Builder, x: Value, form: Form, params: QuantParams) -> Sequence[Value | Array]:
    """The integers of x, their scale and their zero point."""
    if form is Form.STATIC:
        return params.quantize(g, x), *params.operands
    if not form.is_per_token:
        return g.node("DynamicQuantizeLinear", x, outputs=3).outputs
    # Older runtimes reduce an empty tensor wrongly along a negative axis.
    last = [(rank(x) or 0) - 1]
    up = g.op("Mul", g.op("ReduceMax", x, axes=last), 1 / (255 - params.zero))
    down = g.op("Mul", g.op("ReduceMin", x, axes=last), -1 / params.zero)
    steps = g.op("Max", up, down, _TINY)
    return params.quantize(g, g.op("Div", x, steps)), steps, params.operands[1]


def _product(
    g: Builder, operands: Sequence[Value | Array], form: Form, rounded: Rounded, bias: Array
) -> Value:
    (integers, step, zero), weights, scale = operands, rounded.integers[0].T, rounded.scale.ravel()
    if form is Form.STATIC:
        product = g.op("MatMul", g.op("DequantizeLinear", *operands), stored_as(g, weights, scale, axis=1))
        return g.op("Add", product, bias)
    if form.is_per_token:  # The kernel would scale its own bias by the tokens' steps too.
        return g.op("Add", g.op(_PRODUCT, integers, weights, step, scale, zero), bias)
    return g.op(_PRODUCT, integers, weights, step, scale, zero, None, bias)


def _blockwise(g: Builder, x: Value, layer: Layer, bias: Array) -> Value:
    rounded = round_blocks(layer.matrix().T, _BLOCK)
    unsigned = rounded.integers.view(np.uint8) ^ np.uint8(128)
    sizes = {"K": layer.in_channels, "N": layer.out_channels, "bits": 8, "block_size": _BLOCK}
    inputs = (x, unsigned, rounded.scale[..., 0], None, None, bias)
    return g.node("com.microsoft.MatMulNBits", *inputs, accuracy_level=4, **sizes).outputs[0]  # type: ignore[arg-type]
