from __future__ import annotations

from onnx_ir import Graph, Node

from onnxopt.graph.ops import is_foreign
from onnxopt.graph.values import is_constant, is_unused
from onnxopt.rewrite import ANY_OP, WHOLE_GRAPH, Builder, Outcome, op, rule


@rule(op(ANY_OP, name="node"))
def dead_node(g: Builder, node: Node) -> Outcome:
    """Remove a node whose results nothing reads.

    An op of an unknown domain stays: it may have side effects.
    """
    if not all(map(is_unused, node.outputs)) or is_foreign(node):
        return None
    return g.replace()


@rule(WHOLE_GRAPH)
def dead_weights(g: Builder, graph: Graph) -> Outcome:
    """Remove the constants that nothing reads."""
    unread = [value for value in graph.initializers.values() if is_constant(value) and is_unused(value)]
    return g.replace_values({}, unread=unread, note=f"{len(unread)} removed") if unread else None
