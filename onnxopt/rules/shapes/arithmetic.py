from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import cast

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.analysis.sizes import Origin, SizeWriter, origins_in
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import first_input, kind, upstream
from onnxopt.graph.shapes.symbols import Dim, Symbolic
from onnxopt.graph.values import dims, elements, is_pinned, rank, readers
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Outcome, rule
from onnxopt.rewrite.guards import removal

# A Shape of an inner value is one more reader, which stands in the way of fusing that value away.
_INNER_SHAPE_COST = 3
# A vector with more different sizes holds indices, and would take an op for each.
_MOST_SIZES = 8
# The state in which the rule last found nothing to do in a graph.
_SETTLED = Mark[object]("shapes settled")


@rule(WHOLE_GRAPH)
def shape_arithmetic(g: Builder, graph: Graph) -> Outcome:
    """Each shape tensor is computed once, by few ops, from the first tensor that has the sizes in it.

    What a chain of Shape, Gather, Unsqueeze, Concat, Cast and arithmetic computes is known as expressions in
    the dynamic dims. All such chains are written anew, if that takes fewer nodes.
    """
    measured = [dims(node.inputs[0]) for node in graph if kind(node) in ("Shape", "Size")]
    # Most sweeps find the graph as the last one left it.
    if not measured or _SETTLED.get(graph) == (state := (measured, list(graph))):
        return None
    book = _Recipes(g)
    recipes: dict[Value, Callable[[], Value]] = {}
    for node in upstream((n.outputs[0] for n in graph if n.outputs), lambda n: n.graph is graph):
        if kind(node) in ("Shape", "Size"):
            book.offer_dims(first_input(node))
        if len(node.outputs) == 1 and (recipe := book.recipe(node.outputs[0])) is not None:
            recipes[node.outputs[0]] = recipe
    ends = [v for v in recipes if is_pinned(v) or any(r.outputs[0] not in recipes for r in readers(v))]
    g.consume(*filter(None, (value.producer() for value in ends)))
    patch = g.replace_values({value: recipes[value]() for value in ends})
    if _cost(patch.nodes) < _cost(removal(patch).nodes):
        return patch
    _SETTLED.set(graph, state)
    return None


def _cost(nodes: Iterable[Node]) -> int:
    return sum(_INNER_SHAPE_COST if _measures_inner_value(node) else 1 for node in nodes)


def _measures_inner_value(node: Node) -> bool:
    return kind(node) in ("Shape", "Size") and not first_input(node).is_graph_input()


class _Recipes:
    """Knows how to write shape tensors from the sizes that it has been offered so far."""

    def __init__(self, g: Builder) -> None:
        self._writer = SizeWriter(g)
        self._origins: dict[Dim, Origin] = {}
        self._by_dims: dict[Hashable, Value] = {}
        for value in g.model.graph.inputs:
            self.offer_dims(value)

    def offer_dims(self, value: Value) -> None:
        self._by_dims.setdefault(dims(value), value)
        for dim, origin in origins_in([value]).items():
            self._origins.setdefault(dim, origin)

    def recipe(self, value: Value) -> Callable[[], Value] | None:
        """How to write the value from what comes before it. One that cannot be written becomes an origin."""
        found = elements(value)
        if found is None or None in found or all(isinstance(item, int) for item in found):
            return None
        sizes = cast(list[Dim], found)
        symbols = [size for size in sizes if isinstance(size, Symbolic)]
        if len(set(symbols)) > _MOST_SIZES:
            return None
        needed = [part for s in symbols for part in ([s] if s in self._origins else s.atoms)]
        if all(part in self._origins for part in needed):
            origins = {part: self._origins[part] for part in needed}
            is_inner = not all(origin.value.is_graph_input() for origin in origins.values())
            alike = self._by_dims.get(tuple(sizes))
            if alike is not None and (is_inner or alike.is_graph_input()):
                return lambda: self._like(value, self._writer.op("Shape", alike))
            is_scalar = rank(value) == 0
            return lambda: self._like(value, self._writer.tensor(sizes, origins, is_scalar=is_scalar))
        if len(sizes) == 1 and value.dtype == ir.DataType.INT64 and rank(value) in (0, 1):
            self._origins[sizes[0]] = Origin(value, None)
        return None

    def _like(self, value: Value, result: Value) -> Value:
        if dims(result) != dims(value):
            result = self._writer.op("Reshape", result, shape=dims(value))
        return result if result.dtype == value.dtype else self._writer.op("Cast", result, to=value.dtype)
