"""The equation of an Einsum, with its ellipsis and its implicit result spelled out."""

from __future__ import annotations

import string

from onnx_ir import Node

from onnxopt.graph.nodes import given_inputs, operand
from onnxopt.graph.values import rank


def einsum_labels(node: Node) -> tuple[list[str], str] | None:
    """A label for each axis of the operands and of the result, or None for a diagonal or an unknown rank."""
    inputs = given_inputs(node)
    left, arrow, right = operand(node, "equation").replace(" ", "").partition("->")
    terms, ranks = left.split(","), [rank(value) for value in inputs]
    if len(terms) != len(inputs) or None in ranks:
        return None
    hidden = [(count or 0) - len(term.replace("...", "")) for term, count in zip(terms, ranks, strict=True)]
    dots = string.digits[: max(hidden)]
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    terms = [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, hidden, strict=True)]
    result = right.replace("...", dots)
    is_plain = [len(set(term)) for term in terms] == [len(term) for term in terms] == ranks
    return (terms, result) if is_plain and len(set(result) & set("".join(terms))) == len(result) else None
