"""Grouped convolutions whose groups are too narrow for the blocked layout."""

from __future__ import annotations

import math

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.graph.values import FLOAT, Array, constant
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import stored_bias

# With more outputs for each input, one Conv of all of them reuses its input well enough.
_LARGEST_MULTIPLIER = 4
# Merging multiplies the work. From this width on, the plain kernel is quick enough to win.
_WIDEST_GROUP = 12


@rule(op("Conv", "x", name="node"), stage=Stage.CHOICE)
def merge_narrow_groups(g: Builder, node: Node, x: Value) -> Outcome:
    """Narrow groups of a Conv become groups of whole blocks, with block-diagonal weights.

    That is more arithmetic, but at six times the speed. The runtime spells the zeros out at load. A NaN or
    an infinity in x reaches the other channels of its merged group.
    """
    if (layer := _grouped(node)) is None:
        return None
    inputs, outputs = layer.in_channels // layer.groups, layer.out_channels // layer.groups
    block = g.target.channel_block
    count = min(block // math.gcd(inputs, outputs, block), layer.groups)
    if count == 1 or not 1 < inputs <= _WIDEST_GROUP:
        return None
    added, kernel = -layer.groups % count, layer.stored_shape[2:]
    weights = g.op("Reshape", layer.weight, [-1, outputs, inputs * math.prod(kernel)])
    bias = stored_bias(layer)
    if added:
        x = g.op("Pad", x, pads=[0] * (len(kernel) + 3) + [added * inputs] + [0] * len(kernel))
        weights = g.op("Pad", weights, pads=[0, 0, 0, added, 0, 0])
        bias = None if bias is None else np.pad(bias, (0, added * outputs))
    by_group = g.op("Reshape", weights, [-1, count, outputs, 1, inputs * math.prod(kernel)])
    diagonal = g.op("Mul", by_group, np.eye(count, dtype=np.float32).reshape(count, 1, count, 1))
    merged = g.op("Reshape", diagonal, [-1, count * inputs, *kernel])
    result = g.op("Conv", x, merged, bias, like=node, group=(layer.groups + added) // count)
    if added:
        result = g.op("Slice", result, starts=[0], ends=[layer.out_channels], axes=[1])
    return g.replace(result, note=f"{count} groups became one")


@rule(op("Conv", "x", name="node"), stage=Stage.CHOICE)
def depthwise_multiplier_as_convs(g: Builder, node: Node, x: Value) -> Outcome:
    """A depthwise Conv with m outputs for each input = m plain depthwise Convs, interleaved."""
    layer = _grouped(node)
    if layer is None or layer.in_channels != layer.groups or len(layer.stored_shape) != 4:
        return None
    count, weights, bias = layer.out_channels // layer.groups, constant(layer.weight), stored_bias(layer)
    if weights is None or not 1 < count <= _LARGEST_MULTIPLIER:
        return None

    def share(array: Array | None, first: int) -> Array | None:
        return None if array is None else array[first::count]

    parts = [g.op("Conv", x, share(weights, at), share(bias, at), like=node) for at in range(count)]
    order = np.arange(layer.out_channels).reshape(count, -1).T.ravel()
    return g.replace(g.op("Gather", g.op("Concat", *parts, axis=1), order, axis=1))


def _grouped(node: Node) -> Layer | None:
    layer = as_layer(node)
    return layer if layer is not None and layer.groups > 1 and layer.weight.dtype == FLOAT else None
