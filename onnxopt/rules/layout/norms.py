"""A layer norm over the channels of an image, where ONNX Runtime's kernel pays for each pixel."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.rounding import reorders
from onnxopt.analysis.sizes import known_dims
from onnxopt.analysis.views import inverse, to_channels_first
from onnxopt.graph.nodes import input_at, operand, perm_of
from onnxopt.graph.shapes.symbols import product
from onnxopt.graph.values import FLOAT, constant, rank, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule

# With more channels, the kernel's cost for each pixel no longer matters.
_MOST_CHANNELS = 128
_NORM = op("LayerNormalization", op("Transpose", "x", name="there"), name="norm")


@rule(op("Transpose", _NORM, name="back"), stage=Stage.CHOICE)
@reorders()
def norm_in_place(g: Builder, x: Value, there: Node, norm: Node, back: Node) -> Outcome:
    """Transpose(LayerNormalization(Transpose(x))) = γ · (x − mean) / √(var + ε) + β, with the channels first.

    The statistics of all pixels are taken at once, by MatMuls. A Conv that follows takes γ and β in.
    """
    count, channels = rank(x) or 0, static_dim(x, 1)
    if count < 3 or x.dtype != FLOAT or not channels or channels > _MOST_CHANNELS or len(norm.outputs) > 1:
        return None
    if perm_of(back) != to_channels_first(count) or perm_of(there) != inverse(perm_of(back)):
        return None
    zeros, ones = np.zeros(channels, np.float32), np.ones(channels, np.float32)
    scale, shift = constant(norm.inputs[1]), zeros if input_at(norm, 2) is None else constant(norm.inputs[2])
    if scale is None or shift is None or operand(norm, "axis") % count != count - 1:
        return None
    if scale.shape != (channels,) or shift.shape != (channels,):
        return None

    def mean(value: Value) -> Value:
        return g.op("Div", g.op("MatMul", ones[None], value), float(channels))

    batch, _, *plane = known_dims(x)
    pixels = reshape(g, x, (batch, channels, product(plane)))
    centred = g.op("Sub", pixels, mean(pixels))
    spread = g.op("Sqrt", g.op("Add", mean(g.op("Mul", centred, centred)), operand(norm, "epsilon")))
    unit = reshape(g, g.op("Mul", centred, g.op("Reciprocal", spread)), known_dims(x), at_hand=[x])
    return g.replace(g.op("BatchNormalization", unit, scale, shift, zeros, ones, epsilon=0.0))
