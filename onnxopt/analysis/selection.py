"""A Gather or a Slice, as the lanes that it takes along one axis."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from onnx_ir import Node, Value

from onnxopt.analysis.propagation import Sources, on_axis, sources
from onnxopt.analysis.subaxis import SubAxis
from onnxopt.graph.nodes import given_inputs, kind, operand
from onnxopt.graph.ops import QUANTIZERS, is_tiny_type
from onnxopt.graph.slicing import TO_THE_END, Cut, real_cuts, sliced_length
from onnxopt.graph.values import Dim, dims, rank, scalar, size
from onnxopt.rewrite import Builder


@dataclass(frozen=True)
class Selection:
    node: Node
    sub_axis: SubAxis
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
        return most / self.sub_axis.count if isinstance(self.sub_axis.count, int) else 0.0

    def count_of(self, sub_axis: SubAxis) -> Dim:
        count = None if self.cut is None else sliced_length(self.cut, sub_axis.count)
        return self.count if count is None else count

    def take(self, g: Builder, x: Value, sub_axis: SubAxis) -> Value:
        """The same lanes of another value, whose rank is kept."""

        def along(view: Value, axis: int) -> Value:
            if self.cut is not None:
                return sliced(g, view, {axis: self.cut})
            indices = self.node.inputs[1]
            return g.op(
                "Gather", view, g.op("Reshape", indices, [1]) if self.drops_axis else indices, axis=axis
            )

        return on_axis(g, x, sub_axis, self.count_of(sub_axis), along)


def selection(node: Node) -> Selection | None:
    """The selection that the node makes, if it takes a bounded number of lanes of one axis, and not all."""
    source, result = dims(node.inputs[0]), dims(node.outputs[0])
    if not source or result is None:
        return None
    if kind(node) == "Gather":
        axis, indices = operand(node, "axis") % len(source), node.inputs[1]
        if indices is None or rank(indices) not in (0, 1) or (count := size(indices)) is None:
            return None
        found = Selection(node, SubAxis(axis, source[axis]), count)
    else:
        cuts = real_cuts(node) or {}
        if len(cuts) != 1:
            return None
        axis, cut = cuts.popitem()
        taken = result[axis]
        if cut.as_slice is None or not (isinstance(taken, int) or _is_single(cut)):
            return None  # Of a dynamic length, x[:512] may well be all.
        found = Selection(node, SubAxis(axis, source[axis]), taken, cut)
    return found if found.count not in (0, source[axis]) and found.share < 1 else None


def passable_sources(node: Node, sub_axis: SubAxis) -> Sources | None:
    """As `sources`, if a selection may move from the node's result to its inputs."""
    if len(node.outputs) > 1 or not (found := sources(node, sub_axis)):
        return None
    # Runtimes fuse an op with the DequantizeLinear before it, so nothing may come between them.
    is_quantized = any(kind(value.producer()) in QUANTIZERS for value in given_inputs(node))
    return None if is_quantized or any(map(is_tiny_type, given_inputs(node))) else found


def _is_single(cut: Cut) -> bool:
    """Whether it is x[i:i+1], or x[-1:]."""
    if not (isinstance(cut.start, int) and isinstance(cut.end, int) and cut.step == 1):
        return False
    return cut.end >= TO_THE_END if cut.start == -1 else cut.end == cut.start + 1


def sliced(g: Builder, x: Value, cuts: Mapping[int, Cut]) -> Value:
    """The Slice of x by cuts whose bounds are numbers."""
    axes = sorted(cuts)
    starts, ends, steps = zip(*map(cuts.__getitem__, axes), strict=True)
    return g.op("Slice", x, starts=starts, ends=ends, axes=axes, steps=None if set(steps) == {1} else steps)
