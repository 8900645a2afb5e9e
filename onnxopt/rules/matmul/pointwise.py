"""Linear layers on tokens, by kernels that add the bias for nothing."""

from __future__ import annotations

import abc

import numpy as np
from onnx_ir import DataType, Node, Value

from onnxopt.analysis.affine import Biased, as_biased
from onnxopt.analysis.emptiness import never_empty
from onnxopt.analysis.layer import Layer
from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.sizes import known_dims, measured_by, remeasured, shape_tensor
from onnxopt.graph.nodes import first_input, kind, perm_of, upstream
from onnxopt.graph.ops import RESHAPING
from onnxopt.graph.shapes.symbols import product
from onnxopt.graph.values import (
    Array,
    Dims,
    constant,
    is_pinned,
    name_of,
    only_reader,
    rank,
    readers,
    set_dims,
)
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, const, op, rule
from onnxopt.rewrite.builder import Unavailable
from onnxopt.rules.matmul.gemm import IS_FLAT_BY_CHOICE
from onnxopt.rules.matmul.region import TO_IMAGE, TO_ROWS, LinearRegion, as_linear, region_after
from onnxopt.text import counted

_CONVS, _GEMMS = "1x1 convolutions", "gemms"
# ONNX Runtime's blocked Conv takes input channels in fours.
_QUAD = 4


@rule(op("MatMul", "x", const("w"), name="first"), stage=Stage.CHOICE, variants=(_CONVS, _GEMMS))
def linear_layers_with_bias(g: Builder, first: Node, x: Value, w: Value, variant: str) -> Outcome:
    """f(x·A + a)·B + b = Conv(f(Conv(x, A, a)), B, b), on the tokens as an image, or the same by Gemms.

    Both kernels add the bias as they multiply. As 1x1 Convs, the layers share the blocked layout with any
    depthwise Conv between them, so that its Transposes go, and they read large weights faster.
    """
    siblings = [
        node for node in readers(x) if kind(node) == "MatMul" and node.graph is g.graph and as_linear(node)
    ]
    # One proposal stands for the whole region.
    owners: dict[Node, Node] = g.memo.setdefault(linear_layers_with_bias, {})
    if first is not min(siblings, key=name_of, default=None) or owners.get(first, first) is not first:
        return None
    region = region_after(g.graph, x)
    owners.update(dict.fromkeys(region.nodes, first))
    if variant == _GEMMS:
        is_gain = rank(x) != 2 and any(_bias_after(region, layer) for layer in region.layers)
        # Queries, keys and values are flattened later, once `tokens_before_batch` has seen them.
        is_fan = len(region.layers) == len(siblings) > 1
        return _AsMatrix(g, region).patch() if is_gain and not (region.images or is_fan) else None
    if any(layer.in_channels % _QUAD for layer in region.layers):
        return Declined("the blocked layout takes input channels in fours")
    return _AsImage(g, region).patch()


def _bias_after(region: LinearRegion, layer: Layer) -> Biased | None:
    add = only_reader(layer.node.outputs[0])
    return as_biased(add.outputs[0]) if add is not None and add in region.nodes else None


class _RegionWriter(abc.ABC):
    """Writes a region again, with its rows in another form."""

    def __init__(self, g: Builder, region: LinearRegion) -> None:
        self.g, self.region = g, region
        views = [node for node in region.nodes if kind(node) in RESHAPING]
        # A size that is read off the region's own results, or off what follows them, would make a cycle.
        earlier = set(upstream([region.entry], lambda node: node.graph is g.graph)) if views else set()
        self.at_hand = [region.entry, *(v for v in measured_by(views) if v.producer() in earlier)]

    @abc.abstractmethod
    def enter(self) -> Value:
        """The entry in the new form."""

    @abc.abstractmethod
    def leave(self, new: Value, old: Value) -> Value:
        """A value in the new form, with the dims that it had."""

    @abc.abstractmethod
    def linear(self, layer: Layer, x: Value, bias: Array) -> Value:
        """The layer on a value in the new form."""

    @abc.abstractmethod
    def per_channel(self, vector: Array) -> Array:
        """A constant for each channel, in dims that broadcast against the new form."""

    def patch(self) -> Outcome:
        g, region = self.g, self.region
        new = {region.entry: self.enter()}
        for node in region.nodes:
            if (layer := as_linear(node)) is None:
                if node.outputs[0] not in new:
                    new[node.outputs[0]] = self._copy(node, new)
            elif (biased := _bias_after(region, layer)) is None:
                new[node.outputs[0]] = self.linear(layer, new[layer.x], layer.bias())
            else:
                new[biased.add.outputs[0]] = self.linear(layer, new[layer.x], layer.bias() + biased.bias)
        replacements = {}
        for old in (value for value in new if value is not region.entry):
            outside = [node for node in readers(old) if node not in region.nodes]
            if is_pinned(old) or any(kind(node) != "Shape" or node.graph is not g.graph for node in outside):
                replacements[old] = self.leave(new[old], old)
            else:  # Leaving the form would be a copy, only to be measured.
                replacements.update(remeasured(g, old, self.at_hand))
        g.consume(*region.nodes)
        return g.replace_values(replacements, note=counted(len(region.layers), "layer"))

    def _copy(self, node: Node, new: dict[Value, Value]) -> Value:
        if kind(node) in RESHAPING:
            return new[first_input(node)]
        if kind(node) == "Transpose":
            shape = known_dims(node.outputs[0] if perm_of(node) == TO_IMAGE else node.inputs[0])
            if known_dims(image := new[first_input(node)]) != shape:
                raise Unavailable("the tokens form images of different sizes")
            return image
        is_rows = node.outputs[0] not in self.region.images
        inputs: list[Value | Array | None] = []
        for value in node.inputs:
            array = constant(value) if is_rows and value is not None and rank(value) else None
            inputs.append(
                self.per_channel(array.ravel()) if array is not None else value and new.get(value, value)
            )
        if len({known_dims(new[value]) for value in node.inputs if value in new}) > 1:
            raise Unavailable("the tokens form images of different sizes")
        result = self.g.op(kind(node), *inputs, like=node)
        if not is_rows:
            set_dims(result, known_dims(node.outputs[0]))
        return result


