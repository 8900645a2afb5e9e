from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.analysis.affine import ARITHMETIC, Affine, as_affine, narrowed
from onnxopt.analysis.emptiness import never_empty
from onnxopt.analysis.moments import NORMS, ROOTS, Norm, norms_at
from onnxopt.analysis.normalizing import normalized
from onnxopt.graph.nodes import first_input, kind
from onnxopt.graph.values import FLOAT, Array, dims, only_reader, rank, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule

# These ops take their statistics in float32, which would cost a float64 its digits.
_TYPES = (FLOAT, ir.DataType.FLOAT16)
_CANCELS = Declined("its variance, E[x²] − mean², is rounding noise where the positions are all alike")


@rule(op(ROOTS | NORMS, name="core"))
def group_norm(g: Builder, core: Node) -> Outcome:
    """Reshape(norm(Reshape(x, [N, G, ...]))) · γ + β = GroupNormalization(x, γ, β), from opset 21.

    Channels may be first or last. ONNX Runtime has no kernel for the op, so only the portable target gets it.
    The runtime then expands it, and loses digits where a group's mean is hundreds of times its spread.
    """
    if not g.has("GroupNormalization") or g.opset < 21:
        return None
    for norm in norms_at(core):
        split, join = norm.x.producer(), only_reader(norm.result)
        if split is None or join is None or not kind(split) == kind(join) == "Reshape" or not norm.is_centred:
            continue
        x = first_input(split)
        if x.dtype != FLOAT or (rank(x) or 0) < 3 or dims(x) != dims(join.outputs[0]):
            continue
        if (grouping := _grouping(x, norm)) is None:
            continue
        if norm.cancels_on_flat_input:
            return _CANCELS
        if not never_empty(norm.x, range(rank(norm.x) or 0)):
            return Declined("the input may be empty, which GroupNormalization rejects")
        axis, groups, scale, shift = grouping
        whole = replace(
            norm, x=x, result=join.outputs[0], nodes=[split, *norm.nodes, join], scale=scale, shift=shift
        )
        while (later := as_affine(only_reader(whole.result))) and whole.then(later).parameters((axis,)):
            whole = whole.then(later)
        order = [0, axis, *(other for other in range(1, rank(x) or 0) if other != axis)]
        result = _apply(g, "GroupNormalization", whole, order, (axis,), num_groups=groups)
        return None if result is None else _replace(g, whole, result)
    return None


