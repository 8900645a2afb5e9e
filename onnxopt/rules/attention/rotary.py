from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand
from onnxopt.graph.ops import RESHAPES, UNARY
from onnxopt.graph.shapes.symbols import Dim
from onnxopt.graph.slicing import real_cuts, span
from onnxopt.graph.values import FLOAT, constant, dims, only_reader, rank, readers, size, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rewrite.pattern import matches
from onnxopt.rules.attention.heads import spread

_ROTATION = op(
    "Add",
    op("Mul", "x", "cos"),
    op("Mul", op("Concat", op("Neg", "upper"), "lower", name="swap"), "sin"),
    name="add",
)
_CAPTURES = ("x", "cos", "sin", "lower", "upper", "swap")
_MOST_STEPS = 8


@dataclass(frozen=True)
class _Rotation:
    add: Node
    x: Value
    cos: Value
    sin: Value

    @property
    def angles(self) -> Hashable:
        """Equal for rotations of the same tokens by the same angles."""
        return self.cos, self.sin, (dims(self.x) or ())[::2]


@rule(_ROTATION, stage=Stage.CHOICE)
@reorders()
def rotary_embedding(g: Builder, add: Node, cos: Value, sin: Value, **_: Node | Value) -> Outcome:
    """x · cos + Concat(−x₂, x₁) · sin = RotaryEmbedding(x, cos, sin), where x₁ and x₂ are the halves of x.

    All rotations by the same angles are replaced together, as they share the tables that the op needs.
    """
    if (own := _as_rotation(add)) is None or (own.cos, own.sin) != (cos, sin):
        return None
    sums = (only_reader(mul.outputs[0]) for mul in readers(cos) if mul.graph is add.graph)
    found = (each for node in dict.fromkeys(sums) if node is not None and (each := _as_rotation(node)))
    group = [each for each in found if each.angles == own.angles]
    # The tables are sized by this x, which must then come before the others.
    if add is not _earliest(g, [each.add for each in group]):
        return None
    if not (_has_equal_halves(cos) and _has_equal_halves(sin)):
        return Declined("the two halves are not proven to turn by the same angles")
    tokens = {
        axis: (cos, axis) for axis in (-4, -2) if (rank(cos) or 0) >= -axis and static_dim(cos, axis) != 1
    }
    inputs = {
        each.add: spread(g, each.x, tokens)
        if tokens and dims(each.x) != dims(each.add.outputs[0])
        else each.x
        for each in group
    }
    half, like = (static_dim(own.x, 3) or 0) // 2, {axis: (inputs[add], axis) for axis in (-4, -2)}
    halves = (
        g.op("Slice", value, starts=[0], ends=[half], axes=[(rank(value) or 0) - 1]) for value in (cos, sin)
    )
    # The op looks each token's angles up in a table, so each token gets a row of its own.
    batch, length = (g.op("Gather", g.op("Shape", inputs[add]), axis) for axis in (0, 2))
    firsts = g.op("Unsqueeze", g.op("Mul", g.op("Range", 0, batch, 1), length), axes=[1])
    rows = g.op("Add", firsts, g.op("Range", 0, length, 1))
    # It wants as many rows as there are tokens, even in an empty batch.
    spare = g.op("Mul", length, [0, 0, 1, 0])
    tables = [g.op("Pad", g.op("Reshape", spread(g, half_of, like), [-1, half]), spare) for half_of in halves]
    g.consume(*inputs)
    rotated = {
        node.outputs[0]: g.op("com.microsoft.RotaryEmbedding", x, rows, *tables) for node, x in inputs.items()
    }
    return g.replace_values(rotated)


def _as_rotation(add: Node) -> _Rotation | None:
    for match in matches(_ROTATION, add):
        x, cos, sin, lower, upper, swap = (cast(Any, match.captures[name]) for name in _CAPTURES)
        depth = static_dim(x, 3) if rank(x) == 4 and x.dtype == FLOAT else None
        if not depth or depth % 2 or len(swap.inputs) != 2 or operand(swap, "axis") % 4 != 3:
            continue
        if (_columns(lower, x), _columns(upper, x)) != ((0, depth // 2), (depth // 2, depth)):
            continue
        angles = (1, 1, *(dims(cos) or ()))
        if dims(cos) == dims(sin) and 2 <= (rank(cos) or 0) <= 4 and (angles[-3], angles[-1]) == (1, depth):
            return _Rotation(add, x, cos, sin)
    return None


def _columns(part: Value, x: Value) -> tuple[Dim, Dim] | None:
    """The stretch of the last axis of x that the part is."""
    node = part.producer()
    if node is None or kind(node) not in ("Slice", "Split") or first_input(node) is not x:
        return None
    if kind(node) == "Slice":
        taken = span(node)
        return (taken.start, taken.end) if taken is not None and taken.axis == 3 else None
    widths = [static_dim(value, 3) or 0 for value in node.outputs[: (part.index() or 0) + 1]]
    return (sum(widths[:-1]), sum(widths)) if operand(node, "axis") % 4 == 3 else None


def _has_equal_halves(value: Value) -> bool:
    """Along the last axis, as where it comes from Concat(angles, angles)."""
    for _ in range(_MOST_STEPS):
        if (node := value.producer()) is None:
            array = constant(value)
            return array is not None and np.array_equal(array, np.roll(array, array.shape[-1] // 2, axis=-1))
        source, last = first_input(node), (rank(value) or 0) - 1
        if kind(node) == "Concat":
            return node.inputs[1:] == (source,) and operand(node, "axis") % (last + 1) == last
        keeps_columns = kind(node) in UNARY | RESHAPES or (
            kind(node) == "Mul" and size(given_inputs(node)[1]) == 1
        )
        if kind(node) in ("Gather", "Slice"):
            axes = [operand(node, "axis")] if kind(node) == "Gather" else real_cuts(node)
            count = rank(source) or 1
            keeps_columns = axes is not None and all(axis % count != count - 1 for axis in axes)
        if not keeps_columns or static_dim(source, -1) != static_dim(value, -1):
            return False
        value = source
    return False


def _earliest(g: Builder, nodes: list[Node]) -> Node:
    places = g.memo.setdefault(_earliest, {})
    if not all(node in places for node in nodes):
        places.update({node: place for place, node in enumerate(g.graph)})
    return min(nodes, key=places.__getitem__)
