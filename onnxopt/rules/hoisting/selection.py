"""A Gather or a Slice, as the lanes that it takes along one axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from onnx_ir import Node, Value

from onnxopt.analysis.stripe import Sources, Stripe, on_axis, sources
from onnxopt.graph.nodes import given_inputs, kind, operand
from onnxopt.graph.ops import QUANTIZERS, is_tiny_type
from onnxopt.graph.slicing import TO_THE_END, Cut, real_cuts, sliced_length
from onnxopt.graph.values import Dim, dims, rank, scalar, size
from onnxopt.rewrite import Builder


@dataclass(frozen=True)
class Selection:
    node: Node
    stripe: Stripe
    # How many lanes it takes. A symbol stands for one lane, or for none of an empty axis.
    count: Dim
    # None for a Gather.
    cut: Cut | None = None

    @property
    def only_lane(self) -> Dim | None:
        """Its index, if a single lane is taken and that is known."""
        if self.cut is None:
            return cast("int | None", scalar(self.node.inputs[1]))
        return self.cut.start if _is_single(self.cut) else None

    @property
    def drops_axis(self) -> bool:
        return self.cut is None and rank(self.node.inputs[1]) == 0

    @property
    def share(self) -> float:
        """The part of the lanes that it takes. A length that is dynamic is presumed to be long."""
        most = self.count if isinstance(self.count, int) else 1
        return most / self.stripe.count if isinstance(self.stripe.count, int) else 0.0

    def count_of(self, stripe: Stripe) -> Dim:
        count = None if self.cut is None else sliced_length(self.cut, stripe.count)
        return self.count if count is None else count

    def take(self, g: Builder, x: Value, stripe: Stripe) -> Value:
        """The same lanes of another value, whose rank is kept."""

        def along(view: Value, axis: int) -> Value:
            if self.cut is not None:
                start, end, step = self.cut
                steps = None if step == 1 else [step]
                return g.op("Slice", view, starts=[start], ends=[end], axes=[axis], steps=steps)
            indices = self.node.inputs[1]
            return g.op(
                "Gather", view, g.op("Reshape", indices, [1]) if self.drops_axis else indices, axis=axis
            )

        return on_axis(g, x, stripe, self.count_of(stripe), along)


def selection(node: Node) -> Selection | None:
    """None unless the node takes a bounded number of lanes, and not all, along a single axis."""
    source, result = dims(node.inputs[0]), dims(node.outputs[0])
    if not source or result is None:
        return None
    if kind(node) == "Gather":
        axis, indices = operand(node, "axis") % len(source), node.inputs[1]
        if indices is None or rank(indices) not in (0, 1) or (count := size(indices)) is None:
            return None
        found = Selection(node, Stripe(axis, source[axis]), count)
    else:
        cuts = real_cuts(node) or {}
        if len(cuts) != 1:
            return None
        axis, cut = cuts.popitem()
        taken = result[axis]
        if cut.as_slice is None or not (isinstance(taken, int) or _is_single(cut)):
            return None  # Of a dynamic length, x[:512] may well be all.
        found = Selection(node, Stripe(axis, source[axis]), taken, cut)
    return found if found.count not in (0, source[axis]) and found.share < 1 else None


def passable_sources(node: Node, stripe: Stripe) -> Sources | None:
    """As `sources`, if a selection may move from the node's result to its inputs."""
    if len(node.outputs) > 1 or not (found := sources(node, stripe)):
        return None
    # Runtimes fuse an op with the DequantizeLinear before it, so nothing may come between them.
    is_quantized = any(kind(value.producer()) in QUANTIZERS for value in given_inputs(node))
    return None if is_quantized or any(map(is_tiny_type, given_inputs(node))) else found


def _is_single(cut: Cut) -> bool:
    """Whether it is x[i:i+1], or x[-1:]."""
    if not (isinstance(cut.start, int) and isinstance(cut.end, int) and cut.step == 1):
        return False
    return cut.end >= TO_THE_END if cut.start == -1 else cut.end == cut.start + 1
