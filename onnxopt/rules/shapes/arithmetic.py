from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import first_input, kind, upstream
from onnxopt.graph.shapes.symbols import Dim, Symbolic
from onnxopt.graph.values import dims, elements, is_pinned, rank, readers
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Outcome, rule
from onnxopt.rewrite.guards import removal

# A Shape of an inner value is one more reader, which stands in the way of fusing that value away.
_INNER_SHAPE_COST = 3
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
    writer = _Writer(g)
    recipes: dict[Value, Callable[[], Value]] = {}
    for node in upstream((n.outputs[0] for n in graph if n.outputs), lambda n: n.graph is graph):
        if kind(node) in ("Shape", "Size"):
            writer.offer_dims(first_input(node))
        if len(node.outputs) == 1 and (recipe := writer.recipe(node.outputs[0])) is not None:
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


class _Origin(NamedTuple):
    """Where a size can be read: from an axis of the value, or, with no axis, as the value's one element."""

    value: Value
    axis: int | None


class _Writer:
    """Writes shape tensors from the sizes that it has been offered so far, and no op twice."""

    def __init__(self, g: Builder) -> None:
        self._g = g
        self._origins: dict[Dim, _Origin] = {}
        self._by_dims: dict[Hashable, Value] = {}
        self._written: dict[Hashable, Value] = {}
        for value in g.model.graph.inputs:
            self.offer_dims(value)

    def offer_dims(self, value: Value) -> None:
        self._by_dims.setdefault(dims(value), value)
        for axis, dim in enumerate(dims(value) or ()):
            if isinstance(dim, Symbolic):
                self._origins.setdefault(dim, _Origin(value, axis))

    def recipe(self, value: Value) -> Callable[[], Value] | None:
        """How to write the value from what comes before it. One that cannot be written becomes an origin."""
        found = elements(value)
        if found is None or None in found or all(isinstance(item, int) for item in found):
            return None
        sizes = cast(list[Dim], found)
        symbols = [size for size in sizes if isinstance(size, Symbolic)]
        needed = [part for s in symbols for part in ([s] if s in self._origins else s.atoms)]
        if all(part in self._origins for part in needed):
            origins = {part: self._origins[part] for part in needed}
            is_inner = not all(origin.value.is_graph_input() for origin in origins.values())
            alike = self._by_dims.get(tuple(sizes))
            if alike is not None and (is_inner or alike.is_graph_input()):
                return lambda: self._like(value, self._op("Shape", alike))
            return lambda: self._like(value, self._tensor(sizes, origins, is_scalar=rank(value) == 0))
        if len(sizes) == 1 and value.dtype == ir.DataType.INT64 and rank(value) in (0, 1):
            self._origins[sizes[0]] = _Origin(value, None)
        return None

    def _like(self, value: Value, result: Value) -> Value:
        if dims(result) != dims(value):
            result = self._op("Reshape", result, shape=dims(value))
        return result if result.dtype == value.dtype else self._op("Cast", result, to=value.dtype)

    def _tensor(self, sizes: Sequence[Dim], origins: dict[Dim, _Origin], *, is_scalar: bool) -> Value:
        def source(size: Dim) -> Hashable:
            """Neighbours with one source are read by one Gather, or are one constant."""
            origin = origins.get(size)
            return origin.value if origin and origin.axis is not None else isinstance(size, int) or object()

        def run(part: list[Dim]) -> Value:
            first = part[0]
            if isinstance(first, int):
                return self._constant(first if is_scalar else tuple(part))
            if first not in origins:
                return self._polynomial(first, lambda size: run([size]))
            value, axes = origins[first].value, tuple(origins[size].axis for size in part)
            if axes == (None,):
                is_right = (rank(value) == 0) == is_scalar
                return (
                    value if is_right else self._op("Squeeze" if is_scalar else "Unsqueeze", value, axes=(0,))
                )
            if not is_scalar and axes == tuple(range(rank(value) or 0)):
                return self._op("Shape", value)
            return self._op(
                "Gather", self._op("Shape", value), self._constant(axes[0] if is_scalar else axes)
            )

        parts = [run(list(part)) for _, part in itertools.groupby(sizes, source)]
        return parts[0] if len(parts) == 1 else self._op("Concat", *parts, axis=0)

    def _polynomial(self, size: Symbolic, read: Callable[[Dim], Value]) -> Value:
        terms = [functools.reduce(functools.partial(self._op, "Mul"), map(read, t)) for t in size.products]
        return functools.reduce(functools.partial(self._op, "Add"), terms)

    def _constant(self, numbers: Hashable) -> Value:
        if numbers not in self._written:
            self._written[numbers] = self._g.constant(np.array(numbers, np.int64))
        return self._written[numbers]

    def _op(self, op_type: str, *inputs: Value, **operands: Any) -> Value:
        key = (op_type, inputs, *operands.values())
        if key not in self._written:
            self._written[key] = self._g.op(op_type, *inputs, **operands)
        return self._written[key]
