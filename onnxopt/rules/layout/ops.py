"""Each op in another layout: whether it can run there, at what price, and with which operands.

An op is layout-free (it works element by element), convertible (its operands name axes), or blocking.
Throughout, the op is to read Transpose(x, perm) in place of x.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import Affine, as_affine, narrowed
from onnxopt.analysis.views import Perm, inverse, to_channels_first
from onnxopt.graph.nodes import (
    DYNAMIC,
    first_input,
    given_inputs,
    input_at,
    kind,
    operand,
    opset_of,
    signature_of,
)
from onnxopt.graph.ops import (
    BROADCASTING,
    DEQUANTIZE,
    QUANTIZE,
    QUANTIZED_BINARY,
    QUANTIZED_UNARY,
    REDUCTIONS,
    RESIZES,
    SHUFFLES,
    SOFTMAXES,
    UNARY,
    is_tiny_type,
)
from onnxopt.graph.values import dims, is_constant, is_float, numpy_dtype, rank, size, static_dim
from onnxopt.rewrite import Builder
from onnxopt.rules.layout.shuffles import channels_last_shuffle

_ARG_REDUCTIONS = frozenset({"ArgMax", "ArgMin"})
_ALONG_AN_AXIS = SOFTMAXES | _ARG_REDUCTIONS | {"Concat", "Gather", "LpNormalization", "Split"}
# The operands that hold an entry for each axis, or two halves that do, unless `axes` says otherwise.
_BY_AXIS = {
    "Pad": ("pads",),
    "Resize": ("roi", "scales", "sizes"),
    "Tile": ("repeats",),
    "Upsample": ("scales",),
}
_KNOWN = UNARY | BROADCASTING | REDUCTIONS | QUANTIZE | DEQUANTIZE | _ALONG_AN_AXIS
_KNOWN |= {*_BY_AXIS, "BatchNormalization", "GlobalAveragePool", "Shape", "Slice"}
_KNOWN |= QUANTIZED_UNARY | QUANTIZED_BINARY | SHUFFLES


def data_inputs(node: Node) -> list[Value]:
    """The inputs that have a layout. The others are settings."""
    return [value for value in node.inputs[_data(node)] if value is not None]


def _data(node: Node) -> slice:
    if kind(node) in QUANTIZED_BINARY:
        return slice(0, 4, 3)
    return slice(None if kind(node) in BROADCASTING or kind(node) == "Concat" else 1)


def obstacle(node: Node, perm: Perm) -> str | None:
    """Why the node blocks, as the end of a sentence about it."""
    op = kind(node)
    if op not in _KNOWN:
        return "takes its layout as it is"
    ranks = [rank(value) for value in data_inputs(node)]
    if None in ranks or max(filter(None, ranks), default=0) != len(perm):
        return "works at another rank, or an unknown one"
    if any(rank(value) is None for value in node.outputs) or operand(node, "axes") is DYNAMIC:
        return "has axes that are known only at run time"
    if any(is_tiny_type(v) and not is_constant(v) for v in (*data_inputs(node), *node.outputs)):
        return "works on a type that not every opset can transpose"
    if op in SOFTMAXES and opset_of(node) < 13:
        start = operand(node, "axis") % len(perm)
        if perm[start:] != tuple(range(start, len(perm))):
            return "spans all axes from its own on, before opset 13"
    if op == "Slice" and not _named_axes(node, len(perm)):
        return "has axes that are known only at run time"
    if op == "Gather" and rank(node.inputs[1]) not in (0, 1):
        return "has indices with axes of their own"
    if op in RESIZES and operand(node, "mode") != "nearest":
        if not _resizes_planes(node, perm):
            return "interpolates, which runtimes do only on the last axes"
        if not is_float(node.outputs[0]):
            return "interpolates integers, which runtimes round differently in each layout"
    if op in QUANTIZE | DEQUANTIZE and (operand(node, "block_size") or rank(node.inputs[1]) not in (0, 1)):
        return "quantizes by blocks"
    if op in SHUFFLES and (inverse(perm) != to_channels_first(4) or not static_dim(first_input(node), 1)):
        return "runs only channels first, or channels last with a static number of them"
    if op == "BatchNormalization" and _scale_and_shift(node) is None:
        return "has statistics that are not constant"
    if any(_is_of_unknown_length(node, name) for name in _BY_AXIS.get(op, ())):
        return "has an operand of unknown length"
    return None


def extra_passes(node: Node, perm: Perm) -> int:
    """How much slower the node gets, in Transposes of its data: kernels care where their axis is."""
    op, last = kind(node), len(perm) - 1
    if perm[last] == last:
        return 0
    if op in ("ReduceMax", "ReduceMin"):
        # Their kernels are many times slower unless the last axis is among those reduced.
        axes = _named_axes(node, len(perm))
        return 8 if last in axes and perm[last] not in axes else 0
    if op in SOFTMAXES | REDUCTIONS | _ARG_REDUCTIONS | {"LpNormalization"}:
        # A Softmax transposes its data there and back. A reduction may be part of a norm that runs fused.
        passes = 2 if op in SOFTMAXES else 3
        return passes if _named_axes(node, len(perm)) == [last] else 0
    if op == "Gather":
        return 2 if _named_axes(node, len(perm)) == [perm[last]] else 0
    if op in RESIZES:
        return 0 if _resizes_planes(node, perm) else 2
    return int(op in SHUFFLES or op == "BatchNormalization")


def result_perm(node: Node, perm: Perm) -> Perm:
    """The converted node gives Transpose(y, result_perm) in place of y."""
    if kind(node) == "Shape":
        return (0,)
    if rank(node.outputs[0]) == len(perm):
        return perm
    gone = _named_axes(node, len(perm)) or range(len(perm))
    kept = [axis for axis in range(len(perm)) if axis not in gone]
    return tuple(kept.index(axis) for axis in perm if axis in kept)


def convert(g: Builder, node: Node, data: list[Value], perm: Perm) -> list[Value]:
    """The node's outputs, computed from `data`, which is in the new layout."""
    op, place = kind(node), inverse(perm)
    if op == "Shape":
        wanted = place[operand(node, "start", 0) : operand(node, "end")]
        return [g.op("Gather", g.op("Shape", data[0]), np.array(wanted, np.int64), axis=0)]
    if op == "GlobalAveragePool":
        return [g.op("ReduceMean", data[0], like=node, axes=sorted(place[2:]))]
    if op == "BatchNormalization":
        scale, shift = (array[None].transpose(perm) for array in _scale_and_shift(node) or ())
        return [g.op("Add", g.op("Mul", data[0], scale), shift)]
    if op in SHUFFLES:
        return [channels_last_shuffle(g, node, data[0])]
    inputs = list(node.inputs)
    inputs[_data(node)] = data
    return list(g.node(op, *inputs, like=node, **_settings(g, node, perm)).outputs)


