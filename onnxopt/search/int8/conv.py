"""Convs in int8, with static scales that calibration fixes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.layer import Layer
from onnxopt.graph.nodes import first_input, kind
from onnxopt.graph.partition import Partition
from onnxopt.graph.values import Array
from onnxopt.rewrite import Builder
from onnxopt.search.int8.calibration import ActivationStats, Calibration
from onnxopt.search.int8.channels_last import sinks, sources
from onnxopt.search.int8.dense import Dense
from onnxopt.search.int8.params import Encoding, QuantParams, stored_as
from onnxopt.search.int8.regions import RegionOp, as_line
from onnxopt.search.int8.rounding import Rounded, round_weights
from onnxopt.search.int8.unit import Form, Inlet, ModelCopy, Unit, mean_square, some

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


class StaticConv:
    """A Conv that reads and writes integers, in the encodings of one static scheme."""

    def __init__(
        self, layer: Layer, calibration: Calibration, encodings: Mapping[Value, Encoding], per_channel: bool
    ) -> None:
        result = RegionOp.at(layer.node).result
        self._layer, self._patches, self._per_channel = layer, calibration.patches[layer], per_channel
        self._input, self._output = encodings[layer.x], encodings[result]
        made = calibration.activations[result, 1]
        own = output_noise(made, self._output) / _open_share(made)
        self.noise = input_noise(layer, self._patches, self._input) + own

    @functools.cached_property
    def _numbers(self) -> tuple[Array, Array, Array]:
        """The weights in their stored shape, their scales, and the bias with their mean error taken out."""
        layer = self._layer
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

    def build(self, g: Builder, node: Node) -> dict[Value, Value]:
        """The replacement for the Conv's counterpart in some copy of the model."""
        weights, scale, bias = self._numbers
        before, after, x = self._input.params, self._output.params, self._input.encode(g, first_input(node))
        if g.has("QLinearConv"):
            stored = (weights, scale, np.zeros(len(scale), np.int8))
            y = g.op("QLinearConv", x, *before.operands, *stored, *after.operands, bias, like=node)
        else:
            w, b = stored_as(g, weights, scale, 0), stored_as(g, bias, scale * np.float32(before.scale), 0)
            y = after.quantize(g, g.op("Conv", before.dequantize(g, x), w, b, like=node))
        return {RegionOp.at(node).result: self._output.decode(g, y)}


class Conv(Unit):
    """One Conv. It has the static forms, and a wide 1x1 Conv also has those of a `dense` layer."""

    def __init__(
        self, layer: Layer, calibration: Calibration, static: Mapping[Form, StaticConv], dense: Dense | None
    ) -> None:
        super().__init__([[layer.node]])
        self._static, self._dense = static, dense
        self.forms = [*static, *(dense.forms if dense else ())]
        seen, made = (calibration.activations[value, 1] for value in RegionOp.at(layer.node).values)
        self.power = mean_square(made.rows) / _open_share(made)
        self.inlets = [Inlet(layer.node, made.shapes, layer.out_axis)]
        self.shapes = {
            layer.x: seen.timed_shape,
            layer.weight: layer.stored_shape,
            layer.node.outputs[0]: made.timed_shape,
        }
        self.input_size, self.result_size = math.prod(seen.timed_shape), math.prod(made.timed_shape)
        self.weights_before = self.weights_after = math.prod(layer.stored_shape)
        self.sources, self.sinks = (
            (sources(layer.node), sinks(layer.node)) if dense else (frozenset(), frozenset())
        )

    def noise(self, form: Form) -> float:
        return self._static[form].noise if form.is_static or self._dense is None else self._dense.noise(form)

    def build(self, g: Builder, copy: ModelCopy, group: int, form: Form) -> dict[Value, Value]:
        if form.is_static or self._dense is None:
            return self._static[form].build(g, copy.node(self.nodes[0]))
        return self._dense.build(g, copy, group, form)

    def build_for_timing(self, g: Builder, copy: ModelCopy, form: Form) -> dict[Value, Value]:
        if form.is_static or self._dense is None:
            return self.build(g, copy, 0, form)
        return self._dense.build_for_timing(g, copy, form)


def dense_regions(convs: Sequence[Conv]) -> Iterator[tuple[list[Conv], int]]:
    """These Convs, run as dense layers, in groups that stay channels-last; and the elements at the edges."""
    nodes, sets = {conv.nodes[0] for conv in convs}, Partition[Node | None]()
    for conv in convs:
        for source in conv.sources & nodes:
            sets.join(source, conv.nodes[0])
    groups: dict[Node | None, list[Conv]] = {}
    for conv in convs:
        groups.setdefault(sets.leader(conv.nodes[0]), []).append(conv)
    for group in groups.values():
        entering = sum(conv.input_size for conv in group if not conv.sources <= nodes)
        yield group, entering + sum(conv.result_size for conv in group if not conv.sinks <= nodes)


def _open_share(made: ActivationStats) -> float:
    """The share of a Conv's results that its Relu lets through. Noise goes in before that."""
    return max(np.count_nonzero(rows := made.rows) / rows.size, 0.05)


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
    op, params = RegionOp.at(node), inputs[0].params
    integers = [each.encode(g, x) for each, x in zip(inputs, op.inputs, strict=True)]
    rounded = [each.params.dequantize(g, q) for each, q in zip(inputs, integers, strict=True)]
    if (line := as_line(node)) is not None:
        results = [_line(g, integers[0], params, line.slope, line.shift)]
    elif kind(node) == "HardSwish":
        unit = QuantParams.spanning(0, 1)
        gate = unit.quantize(g, _line(g, integers[0], params, 1 / 6, 0.5))
        results = [g.op("Mul", rounded[0], unit.dequantize(g, gate))]
    else:
        results = list(g.node(kind(node), *rounded, *node.inputs[len(rounded) :], like=node).outputs)
    return {
        RegionOp.at(node, index).result: output.decode(g, output.params.quantize(g, result))
        for index, result in enumerate(results)
    }


def _line(g: Builder, integers: Value, params: QuantParams, slope: float, shift: float) -> Value:
    """slope · x + shift, as an Add of integers. Quantized into [0, 1], it is a HardSigmoid."""
    scaled = QuantParams(slope * params.scale, params.zero).dequantize(g, integers)
    step = g.constant(np.array(1 + np.sign(shift), np.uint8))
    return g.op("Add", scaled, QuantParams(abs(shift) or 1, 1).dequantize(g, step))
