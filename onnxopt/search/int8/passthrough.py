"""The ops between the Convs of a static region, on integers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.emptiness import reshape_to
from onnxopt.analysis.resize import repeat_factors
from onnxopt.analysis.sizes import size_of
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand
from onnxopt.graph.values import Array, constant, rank, static_dim
from onnxopt.graph.window import Window, window
from onnxopt.rewrite import Builder
from onnxopt.rules.conv.common import channels_first, channels_last
from onnxopt.search.int8.channels_last import along_channels
from onnxopt.search.int8.filters import Filters, least_scale
from onnxopt.search.int8.params import Encoding, QuantParams
from onnxopt.search.int8.regions import Line, RegionOp, as_line, hard_gate
from onnxopt.search.int8.unit import ModelCopy

# A larger average is nearly a global one, and its weights would add to the file.
_LARGEST_WINDOW = 49
_GATE = QuantParams.spanning(0, 1)


def quantize_passthrough(
    g: Builder, copy: ModelCopy, node: Node, inputs: Sequence[Encoding], output: Encoding
) -> dict[Value, Value]:
    """The replacement that computes the op from the integers of its inputs."""
    op = RegionOp.at(node)
    integers = [each.encode(g, x) for each, x in zip(inputs, op.inputs, strict=True)]
    params, is_native = inputs[0].params, g.target.allows_runtime_ops
    if is_native and (direct := _by_faster_kernel(g, copy, node, integers[0], (params, output.params))):
        return {op.result: output.decode(g, direct)}
    # A runtime fuses an op with the DequantizeLinear before it and the QuantizeLinear after it.
    rounded = [each.params.dequantize(g, q) for each, q in zip(inputs, integers, strict=True)]
    if (line := hard_gate(node)) is not None:
        gate = _GATE.quantize(g, _line(g, integers[0], params, line))
        results = [g.op("Mul", rounded[0], _GATE.dequantize(g, gate))]
    elif (line := as_line(node)) is not None:
        results = [_line(g, integers[0], params, line)]
    elif is_native and (slopes := _channel_slopes(node)) is not None:
        below = _below_zero(g, copy, integers[0], params, slopes - 1, rank(op.result) or 0)
        results = [g.op("Add", rounded[0], below)]
    else:
        results = [*_recomputed(g, op, rounded)]
    return {
        RegionOp.at(node, index).result: output.decode(g, output.params.quantize(g, result))
        for index, result in enumerate(results)
    }


def _by_faster_kernel(
    g: Builder, copy: ModelCopy, node: Node, integers: Value, params: tuple[QuantParams, QuantParams]
) -> Value | None:
    """The integers of the result, for an op whose own integer kernel in ONNX Runtime is slow or missing."""
    x, count = first_input(node), static_dim(node.outputs[0], 1)
    if kind(node) == "Resize" and (factors := repeat_factors(node, x)) is not None:
        return _repeated(g, integers, *factors[2:].astype(int))
    if kind(node) == "AveragePool" and count and (geometry := _averaging_window(node)) is not None:
        shares = np.full(count, 1 / math.prod(geometry.kernel), np.float32)
        ones = Filters(np.ones((count, 1, *geometry.kernel), np.int8), shares, count)
        settings = {"strides": geometry.strides, "pads": geometry.pads, "dilations": geometry.dilations}
        return ones.convolve(g, copy, integers, np.zeros(count), params, **settings)
    if as_line(node) is None and count and (affine := along_channels(node)) is not None:
        scale, shift = np.broadcast_to(affine.scale, count), np.broadcast_to(affine.shift, count)
        filters = Filters.scaling(scale, least_scale(shift, params[0]), rank(affine.x) or 0)
        return filters.convolve(g, copy, integers, shift, params)
    return None


def _averaging_window(pool: Node) -> Window | None:
    """The window of an AveragePool that divides every sum by the same count."""
    geometry = window(pool)
    if geometry is None or operand(pool, "ceil_mode") or math.prod(geometry.kernel) > _LARGEST_WINDOW:
        return None
    if any(geometry.pads) and not operand(pool, "count_include_pad"):
        return None
    # Unlike a pool, a Conv refuses an image that is smaller than its window.
    lengths = (static_dim(first_input(pool), axis) or 1 for axis in range(2, 2 + len(geometry.kernel)))
    return geometry if all(n + more > 0 for n, more in zip(lengths, geometry.growth, strict=True)) else None


def _recomputed(g: Builder, op: RegionOp, inputs: Sequence[Value]) -> Sequence[Value]:
    """The results of the op's own nodes on other inputs."""
    copies: dict[Value | None, Value] = dict(zip(op.inputs, inputs, strict=True))
    for node in op.nodes:
        made = g.node(kind(node), *(copies.get(value, value) for value in node.inputs), like=node).outputs
        copies.update(zip(node.outputs, made, strict=True))
    return made


def _line(g: Builder, integers: Value, params: QuantParams, line: Line) -> Value:
    """slope · x + shift, as an Add of integers. Quantized into [0, 1], it is a HardSigmoid."""
    scaled = QuantParams(line.slope * params.scale, params.zero).dequantize(g, integers)
    step = g.constant(np.array(1 + np.sign(line.shift), np.uint8))
    return g.op("Add", scaled, QuantParams(abs(line.shift) or 1, 1).dequantize(g, step))


def _channel_slopes(node: Node) -> Array | None:
    """The slope of each channel, if the node is a PRelu of an image or a sound that has no others."""
    if kind(node) != "PRelu":
        return None
    x, slopes = first_input(node), np.asarray(constant(given_inputs(node)[1]))
    axes, count = rank(x) or 0, static_dim(x, 1)
    shape = (1,) * (axes - slopes.ndim) + slopes.shape
    if axes < 3 or count is None or shape[1] != slopes.size:
        return None
    return np.broadcast_to(slopes.ravel(), count)


def _below_zero(
    g: Builder, copy: ModelCopy, integers: Value, params: QuantParams, factors: Array, axes: int
) -> Value:
    """factors · min(x, 0), for a factor in each channel. The runtime has no PRelu of integers."""

    def scaled(x: Value, before: QuantParams, factors: Array, after: QuantParams) -> Value:
        return Filters.scaling(factors, 0, axes).convolve(g, copy, x, np.zeros_like(factors), (before, after))

    lowest, _ = params.bounds
    result = QuantParams.spanning(lowest * factors.max(), lowest * factors.min())
    # A range that starts at 0 cuts off what the positive x give, unless a slope above 1 turns their sign.
    if factors.max() > 0:
        depth = QuantParams(params.scale, 0)
        integers, params, factors = scaled(integers, params, -np.ones_like(factors), depth), depth, -factors
    return result.dequantize(g, scaled(integers, params, factors, result))


def _repeated(g: Builder, integers: Value, rows: int, columns: int) -> Value:
    """An image with each pixel repeated. The runtime's Resize moves channels-last integers one by one."""
    image = channels_last(g, integers, 2)
    shape = g.op("Mul", size_of(g, image, range(4)), [1, rows, columns, 1])
    for axis, count in (3, columns), (2, rows):
        image = g.op("Concat", *[image] * count, axis=axis)
    return channels_first(g, reshape_to(g, image, shape), 2)
