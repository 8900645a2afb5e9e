"""RotaryEmbedding."""

from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.analysis.rounding import reorders
from onnxopt.analysis.sizes import size_of
from onnxopt.graph.nodes import given_inputs, operand
from onnxopt.graph.values import rank, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome
from onnxopt.rules.standard.common import counting_to, expands, split


@expands("com.microsoft.RotaryEmbedding")
@reorders()
def expand_rotary_embedding(g: Builder, node: Node) -> Outcome:
    """RotaryEmbedding(x, positions, cos, sin) = [x₁·cos − x₂·sin, x₂·cos + x₁·sin], for each head.

    x₁ and x₂ are the halves of the columns that turn, or the even and the odd ones among them.
    """
    x, positions, cos, sin = given_inputs(node)
    if operand(node, "is_packed_batching"):
        return Declined("its batch is packed")
    half, width, is_split = static_dim(cos, 1), static_dim(x, -1), rank(x) == 4
    if not half or not width or rank(positions) is None:
        return Declined("the width of its input or its tables, or the rank of its positions, is not known")
    heads, turned = operand(node, "num_heads", 0), operand(node, "rotary_embedding_dim", 0)
    depth = 2 * half if not turned else width if is_split or not heads else width // heads
    fills_width = width == depth if is_split else width == depth * (heads or width // depth)
    if turned not in (0, 2 * half) or not fills_width:
        return Declined("its tables do not fit its heads")

    if rank(positions) != 2:  # It is the position of the first token.
        steps = counting_to(g, size_of(g, x, [2 if is_split else 1]))
        positions = g.op("Unsqueeze", g.op("Add", positions, steps), axes=[0])
    rows = g.op("Unsqueeze", positions, axes=[1 if is_split else 2])
    angles = g.op("Gather", cos, rows), g.op("Gather", sin, rows)
    by_head = x if is_split else g.op("Reshape", x, shape=[0, 0, width // depth, depth])
    turning, *rest = [by_head] if depth == 2 * half else split(g, by_head, [2 * half, depth - 2 * half], 3)
    rotate = _rotated_pairs if operand(node, "interleaved") == 1 else _rotated_halves
    result = g.op("Concat", *rotate(g, turning, half, *angles), *rest, axis=3)
    return g.replace(result if is_split else g.op("Reshape", result, shape=[0, 0, width]))


def _rotated_halves(g: Builder, x: Value, half: int, cos: Value, sin: Value) -> list[Value]:
    """The two halves of the last axis of x after the rotation."""
    first, second = split(g, x, [half, half], (rank(x) or 0) - 1)
    return [
        g.op("Sub", g.op("Mul", first, cos), g.op("Mul", second, sin)),
        g.op("Add", g.op("Mul", second, cos), g.op("Mul", first, sin)),
    ]


def _rotated_pairs(g: Builder, x: Value, half: int, cos: Value, sin: Value) -> list[Value]:
    """x after the rotation of each pair of neighbouring columns, as a list of one part."""
    pairs = g.op("Reshape", x, shape=[0, 0, 0, half, 2])
    parts = _rotated_halves(g, pairs, 1, *(g.op("Unsqueeze", each, axes=[4]) for each in (cos, sin)))
    return [g.op("Reshape", g.op("Concat", *parts, axis=4), shape=[0, 0, 0, 2 * half])]