def _settings(g: Builder, node: Node, perm: Perm) -> dict[str, Any]:
    op = kind(node)
    if axes := [perm.index(axis) for axis in _named_axes(node, len(perm))]:
        if op in _ALONG_AN_AXIS | QUANTIZE | DEQUANTIZE:
            return {"axis": axes[0]}
        return {"axes": sorted(axes) if op in REDUCTIONS else axes}
    return {name: _reordered(g, node, name, perm) for name in _BY_AXIS.get(op, ()) if _length(node, name)}


def _named_axes(node: Node, count: int) -> list[int]:
    op = kind(node)
    if op in _ALONG_AN_AXIS or (op in QUANTIZE | DEQUANTIZE and size(given_inputs(node)[1]) != 1):
        return [operand(node, "axis", 1) % count]
    implied = range(_length(node, "starts") or 0) if op == "Slice" else ()
    return [axis % count for axis in operand(node, "axes") or implied]


def _vector(node: Node, name: str) -> Value | None:
    known = signature_of(node)
    return input_at(node, known.inputs.index(name)) if known and name in known.inputs else None


def _length(node: Node, name: str) -> int | None:
    vector = _vector(node, name)
    return len(operand(node, name) or ()) if vector is None else static_dim(vector, 0)


def _is_of_unknown_length(node: Node, name: str) -> bool:
    return _length(node, name) is None and not operand(node, "axes")


def _reordered(g: Builder, node: Node, name: str, perm: Perm) -> Any:
    order = [half + axis for half in range(0, _length(node, name) or 0, len(perm)) for axis in perm]
    vector, entries = _vector(node, name), operand(node, name)
    if entries is DYNAMIC:
        return g.op("Gather", vector, np.array(order, np.int64), axis=0)
    return np.array(entries, None if vector is None else numpy_dtype(vector))[order]


def _resizes_planes(resize: Node, perm: Perm) -> bool:
    """Whether the two axes that would come first are sure to be left alone."""
    scales, axes = operand(resize, "scales"), _named_axes(resize, len(perm)) or range(len(perm))
    if scales and scales is not DYNAMIC:
        return all(scale == 1 for axis, scale in zip(axes, scales, strict=False) if axis in perm[:2])
    before, after = dims(first_input(resize)) or (), dims(resize.outputs[0]) or ()
    return all(axis not in axes or before[axis] == after[axis] for axis in perm[:2])


def _scale_and_shift(norm: Node) -> list[Any] | None:
    affine: Affine | None = as_affine(norm)
    arrays = [] if affine is None else [narrowed(array, affine.x) for array in (affine.scale, affine.shift)]
    return arrays if arrays and all(array is not None for array in arrays) else None
