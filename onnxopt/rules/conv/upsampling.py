"""Transposed convolutions whose windows do not overlap."""

from __future__ import annotations

import math

import numpy as np
from onnx_ir import Node

from onnxopt.analysis.sizes import size_of
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.values import only_reader
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import Convolution, as_convolution, channels_first, channels_last


@rule(op("ConvTranspose", name="node"), stage=Stage.CHOICE)
def upsampling_as_gemm(g: Builder, node: Node) -> Outcome:
    """A ConvTranspose whose kernel is its stride is a Gemm on each pixel.

    So are any more of those and any 1x1 Convs that follow, and the new pixels are put in place only once.
    """
    chain = []
    step = _per_pixel(node)
    while step is not None:
        chain.append(step)
        step = _per_pixel(only_reader(step.result))
    if not chain:
        return None
    first, axes = chain[0], chain[0].axes
    rows = channels_last(g, first.x, axes)
    size = size_of(g, rows, range(axes + 1))
    for step in chain:
        inputs, weights, bias = step.layer.in_channels, step.weights(), step.bias()
        matrix = np.moveaxis(weights, 0, -1).reshape(inputs, -1)
        wide_bias = None if bias is None else np.tile(bias, math.prod(step.window.kernel))
        rows = step.activate(g, g.op("Gemm", g.op("Reshape", rows, [-1, inputs]), matrix, wide_bias))
        g.consume(step.layer.node, *filter(None, [step.activation]))
    # The axes are now [batch, *pixel, *each step's place in its kernel, channel].
    channels = chain[-1].layer.out_channels
    kernels = np.array([step.window.kernel for step in chain])
    split = g.op("Reshape", rows, g.op("Concat", size, [*kernels.flat, channels], axis=0))
    spatial = np.arange(1, 1 + axes * (len(chain) + 1)).reshape(-1, axes)
    merged = g.op("Transpose", split, perm=[0, *spatial.T.flat, spatial.size + 1])
    shape = g.op("Concat", g.op("Mul", size, [1, *kernels.prod(axis=0)]), [channels], axis=0)
    return chain[-1].replace(g, channels_first(g, g.op("Reshape", merged, shape), axes))


def _per_pixel(node: Node | None) -> Convolution | None:
    if node is None or kind(node) not in ("Conv", "ConvTranspose") or (conv := as_convolution(node)) is None:
        return None
    geometry = conv.window
    if geometry.spans != geometry.kernel or geometry.kernel != geometry.strides or any(geometry.pads):
        return None
    if any(operand(node, "output_padding") or ()) or operand(node, "output_shape"):
        return None
    return conv if kind(node) == "ConvTranspose" or max(geometry.kernel) == 1 else None
