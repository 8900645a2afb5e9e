"""The public API for writing rules of your own. docs/custom-rules.md is the manual."""

from onnx_ir import Node, Value

from onnxopt.graph.nodes import DYNAMIC, kind, operand
from onnxopt.graph.values import constant, dims, is_float, rank, scalar, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, Rule, Stage, const, op, rule

__all__ = [
    "DYNAMIC",
    "Builder",
    "Declined",
    "Node",
    "Outcome",
    "Rule",
    "Stage",
    "Value",
    "const",
    "constant",
    "dims",
    "is_float",
    "kind",
    "op",
    "operand",
    "rank",
    "rule",
    "scalar",
    "static_dim",
]
