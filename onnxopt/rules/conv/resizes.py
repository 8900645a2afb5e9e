"""Resize: the linear layers that can go before it, and faster ways to interpolate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.blocked import channels, is_conv_result, unit_conv
from onnxopt.analysis.emptiness import never_empty
from onnxopt.analysis.nesting import if_else
from onnxopt.analysis.resize import repeat_factors, sampling
from onnxopt.analysis.rounding import EXPOSE_LEAKS, reorders
from onnxopt.analysis.sample_shapes import sample_shape
from onnxopt.analysis.sizes import known_dims, size_of
from onnxopt.graph.nodes import DYNAMIC, first_input, input_at, kind, operand, opset_of, owner
from onnxopt.graph.shapes.symbols import quotient
from onnxopt.graph.values import graph_of, is_constant, only_reader
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import as_convolution, total

# The coordinate transformations that the runtime's blocked kernel knows.
_BLOCKED_TRANSFORMS = ("asymmetric", "align_corners", "half_pixel")
# With these, an axis that keeps its length stays as it is, and no pixel gets a fill value.
_TRANSFORMS = (*_BLOCKED_TRANSFORMS, "pytorch_half_pixel", "half_pixel_symmetric")
_FACTORS = {"by 2": 2, "by 4": 4}
# With fewer results for each pixel, entering the blocked layout costs more than its kernel saves.
_LEAST_GROWTH = 4
# The multiply-adds that take as long as the plain kernel does for one result, by mode.
_PLAIN_COST = {"nearest": 140, "linear": 140, "cubic": 6000}


@dataclass(frozen=True)
class _ImageResize:
    """A Resize of the height and the width of a float32 image, and of no other axis."""

    node: Node
    # One for each of the four axes. None stands for `sizes`.
    scales: list[float] | None

    @property
    def x(self) -> Value:
        return first_input(self.node)

    @property
    def mode(self) -> str:
        return str(operand(self.node, "mode"))

    def apply(self, g: Builder, image: Value, axes: tuple[int, ...] = (2, 3)) -> Value:
        """The same Resize of another image, along these axes only."""
        is_resized = np.isin(np.arange(4), axes)
        if self.scales is not None:
            scales = np.where(is_resized, self.scales, 1).astype(np.float32)
            return g.op("Resize", image, self.node.inputs[1], scales, like=self.node)
        sizes = g.op("Where", is_resized, self.node.inputs[3], size_of(g, image, range(4)))
        return g.op("Resize", image, *self.node.inputs[1:3], sizes, like=self.node)

    def whole_factors(self) -> list[int] | None:
        """The factors of the height and the width, if they are whole numbers at any size."""
        if self.scales is not None:
            return [int(s) for s in self.scales[2:]] if all(s % 1 == 0 for s in self.scales) else None
        pairs = zip(known_dims(self.node.outputs[0])[2:], known_dims(self.x)[2:], strict=True)
        factors = [factor for new, old in pairs if old != 0 and isinstance(factor := quotient(new, old), int)]
        return factors if len(factors) == 2 and min(factors) > 0 else None

    @property
    def is_bilinear(self) -> bool:
        return self.mode == "linear" and not operand(self.node, "antialias")

    def can_be_blocked(self, g: Builder) -> bool:
        """Whether the runtime's blocked kernel can do it at every size, once it is spelled as that wants."""
        if self.mode == "nearest":
            return repeat_factors(self.node, self.x) is not None
        has_blocks = is_conv_result(self.x) or (channels(self.x) or 0) % g.target.channel_block == 0
        return self.is_bilinear and has_blocks and math.prod(self.whole_factors() or ()) >= _LEAST_GROWTH

    def blocked(self, g: Builder, image: Value, factors: Sequence[int]) -> Value:
        """A bilinear Resize of the image by these factors, spelled as the blocked kernel wants it."""
        scales = np.array([1, 1, *factors], np.float32)
        roi = np.zeros(0, np.float32) if g.opset < 13 else None
        # With whole factors, all kinds of half_pixel agree.
        transform = "half_pixel" if "half_pixel" in (own := sampling(self.node)[0]) else own
        return g.op("Resize", image, roi, scales, mode="linear", coordinate_transformation_mode=transform)