class _AsMatrix(_RegionWriter):
    def enter(self) -> Value:
        return self.g.op("Flatten", self.region.entry, axis=(rank(self.region.entry) or 0) - 1)

    def leave(self, new: Value, old: Value) -> Value:
        return reshape(self.g, new, known_dims(old), at_hand=self.at_hand)

    def linear(self, layer: Layer, x: Value, bias: Array) -> Value:
        gemm = self.g.node("Gemm", x, layer.matrix(), bias.astype(np.float32))
        IS_FLAT_BY_CHOICE.set(gemm, True)
        return gemm.outputs[0]

    def per_channel(self, vector: Array) -> Array:
        return vector


class _AsImage(_RegionWriter):
    def enter(self) -> Value:
        rows = self.region.entry
        pixels, source = self._pixels(), _image_behind(rows)
        if source is None or pixels not in (None, _pixels_of(source)):
            return self.g.op("Transpose", self._channels_last(pixels), perm=TO_IMAGE)
        if product(_pixels_of(source)) == product(known_dims(rows)[:-1]):
            self.at_hand = [*self.at_hand[1:], source]  # The rows need not stay, only to be measured.
        return source

    def _channels_last(self, pixels: Dims | None) -> Value:
        """The entry as an image with these pixels, or else with its own, or else as a single line."""
        g, rows = self.g, self.region.entry
        leading, channels = known_dims(rows)[:-1], self.region.layers[0].in_channels
        first_axis = int(len(leading) > 1)
        tokens = product(leading[first_axis:])
        if pixels is None and not never_empty(rows, range(first_axis, len(leading))):
            # A Conv rejects an image without pixels, so an empty sequence becomes an empty batch.
            count = shape_tensor(g, [tokens], self.at_hand)
            width = g.op("Add", count, g.op("Cast", g.op("Equal", count, [0]), to=DataType.INT64))
            return g.op("Reshape", rows, g.op("Concat", [-1, 1], width, [channels], axis=0))
        own = leading if len(leading) == 3 else (product(leading[:first_axis]), 1, tokens)
        image = reshape(g, rows, (*(pixels or own), channels), at_hand=self.at_hand)
        self.at_hand.append(image)
        return image

    def _pixels(self) -> Dims | None:
        """The batch, height and width of the first image that the region makes, if it is never empty."""
        image = next((node.outputs[0] for node in self.region.nodes if kind(node) == "Transpose"), None)
        if image is None:
            return None
        # A Conv rejects an empty image, but one in a branch need not run.
        beside = (node for node in readers(image) if node.graph is image.graph)
        convolved = (node.outputs[0] for node in beside if kind(node) == "Conv")
        is_proven = never_empty(image, (2, 3)) or _pixels_of(image) in map(_pixels_of, convolved)
        return _pixels_of(image) if is_proven else None

    def leave(self, new: Value, old: Value) -> Value:
        if old in self.region.images:
            return new
        rows = self.g.op("Transpose", new, perm=TO_ROWS)
        return reshape(self.g, rows, known_dims(old), at_hand=self.at_hand)

    def linear(self, layer: Layer, x: Value, bias: Array) -> Value:
        weights = layer.matrix().T[:, :, None, None]
        return self.g.op("Conv", x, weights, bias.astype(np.float32) if bias.any() else None)

    def per_channel(self, vector: Array) -> Array:
        return vector.reshape(-1, 1, 1) if vector.size > 1 else vector.reshape(())


def _pixels_of(image: Value) -> Dims:
    batch, _, *plane = known_dims(image)
    return (batch, *plane)


def _image_behind(rows: Value) -> Value | None:
    """The image whose pixels the rows are, if there is one and it is never empty."""
    channels = known_dims(rows)[-1:]
    while (node := rows.producer()) is not None and known_dims(rows)[-1:] == channels:
        if kind(node) == "Transpose" and perm_of(node) == TO_ROWS:
            return first_input(node) if never_empty(first_input(node), (2, 3)) else None
        if kind(node) not in RESHAPING:
            break
        rows = first_input(node)
    return None
