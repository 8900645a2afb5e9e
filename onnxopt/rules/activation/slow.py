"""Activations whose own kernels in ONNX Runtime are far slower than a few passes of simpler ops."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.values import FLOAT, broadcasts_into, constant, dims, scalar, size
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, const, op, rule

# Above this, tanh(softplus(x)) is 1 in float32, and the square of exp(x) is still finite.
_MISH_IS_LINEAR = 20.0
# A steeper slope would magnify the rounding error of x.
_STEEPEST_SLOPE = 4
_FLATTEST_SLOPE = 0.01
# Fewer numbers take less time than calling several kernels does.
_LEAST_SIZE = 4096


def _is_worth_spelling_out(x: Value) -> bool:
    return x.dtype == FLOAT and (size(x) is None or (size(x) or 0) >= _LEAST_SIZE)


@rule(op("Mish", "x"), op("Mul", "x", op("Tanh", op("Softplus", "x"))), stage=Stage.RUNTIME)
@reorders()
def mish_by_exp(g: Builder, x: Value) -> Outcome:
    """x·tanh(softplus(x)) = x·n / (n + 2), where n = eˣ·(eˣ + 2)."""
    if not _is_worth_spelling_out(x):
        return None
    power = g.op("Exp", g.op("Clip", x, max=_MISH_IS_LINEAR))
    numerator = g.op("Mul", power, g.op("Add", power, 2))
    return g.replace(g.op("Mul", x, g.op("Div", numerator, g.op("Add", numerator, 2))))


@rule(op("Softplus", "x"), stage=Stage.FUSE)
@reorders()
def softplus_by_exp(g: Builder, x: Value) -> Outcome:
    """Softplus(x) = Relu(x) + log(1 + e), where e = exp(−|x|).

    With u = 1 + e as it is rounded, the logarithm is taken as log(u) + (e − (u − 1)) / u. That keeps the
    digits of a tiny result.
    """
    if not _is_worth_spelling_out(x):
        return None
    power = g.op("Exp", g.op("Neg", g.op("Abs", x)))
    rounded = g.op("Add", power, 1)
    lost = g.op("Div", g.op("Sub", power, g.op("Sub", rounded, 1)), rounded)
    return g.replace(g.op("Add", g.op("Relu", x), g.op("Add", g.op("Log", rounded), lost)))


@rule(op("Pow", "x", const("exponent")), stage=Stage.FUSE)
@reorders()
def power_by_products(g: Builder, x: Value, exponent: Value) -> Outcome:
    """x⁴ = (x·x)², x⁻¹ = 1/x and x⁻² = (1/x)². The runtime's Pow is several times slower."""
    power = scalar(exponent)
    if power not in (4, -1, -2) or not _is_worth_spelling_out(x):
        return None
    if not broadcasts_into(dims(exponent) or (), dims(x)):
        return None
    result = g.op("Reciprocal", x) if power < 0 else x
    for _ in range(int(abs(power)) // 2):
        result = g.op("Mul", result, result)
    return g.replace(result)


@rule(op({"Elu", "Selu"}, "x", name="node"), stage=Stage.CHOICE)
@reorders()
def elu_by_exp(g: Builder, node: Node, x: Value) -> Outcome:
    """Elu(x) = Relu(x) + α·(exp(min(x, 0)) − 1), and Selu(x) is γ times that."""
    if x.dtype != FLOAT:
        return None
    below = g.op("Sub", g.op("Exp", g.op("Clip", x, max=0.0)), 1)
    alpha = operand(node, "alpha")
    result = g.op("Add", g.op("Relu", x), below if alpha == 1 else g.op("Mul", below, alpha))
    return g.replace(g.op("Mul", result, operand(node, "gamma")) if kind(node) == "Selu" else result)


@rule(op("PRelu", "x", const("slope")), stage=Stage.CHOICE)
@reorders()
def prelu_by_relu(g: Builder, x: Value, slope: Value) -> Outcome:
    """PRelu(x, a) = x + (1 − a)·Relu(−x), which is two depthwise Convs in the blocked layout.

    The runtime's own kernel branches on the sign of each number. An x of −∞ gives NaN.
    """
    slopes = constant(slope)
    if slopes is None or x.dtype != FLOAT or not broadcasts_into(slopes.shape, dims(x)):
        return None
    if not (np.abs(slopes) <= _STEEPEST_SLOPE).all():
        return None
    if 0 < np.abs(slopes).max(initial=0) < _FLATTEST_SLOPE:
        return Declined("its slopes are so small that the rounding of x would swamp a·x")
    below = g.op("Relu", g.op("Mul", x, np.full_like(slopes, -1)))
    return g.replace(g.op("Add", g.op("Mul", below, np.asarray(1 - slopes)), x))
