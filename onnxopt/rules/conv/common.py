"""What the convolution rules share."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.fusable import as_activation
from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.views import inverse, to_channels_first
from onnxopt.graph.nodes import first_input, given_inputs, input_at, kind, operand
from onnxopt.graph.values import FLOAT, Array, constant, is_constant, only_reader, static_dim
from onnxopt.graph.window import Window, window
from onnxopt.rewrite import Builder, Declined, Patch

NEEDS_OPSET_11 = Declined("it needs opset 11, which --opset 11 would give")


@dataclass(frozen=True)
class Convolution:
    """An ungrouped float32 Conv or ConvTranspose with constant weights, and the activation after it."""

    layer: Layer
    window: Window
    activation: Node | None

    @property
    def x(self) -> Value:
        return first_input(self.layer.node)

    @property
    def result(self) -> Value:
        return (self.activation or self.layer.node).outputs[0]

    @property
    def axes(self) -> int:
        return len(self.window.kernel)

    @property
    def is_pointwise(self) -> bool:
        return {*self.window.kernel, *self.window.strides} == {1} and not any(self.window.pads)

    @property
    def is_never_empty(self) -> bool:
        """Whether it accepts only images with pixels. Wide padding can make a result out of none."""
        growth = enumerate(self.window.growth, start=2)
        return all(static_dim(self.x, axis) or added <= 0 for axis, added in growth)

    def weights(self) -> Array:
        """The weights as [output channel, input channel, *kernel]."""
        stored = constant(self.layer.weight)
        assert stored is not None
        return stored if kind(self.layer.node) == "Conv" else stored.swapaxes(0, 1)

    def bias(self) -> Array | None:
        return stored_bias(self.layer)

    def shares(self) -> list[tuple[Value, Array]]:
        """Each part of a Concat of channels that it reads, with its weights. Any other input is one part."""
        concat = self.x.producer()
        if concat is not None and kind(concat) == "Concat" and operand(concat, "axis") % (self.axes + 2) == 1:
            parts = given_inputs(concat)
            counts = [static_dim(part, 1) or 0 for part in parts]
            if all(counts) and sum(counts) == self.layer.in_channels:
                return list(zip(parts, np.split(self.weights(), np.cumsum(counts)[:-1], axis=1), strict=True))
        return [(self.x, self.weights())]

    def activate(self, g: Builder, value: Value) -> Value:
        if (node := self.activation) is None:
            return value
        return g.op(
            kind(node), *(v if v is None or is_constant(v) else value for v in node.inputs), like=node
        )

    def replace(self, g: Builder, result: Value, note: str = "") -> Patch:
        g.consume(self.layer.node, *filter(None, [self.activation]))
        return g.replace_values({self.result: result}, note=note)


def as_convolution(node: Node) -> Convolution | None:
    layer, geometry = as_layer(node), window(node)
    if layer is None or geometry is None or layer.groups != 1 or layer.weight.dtype != FLOAT:
        return None
    reader = only_reader(node.outputs[0])
    return Convolution(layer, geometry, reader if reader and as_activation(reader) else None)


def stored_bias(layer: Layer) -> Array | None:
    return constant(input_at(layer.node, 2))


def total(g: Builder, terms: Iterable[Value]) -> Value:
    """The sum, in the order in which the runtime lets each later Conv add itself to it in place."""
    return functools.reduce(lambda so_far, term: g.op("Add", term, so_far), terms)


def channels_last(g: Builder, x: Value, axes: int) -> Value:
    return g.op("Transpose", x, perm=inverse(to_channels_first(axes + 2)))


def channels_first(g: Builder, x: Value, axes: int) -> Value:
    return g.op("Transpose", x, perm=to_channels_first(axes + 2))
