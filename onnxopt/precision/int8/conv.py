"""Convs in int8, on grids that calibration fixes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx_ir import Node, Value

from onnxopt.graph.nodes import first_input, kind
from onnxopt.graph.values import Array, only_reader
from onnxopt.precision.int8.balance import Balance
from onnxopt.precision.int8.calibration import Activation, Calibration
from onnxopt.precision.int8.grid import Grid, search_grid, stored_as
from onnxopt.precision.int8.regions import PICKING, Step
from onnxopt.precision.int8.rounding import Rounded, round_weights
from onnxopt.precision.int8.unit import Form, Unit, some
from onnxopt.rewrite import Builder
from onnxopt.rules.layer import Layer, as_layer

_STRENGTHS = (0.5, 1.0)
# The share of the noise that equalizing must get down to: always, and where it costs a pass over the data.
_WORTH_THE_RISK, _WORTH_A_PASS = 0.6, 0.4
# The accumulator has 32 bits, and the products need their share.
_LARGEST_BIAS = 2.0**30


@dataclass(frozen=True, eq=False)
class Coding:
    """How a value is held in integers: its channels are equalized by `divisors`, and put on one grid."""

    grid: Grid
    divisors: Array = field(default_factory=lambda: np.ones(1, np.float32))

    def _spread(self, layer: Layer) -> Array:
        return self.divisors.reshape(-1, *[1] * (len(layer.stored_shape) - 2))

    def encode(self, g: Builder, layer: Layer) -> Value:
        x = layer.x
        if self.divisors.size > 1:
            node = x.producer()
            is_undone = node is not None and node.meta.get("coding") is self
            x = first_input(node) if node and is_undone else g.op("Mul", x, 1 / self._spread(layer))
        return self.grid.quantize(g, x)

    def decode(self, g: Builder, integers: Value, layer: Layer) -> Value:
        """The Mul loses its reader, and goes, when the next Conv takes the integers."""
        result = self.grid.dequantize(g, integers)
        if self.divisors.size == 1:
            return result
        node = g.node("Mul", result, self._spread(layer))
        node.meta["coding"] = self
        return node.outputs[0]


def find_codings(steps: Sequence[Step], calibration: Calibration, headroom: float) -> dict[Value, Coding]:
    makers = {step.result: step for step in steps}
    takers: dict[Value, list[Step]] = {}
    for step in steps:
        for value in step.inputs:
            takers.setdefault(value, []).append(step)

    def best(value: Value) -> Coding:
        seen, maker, reading = calibration.activations[value, 1], makers.get(value), takers.get(value, [])
        ceiling = np.inf if maker is None else maker.ceiling
        plain = Coding(search_grid(seen.rows, seen.peaks, seen.count, headroom, ceiling))
        if ceiling < np.inf or len(reading) > 1 or not all(s.is_conv for s in (maker, *reading) if s):
            return plain
        reader = as_layer(reading[0].node) if reading else None
        # Equalizing is free between two Convs, as each takes it into its weights. Elsewhere it costs a Mul.
        is_free = maker is not None and reader is not None and only_reader(value) is reader.node
        weights = np.ones(1) if reader is None else np.abs(reader.weights()).max((1, 3)).ravel()

        def noise(coding: Coding) -> float:
            if reader is None:
                return _output_noise(seen, coding)
            return _input_noise(reader, calibration.patches[reader], coding)

        equalized = min(
            (_equalized(seen, Balance(seen.peaks, weights, s), headroom) for s in _STRENGTHS), key=noise
        )
        return (
            equalized
            if noise(equalized) < (_WORTH_THE_RISK if is_free else _WORTH_A_PASS) * noise(plain)
            else plain
        )

    codings: dict[Value, Coding] = {}
    for step in steps:
        codings |= {value: best(value) for value in step.inputs if value not in codings}
        codings[step.result] = codings[step.inputs[0]] if kind(step.node) in PICKING else best(step.result)
    return codings


def _equalized(seen: Activation, balance: Balance, headroom: float) -> Coding:
    divisors = balance.divisors
    grid = search_grid(seen.rows / divisors, seen.peaks / divisors, seen.count, headroom * balance.overshoot)
    return Coding(grid, divisors)


def _output_noise(seen: Activation, coding: Coding) -> float:
    rows = some(seen.rows)
    return float(np.square(coding.grid.snap(rows / coding.divisors) * coding.divisors - rows).mean())


def _as_matrices(layer: Layer, patches: Array, divisors: Array) -> tuple[Array, Array]:
    """Equalized weights and patches, each as [group, n, input], with the kernel's pairs side by side."""
    weights = layer.weights().astype(np.float32)
    groups, _, channels, _ = weights.shape
    spread = np.broadcast_to(divisors, layer.in_channels).reshape(groups, 1, channels, 1)
    rows = patches.reshape(len(patches), groups, channels, -1).swapaxes(0, 1)
    pair = 2 - channels % 2
    first, second = (
        side.reshape(*side.shape[:2], channels // pair, pair, -1).swapaxes(3, 4).reshape(*side.shape[:2], -1)
        for side in (weights * spread, rows / spread)
    )
    return first, second


def _has_pairs(layer: Layer) -> bool:
    return layer.stored_shape[1] % 2 == 0


def _input_noise(layer: Layer, patches: Array, coding: Coding) -> float:
    """The mean square of the error that rounding the input and the weights causes."""
    weights, rows = _as_matrices(layer, some(patches), coding.divisors)
    weights = some(weights, 1)
    rounded = round_weights(weights, paired=_has_pairs(layer)).values
    error = coding.grid.snap(rows) @ rounded.swapaxes(1, 2) - rows @ weights.swapaxes(1, 2)
    return float(error.var(1).mean())


class Conv(Unit):
    def __init__(
        self, layer: Layer, calibration: Calibration, codings: Mapping[Value, Coding], per_channel: bool
    ) -> None:
        super().__init__([layer], calibration.activations[layer.x, 1])
        step = Step.at(layer.node)
        self._patches, self._per_channel = calibration.patches[layer], per_channel
        self._input, self._output = codings[layer.x], codings[step.result]
        self._made = calibration.activations[step.result, 1]
        results = self._made.rows
        # Noise goes in before the Relu, which lets only a share of it through.
        open_share = max(np.count_nonzero(results) / results.size, 0.05)
        own = _output_noise(self._made, self._output) / open_share
        self.noise = {Form.STATIC: _input_noise(layer, self._patches, self._input) + own}
        self.power = float(np.square(results).mean()) / open_share

    def result_shape(self, layer: Layer, sample: int) -> tuple[int, ...]:
        return self._made.shapes[sample]

    @functools.cached_property
    def _numbers(self) -> tuple[Array, Array, Array]:
        """The weights in their stored shape, their scales, and the bias with their mean error taken out."""
        layer = self.layers[0]
        weights, rows = _as_matrices(layer, self._patches, self._input.divisors)
        divisors = np.broadcast_to(self._output.divisors, layer.out_channels)
        weights, bias = weights / divisors.reshape(layer.groups, -1, 1), layer.bias() / divisors
        # A channel that is nearly all bias would otherwise get a scale at which the bias overflows.
        least = np.abs(bias).reshape(layer.groups, -1, 1) / self._input.grid.scale / _LARGEST_BIAS
        rounded = round_weights(
            weights, rows, paired=_has_pairs(layer), per_channel=self._per_channel, least=least
        )
        bias = bias + ((weights - rounded.values) @ rows.mean(1)[..., None]).ravel()
        scale = rounded.scale.ravel()
        return _stored(layer, rounded), scale, np.rint(bias / scale / self._input.grid.scale).astype(np.int32)

    def build(self, g: Builder, layers: Sequence[Layer], form: Form) -> dict[Value, Value]:
        (layer,), (weights, scale, bias) = layers, self._numbers
        before, after, x = self._input.grid, self._output.grid, self._input.encode(g, layers[0])
        if g.options.for_onnxruntime:
            stored = (weights, scale, np.zeros(len(scale), np.int8))
            y = g.op("QLinearConv", x, *before.operands, *stored, *after.operands, bias, like=layer.node)
        else:
            w, b = stored_as(g, weights, scale, 0), stored_as(g, bias, scale * np.float32(before.scale), 0)
            y = after.quantize(g, g.op("Conv", before.dequantize(g, x), w, b, like=layer.node))
        return {Step.at(layer.node).result: self._output.decode(g, y, layer)}


def _stored(layer: Layer, rounded: Rounded) -> Array:
    outputs, channels, *_ = layer.stored_shape
    pair = 2 - channels % 2
    return (
        rounded.integers.reshape(outputs, channels // pair, -1, pair)
        .swapaxes(2, 3)
        .reshape(layer.stored_shape)
    )


def ride(g: Builder, node: Node, inputs: Sequence[Grid], output: Grid) -> dict[Value, Value]:
    """The op between a DequantizeLinear and a QuantizeLinear, which a runtime runs on the integers."""
    step = Step.at(node)
    rounded = [grid.round_trip(g, value) for grid, value in zip(inputs, step.inputs, strict=True)]
    result = g.op(kind(node), *rounded, *node.inputs[len(rounded) :], like=node)
    return {step.result: output.round_trip(g, result)}
