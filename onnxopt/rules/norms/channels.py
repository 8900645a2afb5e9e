"""Following the channels of a value through ops that treat them all alike."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from onnx_ir import Node, Value

from onnxopt.analysis.lanes import lanes
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.ops import PICKING
from onnxopt.graph.values import rank, static_dim

_POOLING = frozenset({"GlobalAveragePool", "ReduceMean"})
# f(s·x + c) = s·f(x) + c, for s and c by channel.
AVERAGING = PICKING | _POOLING | {"Concat"}
# f(x + y) = f(x) + f(y), in the inputs that have the channels.
LINEAR = AVERAGING | {"Add", "AveragePool", "Div", "Mul", "Neg", "Pad", "ReduceSum", "Sub", "Sum"}
_JOINING = frozenset({"Add", "Concat", "Sub", "Sum"})


class Channels(NamedTuple):
    """A value, and the axis along which it has its channels."""

    value: Value
    axis: int


def sources(result: Channels, kinds: Collection[str]) -> list[Channels]:
    """The inputs that have the result's channels, if an op of these kinds makes it of them. Else none."""
    node = result.value.producer()
    if node is None or kind(node) not in kinds:
        return []
    if kind(node) == "Pad" and (operand(node, "constant_value") or 0) not in (0, [0]):
        return []
    axes = lanes(node, result.axis, node.outputs.index(result.value)) or ()
    places = [place for place, axis in enumerate(axes) if axis is not None]
    if kind(node) in _JOINING:
        is_linear = len(places) == len(node.inputs)
    else:
        is_linear = places == [0] or (places == [1] and kind(node) == "Mul")
    found = [Channels(v, axis) for v, axis in zip(node.inputs, axes, strict=False) if v and axis is not None]
    width = static_dim(*result)
    return found if is_linear and all(static_dim(*each) == width for each in found) else []


def passed_on(source: Channels, reader: Node, kinds: Collection[str]) -> list[Channels]:
    """The reader's results, if the reader is of these kinds and takes the channels from the source."""
    if kind(reader) not in kinds or reader.graph is not source.value.graph:
        return []
    results = (Channels(value, axis) for value in reader.outputs for axis in range(rank(value) or 0))
    alike = (result for result in results if static_dim(*result) == static_dim(*source))
    found = [result for result in alike if source in sources(result, kinds)]
    return found if len(found) == len(reader.outputs) else []
