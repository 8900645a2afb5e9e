from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.copies import Copier
from onnxopt.graph.nodes import operand, passed_on
from onnxopt.graph.values import is_unused, readers
from onnxopt.rewrite import Builder, Outcome, op, rule
from onnxopt.rules.control.inlining import BRANCHES, obstacle_to_copying


def _kept(values: Sequence[Value], indices: Sequence[int]) -> list[Value]:
    return [values[index] for index in indices]


@rule(op("If", "condition", name="node"))
def narrow_if(g: Builder, node: Node, condition: Value) -> Outcome:
    """An If loses the results that nothing reads, and those for which both branches hand on one value."""
    bodies: list[Graph] = [operand(node, name) for name in BRANCHES]
    pairs = zip(node.outputs, *(map(passed_on, body.outputs) for body in bodies), strict=True)
    results = {value: a for value, a, b in pairs if a is b and not is_unused(value)}
    needed = [i for i, value in enumerate(node.outputs) if value not in results and not is_unused(value)]
    if len(needed) == len(node.outputs) or not (needed or results):
        return None
    if obstacle := obstacle_to_copying(node):
        return obstacle
    if needed:
        copies = (Copier(g).graph(body, [], _kept(body.outputs, needed)) for body in bodies)
        narrow = g.node(
            "If", condition, like=node, outputs=len(needed), **dict(zip(BRANCHES, copies, strict=True))
        )
        results.update(zip(_kept(node.outputs, needed), narrow.outputs, strict=True))
    return g.replace(*map(results.get, node.outputs))


@rule(op("Loop", name="node"))
def narrow_loop(g: Builder, node: Node) -> Outcome:
    """A Loop loses the results that nothing reads, and a state that never changes is read from outside."""
    body: Graph = operand(node, "body")
    firsts, formals, lasts = node.inputs[2:], body.inputs[2:], body.outputs[1:]
    steady = {
        formal: first
        for first, formal, last in zip(firsts, formals, lasts, strict=False)
        if first is not None
        and passed_on(last) is formal
        and last is not formal
        and not formal.is_graph_output()
    }
    results = {
        v: steady[formal] for v, formal in zip(node.outputs, formals, strict=False) if formal in steady
    }

    def is_needed(index: int) -> bool:
        is_read = index < len(formals) and bool(readers(formals[index]) or formals[index].is_graph_output())
        return node.outputs[index] not in results and (is_read or not is_unused(node.outputs[index]))

    needed = list(filter(is_needed, range(len(node.outputs))))
    if len(needed) == len(node.outputs) or len(lasts) != len(node.outputs) or not needed:
        return None
    if obstacle := obstacle_to_copying(node):
        return obstacle
    states = [index for index in needed if index < len(formals)]
    inputs = [*body.inputs[:2], *_kept(formals, states)]
    copy = Copier(g, steady).graph(body, inputs, [body.outputs[0], *_kept(lasts, needed)])
    operands = [*node.inputs[:2], *(firsts[index] for index in states)]
    narrow = g.node("Loop", *operands, like=node, outputs=len(needed), body=copy)
    narrow.resize_inputs(len(operands))  # A Loop must list its first two inputs, even absent ones.
    results.update(zip(_kept(node.outputs, needed), narrow.outputs, strict=True))
    return g.replace(*(results.get(value) if value.name else None for value in node.outputs))
