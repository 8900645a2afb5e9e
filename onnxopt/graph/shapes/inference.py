"""Types, dims and the contents of shape tensors, one node at a time.

All that is found holds for every input that the model accepts, so it stays true as the graph is rewritten.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TypeVar

from onnx_ir import Graph, Node, Value

from onnxopt.graph.marks import MISFIT, Mark
from onnxopt.graph.nodes import subgraphs
from onnxopt.graph.shapes.control import forget_supposed, infer_control_flow
from onnxopt.graph.shapes.facts import UNKNOWN, Inferred, Misfit, overlay
from onnxopt.graph.shapes.formulas import by_formula
from onnxopt.graph.shapes.microsoft import by_runtime_definition
from onnxopt.graph.shapes.schemas import by_schema, type_proto
from onnxopt.graph.shapes.shape_tensors import computed_contents
from onnxopt.graph.shapes.symbols import Dim, Symbolic, is_unwieldy, new_symbol
from onnxopt.graph.values import CONTENTS, Array, dims, elements, set_dims

__all__ = ["FAULT", "forget", "infer", "infer_graph", "new_symbol", "type_proto"]

T = TypeVar("T")
# Of a node: the exception that a formula raised there, which is a bug of ours. The driver reports it.
FAULT = Mark[str]("inference fault")


def infer_graph(graph: Graph) -> None:
    for node in graph:
        infer(node)


def infer(node: Node) -> list[Value]:
    """Bring the node's outputs up to date, and return those about which more is known now."""
    MISFIT.pop(node)
    if subgraphs(node):
        results = _found(lambda node: infer_control_flow(node, infer_graph, forget), node)
    else:
        results = _found(by_schema, node) or _found(by_runtime_definition, node)
        if shapes := _found(by_formula, node):
            pairs = itertools.zip_longest(results + [UNKNOWN] * (len(shapes) - len(results)), shapes)
            results = [(value_type, overlay(found, shape)) for (value_type, found), shape in pairs]
    changed = [value for value, result in zip(node.outputs, results, strict=False) if _learn(value, result)]
    for value, array in zip(node.outputs, _found(computed_contents, node), strict=False):
        if _learn_contents(value, array) and value not in changed:
            changed.append(value)
    return changed


def _found(source: Callable[[Node], list[T]], node: Node) -> list[T]:
    """What the source finds out about the node, or nothing if it raises."""
    try:
        return source(node)
    except Misfit:
        MISFIT.set(node, True)
    except Exception as error:
        # Formulas rely on operands that fit. Otherwise the run goes on, knowing less.
        if not MISFIT.get(node):
            FAULT.set(node, f"{type(error).__name__}: {error}")
    return []


def forget(graph: Graph) -> None:
    """Drop what was inferred about a graph's inner values, as its inputs are about to change their dims."""
    for node in graph:
        for value in node.outputs:
            set_dims(value, None)
            CONTENTS.pop(value)
        for body in subgraphs(node):
            forget_supposed(body)
            forget(body)


def _learn(value: Value, result: Inferred) -> bool:
    """What was proven before stays true, and fills the gaps of what is found now."""
    value_type, found = result
    before = (value.type, dims(value))
    value.type = value_type or value.type
    if found is not None and tuple(found) != before[1]:
        usable = [dim if _is_usable(dim) else None for dim in found]
        set_dims(value, [new_symbol() if dim is None else dim for dim in overlay(before[1], usable) or ()])
    return before != (value.type, dims(value))


def _is_usable(dim: Dim | None) -> bool:
    return dim >= 0 if isinstance(dim, int) else isinstance(dim, Symbolic) and not is_unwieldy(dim)


def _learn_contents(value: Value, found: Array) -> bool:
    before = elements(value)
    if before is not None and len(before) == found.size:
        found.flat[:] = overlay(before, list(found.flat))
    CONTENTS.set(value, found)
    return before != elements(value)
