from __future__ import annotations

from onnx_ir import Node

from onnxopt.analysis.activations import GATES, as_gated
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import kind
from onnxopt.graph.ops import DEQUANTIZE
from onnxopt.graph.values import FLOAT
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule

_KERNELS = {"Erf": "Gelu", "Sigmoid": "QuickGelu", "Tanh": "FastGelu"}


@rule(op(GATES, name="core"), stage=Stage.FINISH)
@reorders()
def fuse_activation_after_dequantize(g: Builder, core: Node) -> Outcome:
    """x · gate(x) = Gelu(x), FastGelu(x) or QuickGelu(x), where x comes from a DequantizeLinear.

    ONNX Runtime gives each reader of x a DequantizeLinear of its own, and then no longer sees the activation.
    """
    found = as_gated(core)
    if found is None or found.factor != 1 or found.x.dtype != FLOAT or not found.can_be_fused:
        return None
    if kind(found.x.producer()) not in DEQUANTIZE:
        return None
    g.consume(*found.nodes)
    alpha = float(found.slope) if kind(core) == "Sigmoid" else None
    fused = g.op(f"com.microsoft.{_KERNELS[kind(core)]}", found.x, alpha=alpha)
    return g.replace_values({found.result: fused})
