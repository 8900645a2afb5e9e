"""Ops that leave the blocked layout only because of how they are spelled."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import AFFINE, ARITHMETIC, as_affine, chain_to, narrowed
from onnxopt.analysis.blocked import channels, comes_from_conv, is_gate, unit_conv
from onnxopt.analysis.fusable import as_activation
from onnxopt.analysis.resize import repeat_factors, repeated, sampling
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import DYNAMIC, kind, operand
from onnxopt.graph.values import broadcasts_into, dims, only_reader, readers, scalar
from onnxopt.rewrite import Builder, Outcome, Stage, const, op, rule


@rule(op(AFFINE, name="last"), stage=Stage.RUNTIME)
@reorders()
def scale_and_shift_by_channel(g: Builder, last: Node) -> Outcome:
    """s·x + c = BatchNormalization(x), for constants that no Conv could take in.

    The runtime runs that as a 1x1 depthwise Conv in its blocked layout, at any number of channels.
    """
    chain = chain_to(last.outputs[0])
    count = channels(chain.x)
    if count is None or all(kind(node) not in ARITHMETIC for node in chain.nodes):
        return None
    vectors = chain.along(-3, count)
    if vectors is None or as_affine(only_reader(last.outputs[0])) or not comes_from_conv(chain.x):
        return None
    scale, shift = (narrowed(vector, chain.x) for vector in vectors)
    if scale is None or shift is None:
        return None
    g.consume(*chain.nodes)
    mean, variance = np.zeros(count, np.float32), np.ones(count, np.float32)
    return g.replace(g.op("BatchNormalization", chain.x, scale, shift, mean, variance, epsilon=0.0))


@rule(op({"ReduceMean", "ReduceMax"}, "x", name="node"), stage=Stage.RUNTIME)
@reorders()
def spatial_reduction_as_pool(g: Builder, node: Node, x: Value) -> Outcome:
    """ReduceMean(x, axes=[H, W]) = GlobalAveragePool(x), and ReduceMax likewise."""
    axes = operand(node, "axes", [])
    if axes is DYNAMIC or sorted(axis % 4 for axis in axes) != [2, 3] or not comes_from_conv(x):
        return None
    pooled = g.op("GlobalAveragePool" if kind(node) == "ReduceMean" else "GlobalMaxPool", x)
    return g.replace(pooled if operand(node, "keepdims") else g.op("Flatten", pooled))


@rule(op("Concat", "x", name="node"), stage=Stage.RUNTIME)
def concat_on_axis_one(g: Builder, node: Node, x: Value) -> Outcome:
    """Concat(axis=-3) = Concat(axis=1), the only spelling that the runtime recognizes."""
    if operand(node, "axis") != -3 or not comes_from_conv(x):
        return None
    return g.replace(g.op("Concat", *node.inputs, like=node, axis=1))


@rule(op("Resize", "x", name="node"), stage=Stage.RUNTIME)
def nearest_resize_by_repeating(g: Builder, node: Node, x: Value) -> Outcome:
    """A nearest Resize by whole factors repeats each pixel, and is written with asymmetric and floor."""
    factors = repeat_factors(node, x)
    if factors is None or g.opset < 11 or not comes_from_conv(x):
        return None
    if sampling(node) == ("asymmetric", "floor") and operand(node, "scales") == factors.tolist():
        return None
    return g.replace(repeated(g, x, factors))


@rule(op("PRelu", "x", const("slope")), stage=Stage.RUNTIME)
def prelu_with_one_slope(g: Builder, x: Value, slope: Value) -> Outcome:
    """PRelu(x, a) = LeakyRelu(x, alpha=a), which a Conv can take in."""
    alpha = scalar(slope)
    if alpha is None or not broadcasts_into(dims(slope) or (), dims(x)) or not comes_from_conv(x):
        return None
    return g.replace(g.op("LeakyRelu", x, alpha=alpha))


@rule(op("Add", "x", op("Mul", "x", "gate")), stage=Stage.RUNTIME)
@reorders()
def residual_gate(g: Builder, x: Value, gate: Value) -> Outcome:
    """x + x·g = x·(1 + g), where g has one number for each channel."""
    return g.replace(g.op("Mul", x, g.op("Add", gate, 1))) if is_gate(gate, x) else None


@rule(op({"LeakyRelu", "Clip"}, "x", name="node"), stage=Stage.RUNTIME)
def activation_after_unit_conv(g: Builder, node: Node, x: Value) -> Outcome:
    """f(x) = f(Conv(x, 1)), depthwise, for a LeakyRelu or Clip between Convs that has none just before it.

    The runtime keeps these two in the blocked layout only as a part of a Conv.
    """
    count, result = channels(x), node.outputs[0]
    if (
        count is None
        or count % g.target.channel_block
        or not comes_from_conv(x)
        or as_activation(node) is None
    ):
        return None
    is_fusable = kind(x.producer()) in ("Conv", "BatchNormalization", "MaxPool") and only_reader(x) is node
    if is_fusable or not readers(result) or any(kind(reader) != "Conv" for reader in readers(result)):
        return None
    return g.replace(g.op(kind(node), unit_conv(g, x, count), *node.inputs[1:], like=node))