def _grouping(x: Value, norm: Norm) -> tuple[int, int, Array, Array] | None:
    """The channel axis of x, the number of groups, and the norm's scale and shift by channel."""
    outer, inner = dims(x) or (), dims(norm.x) or ()
    kept = [axis for axis in range(len(inner)) if axis not in norm.axes]
    if len(kept) != 2 or kept[0] != 0 or inner[0] != outer[0]:
        return None
    axis = 1 if kept[1] == 1 else len(outer) - 1
    groups, channels = static_dim(norm.x, kept[1]), static_dim(x, axis)
    if not groups or not channels or channels % groups:
        return None
    is_split = inner[kept[1] + 1 :][:1] == (channels // groups,)
    if axis != 1 and not (is_split and kept[1] == len(inner) - 2):
        return None
    if (found := norm.parameters((kept[1], kept[1] + 1) if is_split else (kept[1],))) is None:
        return None
    shape = (channels, *[1] * (len(outer) - 1 - axis))
    scale, shift = (np.repeat(array.ravel(), channels // array.size).reshape(shape) for array in found)
    return axis, groups, scale, shift


@rule(op(ROOTS, name="root"))
def normalization(g: Builder, root: Node) -> Outcome:
    """γ · (x − mean) / √(var + ε) + β = LayerNormalization, RMSNormalization or InstanceNormalization

    The arithmetic is multiplied out, so its grouping does not matter, nor, over the last axis, whether the
    variance is taken as E[(x − mean)²] or as E[x²] − mean². Where the opset lacks the op, a longer spelling
    becomes PyTorch's, which is the one that runtimes fuse.
    """
    norms = norms_at(root)
    if not norms:
        return None
    if norms[0].cancels_on_flat_input:
        return _CANCELS
    for norm in norms:
        if norm.is_centred == norms[0].is_centred and (result := _as_op(g, norm)) is not None:
            return _replace(g, norm, result)
    norm = norms[0]
    needed = (7 if norm.is_centred else 5) + bool(np.any(norm.scale != 1)) + bool(np.any(norm.shift))
    if len(norm.nodes) > needed and norm.x.dtype == FLOAT and (result := _spelled_out(g, norm)) is not None:
        return _replace(g, norm, result)
    if _fits_instance_norm(norm) and not never_empty(norm.x, norm.axes):
        return Declined("the axes of the norm may be empty, which InstanceNormalization does not survive")
    return Declined(f"opset {g.opset} has no op for a norm over these axes, of this type and size")


@rule(op(ARITHMETIC, op(NORMS, name="core"), name="last"))
def fold_into_norm(g: Builder, core: Node, last: Node) -> Outcome:
    """s · norm(x, γ, β) + c = norm(x, s·γ, s·β + c)"""
    norms, later = norms_at(core), as_affine(last)
    if not norms or later is None or (not norms[0].is_centred and later.shifts):
        return None
    norm = norms[0].then(later)
    along = (1,) if kind(core) == "InstanceNormalization" else norm.axes
    result = _apply(g, kind(core), norm, range(rank(norm.x) or 0), along, like=core)
    return None if result is None else g.replace(result)


def _replace(g: Builder, norm: Norm, result: Value) -> Outcome:
    g.consume(*norm.nodes)
    return g.replace_values({norm.result: result})


def _fits_instance_norm(norm: Norm) -> bool:
    # Over one axis, that axis holds the features, and the norm is no instance norm unless γ says so.
    is_spatial = len(norm.axes) > 1 or norm.parameters(norm.axes) is None
    keeps_batch_and_channels = (rank(norm.x) or 0) - len(norm.axes) == 2 and 0 not in norm.axes
    return norm.is_centred and is_spatial and keeps_batch_and_channels and norm.x.dtype == FLOAT


def _as_op(g: Builder, norm: Norm) -> Value | None:
    count = rank(norm.x) or 0
    kept = [axis for axis in range(count) if axis not in norm.axes]
    order = [*kept, *norm.axes]
    layer_op = "LayerNormalization" if norm.is_centred else "RMSNormalization"
    fits_layer = g.has(layer_op) and norm.x.dtype in _TYPES and norm.parameters(norm.axes) is not None
    if _fits_instance_norm(norm) and never_empty(norm.x, norm.axes):
        result = _apply(g, "InstanceNormalization", norm, order, (kept[1],))
        if result is not None:
            return result
    if not fits_layer or (not norm.is_centred and norm.shift.any()):
        return None
    return _apply(g, layer_op, norm, order, norm.axes, axis=-len(norm.axes))


def _apply(
    g: Builder, op_type: str, norm: Norm, order: Sequence[int], along: tuple[int, ...], **settings: Any
) -> Value | None:
    """The op, on x with its axes in this order. None unless scale and shift vary only `along` these axes."""
    if (parameters := norm.parameters(along)) is None:
        return None
    scale, shift = (narrowed(array, norm.x) for array in parameters)
    if scale is None or shift is None:
        return None
    omits_shift = op_type in ("LayerNormalization", "RMSNormalization") and not shift.any()
    moves = list(order) != sorted(order)
    x = g.op("Transpose", norm.x, perm=order) if moves else norm.x
    result = g.op(op_type, x, scale, None if omits_shift else shift, epsilon=norm.epsilon, **settings)
    return g.op("Transpose", result, perm=np.argsort(order)) if moves else result


def _spelled_out(g: Builder, norm: Norm) -> Value | None:
    unit = normalized(g, norm.x, norm.axes, norm.epsilon, is_centred=norm.is_centred).result
    return Affine(unit, _without_leading_ones(norm.scale), _without_leading_ones(norm.shift)).build(g)


def _without_leading_ones(array: Array) -> Array:
    return array.reshape(list(itertools.dropwhile(lambda dim: dim == 1, array.shape)))
