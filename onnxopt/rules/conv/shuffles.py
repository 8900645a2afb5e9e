"""DepthToSpace, for which the runtime has only a general kernel that moves one number at a time."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.blocked import channels
from onnxopt.analysis.emptiness import reshape_to
from onnxopt.analysis.sizes import size_of
from onnxopt.graph.nodes import operand
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import NEEDS_OPSET_11


@rule(op("DepthToSpace", "x", name="node"), stage=Stage.CHOICE)
def depth_to_space_by_axis(g: Builder, node: Node, x: Value) -> Outcome:
    """DepthToSpace(x) = a Transpose that interleaves the columns, and then a Gather of whole rows."""
    count, block = channels(x), operand(node, "blocksize")
    if not count or block < 2:
        return None
    if g.opset < 11:
        return NEEDS_OPSET_11
    depth, is_depth_first = count // block**2, operand(node, "mode") == "CRD"
    batch, height, width = (size_of(g, x, [axis]) for axis in (0, 2, 3))

    def reshaped(value: Value, *sizes: Value | int) -> Value:
        vectors = [size if isinstance(size, Value) else np.array([size]) for size in sizes]
        return reshape_to(g, value, g.op("Concat", *vectors, axis=0))

    # The channels are [depth, row, column] or [row, column, depth]. The column goes last.
    outer, inner = (depth * block, 1) if is_depth_first else (block, depth)
    plane = g.op("Mul", g.op("Mul", height, width), inner)
    wide = g.op("Transpose", reshaped(x, g.op("Mul", batch, outer), block, plane), perm=[0, 2, 1])
    rows = reshaped(wide, batch, g.op("Mul", height, depth * block), g.op("Mul", width, block))
    planes = np.arange(depth * block).reshape((depth, block) if is_depth_first else (block, depth))
    first_rows = g.op("Mul", (planes if is_depth_first else planes.T)[:, None], height)
    numbers = g.op("Unsqueeze", g.op("Range", 0, g.op("Squeeze", height, axes=[0]), 1), axes=[1])
    order = reshaped(g.op("Add", first_rows, numbers), depth, g.op("Mul", height, block))
    return g.replace(g.op("Gather", rows, order, axis=1))
