"""MatMul and Gemm in int8."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from onnxopt.graph.nodes import input_at, kind, operand
from onnxopt.graph.values import Array, constant, is_pinned, only_reader, readers
from onnxopt.precision.int8.calibration import Activation
from onnxopt.precision.int8.grid import Grid, stored_as
from onnxopt.precision.int8.rounding import Rounded, round_blocks, round_weights
from onnxopt.precision.int8.unit import Form, Unit, balancing, some
from onnxopt.rewrite import Builder
from onnxopt.rules.affine import Affine, as_affine, chain_to
from onnxopt.rules.layer import Layer

_PRODUCT = "com.microsoft.MatMulIntegerToFloat"
_BLOCK = 128
_STRENGTHS = (0.3, 0.5, 0.75)
# The positions of the scale and the shift among the inputs.
_NORMS = {"LayerNormalization": (1, 2), "com.microsoft.SkipLayerNormalization": (2, 3)}
# Taking the channels' means out may cost a pass over the data, so it must cut the noise to this share.
_WORTH_A_PASS = 0.8
_TINY = 1e-12


@dataclass(frozen=True, eq=False)
class Smoothing:
    """(x - centre) / divisors, which the weights and the bias make up for."""

    centre: Array
    divisors: Array

    def __call__(self, x: Array) -> Array:
        return np.asarray((x - self.centre) / self.divisors)

    def build(self, g: Builder, layers: Sequence[Layer]) -> Value:
        """It costs nothing where the norm before has no other reader."""
        x, scale = layers[0].x, 1 / self.divisors
        own = Affine(x, scale, -self.centre * scale)
        is_private = not is_pinned(x) and set(readers(x)) == {layer.node for layer in layers}
        if is_private and (norm := x.producer()) and kind(norm) in _NORMS and x is norm.outputs[0]:
            gamma, beta = (input_at(norm, index) for index in _NORMS[kind(norm)])
            gain, shift = constant(gamma), np.zeros_like(scale) if beta is None else constant(beta)
            if (
                len(norm.outputs) == 1
                and gain is not None
                and shift is not None
                and gain.shape == scale.shape
            ):
                first, last = _NORMS[kind(norm)]
                inputs = (*norm.inputs[:first], gain * scale, self(shift), *norm.inputs[last + 1 :])
                return _folded(g.op(kind(norm), *inputs, like=norm))
        if is_private and (chain := chain_to(x)).scales and (merged := chain.then(own).build(g)):
            return _folded(merged)
        smoothed = own.build(g)
        assert smoothed is not None
        return smoothed


def _folded(value: Value) -> Value:
    """Mark the value as one that takes the place of x at no cost."""
    value.meta["folded"] = True
    return value


class Dense(Unit):
    def __init__(
        self,
        layers: Sequence[Layer],
        seen: Activation,
        forms: Sequence[Form],
        headroom: float,
        per_channel: bool,
    ) -> None:
        super().__init__(layers, seen)
        self._headroom, self._per_channel = headroom, per_channel
        self._rounded = functools.cache(self._round)
        rows, peaks = seen.rows, seen.peaks
        self._mean, self._rows = rows.mean(0), some(rows)
        self._weights = some(np.concatenate([_matrix(layer) for layer in layers]))
        self._results = self._rows @ self._weights.T
        self.power = self._mean_square(self._results)
        zeros, largest = np.zeros_like(self._mean), np.abs(self._weights).max(0)
        self._smoothings = dict.fromkeys(forms, Smoothing(zeros, zeros + 1))
        for form in (form for form in forms if form not in (Form.PER_TENSOR, Form.BLOCKS)):
            scaled, centred = (
                min(
                    (
                        Smoothing(centre, balancing(np.abs(peaks - centre).max(0), largest, s))
                        for s in _STRENGTHS
                    ),
                    key=functools.partial(self._estimate, form),
                )
                for centre in (zeros, self._mean)
            )
            is_worth_it = self._estimate(form, centred) < _WORTH_A_PASS * self._estimate(form, scaled)
            self._smoothings[form] = centred if is_worth_it else scaled
        self.noise = {form: self._estimate(form, self._smoothings[form]) for form in forms}

    def result_shape(self, layer: Layer, sample: int) -> tuple[int, ...]:
        return (*self.seen.shapes[sample][:-1], layer.out_channels)

    def _estimate(self, form: Form, smoothing: Smoothing) -> float:
        rows, weights = smoothing(self._rows), self._weights * smoothing.divisors
        if form is Form.BLOCKS:
            seen, rounded = (
                round_blocks(side, _BLOCK).values.reshape(len(side), -1)[:, : side.shape[1]]
                for side in (rows, weights)
            )
        else:
            rounded = round_weights(weights[None], per_channel=self._per_channel).values[0]
            grid = self._grid(form, smoothing)
            steps = _token_steps(rows, grid.zero) / grid.scale if form is Form.PER_TOKEN else 1
            seen = grid.snap(rows / steps) * steps
        corrected = seen @ rounded.T + smoothing(self._mean) @ (weights - rounded).T
        return self._mean_square(corrected - rows @ weights.T)

    def _mean_square(self, rows: Array) -> float:
        """A token with outsize results can bear an outsize error, as a norm will scale both down."""
        sizes = np.square(self._results).mean(1) + _TINY
        return float((np.square(rows).mean(1) * np.minimum(1, np.median(sizes) / sizes)).mean())

    def _grid(self, form: Form, smoothing: Smoothing) -> Grid:
        """Of the dynamic forms, only that per token keeps anything of it: the zero point."""
        if form is Form.PER_TOKEN:
            rows = smoothing(self._rows)
            grid = Grid.spanning(np.median(rows.min(1)), np.median(rows.max(1)))
            return Grid(1, min(max(grid.zero, 8), 247))
        peaks = smoothing(self.seen.peaks) * (self._headroom if form is Form.STATIC else 1)
        return Grid.spanning(peaks.min(), peaks.max())

    def _round(self, index: int, form: Form) -> tuple[Rounded, Array]:
        """A layer's weights, and the bias that makes up for the centring and for their mean error."""
        exact, smoothing = _matrix(self.layers[index]), self._smoothings[form]
        weights, rows = exact * smoothing.divisors, smoothing(self.seen.rows)
        rounded = round_weights(weights[None], rows[None], per_channel=self._per_channel)
        return rounded, exact @ smoothing.centre + (weights - rounded.values[0]) @ rows.mean(0)

    def build(self, g: Builder, layers: Sequence[Layer], form: Form) -> dict[Value, Value]:
        smoothing = self._smoothings[form]
        x = layers[0].x if form in (Form.PER_TENSOR, Form.BLOCKS) else smoothing.build(g, layers)
        operands = _quantized(g, x, form, self._grid(form, smoothing))
        replacements = {}
        for index, layer in enumerate(layers):
            result, bias = _with_bias(layer)
            if form is Form.BLOCKS:
                replacements[result] = _blockwise(g, x, layer, bias)
            else:
                rounded, correction = self._rounded(index, form)
                replacements[result] = _product(
                    g, operands, form, rounded, bias + correction.astype(np.float32)
                )
        return replacements


