"""Which values can be computed from a strip of an image or a sound, and how far its edges disturb them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction

from onnx_ir import Node, Value

from onnxopt.analysis.axis_flow import AxisFlow, Axisless
from onnxopt.analysis.lanes import dims_operand, lanes
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.nodes import DYNAMIC, kind, operand
from onnxopt.graph.ops import CONVOLUTIONS, POOLS, RESIZES
from onnxopt.graph.window import window

# The others depend on the length of the axis, and so differ in a strip.
_SHIFT_INVARIANT_RESIZES = ("asymmetric", "half_pixel", "pytorch_half_pixel")


@dataclass(frozen=True)
class Reach:
    """How a value of a strip lies in that of the whole input, if the strip's edges are multiples of `period`.

    For a strip of n positions from s on, position j is the whole's s · scale + j, wherever
    before ≤ j < n · scale − after. At an edge of the whole input, no position is lost.
    """

    axis: int
    scale: Fraction = Fraction(1)
    before: int = 0
    after: int = 0
    period: int = 1

    @property
    def halo(self) -> int:
        """The positions of the input by which a strip must overlap each neighbour."""
        return math.ceil(max(self.before, self.after) / self.scale)

    def rescaled(self, factor: Fraction | int, before: int, after: int) -> Reach:
        scale = self.scale * factor
        return Reach(
            self.axis, scale, max(before, 0), max(after, 0), math.lcm(self.period, scale.denominator)
        )


def local_values(nodes: Iterable[Node], source: Value, axis: int) -> dict[Value, Reach]:
    """The values that depend on the source only nearby along a dynamic axis, and everywhere alike."""
    analysis = _Analysis(known_dims(source)[axis], {source: Reach(axis)})
    analysis.run(nodes)
    return {value: fact for value, fact in analysis.facts.items() if isinstance(fact, Reach)}


class _Analysis(AxisFlow[Reach]):
    def follow(self, node: Node, output: int) -> Reach | None:
        axes = self.varying_axes(node.outputs[output])
        if len(axes) != 1:
            return None
        given = self.input_facts(node, axes)
        if (sources := lanes(node, axes[0], output)) is None:
            first, *others = given
            is_plain = len(node.outputs) == 1 and all(fact is Axisless.SHARED for fact in others)
            return (
                _spread(node, first)
                if is_plain and isinstance(first, Reach) and [first.axis] == axes
                else None
            )
        found = []
        for fact, at in zip(given, sources, strict=True):
            if isinstance(fact, Reach) and fact.axis == at:
                found.append(fact)
            elif at is not None or fact is not Axisless.SHARED:
                return None
        if len({each.scale for each in found}) != 1:
            return None
        before, after = max(each.before for each in found), max(each.after for each in found)
        return Reach(axes[0], found[0].scale, before, after, math.lcm(*(each.period for each in found)))


def _spread(node: Node, source: Reach) -> Reach | None:
    """The reach after a node that mixes neighbours along the axis."""
    if kind(node) in CONVOLUTIONS | POOLS | {"ConvTranspose"}:
        return _windowed(node, source)
    if kind(node) == "Pad":
        pads = operand(node, "pads")
        if pads is DYNAMIC or operand(node, "axes") or operand(node, "mode") == "wrap" or min(pads) < 0:
            return None
        # A reflection reads as far inwards as it pads.
        width = sum(pads[source.axis :: len(pads) // 2])
        return replace(source, before=source.before + width, after=source.after + width)
    if kind(node) == "DepthToSpace" and source.axis >= 2:
        block = operand(node, "blocksize")
        return source.rescaled(block, source.before * block, source.after * block)
    if kind(node) in RESIZES and dims_operand(node) is None and not operand(node, "axes"):
        scales, mode = operand(node, "scales"), operand(node, "coordinate_transformation_mode", "asymmetric")
        factor = 0 if scales is DYNAMIC else scales[source.axis]
        # With another factor, the rounding of a coordinate could depend on where the strip starts.
        if mode not in _SHIFT_INVARIANT_RESIZES or factor not in (2, 4, 8):
            return None
        taps = 2 if operand(node, "mode") == "cubic" else 1
        return source.rescaled(
            int(factor), (source.before + taps) * int(factor), (source.after + taps) * int(factor)
        )
    return None


def _windowed(node: Node, source: Reach) -> Reach | None:
    if (geometry := window(node)) is None or source.axis < 2 or operand(node, "output_shape"):
        return None
    at = source.axis - 2
    stride, span, first, last = (
        geometry.strides[at],
        geometry.spans[at],
        geometry.before[at],
        geometry.after[at],
    )
    if kind(node) == "ConvTranspose":
        after = source.after * stride + first + max(stride + last - span, 0)
        return source.rescaled(stride, (source.before - 1) * stride + span - first, after)
    before = math.ceil((source.before + first) / stride)
    return source.rescaled(Fraction(1, stride), before, math.ceil((source.after + span - first) / stride) - 1)
