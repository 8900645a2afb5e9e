"""The linear layers that follow one value, with the nodes between them that can run on an image as well.

A value of the region is either rows, with the channels last, or an image, with the channels first.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.sizes import known_dims
from onnxopt.analysis.views import inverse, to_channels_first
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand, perm_of, upstream
from onnxopt.graph.ops import RESHAPING, UNARY
from onnxopt.graph.values import FLOAT, is_constant, rank, readers, size, static_dim

TO_IMAGE = to_channels_first(4)
TO_ROWS = inverse(TO_IMAGE)
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Pow", "Sub", "Sum"})
_MOST_NODES = 256


@dataclass
class LinearRegion:
    entry: Value
    # An ordered set, producers first.
    nodes: dict[Node, None] = field(default_factory=dict)
    images: set[Value] = field(default_factory=set)

    def holds(self, value: Value) -> bool:
        return value is self.entry or value.producer() in self.nodes

    @property
    def layers(self) -> list[Layer]:
        return [layer for node in self.nodes if (layer := as_linear(node))]


def as_linear(node: Node) -> Layer | None:
    """A float32 MatMul or Gemm that maps each row by constant weights and a bias for each column."""
    layer = as_layer(node) if kind(node) in ("Gemm", "MatMul") else None
    if layer is None or layer.weight.dtype != FLOAT or operand(node, "transA") or (rank(layer.x) or 0) < 2:
        return None
    return layer if layer.bias().shape == (layer.out_channels,) else None


def region_after(graph: Graph, entry: Value) -> LinearRegion:
    """The layers that read the entry, and all that follows from them alone, as far as it helps a layer."""
    region = LinearRegion(entry)
    pending = [node for node in readers(entry) if as_linear(node)]
    for node in pending:
        if node in region.nodes or node.graph is not graph or len(region.nodes) >= _MOST_NODES:
            continue
        if _can_join(region, node):
            region.nodes[node] = None
            is_image = any(value in region.images for value in node.inputs)
            if is_image != (kind(node) == "Transpose"):
                region.images.add(node.outputs[0])
            pending += readers(node.outputs[0])
    _trim(region)
    return region


def _can_join(region: LinearRegion, node: Node) -> bool:
    result, op = node.outputs[0], kind(node)
    if len(node.outputs) > 1 or result.dtype != FLOAT or (rank(result) or 0) < 2:
        return False
    if op in _ARITHMETIC:
        return _is_pointwise(region, node)
    if not region.holds(x := first_input(node)):
        return False
    is_image = x in region.images
    if op in RESHAPING:
        return not is_image and static_dim(result, -1) == static_dim(x, -1)
    if op == "Transpose":
        return perm_of(node) == (TO_ROWS if is_image else TO_IMAGE)
    if op == "Conv":
        return is_image and as_layer(node) is not None
    if op in UNARY or op == "BatchNormalization":
        return (is_image or op in UNARY) and all(map(is_constant, given_inputs(node)[1:]))
    return not is_image and as_linear(node) is not None


def _is_pointwise(region: LinearRegion, node: Node) -> bool:
    """Whether it combines values of the region that have its dims, and constants for each channel."""
    shape = known_dims(node.outputs[0])
    variables = [value for value in given_inputs(node) if not is_constant(value)]
    if not all(region.holds(value) and known_dims(value) == shape for value in variables):
        return False
    if len({value in region.images for value in variables}) != 1:
        return False
    is_image = variables[0] in region.images
    constants = (value for value in given_inputs(node) if is_constant(value))
    return is_image or all(size(value) in (1, static_dim(value, -1)) for value in constants)


def _trim(region: LinearRegion) -> None:
    """Drop the work on images, and the Reshapes, that lead to no layer, and what follows them."""
    linear = [layer.node.outputs[0] for layer in region.layers]
    turns = [node.outputs[0] for node in region.nodes if kind(node) == "Transpose"]
    leads_to_layer = set(upstream(linear, region.nodes.__contains__))
    leads_to_turn = set(upstream(turns, region.nodes.__contains__))
    candidates, region.nodes = region.nodes, {}
    for node in candidates:
        data = given_inputs(node) if kind(node) in _ARITHMETIC else [first_input(node)]
        follows = all(is_constant(value) or region.holds(value) for value in data)
        if kind(node) in RESHAPING:
            is_useful = node in leads_to_layer or node in leads_to_turn
        else:
            is_useful = node in leads_to_layer or region.images.isdisjoint(data)
        if follows and is_useful:
            region.nodes[node] = None
