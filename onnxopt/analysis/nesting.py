"""Moving part of a graph into the body of a new If or Loop.

Weights are not copied: a body reads them from the outer graph, so two branches share one stored weight. The
rule `local_weights` then gives ONNX Runtime's kernels the weights of their own that they want.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.analysis.copies import Copier
from onnxopt.graph.marks import KEPT, LIKE
from onnxopt.graph.model import defined_in
from onnxopt.graph.nodes import nested, owner, reads, subgraphs, upstream
from onnxopt.graph.ops import is_foreign
from onnxopt.graph.shapes.symbols import new_symbol
from onnxopt.graph.values import is_pinned, is_tensor, numpy_dtype, rank, set_dims
from onnxopt.rewrite import Builder, Declined


def obstacle_to_nesting(nodes: Sequence[Node], results: Sequence[Value]) -> Declined | None:
    """Why these nodes cannot move into a subgraph that hands out only `results`."""
    bodies = (body for node in nested(nodes) for body in subgraphs(node))
    inner = (*(v for node in nodes for v in node.outputs), *(v for body in bodies for v in defined_in(body)))
    if kept := [value for value in inner if KEPT.get(value) and value not in results]:
        return Declined(f"{kept[0].name} is kept")
    if foreign := [node for node in nodes if is_foreign(node)]:
        return Declined(f"{foreign[0].name} holds an unknown op")
    if others := [value for value in results if not is_tensor(value)]:
        return Declined(f"{others[0].name} is not known to be a tensor")
    return None


def recomputed(
    g: Builder, nodes: Sequence[Node], results: Sequence[Value], inputs: Mapping[Value, Value] | None = None
) -> list[Value]:
    """The results of copies of the nodes, given producers first. `inputs` stand in for what they read."""
    copier, copies = Copier(g, inputs), dict(inputs or {})
    for node in nodes:
        copies.update(zip(node.outputs, g.adopt(copier.node(node)).outputs, strict=True))
    return [copies.get(value, value) for value in results]


def if_else(
    g: Builder,
    condition: Value,
    then: Callable[[], Sequence[Value]],
    otherwise: Callable[[], Sequence[Value]],
) -> list[Value]:
    """The results of an If. Each branch holds the nodes that its function makes with `g`."""
    first, second = _body(g, "then", [], then), _body(g, "else", [], otherwise)
    node = g.node("If", condition, outputs=len(first.outputs), then_branch=first, else_branch=second)
    return list(node.outputs)


def is_fallback(node: Node) -> bool:
    """Whether the node is all that a branch holds, as a rule with a form for some sizes leaves it."""
    return node.graph is not None and len(node.graph) == 1 and owner(node.graph) is not None


def for_each(
    g: Builder,
    trips: Value,
    name: str,
    compute: Callable[[Value], Sequence[Value]],
    last_only: Sequence[Value] = (),
) -> list[Value]:
    """The results of `compute(index)` for each index below `trips`, stacked along a new first axis.

    They come from a Loop, whose body holds the nodes that `compute` makes with `g`. The first results are
    not stacked but those of the last trip: one for each of `last_only`, whose type and rank it has.
    """
    index, goes_on = (Value(type=ir.TensorType(each)) for each in (ir.DataType.INT64, ir.DataType.BOOL))
    for value in (index, goes_on):
        set_dims(value, ())
    states = [Value(type=value.type) for value in last_only]
    # A runtime would take the dims of a constant for those of every trip.
    empty = g.op("Mul", trips, 0)
    starts = [
        g.op("Expand", np.zeros((), numpy_dtype(v)), g.op("Expand", empty, [rank(v) or 0])) for v in last_only
    ]
    for state, like in zip(states, last_only, strict=True):
        set_dims(state, [new_symbol() for _ in range(rank(like) or 0)])
    body = _body(g, name, [index, goes_on, *states], lambda: [goes_on, *compute(index)])
    return list(
        g.node("Loop", trips, np.array(True), *starts, outputs=len(body.outputs) - 1, body=body).outputs
    )


def frontier(graph: Graph, stays: Callable[[Node], bool]) -> list[Value]:
    """The results of other nodes that are outputs, or are read by the last nodes, which `stays` accepts."""
    pinned = [value for node in graph for value in node.outputs if is_pinned(value)]
    tail = dict.fromkeys(upstream(pinned, stays))
    needed = dict.fromkeys((*pinned, *(value for node in tail for value in reads(node))))
    return [value for value in needed if (node := value.producer()) is not None and node not in tail]


def _body(g: Builder, name: str, inputs: Sequence[Value], compute: Callable[[], Sequence[Value]]) -> Graph:
    made_before = len(g.nodes)
    results = list(compute())
    inside = {node for node in g.nodes[made_before:] if node.graph is None}
    for position, value in enumerate(results):
        # A body must make each of its results itself, and none twice.
        if value.producer() not in inside or value in results[:position]:
            results[position] = g.op("Identity", value)
            inside.add(g.nodes[-1])
    nodes = upstream(results, inside.__contains__)
    for node in nodes:
        LIKE.pop(node)
        node.name = node.name or f"{name}/{node.op_type}"
    for value in (*inputs, *(value for node in nodes for value in node.outputs)):
        value.name = name if value.name is None else value.name
        value.shape = None
    for value in (*inputs, *results):
        if (count := rank(value)) is not None:
            value.shape = ir.Shape([None] * count)
    return Graph(inputs, results, nodes=nodes, name=name)