def _as_image_resize(node: Node | None) -> _ImageResize | None:
    if node is None or kind(node) != "Resize" or opset_of(node) < 11 or sampling(node)[0] not in _TRANSFORMS:
        return None
    x, result, scales = first_input(node), node.outputs[0], operand(node, "scales")
    if operand(node, "axes") or operand(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if not channels(x) or scales is DYNAMIC or known_dims(x)[:2] != known_dims(result)[:2]:
        return None
    if scales:
        return _ImageResize(node, scales) if scales[:2] == [1, 1] else None
    return _ImageResize(node, None) if input_at(node, 3) is not None else None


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
    found = {part: _as_image_resize(part.producer()) for part, _ in shares if only_reader(part)}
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
    resize = _as_image_resize(node)
    if resize is None or not resize.is_bilinear or not resize.can_be_blocked(g):
        return None
    if is_conv_result(x) and resize.scales is not None and sampling(node)[0] in _BLOCKED_TRANSFORMS:
        return None
    factors = resize.whole_factors() or ()
    if is_conv_result(x):
        return g.replace(resize.blocked(g, x, factors))
    if never_empty(x, (2, 3)):
        return g.replace(resize.blocked(g, unit_conv(g, x, channels(x) or 0), factors))
    return None if _is_fallback(node) else g.replace(_blocked_if(g, _has_pixels(g, x), resize, factors))


@rule(op("Resize", "x", name="node"), stage=Stage.CHOICE, variants=list(_FACTORS))
@reorders()
def bilinear_resize_if_whole(g: Builder, node: Node, x: Value, variant: str) -> Outcome:
    """A bilinear Resize to computed sizes takes the blocked kernel whenever they are k times those of x.

    Decoders resize to the size of a skip connection, which is a whole multiple for most images but not all.
    """
    resize, factor, count = _as_image_resize(node), _FACTORS[variant], channels(x) or 0
    if resize is None or not resize.is_bilinear or count % g.target.channel_block:
        return None
    sizes = input_at(node, 3)
    if sizes is None or is_constant(sizes) or resize.whole_factors() or _is_fallback(node):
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


def _blocked_if(g: Builder, condition: Value, resize: _ImageResize, factors: Sequence[int]) -> Value:
    """An If that takes the blocked kernel where the condition holds, and else the Resize as it is."""
    node, count = resize.node, channels(resize.x) or 0

    def in_blocks() -> list[Value]:
        # The runtime blocks a Conv only if its weights are made in the same graph.
        ones = g.op("ConstantOfShape", [count, 1, 1, 1], value=np.ones(1, np.float32))
        return [resize.blocked(g, g.op("Conv", resize.x, ones, group=count), factors)]

    return if_else(g, condition, in_blocks, lambda: [g.op("Resize", *node.inputs, like=node)])[0]


def _is_fallback(node: Node) -> bool:
    """Whether the node is all that a branch holds, as `_blocked_if` leaves it."""
    graph = graph_of(node)
    return len(graph) == 1 and owner(graph) is not None


@rule(op("Resize", "x", name="node"), stage=Stage.CHOICE, spreads=True)
@reorders(EXPOSE_LEAKS)
def resize_as_matmuls(g: Builder, node: Node, x: Value) -> Outcome:
    """Resize(x) = A·x·B, where A and B are the same Resize of identity matrices, along one axis each.

    It stands in for the runtime's plain kernels, which work on one number at a time. A NaN or an infinity in
    x spreads over its channel.
    """
    resize = _as_image_resize(node)
    if resize is None or resize.can_be_blocked(g):
        return None
    # For a single plane, making the matrices is as much work as the Resize itself.
    if known_dims(x)[:2] == (1, 1):
        return None
    # The runtime copies an image whose size does not change, and such a scale could do that to one axis.
    if any(1 < scale < 2 for scale in resize.scales or ()):
        return None
    before, after = sample_shape(g, x), sample_shape(g, node.outputs[0])
    if before and after and before[2] * (after[2] + before[3]) > _PLAIN_COST[resize.mode] * after[2]:
        return None

    def matrix(axis: int) -> Value:
        square = g.op("ConstantOfShape", size_of(g, x, [axis, axis]))
        identity = g.op("Unsqueeze", g.op("EyeLike", square), axes=[0, 1])
        return g.op("Squeeze", resize.apply(g, identity, (axis,)), axes=[0, 1])

    return g.replace(g.op("MatMul", matrix(2), g.op("MatMul", x, matrix(3))))
