"""A Resize of an image, as the rules that move or replace it see it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.blocked import channels, is_conv_result
from onnxopt.analysis.resize import repeat_factors, sampling
from onnxopt.analysis.sizes import known_dims, size_of
from onnxopt.graph.nodes import DYNAMIC, first_input, input_at, kind, operand, opset_of
from onnxopt.graph.shapes.symbols import quotient
from onnxopt.rewrite import Builder

# The coordinate transformations that the runtime's blocked kernel knows.
BLOCKED_TRANSFORMS = ("asymmetric", "align_corners", "half_pixel")
# With these, an axis that keeps its length stays as it is, and no pixel gets a fill value.
_TRANSFORMS = (*BLOCKED_TRANSFORMS, "pytorch_half_pixel", "half_pixel_symmetric")
# With fewer results for each pixel, entering the blocked layout costs more than its kernel saves.
_LEAST_GROWTH = 4


@dataclass(frozen=True)
class ImageResize:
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

    @property
    def is_separable(self) -> bool:
        """Whether it equals the same Resize along one axis, and then along the other.

        The runtime copies an image whose size does not change, which a scale below 2 could do to one axis.
        """
        return not any(1 < scale < 2 for scale in self.scales or ())

    def matrix(self, g: Builder, axis: int) -> Value:
        """The Resize along one axis as a matrix, in an image of one channel: that of an identity matrix."""
        square = g.op("ConstantOfShape", size_of(g, self.x, [axis, axis]))
        return self.apply(g, g.op("Unsqueeze", g.op("EyeLike", square), axes=[0, 1]), (axis,))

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


def as_image_resize(node: Node | None) -> ImageResize | None:
    if node is None or kind(node) != "Resize" or opset_of(node) < 11 or sampling(node)[0] not in _TRANSFORMS:
        return None
    x, result, scales = first_input(node), node.outputs[0], operand(node, "scales")
    if operand(node, "axes") or operand(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if not channels(x) or scales is DYNAMIC or known_dims(x)[:2] != known_dims(result)[:2]:
        return None
    if scales:
        return ImageResize(node, scales) if scales[:2] == [1, 1] else None
    return ImageResize(node, None) if input_at(node, 3) is not None else None
