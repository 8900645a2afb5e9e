"""The part in which two forms of a model differ. What comes before it and after it, they can share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.analysis.blocked import comes_from_conv
from onnxopt.graph.nodes import given_inputs, reads, subgraphs, upstream
from onnxopt.graph.values import is_constant, is_pinned
from onnxopt.search.guard.weights import SharedWeights


@dataclass(frozen=True)
class DifferingPart:
    """The nodes of the tuned graph that must go into a branch, producers first, and their results."""

    nodes: list[Node]
    results: list[Value]
    # The nodes of the plain graph that come before the difference, and that the tuned graph has too.
    shared_start: set[Node]


def differing_part(
    tuned: Graph, plain: Graph, common_names: Collection[str], weights: SharedWeights
) -> DifferingPart:
    """Where two graphs that were rewritten from a common one differ.

    `common_names` are those of that graph's values. Only a value that has kept such a name is sure to mean
    the same in both.
    """
    start: set[Node] = set()
    twins: dict[Node, Node] = {}

    def is_same(ours: Value | None, theirs: Value | None) -> bool:
        if ours is None or theirs is None:
            return ours is theirs
        if is_constant(ours) or is_constant(theirs):
            return is_constant(ours) and is_constant(theirs) and weights.are_equal(ours, theirs)
        return ours.name == theirs.name and (ours.name in common_names or ours.producer() in start)

    by_results = {_result_names(node): node for node in plain}
    for node in tuned:
        twin = by_results.get(_result_names(node))
        # The blocked layout ends at the edge of a branch, so the edge must not cut through a run of Convs.
        if twin is None or any(map(comes_from_conv, (*node.outputs, *twin.outputs))):
            continue
        if _is_same_op(node, twin) and all(map(is_same, node.inputs, twin.inputs)):
            twins |= {node: twin, twin: node}
            if all(value.producer() is None or value.producer() in start for value in given_inputs(node)):
                start |= {node, twin}

    # A node that both graphs have is still inside if it leads, in either graph, to one that differs.
    inside: set[Node] = set()
    found = [node for node in (*tuned, *plain) if node not in twins]
    while found:
        results = [value for node in found for value in node.outputs]
        reached = upstream(results, lambda node: node not in start and node not in inside)
        inside.update(reached)
        found = [twins[node] for node in reached if node in twins and twins[node] not in inside]
    nodes = [node for node in tuned if node in inside]
    read_after = {value for node in tuned if node not in inside for value in reads(node)}
    leaving = [value for node in nodes for value in node.outputs if is_pinned(value) or value in read_after]
    return DifferingPart(nodes, leaving, start.intersection(plain))


def _result_names(node: Node) -> Sequence[str | None]:
    return tuple(value.name for value in node.outputs)


def _is_same_op(one: Node, other: Node) -> bool:
    """Nodes with subgraphs always count as different."""
    if one.op_identifier() != other.op_identifier() or len(one.inputs) != len(other.inputs) or subgraphs(one):
        return False
    return _attributes(one) == _attributes(other)


def _attributes(node: Node) -> dict[str, object]:
    return {name: ir.serde.serialize_attribute(each) for name, each in node.attributes.items()}
