"""A network's first Conv, computed strip by strip inside the fast convolution after it.

It turns a few channels into many. Computing some rows twice costs less than storing its result.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from onnxopt.graph.nodes import given_inputs, kind
from onnxopt.graph.ops import ELEMENTWISE
from onnxopt.graph.values import is_constant, only_reader
from onnxopt.rewrite import Builder
from onnxopt.rules.conv.common import Convolution, as_convolution
from onnxopt.rules.conv.epilogue import Epilogue, epilogue_of

_MOST_CHANNELS = 4


@dataclass(frozen=True)
class Stem:
    conv: Convolution
    epilogue: Epilogue

    def length(self, g: Builder, length: Value, axis: int) -> Value:
        """The result's height (axis 0) or width (axis 1), from that of the input."""
        stride = self.conv.window.strides[axis]
        return g.op("Div", g.op("Add", length, self.conv.window.growth[axis] - 1 + stride), stride)

    def rows_under(self, g: Builder, numbers: Value) -> Value:
        """For each [strip, row of the result], the rows of the input under the kernel, side by side."""
        window = self.conv.window
        tops = g.op("Mul", g.op("Unsqueeze", numbers, axes=[2]), window.strides[0])
        steps = np.arange(window.kernel[0]) * window.dilations[0] - window.before[0]
        return g.op("Flatten", g.op("Add", tops, steps))

    def compute(self, g: Builder, rows: Value, width: Value) -> Value:
        """The result for such rows, with each of its own rows as an image: [row, channel, 1, column]."""
        window, weights = self.conv.window, self.conv.weights()
        stacked = weights.transpose(0, 2, 1, 3).reshape(len(weights), 1, -1, window.kernel[1])
        result = g.op(
            "Conv",
            g.op("Reshape", rows, g.op("Concat", [-1, 1, stacked.shape[2]], width, axis=0)),
            stacked,
            self.conv.bias(),
            pads=[0, window.before[1], 0, window.after[1]],
            strides=[1, window.strides[1]],
            dilations=[1, window.dilations[1]],
        )
        return self.epilogue.build(g, result, lambda vector: vector[:, None, None])


def stem_of(g: Builder, image: Value) -> Stem | None:
    """The Conv of a few channels, and the elementwise ops after it, that serve only to make the image."""
    node = image.producer()
    while node is not None and kind(node) in ELEMENTWISE | {"BatchNormalization"}:
        node = next((value.producer() for value in given_inputs(node) if not is_constant(value)), None)
    conv = as_convolution(node) if node is not None and kind(node) == "Conv" else None
    if (
        conv is None
        or conv.layer.in_channels > _MOST_CHANNELS
        or conv.layer.out_channels % g.target.channel_block
    ):
        return None
    epilogue = epilogue_of(conv.layer.node.outputs[0], with_residuals=False)
    is_own = epilogue.result is image and only_reader(image) is not None and conv.layer.node.graph is g.graph
    return Stem(conv, epilogue) if is_own and conv.is_never_empty else None
