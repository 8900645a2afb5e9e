"""A nearest Resize by whole factors, which repeats each pixel."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.blocked import channels
from onnxopt.graph.nodes import DYNAMIC, operand
from onnxopt.graph.values import Array, static_dim
from onnxopt.rewrite import Builder


def repeated(g: Builder, x: Value, factors: Array) -> Value:
    if (factors == 1).all():
        return x
    if g.opset < 11:
        return g.op("Resize", x, factors)
    roi = np.zeros(0, np.float32) if g.opset < 13 else None
    return g.op("Resize", x, roi, factors, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def sampling(resize: Node) -> tuple[str, str]:
    return operand(resize, "coordinate_transformation_mode", "asymmetric"), operand(
        resize, "nearest_mode", "floor"
    )


def repeat_factors(resize: Node, x: Value) -> Array | None:
    """How often a Resize repeats each element along each axis, if it does just that to H and W."""
    transform, rounding = sampling(resize)
    centred = transform in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    repeats = (
        rounding.startswith("round")
        if centred
        else transform.endswith(("asymmetric", "_for_nn")) and rounding == "floor"
    )
    if operand(resize, "mode") != "nearest" or not repeats or operand(resize, "axes") or channels(x) is None:
        return None
    scales, sizes = operand(resize, "scales"), operand(resize, "sizes")
    if sizes and sizes is not DYNAMIC and operand(resize, "keep_aspect_ratio_policy", "stretch") == "stretch":
        scales = [size / (static_dim(x, axis) or np.nan) for axis, size in enumerate(sizes)]
    if (
        not scales
        or scales is DYNAMIC
        or scales[:2] != [1, 1]
        or not all(s >= 1 and s % 1 == 0 for s in scales)
    ):
        return None
    return np.array(scales, np.float32)
