"""The dims of results as expressions, where ONNX's inference gives up on anything but numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import Graph, Node

from onnxopt.graph.equation import einsum_labels
from onnxopt.graph.nodes import DYNAMIC, given_inputs, input_at, kind, operand, owner, symbolic_operand
from onnxopt.graph.ops import BROADCASTING, CONVOLUTIONS, POOLS, UNARY
from onnxopt.graph.shapes.facts import Misfit, Partial
from onnxopt.graph.shapes.symbols import (
    Dim,
    Symbolic,
    age,
    are_related,
    at_most,
    broadcast,
    function_of,
    maximum,
    note_not_negative,
    product,
    quotient,
)
from onnxopt.graph.slicing import sliced_length, slices
from onnxopt.graph.values import Dims, dims, elements, scalar
from onnxopt.graph.window import window

# Is given the node and the dims of its first input.
Formula: TypeAlias = Callable[[Node, Dims], Partial]
_FORMULAS: dict[str, Formula] = {}


def by_formula(node: Node) -> list[Partial]:
    """The dims of the node's leading outputs."""
    op, source = kind(node), dims(input_at(node, 0))
    if op == "Split" and source is not None:
        return _split(node, source)
    if op in _FORMULAS and (source is not None or op in ("Reshape", *CONVOLUTIONS)):
        return [_FORMULAS[op](node, source or ())] * (len(node.outputs) if op in POOLS else 1)
    return []


def _formula(*kinds: str) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        _FORMULAS.update(dict.fromkeys(kinds, function))
        return function

    return register


def broadcast_dims(shapes: Iterable[Sequence[Dim | None] | None]) -> Partial:
    given = list(shapes)
    known = [shape for shape in given if shape is not None]
    if len(known) < len(given):
        return None
    result: list[Dim | None] = []
    for axis in range(-max(map(len, known)), 0):
        sizes = [shape[axis] for shape in known if len(shape) >= -axis]
        joint = broadcast(size for size in sizes if size is not None)
        result.append(None if None in sizes and (joint == 1 or not isinstance(joint, int)) else joint)
    return result


def product_dims(a: Sequence[Dim] | None, b: Sequence[Dim] | None) -> Partial:
    """The dims of MatMul(a, b)."""
    if not a or not b:
        return None
    depths = (a[-1], b[max(len(b) - 2, 0)])
    if all(isinstance(depth, int) for depth in depths) and depths[0] != depths[1]:
        raise Misfit
    return [*(broadcast_dims([a[:-2], b[:-2]]) or ()), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())]


@_formula(*UNARY, "GroupNormalization", "MeanVarianceNormalization")
def _same(node: Node, source: Dims) -> Partial:
    return source


@_formula(*BROADCASTING - {"PRelu"})
def _broadcasting(node: Node, source: Dims) -> Partial:
    if kind(node) in ("Div", "Mod") and 0 in (elements(node.inputs[1]) or ()):
        raise Misfit  # Only integers have elements.
    return broadcast_dims(map(dims, given_inputs(node)))


@_formula("MatMul", "MatMulInteger")
def _matmul(node: Node, source: Dims) -> Partial:
    return product_dims(source, dims(node.inputs[1]))


@_formula("Einsum")
def _einsum(node: Node, source: Dims) -> Partial:
    if (labels := einsum_labels(node)) is None:
        return None
    terms, result = labels
    axes = [
        dict(zip(term, dims(value) or (), strict=True))
        for term, value in zip(terms, node.inputs, strict=True)
    ]
    columns = ([sizes[label] for sizes in axes if label in sizes] for label in result)
    # ONNX takes a leading 1 for the size, and a runtime may reject a file that states another number.
    return [None if sizes[0] == 1 and len(set(sizes)) > 1 else broadcast(sizes) for sizes in columns]


@_formula("Expand")
def _expand(node: Node, source: Dims) -> Partial:
    return broadcast_dims([source, elements(node.inputs[1])])


@_formula("ConstantOfShape")
def _filled(node: Node, source: Dims) -> Partial:
    return elements(node.inputs[0])


@_formula("Reshape")
def _reshape(node: Node, source: Dims) -> Partial:
    target, has_rank = elements(node.inputs[1]), dims(node.inputs[0]) is not None
    if target is None:
        return None
    result = list(target)
    for axis, size in enumerate(() if operand(node, "allowzero") else target):
        if size == 0:
            result[axis] = source[axis] if has_rank else None
        elif isinstance(size, Symbolic) and axis < len(source) and not at_most(1, size):
            # An entry that comes from elsewhere can be 0 while the tensor is full, and then copies a dim.
            is_own = are_related(size, product(source))
            result[axis] = size if is_own else function_of("first nonzero", size, source[axis])
    rest = [size for size in result if size is not None and size != -1]
    if -1 not in result and None not in result:
        return result
    # Whatever a single open entry holds, the number of elements decides its size.
    missing = None
    if has_rank and len(rest) == len(result) - 1 and (known := product(rest)) != 0:
        total = product(source)
        missing = quotient(total, known)
        # The node may have had a target that said more.
        if missing is None and -1 in result and dims(node.outputs[0]) is None:
            missing = total // known if isinstance(known, int) else function_of("quotient", total, known)
    return [missing if size in (None, -1) else size for size in result]


@_formula("Flatten")
def _flatten(node: Node, source: Dims) -> Partial:
    axis = operand(node, "axis")
    return [product(source[:axis]), product(source[axis:])]


