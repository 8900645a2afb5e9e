"""The Tiles that restore the batch."""

from __future__ import annotations

from typing import NamedTuple

from onnx_ir import Node, Value

from onnxopt.analysis.propagation import on_axis
from onnxopt.analysis.sizes import known_dims, shape_tensor
from onnxopt.analysis.subaxis import SubAxis
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import first_input, kind
from onnxopt.graph.values import Dim, dims, set_dims
from onnxopt.rewrite import Builder

# The key under which the main graph holds the size of its batch.
BATCH = Mark[Dim]("broadcast batch")


class Repeated(NamedTuple):
    """A value whose lanes are all alike, as one lane and the place of the others."""

    once: Value
    sub_axis: SubAxis

    @property
    def broadcasts(self) -> bool:
        """Whether ONNX's broadcasting can stand in for the Tile."""
        return self.sub_axis.is_whole_axis


def batch_of(g: Builder) -> Dim | None:
    return BATCH.get(g.graph)


def as_repeated(g: Builder, value: Value | None) -> Repeated | None:
    """What a Tile or an Expand repeats, if it does so along one axis and once for each of the batch."""
    node: Node | None = None if value is None else value.producer()
    if node is None or kind(node) not in ("Tile", "Expand") or (batch := batch_of(g)) is None:
        return None
    once, whole = first_input(node), known_dims(value)
    own = dims(once)
    if own is None or len(own) != len(whole):
        return None
    grown = [axis for axis in range(len(own)) if own[axis] != whole[axis]]
    if len(grown) != 1 or whole[grown[0]] != batch * own[grown[0]]:
        return None
    return Repeated(once, SubAxis(grown[0], batch, inner=own[grown[0]]))


def restored(g: Builder, repeated: Repeated) -> Value:
    """The value with all its lanes."""
    once, sub_axis = repeated

    def tile(x: Value, axis: int) -> Value:
        repeats = [sub_axis.count if at == axis else 1 for at in range(len(known_dims(x)))]
        return g.op("Tile", x, shape_tensor(g, repeats))

    if sub_axis.outer != 1:
        return on_axis(
            g, once, SubAxis(sub_axis.axis, 1, sub_axis.outer, sub_axis.inner), sub_axis.count, tile
        )
    result = tile(once, sub_axis.axis)
    set_dims(result, sub_axis.within(known_dims(once), sub_axis.count))
    return result
