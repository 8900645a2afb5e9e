"""The Mul of a squeeze-and-excite block, which the runtime cannot do in its blocked layout."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.blocked import comes_from_conv, is_gate
from onnxopt.analysis.resize import repeated
from onnxopt.analysis.rounding import reorders
from onnxopt.analysis.sizes import size_of
from onnxopt.graph.values import static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import as_convolution


@rule(op("Conv", op("Mul", "x", "gate"), name="node"), stage=Stage.CHOICE)
@reorders()
def gate_into_weights(g: Builder, node: Node, x: Value, gate: Value) -> Outcome:
    """W·(g ⊙ x) = (W ⊙ g)·x, for a 1x1 Conv after a gate with one number for each channel."""
    conv = as_convolution(node)
    if conv is None or not conv.is_pointwise or not is_gate(gate, x):
        return None
    inputs, outputs = conv.layer.in_channels, conv.layer.out_channels
    weights = g.op("Mul", conv.weights().reshape(outputs, inputs), g.op("Reshape", gate, [0, 1, inputs]))
    size = size_of(g, x, [2, 3])
    # After [0, C], the runtime would put −1 for the area at load, which fails on an empty batch.
    pixels = g.op("Reshape", x, g.op("Concat", [-1, inputs], g.op("ReduceProd", size), axis=0))
    result = g.op("MatMul", weights, pixels)
    if (bias := conv.bias()) is not None:
        result = g.op("Add", result, bias[:, None])
    return g.replace(g.op("Reshape", result, g.op("Concat", [0, 0], size, axis=0)))


@rule(op("Conv", op("Mul", "x", "gate"), name="node"), stage=Stage.CHOICE)
def gate_at_full_size(g: Builder, node: Node, x: Value, gate: Value) -> Outcome:
    """g ⊙ x = Resize(g) ⊙ x, where x has a static shape: a Mul of equal shapes stays in the layout.

    After a Resize the runtime can tell that two dims are equal only if they are numbers, the batch included.
    """
    height, width = static_dim(x, 2), static_dim(x, 3)
    if not (height and width and is_gate(gate, x) and comes_from_conv(x) and comes_from_conv(gate)):
        return None
    if not static_dim(x, 0) or static_dim(gate, 0) != static_dim(x, 0) or g.opset < 10:
        return None
    spread = repeated(g, gate, np.array([1, 1, height, width], np.float32))
    return g.replace(g.op("Conv", g.op("Mul", x, spread), *node.inputs[1:], like=node))
