"""Where 1x1 Convs that run as dense layers have to change the layout of their data.

Such a layer works with its channels last. Elementwise ops work in any layout, so the Transposes between
two such layers cancel if nothing else lies between them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from onnx_ir import Node

from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.ops import ELEMENTWISE
from onnxopt.graph.values import is_constant, is_pinned, readers


def sources(conv: Node) -> frozenset[Node | None]:
    """The nodes whose results reach the Conv through elementwise ops. None stands for a graph's input."""

    def before(node: Node) -> list[Node | None]:
        return [value.producer() for value in given_inputs(node) if not is_constant(value)]

    return _beyond_elementwise([first_input(conv).producer()], before)


def sinks(conv: Node) -> frozenset[Node | None]:
    """The nodes that the Conv's result reaches through elementwise ops. None stands for a graph's output."""

    def after(node: Node) -> list[Node | None]:
        return [None] if is_pinned(node.outputs[0]) else [*readers(node.outputs[0])]

    return _beyond_elementwise(after(conv), after)


def _beyond_elementwise(
    start: Iterable[Node | None], neighbours: Callable[[Node], Iterable[Node | None]]
) -> frozenset[Node | None]:
    pending = list(start)
    seen = set(pending)
    while pending:
        if (node := pending.pop()) is not None and kind(node) in ELEMENTWISE:
            fresh = set(neighbours(node)) - seen
            seen |= fresh
            pending += fresh
    return frozenset(node for node in seen if kind(node) not in ELEMENTWISE)
