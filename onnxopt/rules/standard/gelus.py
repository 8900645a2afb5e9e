"""Gelu, BiasGelu, FastGelu and QuickGelu."""

from __future__ import annotations

from onnx_ir import Node

from onnxopt.analysis.activations import spelled_out
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import first_input, input_at, operand
from onnxopt.rewrite import Builder, Outcome
from onnxopt.rules.standard.common import expands, plus

_GATES = {"Gelu": "Erf", "BiasGelu": "Erf", "FastGelu": "Tanh", "QuickGelu": "Sigmoid"}
_QUICK_SLOPE = 1.702


@expands(*(f"com.microsoft.{name}" for name in _GATES))
@reorders()
def expand_gelu(g: Builder, node: Node) -> Outcome:
    """Gelu, BiasGelu, FastGelu and QuickGelu = (x + b) · gate(x + b), as PyTorch exports them."""
    x = plus(g, first_input(node), input_at(node, 1))
    return g.replace(spelled_out(g, x, _GATES[node.op_type], operand(node, "alpha", _QUICK_SLOPE)))
