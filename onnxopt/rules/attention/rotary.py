from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.rounding import reorders
from onnxopt.analysis.selection import sliced
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand
from onnxopt.graph.ops import RESHAPES, UNARY
from onnxopt.graph.shapes.symbols import Dim
from onnxopt.graph.slicing import Cut, indices, real_cuts, span
from onnxopt.graph.values import FLOAT, constant, dims, only_reader, rank, readers, size, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rewrite.pattern import matches
from onnxopt.rules.attention.heads import spread

_HALVES = op("Concat", op("Neg", "second"), "first", name="swap")
_PAIRS = op(
    "Reshape", op("Concat", op("Unsqueeze", op("Neg", "second")), op("Unsqueeze", "first"), name="swap")
)
_ROTATIONS = [
    op("Add", op("Mul", "x", "cos"), op("Mul", swapped, "sin"), name="add") for swapped in (_HALVES, _PAIRS)
]
_CAPTURES = ("x", "cos", "sin", "first", "second", "swap")
_MOST_STEPS = 8


@dataclass(frozen=True)
class _Rotation:
    add: Node
    x: Value
    cos: Value
    sin: Value
    # Whether neighbouring columns turn together, and not those half a head apart.
    is_interleaved: bool
    # −2 in [batch, head, token, depth], and −3 in [batch, token, head, depth].
    token_axis: int

    @property
    def angles(self) -> Hashable:
        """A key that is equal for rotations of the same tokens by the same angles."""
        shape = known_dims(self.x)
        return self.cos, self.sin, self.is_interleaved, self.token_axis, shape[0], shape[self.token_axis]


@rule(*_ROTATIONS, stage=Stage.CHOICE)
@reorders()
def rotary_embedding(g: Builder, add: Node, cos: Value, sin: Value, **_: Node | Value) -> Outcome:
    """x · cos + [−x₂, x₁] · sin = RotaryEmbedding(x, cos, sin)

    x₁ and x₂ are the halves of each head, or its even and its odd columns. All rotations by the same angles
    are replaced together, as they share the tables that the op needs.
    """
    if (own := _as_rotation(add)) is None or (own.cos, own.sin) != (cos, sin):
        return None
    sums = (only_reader(mul.outputs[0]) for mul in readers(cos) if mul.graph is add.graph)
    found = (each for node in dict.fromkeys(sums) if node is not None and (each := _as_rotation(node)))
    group = [each for each in found if each.angles == own.angles]
    # The tables are sized by this x, which must then come before the others.
    if add is not _earliest(g, [each.add for each in group]):
        return None
    if not all(_repeats_angles(table, is_interleaved=own.is_interleaved) for table in (cos, sin)):
        return Declined("the two columns of a pair are not proven to turn by the same angles")
    inputs = {each.add: _with_all_tokens(g, each) for each in group}
    lookup = _lookup(g, own, inputs[add])
    g.consume(*inputs)
    return g.replace_values({node.outputs[0]: _rotated(g, own, x, lookup) for node, x in inputs.items()})


def _with_all_tokens(g: Builder, rotation: _Rotation) -> Value:
    """x, broadcast to the batch and the tokens of the angles, as the products would do."""
    x, cos = rotation.x, rotation.cos
    axes = [
        axis for axis in (-4, rotation.token_axis) if (rank(cos) or 0) >= -axis and static_dim(cos, axis) != 1
    ]
    if not axes or dims(x) == dims(rotation.add.outputs[0]):
        return x
    return spread(g, x, {axis: (cos, axis) for axis in axes})


def _lookup(g: Builder, rotation: _Rotation, x: Value) -> list[Value]:
    """The op's positions and its two tables. Each token of x gets a row of its own in those."""
    half = (static_dim(rotation.x, 3) or 0) // 2
    cut = Cut(0, 2 * half, 2) if rotation.is_interleaved else Cut(0, half, 1)
    like = {axis: (x, axis) for axis in (-4, rotation.token_axis)}
    batch, length = (g.op("Gather", g.op("Shape", x), axis + 4) for axis in like)
    firsts = g.op("Unsqueeze", g.op("Mul", g.op("Range", 0, batch, 1), length), axes=[1])
    lookup = [g.op("Add", firsts, g.op("Range", 0, length, 1))]
    # The op wants as many rows as there are tokens, even in an empty batch.
    spare = g.op("Mul", length, [0, 0, 1, 0])
    for table in (rotation.cos, rotation.sin):
        distinct = sliced(g, table, {(rank(table) or 0) - 1: cut})
        lookup.append(g.op("Pad", g.op("Reshape", spread(g, distinct, like), [-1, half]), spare))
    return lookup


