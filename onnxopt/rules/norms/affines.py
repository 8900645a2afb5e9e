"""A scale and a shift that only linear layers read, perhaps several and perhaps behind views."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import AFFINE, Affine, as_affine, chain_to
from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.moments import norms_before
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import kind, upstream
from onnxopt.graph.values import FLOAT, Array, is_pinned, only_reader, rank, readers, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rules.norms.channels import AVERAGING, Channels, passed_on, sources


@dataclass(frozen=True)
class Fan:
    """The layers that are all that needs a value, and the views and Shapes on the way to them."""

    layers: list[Layer]
    between: list[Node]

    def objection_to(self, shift: Array) -> Declined | None:
        """Why the layers cannot take a shift of each channel into their biases, if there is a reason."""
        reasons = (layer.objection_to_shift(shift.reshape(layer.groups, 1, -1, 1)) for layer in self.layers)
        return next(filter(None, reasons), None) if shift.any() else None


def fan_after(start: Channels) -> Fan | None:
    """None if anything but a layer needs the value's elements."""
    reached, fan = [start], Fan([], [])
    for each in reached:
        if is_pinned(each.value):
            return None
        for node in readers(each.value):
            layer = as_layer(node)
            if layer and layer.x is each.value and layer.in_axis == each.axis - (rank(each.value) or 0):
                fan.layers.append(layer)
            elif kind(node) == "Shape":
                fan.between.append(node)
            elif not (results := passed_on(each, node, AVERAGING)):
                return None
            elif results[0] not in reached:
                reached += results
                fan.between.append(node)
    is_closed = all(set(sources(each, AVERAGING)) <= set(reached) for each in reached[1:])
    return fan if fan.layers and is_closed else None


@rule(op(AFFINE, name="last"), stage=Stage.RUNTIME)
@reorders()
def fold_into_layers_after(g: Builder, last: Node) -> Outcome:
    """W·f(s·x + c) + b = (W·s)·f(x) + (W·c + b), in each of the layers that read it, where f moves tokens.

    That takes a BatchNormalization into queries, keys and values, and the shift of an RMS norm too.
    """
    result = last.outputs[0]
    if result.dtype != FLOAT or (affine := _foldable(last)) is None:
        return None
    for axis in reversed(range(count := rank(result) or 0)):
        vectors = affine.along(axis - count, width) if (width := static_dim(result, axis)) else None
        if vectors is not None and (fan := fan_after(Channels(result, axis))) is not None:
            return fan.objection_to(vectors[1]) or _folded(g, affine, fan, *vectors)
    return None


def _foldable(last: Node) -> Affine | None:
    """The arithmetic that ends with the node, but for what a layer before it or a fused norm computes."""
    if as_affine(last) is None or as_affine(only_reader(last.outputs[0])):
        return None
    chain = chain_to(last.outputs[0])
    if as_layer(chain.x.producer()):
        return None
    if not (norms := norms_before(chain.x)):
        return chain
    shift = as_affine(last)
    return shift if shift and not shift.scales and not any(norm.is_centred for norm in norms) else None


def _folded(g: Builder, affine: Affine, fan: Fan, scale: Array, shift: Array) -> Outcome:
    made: dict[Value | None, Value] = {affine.nodes[-1].outputs[0]: affine.x}
    replacements = {}
    for node in upstream((node.outputs[0] for node in fan.between), set(fan.between).__contains__):
        copy = g.node(kind(node), *(made.get(value, value) for value in node.inputs), like=node)
        made.update(zip(node.outputs, copy.outputs, strict=True))
        if kind(node) == "Shape":
            replacements[node.outputs[0]] = made[node.outputs[0]]
    for layer in fan.layers:
        weights, by_group = layer.weights(), (layer.groups, 1, -1, 1)
        bias = layer.bias() + np.sum(weights * shift.reshape(by_group), axis=(2, 3)).ravel()
        scaled = weights * scale.reshape(by_group) if affine.scales else None
        if (result := layer.rebuild(g, made[layer.x], scaled, bias)) is None:
            return Declined("the folded constants would not fit their type")
        replacements[layer.node.outputs[0]] = result
    g.consume(*affine.nodes, *fan.between, *(layer.node for layer in fan.layers))
    return g.replace_values(replacements)


@rule(op("Add", op("Mul"), name="last"), stage=Stage.FINISH)
@reorders()
def scale_and_shift_in_one_pass(g: Builder, last: Node) -> Outcome:
    """s·x + c = BatchNormalization(x), for constants along the second axis, such as those of a group norm."""
    chain = chain_to(last.outputs[0])
    count, channels = rank(chain.x) or 0, static_dim(chain.x, 1)
    if count < 3 or not channels or chain.x.dtype != FLOAT or len(chain.nodes) < 2:
        return None
    if (vectors := chain.along(1 - count, channels)) is None:
        return None
    g.consume(*chain.nodes)
    scale, shift = (vector.astype(np.float32) for vector in vectors)
    mean, variance = np.zeros_like(scale), np.ones_like(scale)
    return g.replace(g.op("BatchNormalization", chain.x, scale, shift, mean, variance, epsilon=0.0))
