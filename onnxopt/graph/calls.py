"""Looking through calls of a model's own functions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx_ir import Node

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import MICROSOFT, nested
from onnxopt.graph.ops import is_random

_KNOWN_DOMAINS = ("", "ai.onnx.ml", MICROSOFT)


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
    return any(node.domain not in _KNOWN_DOMAINS for node in executed(model, nodes))


def draws_noise(model: Model, nodes: Iterable[Node]) -> bool:
    return any(map(is_random, executed(model, nodes)))
