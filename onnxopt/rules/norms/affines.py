"""A scale and a shift by channel, which the layers round it take in, also behind views."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import AFFINE, Affine, as_affine, as_biased, chain_to
from onnxopt.analysis.emptiness import never_empty
from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.moments import norms_before, reduced_axes
from onnxopt.analysis.rounding import magnified, reorders, sinks_after
from onnxopt.graph.nodes import first_input, given_inputs, kind, upstream
from onnxopt.graph.ops import VIEWS
from onnxopt.graph.values import FLOAT, Array, dims, is_pinned, only_reader, rank, readers, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rewrite.builder import Unavailable
from onnxopt.rules.norms.channels import AVERAGING, Channels, passed_on, sources

# If a larger factor, or its inverse, is carried along, the values in between could overflow or vanish.
_MOST_CARRIED = 2.0**12
_OUT_OF_RANGE = "the folded constants would not fit their type"


@dataclass(frozen=True)
class Fan:
    """The layers that are all that needs a value, and the views and Shapes on the way to them."""

    layers: list[Layer]
    between: list[Node]

    def objection_to(self, shift: Array) -> Declined | None:
        """Why the layers cannot take a shift of each channel into their biases, if there is a reason."""
        reasons = (layer.objection_to_shift(shift.reshape(layer.groups, 1, -1, 1)) for layer in self.layers)
        return next(filter(None, reasons), None) if shift.any() else None


def fan_after(start: Channels, besides: Node | None = None) -> Fan | None:
    """None if anything but a layer, or the one reader `besides`, needs the value's elements."""
    reached, fan = [start], Fan([], [])
    for each in reached:
        if is_pinned(each.value):
            return None
        for node in readers(each.value):
            if node is besides and each is start:
                continue
            layer = as_layer(node)
            if layer and layer.x is each.value and layer.in_axis == each.axis - (rank(each.value) or 0):
                fan.layers.append(layer)
            elif kind(node) == "Shape":
                fan.between.append(node)
            elif _may_average_nothing(node) or not (results := passed_on(each, node, AVERAGING)):
                return None
            elif results[0] not in reached:
                reached += results
                fan.between.append(node)
    is_closed = all(set(sources(each, AVERAGING)) <= set(reached) for each in reached[1:])
    return fan if fan.layers and is_closed else None


def _may_average_nothing(node: Node) -> bool:
    """Whether it may be the mean of no numbers, which has none of their shift."""
    return kind(node) == "ReduceMean" and not never_empty(first_input(node), reduced_axes(node) or ())


@rule(op(AFFINE, name="last"), stage=Stage.RUNTIME)
@reorders()
def fold_into_layers_after(g: Builder, last: Node) -> Outcome:
    """W·f(s·x + c) + b = (W·s)·f(x) + (W·c + b), in each of the layers that read it, where f moves tokens.

    That takes a BatchNormalization into queries, keys and values, and the shift of an RMS norm too. Where a
    residual Add reads it as well, s moves behind that Add and joins the next scale.
    """
    result = last.outputs[0]
    if result.dtype != FLOAT or (affine := _foldable(last)) is None:
        return None
    residual = _residual_after(g, affine)
    for axis in reversed(range(count := rank(result) or 0)):
        vectors = affine.along(axis - count, width) if (width := static_dim(result, axis)) else None
        if vectors is None or (fan := fan_after(Channels(result, axis), residual and residual.add)) is None:
            continue
        if objection := fan.objection_to(vectors[1]):
            return objection
        replacements = _folded(g, affine, fan, *vectors)
        if residual is not None:
            replacements[residual.add.outputs[0]] = _carried(g, affine, residual, replacements)
        return g.replace_values(replacements)
    return None


class _Residual(NamedTuple):
    """The Add of a value and of a branch that ends in a layer."""

    add: Node
    branch: Value


