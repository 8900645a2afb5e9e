"""FusedConv, FusedGemm and FusedMatMul."""

from __future__ import annotations

from typing import Any

from onnx_ir import Node, Value

from onnxopt.graph.nodes import given_inputs, input_at, operand
from onnxopt.graph.values import rank
from onnxopt.rewrite import Builder, Declined, Outcome
from onnxopt.rules.standard.common import expands, plus

# The standard ops that the fused kernels can apply, with their parameters in the kernels' order.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
# α · f(β · x)
_SCALED = {"ParametricSoftplus": "Softplus", "ScaledTanh": "Tanh"}
_GEMM_PARAMETERS = ("activation_alpha", "activation_beta", "activation_gamma")


@expands("com.microsoft.FusedConv")
def expand_fused_conv(g: Builder, node: Node) -> Outcome:
    """FusedConv(x, W, b, z, activation=f) = f(Conv(x, W, b) + z)"""
    conv = g.op("Conv", *node.inputs[:3], like=node, activation=None, activation_params=None)
    return _activated(g, node, plus(g, conv, input_at(node, 3)), operand(node, "activation_params", []))


@expands("com.microsoft.FusedGemm")
def expand_fused_gemm(g: Builder, node: Node) -> Outcome:
    """FusedGemm(A, B, C, activation=f) = f(Gemm(A, B, C))"""
    gemm = g.op("Gemm", *node.inputs, like=node, activation=None, **dict.fromkeys(_GEMM_PARAMETERS))
    parameters = [number for name in _GEMM_PARAMETERS if (number := operand(node, name)) is not None]
    return _activated(g, node, gemm, parameters)


def _activated(g: Builder, node: Node, x: Value, parameters: list[Any]) -> Outcome:
    """The patch that replaces the node with its activation of x."""
    name = operand(node, "activation")
    if not name:
        return g.replace(x)
    if name == "HardSwish":
        return g.replace(g.op("Mul", x, g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)))
    if name in _SCALED and len(parameters) == 2:
        alpha, beta = parameters
        return g.replace(g.op("Mul", g.op(_SCALED[name], g.op("Mul", x, beta)), alpha))
    if name not in _PARAMETERS or len(parameters) != len(_PARAMETERS[name]):
        return Declined(f"the activation {name} with {len(parameters)} parameters is not known")
    return g.replace(g.op(name, x, **dict(zip(_PARAMETERS[name], parameters, strict=True))))


@expands("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def expand_fused_matmul(g: Builder, node: Node) -> Outcome:
    """FusedMatMul(A, B, alpha, transA, ...) = alpha · MatMul(Transpose(A), ...)"""
    factors = []
    for factor, side in zip(given_inputs(node), "AB", strict=True):
        swaps, moves_batch = operand(node, f"trans{side}"), operand(node, f"transBatch{side}")
        if (swaps or moves_batch) and any((rank(value) or 0) < 2 for value in node.inputs):
            return Declined("it transposes, and a factor may be a vector, for which that is not defined")
        perm = list(range(rank(factor) or 0))
        if moves_batch:  # The rows come before the batch axes.
            perm[:-1] = [*perm[1:-1], 0]
        if swaps:
            perm[-2:] = reversed(perm[-2:])
        factors.append(factor if perm == sorted(perm) else g.op("Transpose", factor, perm=perm))
    product, alpha = g.op("MatMul", *factors), operand(node, "alpha", 1.0)
    return g.replace(product if alpha == 1 else g.op("Mul", product, alpha))
