"""Which layout an input or an output has, judged by the Convs and pools that it leads to."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Literal

from onnx_ir import Node, Value

from onnxopt.analysis.views import Axes, View, axes_of, to_channels_first
from onnxopt.graph.nodes import given_inputs, kind
from onnxopt.graph.ops import ALL_CONVOLUTIONS, POOLS, SHUFFLES, VIEWS
from onnxopt.graph.values import is_constant, rank, readers

_CHANNELS_FIRST = ALL_CONVOLUTIONS | POOLS | SHUFFLES | {"InstanceNormalization"}


def channels_of(image: Value) -> Literal["first", "last"] | None:
    """The nearest op that demands a layout decides: downstream of an input, or upstream of an output."""
    own = View.whole(image)
    transposed = own.then(to_channels_first(len(own.axes)))
    seen, pending = {image}, deque([(image, own.axes)])
    while pending:
        value, axes = pending.popleft()
        for node in readers(value) if image.is_graph_input() else filter(None, [value.producer()]):
            if kind(node) not in _CHANNELS_FIRST:
                found = {v: moved for v, moved in _across(node, value, axes) if v not in seen}
                seen.update(found)
                pending += found.items()
            elif value in (node.inputs[0], node.outputs[0]) and axes in (own.axes, transposed.axes):
                return "first" if axes == own.axes else "last"
    return None


def _across(node: Node, value: Value, axes: Axes) -> Iterator[tuple[Value, Axes]]:
    """The values on the node's other side, each with the image's axis at each of its own."""
    is_backward, moved = value.producer() is node, axes_of(node)
    if moved is not None and is_backward:
        source = given_inputs(node)[0]
        yield source, tuple(axes[moved.index(a)] if a in moved else None for a in range(rank(source) or 0))
    elif moved is not None and value is node.inputs[0]:
        yield node.outputs[0], View(value, axes).then(moved).axes
    elif kind(node) not in VIEWS:
        others = given_inputs(node) if is_backward else node.outputs
        yield from ((other, axes) for other in others if rank(other) == len(axes) and not is_constant(other))
