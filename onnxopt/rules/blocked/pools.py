"""Pools with large windows, for which the runtime visits every element of every window."""

from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.analysis.blocked import channels
from onnxopt.analysis.emptiness import leaves_pixels
from onnxopt.graph.nodes import operand
from onnxopt.graph.window import window
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule

# Below this side, a second pass over the image costs what the smaller windows save.
_LEAST_SIDE = 7


@rule(op("MaxPool", "x", name="node"), stage=Stage.RUNTIME)
def separable_max_pool(g: Builder, node: Node, x: Value) -> Outcome:
    """MaxPool(x, k × k) = MaxPool(MaxPool(x, k × 1), 1 × k), for large windows with a stride of 1."""
    geometry = window(node)
    if geometry is None or channels(x) is None or len(node.outputs) > 1 or operand(node, "ceil_mode"):
        return None
    if min(geometry.kernel) < _LEAST_SIDE or max(*geometry.strides, *geometry.dilations) > 1:
        return None
    if not leaves_pixels(node):  # The second pool would reject an empty image.
        return None
    (height, width), (top, left, bottom, right) = geometry.kernel, geometry.pads
    columns = g.op("MaxPool", x, kernel_shape=[height, 1], pads=[top, 0, bottom, 0])
    return g.replace(g.op("MaxPool", columns, kernel_shape=[1, width], pads=[0, left, 0, right]))
