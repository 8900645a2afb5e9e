"""Looking through calls of a model's own functions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx
from onnx_ir import Node

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import MICROSOFT, STANDARD_DOMAINS, nested
from onnxopt.graph.ops import is_random
from onnxopt.graph.shapes.microsoft import RUNTIME_NORMS


def executed(model: Model, nodes: Iterable[Node]) -> Iterator[Node]:
    """What runs when the nodes do: they, their subgraphs, and each called function's body for its call."""
    pending, seen = [list(nodes)], set()
    while pending:
        for node in nested(pending.pop()):
            function = model.ir.functions.get(node.op_identifier())
            if function is None:
                yield node
            elif function.identifier() not in seen:
                seen.add(function.identifier())
                pending.append(list(function))


def runs_unknown_op(model: Model, nodes: Iterable[Node]) -> bool:
    """Whether one of the nodes runs an op of a custom domain, or a plugin."""
    return any(
        is_plugin(node) or node.domain not in (*STANDARD_DOMAINS, MICROSOFT)
        for node in executed(model, nodes)
    )


def is_plugin(node: Node) -> bool:
    """Whether the node is in the default domain, though neither ONNX nor ONNX Runtime defines its op."""
    return not node.domain and not onnx.defs.has(node.op_type) and node.op_type not in RUNTIME_NORMS


def draws_noise(model: Model, nodes: Iterable[Node]) -> bool:
    return any(map(is_random, executed(model, nodes)))
