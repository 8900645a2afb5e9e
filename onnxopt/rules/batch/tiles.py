"""The Tiles that restore the batch."""

from __future__ import annotations

from typing import NamedTuple

from onnx_ir import Node, Value

from onnxopt.analysis.stripe import Stripe, known_dims, on_axis, shape_tensor
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import first_input, kind
from onnxopt.graph.values import Dim, dims, set_dims
from onnxopt.rewrite import Builder

# The key under which the main graph holds the size of its batch.
BATCH = Mark[Dim]("broadcast batch")


class Repeated(NamedTuple):
    """A value whose lanes are all alike, as one lane and the place of the others."""

    once: Value
    stripe: Stripe

    @property
    def broadcasts(self) -> bool:
        """Whether ONNX's broadcasting can stand in for the Tile."""
        return self.stripe.is_whole_axis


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
    return Repeated(once, Stripe(grown[0], batch, inner=own[grown[0]]))


def restored(g: Builder, repeated: Repeated) -> Value:
    """The value with all its lanes."""
    once, stripe = repeated

    def tile(x: Value, axis: int) -> Value:
        repeats = [stripe.count if at == axis else 1 for at in range(len(known_dims(x)))]
        return g.op("Tile", x, shape_tensor(g, repeats))

    if stripe.outer != 1:
        return on_axis(g, once, Stripe(stripe.axis, 1, stripe.outer, stripe.inner), stripe.count, tile)
    result = tile(once, stripe.axis)
    set_dims(result, stripe.within(known_dims(once), stripe.count))
    return result
