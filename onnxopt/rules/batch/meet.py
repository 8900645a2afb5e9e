"""Where shared values meet those that differ from row to row, the Tile is often not needed after all."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.lanes import lanes
from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.rounding import reorders
from onnxopt.analysis.sizes import known_dims, shape_tensor
from onnxopt.graph.nodes import given_inputs, input_at, kind, operand
from onnxopt.graph.ops import BROADCASTING
from onnxopt.graph.shapes.symbols import quotient
from onnxopt.graph.values import Dim, constant, dims, elements, numpy_dtype, rank, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rules.batch.tiles import Repeated, as_repeated, batch_of, restored


@rule(op(BROADCASTING - {"PRelu"} | {"MatMul", "Gemm"}, name="node"), stage=Stage.RESTRUCTURE)
def broadcast_instead_of_tile(g: Builder, node: Node) -> Outcome:
    """f(Tile(x), y) = f(x, y), where f broadcasts and y is proven to have the whole batch.

    Where x has several rows, such as an attention's heads, y is viewed as [batch, rows, ...].
    """
    if batch_of(g) is None or (g.opset < 8 and kind(node) in ("Max", "Mean", "Min", "Sum")):
        return None
    shape = known_dims(node.outputs[0])
    # Of a MatMul only the stacked axes are broadcast, and of a Gemm only the bias.
    axes = range(len(shape) - 2 if kind(node) == "MatMul" else len(shape))
    for index in range(2 if kind(node) == "Gemm" else 0, len(node.inputs)):
        if (repeated := as_repeated(g, node.inputs[index])) is None:
            continue
        sub_axis, inputs = repeated.sub_axis, [*node.inputs[:index], repeated.once, *node.inputs[index + 1 :]]
        axis, found = next(
            ((a, at) for a in axes if (at := lanes(node, a)) and at[index] == sub_axis.axis), (0, ())
        )
        others = {i: known_dims(inputs[i])[at] for i, at in enumerate(found) if at is not None and i != index}
        if repeated.broadcasts and sub_axis.count in others.values():
            return g.replace(g.op(kind(node), *inputs, like=node))
        if axis == 0 and kind(node) != "Gemm" and set(others.values()) == {sub_axis.length}:
            for i in others:
                whole = given_inputs(node)[i]
                inputs[i] = reshape(g, whole, (sub_axis.count, sub_axis.inner, *known_dims(whole)[1:]))
            return g.replace(reshape(g, g.op(kind(node), *inputs, like=node), shape))
    return None


@rule(
    op({"MatMul", "Gemm"}, op("Concat", name="concat", shared=True), "w", name="layer"),
    stage=Stage.RESTRUCTURE,
)
@reorders()
def split_shared_matmul(g: Builder, layer: Node, concat: Node, w: Value) -> Outcome:
    """Concat(Tile(s), x) · W = s · W[rows of s] + x · W[rows of x], so that the shared half is done once."""
    parts = given_inputs(concat)
    repeats = [as_repeated(g, part) for part in parts]
    sub_axis = next((repeated.sub_axis for repeated in repeats if repeated), None)
    last = (rank(concat.outputs[0]) or 0) - 1
    is_shared = [repeated is not None and repeated.sub_axis == sub_axis for repeated in repeats]
    if (
        sub_axis is None
        or all(is_shared)
        or sub_axis.axis == last
        or operand(concat, "axis") not in (-1, last)
    ):
        return None
    widths, weights = [static_dim(part, -1) for part in parts], constant(w)
    if weights is None or weights.ndim != 2 or operand(layer, "transA"):
        return Declined("the weights are no constant matrix")
    if None in widths:
        return Declined("the width of a part is known only at run time")
    rows = np.repeat(is_shared, np.array(widths))

    def product(is_wanted: bool, values: list[Value], bias: Value | None, **settings: None) -> Value:
        x = values[0] if len(values) == 1 else g.op("Concat", *values, axis=last)
        half = weights.compress(rows == is_wanted, axis=operand(layer, "transB", 0))
        return _layer(g, layer, x, g.constant(half), bias, **settings)

    shared = [repeated.once for repeated, flag in zip(repeats, is_shared, strict=True) if repeated and flag]
    own = [part for part, flag in zip(parts, is_shared, strict=True) if not flag]
    bias = input_at(layer, 2)
    has_rows = bias is not None and (lanes(layer, 0) or (0, 0, 0))[2] is not None
    common = Repeated(product(True, shared, None if has_rows else bias), sub_axis)
    # The Concat proves that the other parts have the whole batch.
    addend = common.once if common.broadcasts else restored(g, common)
    if kind(layer) == "Gemm" and not has_rows:
        return g.replace(product(False, own, addend, beta=None))
    return g.replace(g.op("Add", product(False, own, bias), addend))


@rule(op("Gemm", "x", "w", "bias", name="gemm"), stage=Stage.RESTRUCTURE)
def split_shared_gemm(g: Builder, gemm: Node, x: Value, w: Value, bias: Value) -> Outcome:
    """Gemm(Tile(s), W, y) = Tile(s · W) + y, where y has rows of its own."""
    repeated, found = as_repeated(g, x), lanes(gemm, 0)
    if repeated is None or found is None or found[0] != repeated.sub_axis.axis or found[2] is None:
        return None
    common = Repeated(_layer(g, gemm, repeated.once, w, None), replace(repeated.sub_axis, axis=0))
    return g.replace(g.op("Add", restored(g, common), g.op("Mul", bias, operand(gemm, "beta"))))


def _layer(g: Builder, like: Node, x: Value, w: Value, bias: Value | None, **settings: None) -> Value:
    if kind(like) == "Gemm" and bias is None and g.opset < 11:
        bias = g.constant(np.zeros(1, numpy_dtype(w)))
    return g.op(kind(like), x, w, bias, like=like, **settings)


@rule(op("Gather", "x", "indices", name="gather"), stage=Stage.RESTRUCTURE)
def gather_from_tile(g: Builder, gather: Node, x: Value, indices: Value) -> Outcome:
    """Tile(s)[i] = s[i mod len(s)]

    `x[arange(batch), i]` is exported as a Gather of i + arange(batch) · len(s), of which just i remains.
    """
    repeated = as_repeated(g, x)
    if repeated is None or operand(gather, "axis") % len(known_dims(x)) != repeated.sub_axis.axis:
        return None
    period, addition = repeated.sub_axis.inner, indices.producer()
    if addition is not None and kind(addition) == "Add":
        terms = given_inputs(addition)
        for offsets, rest in (terms, terms[::-1]):
            if _is_multiple(offsets, period) and dims(indices) is not None:
                indices = g.op("Expand", rest, shape_tensor(g, known_dims(indices), terms))
                break
    divisor = g.op("Squeeze", shape_tensor(g, [period], [repeated.once]))
    position = g.op("Mod", indices, g.op("Cast", divisor, to=indices.dtype))
    return g.replace(g.op("Gather", repeated.once, position, like=gather))


def _is_multiple(value: Value, period: Dim) -> bool:
    if (array := constant(value)) is not None:
        return isinstance(period, int) and period > 0 and not (array % period).any()
    node = value.producer()
    factors = map(elements, given_inputs(node)) if node is not None and kind(node) == "Mul" else ()
    return any(
        held and all(n is not None and quotient(n, period) is not None for n in held) for held in factors
    )


@rule(op("Shape", "x", name="shape"), stage=Stage.RESTRUCTURE)
def shape_of_tile(g: Builder, shape: Node, x: Value) -> Outcome:
    """Shape(Tile(s, repeats)) = Shape(s) · repeats"""
    if (repeated := as_repeated(g, x)) is None:
        return None
    once, sub_axis = repeated
    repeats = [sub_axis.count if axis == sub_axis.axis else 1 for axis in range(len(known_dims(x)))]
    wanted = repeats[operand(shape, "start") : operand(shape, "end")]
    return g.replace(g.op("Mul", g.op("Shape", once, like=shape), shape_tensor(g, wanted)))