def _matrix(layer: Layer) -> Array:
    """[output, input]"""
    stored = constant(layer.weight)
    assert stored is not None
    return np.asarray(
        (stored if operand(layer.node, "transB") else stored.T) * operand(layer.node, "alpha", 1)
    )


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


def _quantized(g: Builder, x: Value, form: Form, grid: Grid) -> Sequence[Value | Array]:
    """The integers of x, their scale and their zero point."""
    if form is Form.STATIC:
        return grid.quantize(g, x), *grid.operands
    if form is not Form.PER_TOKEN:
        return g.node("DynamicQuantizeLinear", x, outputs=3).outputs
    up = g.op("Mul", g.op("ReduceMax", x, axes=[-1]), 1 / (255 - grid.zero))
    down = g.op("Mul", g.op("ReduceMin", x, axes=[-1]), -1 / grid.zero)
    steps = g.op("Max", up, down, _TINY)
    return grid.quantize(g, g.op("Div", x, steps)), steps, grid.operands[1]


def _product(
    g: Builder, operands: Sequence[Value | Array], form: Form, rounded: Rounded, bias: Array
) -> Value:
    (integers, step, zero), weights, scale = operands, rounded.integers[0].T, rounded.scale.ravel()
    if form is Form.STATIC:
        product = g.op("MatMul", g.op("DequantizeLinear", *operands), stored_as(g, weights, scale, axis=1))
        return g.op("Add", product, bias)
    if form is Form.PER_TOKEN:  # The kernel would scale its own bias by the tokens' steps too.
        return g.op("Add", g.op(_PRODUCT, integers, weights, step, scale, zero), bias)
    return g.op(_PRODUCT, integers, weights, step, scale, zero, None, bias)


def _blockwise(g: Builder, x: Value, layer: Layer, bias: Array) -> Value:
    rounded = round_blocks(_matrix(layer), _BLOCK)
    unsigned = rounded.integers.view(np.uint8) ^ np.uint8(128)
    sizes = {"K": layer.in_channels, "N": layer.out_channels, "bits": 8, "block_size": _BLOCK}
    inputs = (x, unsigned, rounded.scale[..., 0], None, None, bias)
    return g.node("com.microsoft.MatMulNBits", *inputs, accuracy_level=4, **sizes).outputs[0]  # type: ignore[arg-type]