def _rotated(g: Builder, rotation: _Rotation, x: Value, lookup: list[Value]) -> Value:
    heads, depth = static_dim(x, 2) or 0, static_dim(x, 3) or 0
    is_joined = rotation.token_axis == -3
    rows = g.op("Reshape", x, shape=[0, 0, heads * depth]) if is_joined else x
    result = g.op("com.microsoft.RotaryEmbedding", rows, *lookup, interleaved=int(rotation.is_interleaved))
    return g.op("Reshape", result, shape=[0, 0, heads, depth]) if is_joined else result


def _as_rotation(add: Node) -> _Rotation | None:
    for match in (each for pattern in _ROTATIONS for each in matches(pattern, add)):
        x, cos, sin, first, second, swap = (cast(Any, match.captures[name]) for name in _CAPTURES)
        depth = static_dim(x, 3) if rank(x) == 4 and x.dtype == FLOAT else None
        count = rank(swap.outputs[0]) or 1
        if not depth or depth % 2 or len(swap.inputs) != 2 or operand(swap, "axis") % count != count - 1:
            continue
        is_interleaved = count != 4
        if is_interleaved and not _swaps_pairs(x, first, second, swap):
            continue
        halves = (0, depth // 2), (depth // 2, depth)
        if not is_interleaved and (_columns(first, x), _columns(second, x)) != halves:
            continue
        angles = (1, 1, *known_dims(cos))
        if dims(cos) != dims(sin) or not 2 <= (rank(cos) or 0) <= 4 or angles[-1] != depth:
            continue
        if angles[-3] == 1:
            return _Rotation(add, x, cos, sin, is_interleaved, token_axis=-2)
        if angles[-2] == 1 and static_dim(x, 2):
            return _Rotation(add, x, cos, sin, is_interleaved, token_axis=-3)
    return None


def _swaps_pairs(x: Value, even: Value, odd: Value, swap: Node) -> bool:
    """Whether the Concat stacks the odd and the even columns of x into pairs, which then get its dims."""
    *leading, depth = known_dims(x)
    joined = only_reader(swap.outputs[0])
    if (
        dims(swap.outputs[0]) != (*leading, int(depth) // 2, 2)
        or not joined
        or dims(joined.outputs[0]) != dims(x)
    ):
        return False
    for start, part in enumerate((even, odd)):
        node = part.producer()
        cuts = real_cuts(node) if node is not None and kind(node) == "Slice" and node.inputs[0] is x else None
        if not cuts or list(cuts) != [3] or indices(cuts[3], depth) != range(start, int(depth), 2):
            return False
    return True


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


def _repeats_angles(value: Value, *, is_interleaved: bool) -> bool:
    """Whether the columns that turn together are equal, as in Concat(angles, angles) for the halves."""
    for _ in range(_MOST_STEPS):
        if (node := value.producer()) is None:
            if (array := constant(value)) is None:
                return False
            return np.array_equal(
                *((array[..., ::2], array[..., 1::2]) if is_interleaved else np.split(array, 2, -1))
            )
        source = first_input(node)
        if is_interleaved and kind(node) in RESHAPES and static_dim(source, -1) == 2:
            return _is_doubled(source)
        if kind(node) == "Concat":
            return not is_interleaved and _is_twice_one_value(node)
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


def _is_twice_one_value(concat: Node) -> bool:
    count = rank(concat.outputs[0]) or 1
    return concat.inputs[1:] == concat.inputs[:1] and operand(concat, "axis") % count == count - 1


def _is_doubled(pairs: Value) -> bool:
    """Whether a last axis of two holds one number twice."""
    node = pairs.producer()
    if node is None or not node.inputs or static_dim(node.inputs[0], -1) != 1:
        return False
    return kind(node) in ("Expand", "Tile") or (kind(node) == "Concat" and _is_twice_one_value(node))


def _earliest(g: Builder, nodes: list[Node]) -> Node:
    places = g.memo.setdefault(_earliest, {})
    if not all(node in places for node in nodes):
        places.update({node: place for place, node in enumerate(g.graph)})
    return min(nodes, key=places.__getitem__)