@_formula("Concat")
def _concat(node: Node, source: Dims) -> Partial:
    shapes = [shape for shape in map(dims, node.inputs) if shape is not None]
    columns, axis = list(zip(*shapes, strict=True)), operand(node, "axis")
    # The op proves the other dims equal, and the eldest symbol is the one that most values know.
    result: list[Dim | None] = [min(column, key=age) for column in columns]
    result[axis] = sum(columns[axis]) if len(shapes) == len(node.inputs) else None
    return result


def _split(node: Node, source: Dims) -> list[Partial]:
    axis, sizes = range(len(source))[operand(node, "axis")], symbolic_operand(node, "split")
    if sizes is None:
        sizes = [quotient(source[axis], len(node.outputs))] * len(node.outputs)
    return [] if sizes is DYNAMIC else [[*source[:axis], size, *source[axis + 1 :]] for size in sizes]


@_formula("Slice")
def _slice(node: Node, source: Dims) -> Partial:
    axes = operand(node, "axes")
    if isinstance(axes, list) and not all(-len(source) <= axis < len(source) for axis in axes):
        raise Misfit
    cuts = slices(node)
    if cuts is None:
        return [None] * len(source)
    return [sliced_length(cuts[axis], size) if axis in cuts else size for axis, size in enumerate(source)]


@_formula("Pad")
def _pad(node: Node, source: Dims) -> Partial:
    pads, axes = symbolic_operand(node, "pads"), operand(node, "axes") or range(len(source))
    if pads is DYNAMIC or axes is DYNAMIC:
        return [None] * len(source)
    result: list[Dim | None] = list(source)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        result[axis] = None if before is None or after is None else source[axis] + before + after
    return result


@_formula("Tile")
def _tile(node: Node, source: Dims) -> Partial:
    repeats = elements(node.inputs[1]) or [None] * len(source)
    return [None if count is None else size * count for size, count in zip(source, repeats, strict=True)]


@_formula("Range")
def _range(node: Node, source: Dims) -> Partial:
    start, limit, step = ((elements(value) or [scalar(value)])[0] for value in node.inputs)
    if start is None or limit is None or not isinstance(step, int | float):
        return [None]
    if isinstance(step, float):
        return [max(math.ceil((limit - start) / step), 0)]  # type: ignore[operator]
    span = (limit - start) * (1 if step > 0 else -1)
    return [maximum((span + abs(step) - 1) // abs(step), 0)]


@_formula("Resize", "Upsample")
def _resize(node: Node, source: Dims) -> Partial:
    axes, sizes = operand(node, "axes") or range(len(source)), elements(input_at(node, 3))
    scales, result = operand(node, "scales"), list[Any](source)
    is_plain = operand(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    is_cropped = operand(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    for index, axis in enumerate(axes):
        if sizes and is_plain:
            result[axis] = sizes[index]
        elif scales and scales is not DYNAMIC and not is_cropped:
            result[axis] = _scaled(source[axis], scales[index])
        else:
            result[axis] = None
    return result


def _scaled(size: Dim, scale: float) -> Dim | None:
    if isinstance(size, int):
        return int(size * scale) if int(size * scale) == int(np.float32(size) * np.float32(scale)) else None
    return size * int(scale) if float(scale).is_integer() else function_of("scaled", size, scale)


@_formula("DepthToSpace", "SpaceToDepth")
def _blocks(node: Node, source: Dims) -> Partial:
    (batch, channels, height, width), block = source, operand(node, "blocksize")
    if kind(node) == "DepthToSpace":
        return [batch, channels // block**2, height * block, width * block]
    return [batch, channels * block**2, height // block, width // block]


@_formula(*CONVOLUTIONS, *POOLS, "ConvInteger")
def _windows(node: Node, source: Dims) -> Partial:
    weight = dims(input_at(node, 1))
    if not source:
        return weight and [None, weight[0], *[None] * (len(weight) - 2)]
    channels = source[1] if kind(node) in POOLS else weight[0] if weight else None
    counts = [_window_count(node, axis, size) for axis, size in enumerate(source[2:])]
    # Every run gets to a node of the main graph, and a Conv rejects an input that is too short.
    if kind(node) not in POOLS and isinstance(node.graph, Graph) and owner(node.graph) is None:
        for count in filter(None, counts):
            note_not_negative(count)
    return [source[0], channels, *counts]


def _window_count(node: Node, axis: int, length: Dim) -> Dim | None:
    if (geometry := window(node)) is None:
        return None
    stride, start = geometry.strides[axis], length + geometry.before[axis]
    room = start + geometry.after[axis] - geometry.spans[axis]
    if stride == 1:
        return room + 1
    if not operand(node, "ceil_mode"):
        # Runtimes round in different ways where a pool is larger than its input.
        fits = kind(node) not in POOLS or at_most(0, room) or at_most(length - 1, room)
        if fits or not isinstance(room, int):
            return room // stride + 1 if fits else function_of("windows", room, stride)
    elif isinstance(room, int) and isinstance(start, int):
        # They also disagree on whether a last window that starts in the padding counts.
        steps = -(-room // stride)
        return steps + 1 if 0 <= steps * stride < start else None
    return None


@_formula("ConvTranspose")
def _spread(node: Node, source: Dims) -> Partial:
    geometry = window(node)
    if geometry is None or operand(node, "output_shape"):
        return None
    extra = operand(node, "output_padding") or [0] * len(geometry.kernel)
    parts = zip(
        source[2:], geometry.strides, geometry.spans, extra, geometry.before, geometry.after, strict=True
    )
    return [source[0], None, *((n - 1) * step + span + more - a - b for n, step, span, more, a, b in parts)]
