"""Convs in int8, with static scales that calibration fixes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.layer import Layer
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import Array
from onnxopt.rewrite import Builder
from onnxopt.search.int8.calibration import ActivationStats, Calibration
from onnxopt.search.int8.params import Encoding, stored_as
from onnxopt.search.int8.regions import RegionOp
from onnxopt.search.int8.rounding import Rounded, round_weights
from onnxopt.search.int8.unit import Form, Unit, some

# The accumulator has 32 bits, and the products need their share.
_LARGEST_BIAS = 2.0**30


def output_noise(seen: ActivationStats, encoding: Encoding) -> float:
    """The mean square of the error that quantizing a value causes."""
    rows = some(seen.rows)
    return float(np.square(encoding.params.snap(rows / encoding.divisors) * encoding.divisors - rows).mean())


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
    """Whether the kernel is known to add the products of channels 2i and 2i + 1 first."""
    return layer.stored_shape[1] % 2 == 0


def input_noise(layer: Layer, patches: Array, encoding: Encoding) -> float:
    """The mean square of the error that rounding the input and the weights causes."""
    weights, rows = _as_matrices(layer, some(patches), encoding.divisors)
    weights = some(weights, 1)
    rounded = round_weights(weights, paired=_has_pairs(layer)).values
    error = encoding.params.snap(rows) @ rounded.swapaxes(1, 2) - rows @ weights.swapaxes(1, 2)
    return float(error.var(1).mean())


class Conv(Unit):
    """One Conv, which reads and writes integers."""

    forms = (Form.STATIC,)

    def __init__(
        self, layer: Layer, calibration: Calibration, encodings: Mapping[Value, Encoding], per_channel: bool
    ) -> None:
        super().__init__([layer], calibration.activations[layer.x, 1])
        op = RegionOp.at(layer.node)
        self._patches, self._per_channel = calibration.patches[layer], per_channel
        self._input, self._output = encodings[layer.x], encodings[op.result]
        self._made = calibration.activations[op.result, 1]
        results = self._made.rows
        # Noise goes in before the Relu, which lets only a share of it through.
        open_share = max(np.count_nonzero(results) / results.size, 0.05)
        own = output_noise(self._made, self._output) / open_share
        self._noise = input_noise(layer, self._patches, self._input) + own
        self.power = float(np.square(results).mean()) / open_share

    def noise(self, form: Form) -> float:
        return self._noise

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
        least = np.abs(bias).reshape(layer.groups, -1, 1) / self._input.params.scale / _LARGEST_BIAS
        rounded = round_weights(
            weights, rows, paired=_has_pairs(layer), per_channel=self._per_channel, least=least
        )
        bias = bias + ((weights - rounded.values) @ rows.mean(1)[..., None]).ravel()
        scale = rounded.scale.ravel()
        return (
            _stored(layer, rounded),
            scale,
            np.rint(bias / scale / self._input.params.scale).astype(np.int32),
        )

    def build(self, g: Builder, layers: Sequence[Layer], form: Form) -> dict[Value, Value]:
        (layer,), (weights, scale, bias) = layers, self._numbers
        before, after, x = self._input.params, self._output.params, self._input.encode(g, layers[0].x)
        if g.has("QLinearConv"):
            stored = (weights, scale, np.zeros(len(scale), np.int8))
            y = g.op("QLinearConv", x, *before.operands, *stored, *after.operands, bias, like=layer.node)
        else:
            w, b = stored_as(g, weights, scale, 0), stored_as(g, bias, scale * np.float32(before.scale), 0)
            y = after.quantize(g, g.op("Conv", before.dequantize(g, x), w, b, like=layer.node))
        return {RegionOp.at(layer.node).result: self._output.decode(g, y)}


def _stored(layer: Layer, rounded: Rounded) -> Array:
    outputs, channels, *_ = layer.stored_shape
    pair = 2 - channels % 2
    return (
        rounded.integers.reshape(outputs, channels // pair, -1, pair)
        .swapaxes(2, 3)
        .reshape(layer.stored_shape)
    )


def quantize_passthrough(
    g: Builder, node: Node, inputs: Sequence[Encoding], output: Encoding
) -> dict[Value, Value]:
    """The replacement that puts the op between a DequantizeLinear and a QuantizeLinear.

    A runtime fuses the three, and computes on the integers.
    """
    op = RegionOp.at(node)
    rounded = [
        each.params.dequantize(g, each.encode(g, x)) for each, x in zip(inputs, op.inputs, strict=True)
    ]
    result = g.op(kind(node), *rounded, *node.inputs[len(rounded) :], like=node)
    return {op.result: output.decode(g, output.params.quantize(g, result))}
