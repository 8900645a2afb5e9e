"""Parallel branches of one input that are added up, as in RepVGG, MobileOne and FastViT."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import Affine, chain_to, narrowed
from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import FLOAT, Array
from onnxopt.graph.window import Window, window
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule


@dataclass(frozen=True)
class _Branch:
    """A convolution of x, in float64."""

    window: Window
    # [group, output channel, input channel, *kernel]
    weights: Array
    bias: Array

    def taps(self, axis: int) -> list[int]:
        """Where each tap lies, counted from the pixel at which the window's stride has arrived."""
        geometry = self.window
        return [at * geometry.dilations[axis] - geometry.before[axis] for at in range(geometry.kernel[axis])]

    def covers(self, other: _Branch) -> bool:
        """Whether its result has the other's shape at every size, and it has a weight wherever that has."""
        own, theirs = self.window, other.window
        return (
            (own.strides, own.growth, self.bias.size) == (theirs.strides, theirs.growth, other.bias.size)
            and len(other.weights) % len(self.weights) == 0
            and all(set(other.taps(axis)) <= set(self.taps(axis)) for axis in range(len(own.kernel)))
        )

    def weights_with(self, other: _Branch) -> Array:
        """The weights of the sum of both branches."""
        total, (groups, outputs, inputs, *kernel) = self.weights.copy(), other.weights.shape
        places = [[self.taps(a).index(tap) for tap in other.taps(a)] for a in range(len(kernel))]
        for group, weights in enumerate(other.weights):
            own, within = divmod(group, groups // len(total))
            rows, columns = (range(within * count, (within + 1) * count) for count in (outputs, inputs))
            total[own][np.ix_(rows, columns, *places)] += weights
        return total


@rule(op("Add", op("Conv", "x", name="node"), "other"))
@reorders()
def merge_parallel_convs(g: Builder, node: Node, x: Value, other: Value) -> Outcome:
    """Conv(x, a) + Conv(x, b) = Conv(x, a + b), where the window of a covers that of b.

    The second branch may also be x itself, or a scale and a shift of it. This is the structural
    re-parameterization of RepVGG, for models that were exported without it.
    """
    layer, sibling = as_layer(node), as_layer(other.producer())
    if layer is None or other is node.outputs[0]:
        return None
    if sibling is not None and kind(sibling.node) == "Conv" and sibling.x is x:
        chain, second = None, _conv_branch(sibling)
    elif (chain := Affine(x) if other is x else chain_to(other)).x is x:
        second = _affine_branch(chain, layer)
    else:
        return None
    if second is None or (first := _conv_branch(layer)) is None or not first.covers(second):
        return None
    if chain is not None and not g.options.precision_spec.is_exact:
        return Declined("weights that hold the identity would lose their small parts in a narrower type")
    weights = narrowed(first.weights_with(second).reshape(layer.stored_shape), x)
    bias = narrowed(first.bias + second.bias, x)
    if weights is None or bias is None:
        return None
    g.consume(*filter(None, [other.producer()] if chain is None else chain.nodes))
    return g.replace(g.op("Conv", x, weights, bias if bias.any() else None, like=node))


def _conv_branch(layer: Layer) -> _Branch | None:
    geometry = window(layer.node)
    if geometry is None or layer.weight.dtype != FLOAT:
        return None
    weights = layer.weights()
    return _Branch(geometry, weights.reshape(*weights.shape[:3], *geometry.kernel), layer.bias())


def _affine_branch(affine: Affine, beside: Layer) -> _Branch | None:
    """A scale and a shift for each channel, as a depthwise Conv of one element."""
    if (vectors := affine.along(beside.in_axis, beside.in_channels)) is None:
        return None
    ones, zeros = (1,) * (len(beside.stored_shape) - 2), (0,) * (len(beside.stored_shape) - 2)
    return _Branch(Window(ones, ones, ones, zeros, zeros), vectors[0].reshape(-1, 1, 1, *ones), vectors[1])
