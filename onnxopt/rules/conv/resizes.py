"""Resize: the linear layers that can go before it, and faster ways to interpolate."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.blocked import channels, is_conv_result, unit_conv
from onnxopt.analysis.emptiness import never_empty
from onnxopt.analysis.nesting import if_else, is_fallback
from onnxopt.analysis.resize import sampling
from onnxopt.analysis.rounding import EXPOSE_LEAKS, reorders
from onnxopt.analysis.sample_shapes import sample_shape
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.nodes import input_at
from onnxopt.graph.values import is_constant, only_reader
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import as_convolution, total
from onnxopt.rules.conv.image_resize import BLOCKED_TRANSFORMS, ImageResize, as_image_resize

_FACTORS = {"by 2": 2, "by 4": 4}
# The multiply-adds that take as long as the plain kernel does for one result, by mode.
_PLAIN_COST = {"nearest": 140, "linear": 140, "cubic": 6000}


@rule(op("Conv", op({"Resize", "Concat"}), name="node"), stage=Stage.CHOICE)
@reorders()
def pointwise_conv_before_resize(g: Builder, node: Node) -> Outcome:
    """Conv(Concat(Resize(x), y), [a, b]) = Resize(Conv(x, a)) + Conv(y, b), for a 1x1 Conv.

    A Resize of any mode treats all channels alike, so the Conv can run on the smaller image.
    """
    conv = as_convolution(node)
    if conv is None or conv.axes != 2 or not conv.is_pointwise:
        return None
    shares = conv.shares()
    found = {part: as_image_resize(part.producer()) for part, _ in shares if only_reader(part)}
    resizes = {part: resize for part, resize in found.items() if resize is not None}
    if not resizes:
        return None
    terms: list[Value] = []
    for part, weights in sorted(shares, key=lambda share: share[0] not in resizes):
        resize = resizes.get(part)
        term = g.op("Conv", resize.x if resize else part, weights, None if terms else conv.bias())
        terms.append(resize.apply(g, term) if resize else term)
    return g.replace(total(g, terms))


@rule(op("Resize", "x", name="node"), stage=Stage.FUSE)
@reorders()
def bilinear_resize_in_blocks(g: Builder, node: Node, x: Value) -> Outcome:
    """Resize(x) = Resize(Conv(x, 1)) with constant scales, for a bilinear Resize by whole factors.

    The runtime's blocked kernel is three times as fast as the plain one, but takes only the result of a Conv.
    """
    resize = as_image_resize(node)
    if resize is None or not resize.is_bilinear or not resize.can_be_blocked(g):
        return None
    if is_conv_result(x) and resize.scales is not None and sampling(node)[0] in BLOCKED_TRANSFORMS:
        return None
    factors = resize.whole_factors() or ()
    if is_conv_result(x):
        return g.replace(resize.blocked(g, x, factors))
    if never_empty(x, (2, 3)):
        return g.replace(resize.blocked(g, unit_conv(g, x, channels(x) or 0), factors))
    return None if is_fallback(node) else g.replace(_blocked_if(g, _has_pixels(g, x), resize, factors))


@rule(op("Resize", "x", name="node"), stage=Stage.CHOICE, variants=list(_FACTORS))
@reorders()
def bilinear_resize_if_whole(g: Builder, node: Node, x: Value, variant: str) -> Outcome:
    """A bilinear Resize to computed sizes takes the blocked kernel whenever they are k times those of x.

    Decoders resize to the size of a skip connection, which is a whole multiple for most images but not all.
    """
    resize, factor, count = as_image_resize(node), _FACTORS[variant], channels(x) or 0
    if resize is None or not resize.is_bilinear or count % g.target.channel_block:
        return None
    sizes = input_at(node, 3)
    if sizes is None or is_constant(sizes) or resize.whole_factors() or is_fallback(node):
        return None
    before, after = sample_shape(g, x), sample_shape(g, node.outputs[0])
    if before and after and after[2:] != (factor * before[2], factor * before[3]):
        return None
    # Smaller images are resized faster by matrix products.
    if before and before[2] < _PLAIN_COST["linear"] / 3:
        return None
    excess = g.op("Sub", sizes, g.op("Mul", g.op("Shape", x), [1, 1, factor, factor]))
    is_whole = g.op("Equal", g.op("ReduceSum", g.op("Abs", excess), keepdims=0), 0)
    return g.replace(_blocked_if(g, g.op("And", is_whole, _has_pixels(g, x)), resize, (factor, factor)))


def _has_pixels(g: Builder, x: Value) -> Value:
    """Whether x is not empty. A Resize takes an empty image, but the Conv before the blocked one does not."""
    return g.op("Greater", g.op("Size", x), 0)


def _blocked_if(g: Builder, condition: Value, resize: ImageResize, factors: Sequence[int]) -> Value:
    """An If that takes the blocked kernel where the condition holds, and else the Resize as it is."""
    node, count = resize.node, channels(resize.x) or 0

    def in_blocks() -> list[Value]:
        # The runtime blocks a Conv only if its weights are made in the same graph.
        ones = g.op("ConstantOfShape", [count, 1, 1, 1], value=np.ones(1, np.float32))
        return [resize.blocked(g, g.op("Conv", resize.x, ones, group=count), factors)]

    return if_else(g, condition, in_blocks, lambda: [g.op("Resize", *node.inputs, like=node)])[0]


@rule(op("Resize", "x", name="node"), stage=Stage.CHOICE, spreads=True)
@reorders(EXPOSE_LEAKS)
def resize_as_matmuls(g: Builder, node: Node, x: Value) -> Outcome:
    """Resize(x) = A·x·B, where A and B are the same Resize of identity matrices, along one axis each.

    It stands in for the runtime's plain kernels, which work on one number at a time. A NaN or an infinity in
    x spreads over its channel.
    """
    resize = as_image_resize(node)
    if resize is None or resize.can_be_blocked(g) or not resize.is_separable:
        return None
    # For a single plane, making the matrices is as much work as the Resize itself.
    if known_dims(x)[:2] == (1, 1):
        return None
    before, after = sample_shape(g, x), sample_shape(g, node.outputs[0])
    if before and after and before[2] * (after[2] + before[3]) > _PLAIN_COST[resize.mode] * after[2]:
        return None
    rows, columns = (g.op("Squeeze", resize.matrix(g, axis), axes=[0, 1]) for axis in (2, 3))
    return g.replace(g.op("MatMul", rows, g.op("MatMul", x, columns)))
