"""The ops that changed more than their spelling from one opset to another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import Node

from onnxopt.analysis.emptiness import reshape_to
from onnxopt.analysis.normalizing import replace_layer_norm
from onnxopt.graph.nodes import DYNAMIC, first_input, given_inputs, input_at, operand, opset_of
from onnxopt.graph.ops import REDUCTIONS, SOFTMAXES
from onnxopt.graph.slicing import TO_THE_END
from onnxopt.graph.values import dims, elements, rank, size, static_dim
from onnxopt.interface.opset.spelling import known_operand, respelled
from onnxopt.rewrite import Builder, Declined, Outcome

Adapter: TypeAlias = Callable[[Builder, Node], Outcome]
BY_KIND: dict[str, Adapter] = {}


def _adapts(*kinds: str) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        BY_KIND.update(dict.fromkeys(kinds, adapter))
        return adapter

    return register


def _rises_to(g: Builder, node: Node, opset: int) -> bool:
    return opset_of(node) < opset <= g.opset


def _falls_below(g: Builder, node: Node, opset: int) -> bool:
    return g.opset < opset <= opset_of(node)


@_adapts(*SOFTMAXES)
def _softmax(g: Builder, node: Node) -> Outcome:
    """Adapt a Softmax, which before opset 13 spans all dims from its axis on."""
    x, axis, count = first_input(node), operand(node, "axis"), rank(node.inputs[0])
    if (opset_of(node) < 13) == (g.opset < 13) or axis in (-1, (count or 0) - 1):
        return respelled(g, node)
    if g.opset >= 13:
        flat = g.op(node.op_type, g.op("Flatten", x, axis=axis), like=node, axis=1)
        return g.replace(reshape_to(g, flat, g.op("Shape", x)))
    if count is None:
        return Declined("the rank of its input is not known")
    swap = list(range(count))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    last = g.op(node.op_type, g.op("Transpose", x, perm=swap), like=node, axis=count - 1)
    return g.replace(g.op("Transpose", last, perm=swap))


@_adapts("LayerNormalization")
def _layer_norm(g: Builder, node: Node) -> Outcome:
    """Adapt a LayerNormalization.

    The standard's definition flattens its input, and so can neither broadcast nor restore an empty dim.
    """
    return respelled(g, node) if g.opset >= 17 else replace_layer_norm(g, node)


@_adapts("Upsample", "Resize")
def _resize(g: Builder, node: Node) -> Outcome:
    """Adapt a Resize or an Upsample.

    Before opset 11 its coordinates are asymmetric, and the nearest pixel depends on the direction.
    """
    x, scales, is_nearest = first_input(node), operand(node, "scales"), operand(node, "mode") == "nearest"
    grows = node.op_type == "Upsample" or (isinstance(scales, list) and min(scales, default=0) >= 1)
    shrinks = isinstance(scales, list) and max(scales, default=2) <= 1
    old_way = {
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": ("floor" if grows else "ceil" if shrinks else DYNAMIC) if is_nearest else None,
    }
    is_old, given = opset_of(node) < 11, input_at(node, 1 if opset_of(node) < 11 else 2)
    changes: dict[str, Any] = {"scales": scales if given is None else given if size(given) != 0 else None}
    if g.opset < 11:
        is_alike = is_old or all(way is None or operand(node, name) == way for name, way in old_way.items())
        if (
            not is_alike
            or changes["scales"] is None
            or operand(node, "mode") == "cubic"
            or not (grows or g.opset == 10)
        ):
            return Declined("it samples in a way that came with a later opset")
        changes |= dict.fromkeys((*old_way, "cubic_coeff_a", "sizes"))
        changes["scales"] = changes["scales"] if g.opset > 8 else scales
        return respelled(g, node, "Resize" if g.opset == 10 else "Upsample", [x], **changes)
    way = operand(node, "coordinate_transformation_mode")
    if (way == "tf_half_pixel_for_nn" and g.opset >= 13) or (way == "half_pixel_symmetric" and g.opset < 19):
        return Declined(f"it cannot have {way} there")
    changes |= old_way if is_old else {"roi": input_at(node, 1), "sizes": input_at(node, 3)}
    for name in ("roi", "scales") if g.opset < 13 else ():
        changes[name] = changes.get(name) or np.zeros(0, np.float32)
    return respelled(g, node, "Resize", [x], **changes)


@_adapts("Split")
def _split(g: Builder, node: Node) -> Outcome:
    """Adapt a Split. From opset 18 equal parts are asked for by number, and the last may be short."""
    if operand(node, "split") is not None or (opset_of(node) < 18) == (g.opset < 18):
        return respelled(g, node)
    if g.opset >= 18:
        return respelled(g, node, num_outputs=len(node.outputs))
    sizes = [static_dim(value, operand(node, "axis")) for value in node.outputs]
    is_even = len(set(map(dims, node.outputs))) == 1 and dims(node.outputs[0]) is not None
    return respelled(
        g, node, num_outputs=None, split=None if is_even else DYNAMIC if None in sizes else sizes
    )


@_adapts("Shape")
def _shape(g: Builder, node: Node) -> Outcome:
    if not _falls_below(g, node, 15) or not node.attributes:
        return respelled(g, node)
    whole = g.op("Shape", first_input(node))
    return g.replace(
        g.op("Slice", whole, starts=[operand(node, "start")], ends=[operand(node, "end", TO_THE_END)])
    )


@_adapts("Reshape")
def _reshape(g: Builder, node: Node) -> Outcome:
    target = elements(node.inputs[1])
    is_moot = _falls_below(g, node, 14) and target is not None and 0 not in target
    return respelled(g, node, allowzero=None) if is_moot else respelled(g, node)


@_adapts(*REDUCTIONS)
def _reduction(g: Builder, node: Node) -> Outcome:
    if known_operand(node, "axes") in (None, [], DYNAMIC):
        return respelled(g, node, axes=None) if known_operand(node, "axes") == [] else respelled(g, node)
    return respelled(g, node, noop_with_empty_axes=None)


@_adapts("Slice")
def _slice(g: Builder, node: Node) -> Outcome:
    steps = known_operand(node, "steps")
    return (
        respelled(g, node, steps=None)
        if steps is not DYNAMIC and set(steps or [1]) == {1} and g.opset < 10
        else respelled(g, node)
    )


@_adapts("TopK")
def _top_k(g: Builder, node: Node) -> Outcome:
    return respelled(g, node, K=[operand(node, "K")]) if _rises_to(g, node, 10) else respelled(g, node)


@_adapts("Dropout")
def _dropout(g: Builder, node: Node) -> Outcome:
    is_moot = _falls_below(g, node, 12) and not operand(node, "training_mode")
    return respelled(g, node, training_mode=None, ratio=None, seed=None) if is_moot else respelled(g, node)


@_adapts("Scatter", "ScatterElements")
def _scatter(g: Builder, node: Node) -> Outcome:
    return respelled(g, node, "Scatter" if g.opset < 11 else "ScatterElements")


@_adapts("RoiAlign")
def _roi_align(g: Builder, node: Node) -> Outcome:
    """Adapt a RoiAlign. Opset 16 changed the default of where a pixel's centre lies."""
    if _rises_to(g, node, 16):
        return respelled(g, node, coordinate_transformation_mode="output_half_pixel")
    if not _falls_below(g, node, 16):
        return respelled(g, node)
    way = operand(node, "coordinate_transformation_mode")
    return respelled(g, node, coordinate_transformation_mode=None if way == "output_half_pixel" else way)


