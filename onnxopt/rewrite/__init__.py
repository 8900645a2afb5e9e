"""Rules propose patches; one driver applies them, and writes each to the journal."""

from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.patch import Declined, Outcome, Patch
from onnxopt.rewrite.pattern import ANY_OP, WHOLE_GRAPH, const, op
from onnxopt.rewrite.rule import Rule, rule
from onnxopt.target import Stage

__all__ = [
    "ANY_OP",
    "WHOLE_GRAPH",
    "Builder",
    "Declined",
    "Outcome",
    "Patch",
    "Rule",
    "Stage",
    "const",
    "op",
    "rule",
]
