from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.copies import Copier
from onnxopt.graph.marks import KEPT
from onnxopt.graph.model import defined_in
from onnxopt.graph.nodes import MICROSOFT, is_same_op, nested, operand, signature_of, subgraphs
from onnxopt.graph.ops import is_foreign
from onnxopt.graph.values import is_unused, scalar
from onnxopt.rewrite import ANY_OP, Builder, Declined, Outcome, const, op, rule

BRANCHES = ("then_branch", "else_branch")


def obstacle_to_copying(node: Node) -> Declined | None:
    """Why the node's subgraphs must stay the very ones that they are."""
    for body in (body for inner in nested([node]) for body in subgraphs(inner)):
        if kept := [value for value in defined_in(body) if KEPT.get(value)]:
            return Declined(f"{kept[0].name} is kept")
    return None


def _unread_effects(body: Graph) -> Declined | None:
    """A patch holds only what its results need, and an unknown op may have effects beyond its results."""
    unread = (node for node in body if all(map(is_unused, node.outputs)) and is_foreign(node))
    return next(
        (Declined(f"nothing reads its {node.op_type}, which may have effects") for node in unread), None
    )


def _in_place_of(g: Builder, node: Node, results: Sequence[Value | None], body: Graph) -> Outcome:
    g.consume(node)
    pairs = {
        old: new for old, new in zip(node.outputs, results, strict=False) if old.name and new is not None
    }
    # The body's weights only move, and must not count as growth.
    return g.replace_values(pairs, unread=list(body.initializers.values()) if subgraphs(node) else ())


@rule(op("If", const("condition"), name="node"))
def inline_branch(g: Builder, node: Node, condition: Value) -> Outcome:
    """If(true, a, b) = a"""
    if (truth := scalar(condition)) is None:
        return None
    return inlined(g, node, operand(node, BRANCHES[not truth]))


def inlined(g: Builder, node: Node, body: Graph) -> Outcome:
    obstacle = obstacle_to_copying(node) or _unread_effects(body)
    return obstacle or _in_place_of(g, node, Copier(g).spliced(body), body)


# Each call gets a copy of the function's constants, and the copies are merged afterwards.
@rule(op(ANY_OP, name="node"), may_grow=True)
def inline_function(g: Builder, node: Node) -> Outcome:
    """A call of one of the model's own functions becomes the function's nodes."""
    functions = g.model.ir.functions
    function = functions.get(node.op_identifier()) if functions else None
    # A runtime prefers its own kernel to a function of the same name.
    if function is None or signature_of(node) is not None or node.domain == MICROSOFT:
        return None
    body, imports = function.graph, g.model.ir.opset_imports
    for inner in nested(body):
        inner.version = function.opset_imports.get(inner.domain)
    if obstacle := _opset_conflict(body, imports) or _unread_effects(body):
        return obstacle
    arguments = dict.fromkeys(body.inputs) | dict(zip(body.inputs, node.inputs, strict=False))
    defaults = {
        name: attribute for name, attribute in function.attributes.items() if attribute.value is not None
    }
    return _in_place_of(g, node, Copier(g, arguments, {**defaults, **node.attributes}).spliced(body), body)


def _opset_conflict(body: Graph, imports: Mapping[str, int]) -> Declined | None:
    for node in nested(body):
        if not is_same_op(node, imports.get(node.domain, node.version)):
            return Declined(f"its {node.op_type} is of another opset than the model's")
    return None