@_adapts("GridSample")
def _grid_sample(g: Builder, node: Node) -> Outcome:
    """Adapt a GridSample. Before opset 20 it takes images only, and its modes are named for them."""
    mode = operand(node, "mode").removeprefix("bi")
    if _falls_below(g, node, 20) and rank(node.inputs[0]) != 4:
        return Declined("it takes only images there")
    return respelled(g, node, mode=f"bi{mode}" if g.opset < 20 and mode != "nearest" else mode)


@_adapts("DFT")
def _fourier(g: Builder, node: Node) -> Outcome:
    """Adapt a DFT. Opset 20 changed the default axis."""
    return respelled(g, node, axis=operand(node, "axis", -2))


@_adapts("QuantizeLinear", "DequantizeLinear")
def _quantizer(g: Builder, node: Node) -> Outcome:
    if not _falls_below(g, node, 13):
        return respelled(g, node)
    is_whole = size(given_inputs(node)[1]) == 1
    return (
        respelled(g, node, axis=None) if is_whole else Declined("it has one scale for the whole tensor there")
    )


@_adapts("Max", "Min", "Mean", "Sum")
def _variadic(g: Builder, node: Node) -> Outcome:
    if _falls_below(g, node, 8) and len(set(map(dims, node.inputs))) > 1:
        return Declined("it does not broadcast there")
    return respelled(g, node)
