"""Along which axes an op works lane by lane: row by row, or channel by channel.

Slicing, tiling, padding or dropping lanes commutes with such an op, so every rule that moves one of those
through a graph asks here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from onnx_ir import Node

from onnxopt.analysis.subaxis import axis_after_reshape
from onnxopt.graph.nodes import DYNAMIC, Dynamic, input_at, kind, operand, opset_of, perm_of
from onnxopt.graph.ops import (
    BROADCASTING,
    CONVOLUTIONS,
    GLOBAL_POOLS,
    POOLS,
    RECURRENT,
    REDUCTIONS,
    SOFTMAXES,
    UNARY,
)
from onnxopt.graph.values import dims, rank, size, static_dim

# For each input, its axis that runs along the lanes, or None if all lanes share it. An axis whose size is
# symbolic, and is not the output's own symbol, may turn out to be 1 and be broadcast.
Lanes: TypeAlias = tuple[int | None, ...]
# The same by input index, without the inputs that all lanes share. None if lanes are mixed.
_Sources: TypeAlias = Mapping[int, int | None] | None
# Is given a node, an axis of its result, and the rank of that.
_Entry: TypeAlias = Callable[[Node, int, int], _Sources]

_DIMS_OPERANDS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3}
_TABLE: dict[str, _Entry] = {}


def lanes(node: Node, axis: int, output: int = 0) -> Lanes | None:
    """How slice i of an output, along `axis` (0 or more), comes from slice i of the inputs.

    None if slices are mixed, or if that is not known. Weights are inputs too: the columns of a MatMul run
    along its second operand alone. The operand that `dims_operand` names is the caller's to rewrite.
    """
    entry, count = _TABLE.get(kind(node)), rank(node.outputs[output])
    if entry is None or count is None or not 0 <= axis < count:
        return None
    if (sources := entry(node, axis, count)) is None:
        return None
    return tuple(None if value is None else sources.get(index) for index, value in enumerate(node.inputs))


def dims_operand(node: Node) -> int | None:
    """The index of the input that spells out the dims of the result, if there is one."""
    index = _DIMS_OPERANDS.get(kind(node))
    return None if index is None or input_at(node, index) is None else index


def _entry(*kinds: str | Iterable[str]) -> Callable[[_Entry], _Entry]:
    def register(entry: _Entry) -> _Entry:
        for names in kinds:
            _TABLE.update(dict.fromkeys([names] if isinstance(names, str) else names, entry))
        return entry

    return register


def _aligned(node: Node, indices: Iterable[int], from_end: int) -> _Sources:
    """The axes of inputs that are broadcast against the result."""
    shapes = {index: dims(value) for index in indices if (value := input_at(node, index)) is not None}
    if None in shapes.values():
        return None
    return {i: len(s) + from_end for i, s in shapes.items() if s and len(s) >= -from_end and s[from_end] != 1}


def _untouched(axis: int, count: int, axes: int | list[int] | Dynamic | None) -> _Sources:
    """The axes of the inputs of an op that acts along `axes` of its first input, and keeps the rank."""
    if axes is None or isinstance(axes, Dynamic):
        return None
    return None if axis in [a % count for a in (axes if isinstance(axes, list) else [axes])] else {0: axis}


@_entry(UNARY, "CastLike")
def _unary(_node: Node, axis: int, _count: int) -> _Sources:
    return {0: axis}


@_entry(BROADCASTING, "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _broadcasting(node: Node, axis: int, count: int) -> _Sources:
    return _aligned(node, range(len(node.inputs)), axis - count)


@_entry("Expand")
def _expand(node: Node, axis: int, count: int) -> _Sources:
    return _aligned(node, [0], axis - count)


@_entry("ConstantOfShape")
def _fill(_node: Node, _axis: int, _count: int) -> _Sources:
    return {}


@_entry("QuantizeLinear", "DequantizeLinear")
def _quantizer(node: Node, axis: int, count: int) -> _Sources:
    scale, along = input_at(node, 1), operand(node, "axis", 1) % count
    if operand(node, "block_size"):
        return None if axis == along else dict.fromkeys(range(3), axis)
    if scale is None or rank(scale) is None:
        return None
    return {0: axis} if axis != along or size(scale) == 1 else {0: axis, 1: 0, 2: 0}


@_entry("MatMul", "MatMulInteger", "QLinearMatMul")
def _matmul(node: Node, axis: int, count: int) -> _Sources:
    second = 3 if kind(node) == "QLinearMatMul" else 1
    left, right = rank(node.inputs[0]), rank(node.inputs[second])
    if left is None or right is None:
        return None
    settings = [value for index, value in enumerate(node.inputs) if value and index not in (0, second)]
    if any(size(value) != 1 for value in settings):
        # Scales and zero points of the columns are the usual case, and leave the rows alone.
        of_rows = [input_at(node, index) for index in ((1, 2, 6, 7) if second == 3 else (2,))]
        if axis == count - 1 or right != 2 or any(value and size(value) != 1 for value in of_rows):
            return None
    # A vector operand has no axis in the result.
    stacked = count - (left > 1) - (right > 1)
    if axis >= stacked:
        return {0: left - 2} if axis == stacked and left > 1 else {second: right - 1}
    own = {index: n - 2 - stacked + axis for index, n in ((0, left), (second, right))}
    return {i: at for i, at in own.items() if at >= 0 and static_dim(node.inputs[i], at) != 1}


@_entry("Gemm", "com.microsoft.FusedGemm")
def _gemm(node: Node, axis: int, _count: int) -> _Sources:
    bias, is_transposed = _aligned(node, [2], axis - 2), operand(node, ("transA", "transB")[axis], 0)
    return None if bias is None else {axis: 1 - axis if is_transposed else axis, **bias}


@_entry("Einsum")
def _einsum(node: Node, axis: int, _count: int) -> _Sources:
    operands, arrow, result = operand(node, "equation").replace(" ", "").partition("->")
    if not arrow or "." in operands:
        return None
    terms, letter = operands.split(","), result[axis]
    if any(term.count(letter) > 1 for term in terms):
        return None
    own = {index: term.index(letter) for index, term in enumerate(terms) if letter in term}
    return {index: at for index, at in own.items() if static_dim(node.inputs[index], at) != 1}


@_entry(CONVOLUTIONS, "ConvTranspose", "GroupNormalization", "LRN", "DepthToSpace", "SpaceToDepth")
def _by_sample(node: Node, axis: int, _count: int) -> _Sources:
    return {0: 0} if axis == 0 and len(node.inputs) <= 3 else None


@_entry(POOLS, GLOBAL_POOLS)
def _pool(node: Node, axis: int, _count: int) -> _Sources:
    return {0: axis} if axis < 2 and len(node.outputs) == 1 else None


@_entry("BatchNormalization")
def _batch_norm(node: Node, axis: int, _count: int) -> _Sources:
    if len(node.outputs) > 1 or operand(node, "training_mode") or not operand(node, "spatial", 1):
        return None
    return {0: 1, 1: 0, 2: 0, 3: 0, 4: 0} if axis == 1 else {0: axis}


@_entry("InstanceNormalization")
def _instance_norm(_node: Node, axis: int, _count: int) -> _Sources:
    return {0: {0: 0}, 1: {0: 1, 1: 0, 2: 0}}.get(axis)


@_entry("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm(node: Node, axis: int, count: int) -> _Sources:
    affine = _aligned(node, [1, 2], axis - count)
    return {0: axis, **affine} if affine is not None and axis < operand(node, "axis", -1) % count else None


@_entry(SOFTMAXES)
def _softmax(node: Node, axis: int, count: int) -> _Sources:
    along = operand(node, "axis") % count
    return {0: axis} if axis < along or (axis > along and opset_of(node) >= 13) else None


@_entry("CumSum", "LpNormalization", "Split", "TopK")
def _along_one_axis(node: Node, axis: int, count: int) -> _Sources:
    return _untouched(axis, count, operand(node, "axis"))


@_entry("Trilu")
def _triangle(_node: Node, axis: int, count: int) -> _Sources:
    return _untouched(axis, count, [-2, -1])


@_entry("Slice")
def _slice(node: Node, axis: int, count: int) -> _Sources:
    axes = operand(node, "axes")
    if axes is None:
        length = static_dim(node.inputs[1], 0) if len(node.inputs) > 1 else len(operand(node, "starts"))
        axes = None if length is None else list(range(length))
    return _untouched(axis, count, axes)


@_entry("Pad")
def _pad(node: Node, axis: int, count: int) -> _Sources:
    pads, axes = operand(node, "pads"), operand(node, "axes") or range(count)
    if DYNAMIC in (pads, axes):
        return None
    return _untouched(axis, count, [a for index, a in enumerate(axes) if any(pads[index :: len(axes)])])


@_entry("Tile")
def _tile(node: Node, axis: int, _count: int) -> _Sources:
    repeats = operand(node, "repeats")
    return {0: axis} if repeats is not DYNAMIC and repeats[axis] == 1 else None


@_entry("Resize", "Upsample")
def _resize(node: Node, axis: int, count: int) -> _Sources:
    # The other modes crop or shift even an axis whose scale is 1.
    if operand(node, "coordinate_transformation_mode", "").startswith("tf_") or operand(node, "axes"):
        return None
    if dims_operand(node) is None:
        scales = operand(node, "scales")
        return {0: axis} if scales is not DYNAMIC and len(scales) == count and scales[axis] == 1 else None
    source, result = dims(node.inputs[0]), dims(node.outputs[0])
    is_kept = source and result and source[axis] == result[axis]
    return (
        {0: axis} if is_kept and operand(node, "keep_aspect_ratio_policy", "stretch") == "stretch" else None
    )


@_entry(REDUCTIONS, "ArgMax", "ArgMin", "Squeeze")
def _reduction(node: Node, axis: int, _count: int) -> _Sources:
    axes = [operand(node, "axis")] if kind(node).startswith("Arg") else operand(node, "axes")
    if not axes or axes is DYNAMIC or (source := rank(node.inputs[0])) is None:
        return None
    reduced = {each % source for each in axes}
    kept = [each for each in range(source) if each not in reduced or operand(node, "keepdims")]
    return None if kept[axis] in reduced else {0: kept[axis]}


@_entry("Unsqueeze", "OneHot")
def _new_axes(node: Node, axis: int, count: int) -> _Sources:
    axes = [operand(node, "axis")] if kind(node) == "OneHot" else operand(node, "axes")
    if _untouched(axis, count, axes) is None:
        return None
    return {0: axis - sum(each % count < axis for each in (axes if isinstance(axes, list) else [axes]))}


@_entry("Reshape", "Flatten")
def _reshape(node: Node, axis: int, _count: int) -> _Sources:
    source, result = dims(node.inputs[0]), dims(node.outputs[0])
    if source is None or result is None or (at := axis_after_reshape(axis, result, source)) is None:
        return None
    return {0: at}


@_entry("Transpose")
def _transpose(node: Node, axis: int, _count: int) -> _Sources:
    return {0: perm[axis]} if (perm := perm_of(node)) else None


@_entry("Concat")
def _concat(node: Node, axis: int, count: int) -> _Sources:
    return None if operand(node, "axis") % count == axis else dict.fromkeys(range(len(node.inputs)), axis)


@_entry("Gather")
def _gather(node: Node, axis: int, count: int) -> _Sources:
    if (data := rank(node.inputs[0])) is None:
        return None
    along, indices = operand(node, "axis") % data, count - data + 1
    if along <= axis < along + indices:
        return {1: axis - along}
    return {0: axis if axis < along else axis - indices + 1}


@_entry("GatherElements")
def _gather_elements(node: Node, axis: int, count: int) -> _Sources:
    if operand(node, "axis") % count == axis:
        return {1: axis}
    # The indices may be shorter than the data.
    data, indices = (dims(value) for value in node.inputs)
    return {0: axis, 1: axis} if data and indices and data[axis] == indices[axis] else None


@_entry(RECURRENT)
def _recurrent(node: Node, axis: int, count: int) -> _Sources:
    """The batch axes of a recurrent layer's inputs.

    Its results and its last states have it at different axes.
    """
    batch = 0 if operand(node, "layout") else 1
    return {0: batch, 4: 0, 5: batch, 6: batch} if axis == (batch and count - 2) else None
