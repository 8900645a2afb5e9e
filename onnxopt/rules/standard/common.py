"""What the rules of this family share."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnx_ir import Node, Value

from onnxopt.graph.marks import MISFIT
from onnxopt.graph.nodes import first_input, signature_of
from onnxopt.graph.values import is_unused
from onnxopt.rewrite import Builder, Declined, Outcome, Rule, op, rule
from onnxopt.rewrite.builder import Unavailable


def expands(*kinds: str) -> Callable[[Callable[..., Outcome]], Rule]:
    """Make a rule of a function that is called with each `node` of these kinds, if the target lacks them."""

    def decorate(function: Callable[..., Outcome]) -> Rule:
        @functools.wraps(function)
        def guarded(g: Builder, node: Node) -> Outcome:
            # From opset 17, LayerNormalization is a standard op.
            if g.target.allows_runtime_ops or signature_of(node) is not None:
                return None
            if first_input(node).dtype is None:
                return Declined("the type of its input is not known")
            return function(g, node=node)

        # The target demands the rewrite, so its few constants are not held against it.
        return rule(op(kinds, name="node"), may_grow=True)(guarded)

    return decorate


def needs_output(node: Node, index: int) -> bool:
    """Whether the node has this optional output, and something reads it."""
    return index < len(node.outputs) and not is_unused(node.outputs[index])


def plus(g: Builder, x: Value | None, addend: Value | None) -> Value:
    """The sum of two terms, of which one may be missing."""
    if x is None or addend is None:
        total = x or addend
        assert total is not None
        return total
    add = g.node("Add", x, addend)
    # The runtime's kernels check less than ONNX does, which would call the result invalid.
    if MISFIT.get(add):
        raise Unavailable("the dims of its inputs do not fit each other")
    return add.outputs[0]


def split(g: Builder, x: Value, widths: list[int], axis: int) -> list[Value]:
    """The parts of x with these lengths along the axis."""
    return list(g.node("Split", x, outputs=len(widths), axis=axis, split=widths).outputs)


def counting_to(g: Builder, length: Value) -> Value:
    """The vector 0, 1, ..., length − 1, for a length that is a vector of one element."""
    return g.op("Range", 0, g.op("Squeeze", length, axes=[0]), 1)
