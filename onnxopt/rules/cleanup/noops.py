from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.graph.nodes import DYNAMIC, given_inputs, kind, operand
from onnxopt.graph.ops import RESHAPING, is_random
from onnxopt.graph.slicing import real_cuts
from onnxopt.graph.values import broadcasts_into, constant, dims, is_unused, rank, static_dim
from onnxopt.graph.window import window
from onnxopt.rewrite import Builder, Outcome, const, op, rule

_NEUTRAL = {"Add": 0, "Sub": 0, "Or": 0, "Xor": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}


@rule(op({"Identity", "Concat", "Sum", "Mean", "Min", "Max"}, "x", name="node"))
def identity(g: Builder, node: Node, x: Value) -> Outcome:
    """Identity(x) = x, as is the Concat, Sum, Mean, Min or Max of x alone."""
    return g.replace(x) if len(given_inputs(node)) == 1 else None


@rule(op("Dropout", "x", name="node"))
def inference_dropout(g: Builder, node: Node, x: Value) -> Outcome:
    """Dropout(x) = x, outside training and where nothing reads the mask."""
    return None if is_random(node) or not all(map(is_unused, node.outputs[1:])) else g.replace(x)


@rule(op({"Cast", "CastLike"}, "x", name="node"))
def cast_to_same_type(g: Builder, node: Node, x: Value) -> Outcome:
    """Cast(x) = x, when x has that type already."""
    return g.replace(x) if x.dtype is not None and x.dtype == node.outputs[0].dtype else None


@rule(op(_NEUTRAL, "x", const("c"), name="node"))
def neutral_element(g: Builder, node: Node, x: Value, c: Value) -> Outcome:
    """x + 0 = x − 0 = x · 1 = x / 1 = x¹ = x, where the constant does not enlarge x."""
    return (
        g.replace(x) if broadcasts_into(dims(c) or (), dims(x)) and _is_all(c, _NEUTRAL[kind(node)]) else None
    )


def _is_all(value: Value, number: int) -> bool:
    array = constant(value)
    assert array is not None
    # The first element spares reading most weights.
    return bool(np.all(array.flat[:1] == number) and np.all(array == number))


@rule(op("Where", const("condition"), "a", "b", name="node"))
def decided_where(g: Builder, node: Node, condition: Value, a: Value, b: Value) -> Outcome:
    """Where(true, a, b) = a and Where(false, a, b) = b, where that one has the dims of the result."""
    chosen = a if _is_all(condition, True) else b if _is_all(condition, False) else None
    return g.replace(chosen) if dims(chosen) is not None and dims(chosen) == dims(node.outputs[0]) else None


@rule(op("Where", op("Not", "condition", shared=True), "a", "b", name="node"))
def negated_where(g: Builder, node: Node, condition: Value, a: Value, b: Value) -> Outcome:
    """Where(Not(c), a, b) = Where(c, b, a)"""
    return g.replace(g.op("Where", condition, b, a, like=node))


@rule(*(op(name, op(name, "x", shared=True)) for name in ("Neg", "Not", "BitwiseNot")))
def double_negation(g: Builder, x: Value) -> Outcome:
    """Neg(Neg(x)) = Not(Not(x)) = x"""
    return g.replace(x)


@rule(*(op(name, op(name, name="inner", shared=True)) for name in ("Abs", "Ceil", "Floor", "Round", "Sign")))
def idempotent(g: Builder, inner: Node) -> Outcome:
    """f(f(x)) = f(x), for Abs, Ceil, Floor, Round and Sign."""
    return g.replace(inner.outputs[0])


@rule(op(RESHAPING | {"Expand", "Tile", "Split"}, "x", name="node"))
def same_dims(g: Builder, node: Node, x: Value) -> Outcome:
    """A Reshape, Expand, Tile or Split that provably keeps the dims of x is x."""
    unchanged = len(node.outputs) == 1 and dims(x) is not None and dims(x) == dims(node.outputs[0])
    return g.replace(x) if unchanged else None


@rule(op("Transpose", "x", name="node"))
def identity_transpose(g: Builder, node: Node, x: Value) -> Outcome:
    """Transpose(x, perm=[0, 1, ...]) = x"""
    perm = operand(node, "perm")
    return g.replace(x) if perm and perm == sorted(perm) else None


@rule(op("Pad", "x", name="node"))
def empty_pad(g: Builder, node: Node, x: Value) -> Outcome:
    """Pad(x, pads=0) = x"""
    pads = operand(node, "pads")
    return g.replace(x) if pads is not DYNAMIC and not any(pads) else None


@rule(op("Slice", "x", name="node"))
def whole_slice(g: Builder, node: Node, x: Value) -> Outcome:
    """x[0:end:1] = x"""
    return g.replace(x) if real_cuts(node) == {} else None


@rule(op({"MaxPool", "AveragePool"}, "x", name="node"))
def unit_pool(g: Builder, node: Node, x: Value) -> Outcome:
    """A pool over one element, with stride 1 and no padding, is x."""
    geometry = window(node)
    if geometry is None or len(node.outputs) > 1 or any(geometry.pads):
        return None
    return g.replace(x) if {*geometry.kernel, *geometry.strides} == {1} else None


@rule(op({"Resize", "Upsample"}, "x", name="node"))
def unit_resize(g: Builder, node: Node, x: Value) -> Outcome:
    """A Resize by factors of 1, or to the sizes that x has, is x."""
    scales = operand(node, "scales")
    if dims(x) is None or dims(x) != dims(node.outputs[0]) or scales is DYNAMIC or set(scales or [1]) != {1}:
        return None
    # TensorFlow's modes shift or crop the image even so.
    return None if operand(node, "coordinate_transformation_mode", "").startswith("tf_") else g.replace(x)


@rule(op({"ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"}, "x", name="node"))
def unit_reduction(g: Builder, node: Node, x: Value) -> Outcome:
    """The sum, product, mean, minimum or maximum over axes of size 1 is x, or its Squeeze."""
    axes = operand(node, "axes")
    if not axes or axes is DYNAMIC or any(static_dim(x, axis) != 1 for axis in axes):
        return None
    return g.replace(
        x
        if operand(node, "keepdims")
        else g.op("Squeeze", x, axes=sorted({a % (rank(x) or 1) for a in axes}))
    )


@rule(op("Concat", name="node"))
def empty_concat_input(g: Builder, node: Node) -> Outcome:
    """Concat(a, [], b) = Concat(a, b)"""
    filled = [value for value in given_inputs(node) if static_dim(value, operand(node, "axis")) != 0]
    if len(filled) == len(node.inputs):
        return None
    return g.replace(g.op("Concat", *(filled or given_inputs(node)[:1]), like=node))