def _residual_after(g: Builder, affine: Affine) -> _Residual | None:
    """The residual Add that reads the result, if the scale can move behind it and merge with the next one."""
    result, factors = affine.nodes[-1].outputs[0], np.abs(affine.scale)
    # Channels of ever more different sizes would be hard to round to narrow numbers.
    if not g.options.precision_spec.is_exact:
        return None
    if factors.min() < 1 / _MOST_CARRIED or factors.max() > _MOST_CARRIED:
        return None
    add = next((node for node in readers(result) if kind(node) == "Add" and node.graph is g.graph), None)
    later = as_affine(only_reader(add.outputs[0])) if add is not None else None
    if add is None or later is None or not later.scales or dims(add.outputs[0]) != dims(result):
        return None
    branch = next((term for term in given_inputs(add) if term is not result), result)
    layer = as_layer(chain_to(branch).x.producer())
    if layer is None or only_reader(branch) is not add or dims(branch) != dims(result):
        return None
    takes_scale = affine.along(layer.out_axis, layer.out_channels) and only_reader(layer.weight)
    return _Residual(add, branch) if takes_scale else None


def _carried(g: Builder, affine: Affine, residual: _Residual, equal: Mapping[Value, Value]) -> Value:
    """(s·x + c) + y = s·(x + (y + c) / s)"""
    branch = equal.get(residual.branch, residual.branch)
    scaled = Affine(branch, 1 / affine.scale, affine.shift / affine.scale).build(g)
    result = scaled and Affine(g.op("Add", affine.x, scaled, like=residual.add), affine.scale).build(g)
    if result is None:
        raise Unavailable(_OUT_OF_RANGE)
    g.consume(residual.add)
    return result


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


def _folded(g: Builder, affine: Affine, fan: Fan, scale: Array, shift: Array) -> dict[Value, Value]:
    """Replacements for the results of the fan's layers and Shapes."""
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
        # With two Adds after it, even for a moment, other rules would not see the layer.
        old = layer.node.outputs[0]
        add = only_reader(old) if kind(layer.node) == "MatMul" else None
        if add is not None and (biased := as_biased(add.outputs[0])):
            old, bias = add.outputs[0], bias + biased.bias
        scaled = weights * scale.reshape(by_group) if affine.scales else None
        if (result := layer.rebuild(g, made[layer.x], scaled, bias)) is None:
            raise Unavailable(_OUT_OF_RANGE)
        replacements[old] = result
    g.consume(*affine.nodes, *fan.between, *(layer.node for layer in fan.layers))
    return replacements


@rule(op(AFFINE, op(VIEWS), name="last"), stage=Stage.RUNTIME)
def fold_through_views(g: Builder, last: Node) -> Outcome:
    """s·f(W·x + b) + c = f((s·W)·x + (s·b + c)), for Reshapes and Transposes f that keep the channels."""
    affine = as_affine(last)
    if affine is None or not affine.scales or affine.x.dtype != FLOAT:
        return None
    views: list[Node] = []
    start = affine.x
    while (view := start.producer()) is not None and kind(view) in VIEWS and only_reader(start):
        views.insert(0, view)
        start = first_input(view)
    biased = as_biased(start)
    layer = as_layer((biased.x if biased else start).producer())
    if layer is None or not views or not (count := rank(start)) or (biased and layer.out_axis != -1):
        return None
    reached = [Channels(start, count + layer.out_axis)]
    for view in views:
        reached = reached and passed_on(reached[0], view, VIEWS)
    vectors = affine.along(reached[0].axis - (rank(affine.x) or 0), layer.out_channels) if reached else None
    if vectors is None:
        return None
    if objection := magnified(g, last.outputs, sinks_after(layer.node)):
        return objection
    scale, shift = vectors
    bias = (layer.bias() + (biased.bias if biased else 0)) * scale + shift
    result = layer.rebuild(g, layer.x, layer.weights() * scale.reshape(layer.groups, -1, 1, 1), bias)
    if result is None:
        return Declined(_OUT_OF_RANGE)
    for view in views:
        result = g.op(kind(view), result, *view.inputs[1:], like=view)
    g.consume(layer.node, *views)
    return g.replace(result)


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
