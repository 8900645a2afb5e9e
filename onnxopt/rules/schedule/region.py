"""Which nodes go into a Loop, and how its results are put together."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from onnx_ir import DataType, Graph, Node, Value

from onnxopt.analysis.batch import holds_layers
from onnxopt.graph.nodes import reads, upstream
from onnxopt.graph.values import is_pinned, rank
from onnxopt.rewrite import Builder, Declined


def body_nodes(graph: Graph, split: Collection[Value], results: Sequence[Value]) -> list[Node]:
    """The nodes that the results need, but for those that depend on other inputs alone and so run once."""
    varying, given = set(split), set(graph.inputs)
    inside = []
    for node in upstream(results, lambda _: True):
        if not varying.isdisjoint(sources := reads(node)):
            varying.update(node.outputs)
        elif not given.isdisjoint(sources):
            given.update(node.outputs)
            continue
        inside.append(node)
    return inside


def repeats_layers(graph: Graph, results: Collection[Value]) -> bool:
    """Whether a layer that the results need would also have to run after the Loop, for another reader."""
    makers = {value.producer() for value in results}
    pinned = (value for node in graph for value in node.outputs if is_pinned(value))
    after = set(upstream(pinned, lambda node: node not in makers))
    return holds_layers(after.intersection(upstream(results, lambda _: True)))


def obstacle_to_cutting(values: Iterable[Value]) -> Declined | None:
    """Why the values cannot be cut up or joined. ONNX Runtime's Gather copies only one string of each row."""
    for value in values:
        if (dtype := value.dtype) is None or dtype == DataType.STRING or dtype.bitwidth < 8:
            return Declined(f"{value.name} has a type that cannot be taken in parts")
    return None


def moved(g: Builder, value: Value, source: int, target: int) -> Value:
    """The value with one axis at another place."""
    if source == target:
        return value
    perm = [axis for axis in range(rank(value) or 0) if axis != source]
    return g.op("Transpose", value, perm=[*perm[:target], source, *perm[target:]])


def joined(g: Builder, stack: Value, count: int, axis: int = 0) -> Value:
    """The trips' results of rank `count`, which a Loop has stacked, end to end along an axis."""
    if axis:
        stack = g.op("Transpose", stack, perm=[*range(1, axis + 1), 0, *range(axis + 1, count + 1)])
    length = g.op("ReduceProd", g.op("Slice", g.op("Shape", stack), [axis], [axis + 2]))
    # The rank stays, so that a 0 in the target copies a dim that is right, even an empty one. In a Concat,
    # ONNX Runtime would put a −1 for the length, which fails beside such a dim.
    unit = np.eye(count + 1, dtype=np.int64)
    target = g.op("Add", g.op("Mul", length, unit[axis + 1]), unit[axis])
    return g.op("Squeeze", g.op("Reshape", stack, target), axes=[axis])
