"""How much work nodes do, given the shapes that their values have on one input."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias

from onnx_ir import Node, Value

from onnxopt.graph.nodes import input_at, kind, operand
from onnxopt.graph.values import dims, shape_key, size

Shape: TypeAlias = tuple[int, ...]
ShapeOf: TypeAlias = Callable[[Value], Shape]
# Multiply-adds, from the node and the shapes of its data, its weight or second factor, and its result.
_Formula: TypeAlias = Callable[[Node, Shape, Shape, Shape], int]

# What it costs, in multiply-adds, to move one number through memory, and to call one kernel.
MOVE, CALL = 12, 50_000


def _conv(node: Node, x: Shape, w: Shape, y: Shape) -> int:
    return math.prod(y) * math.prod(w[1:])


def _conv_transpose(node: Node, x: Shape, w: Shape, y: Shape) -> int:
    return math.prod(x) * math.prod(w[1:])


def _product(node: Node, x: Shape, w: Shape, y: Shape) -> int:
    return math.prod(y) * x[-2 if operand(node, "transA") else -1]


def _recurrent(node: Node, x: Shape, w: Shape, y: Shape) -> int:
    return math.prod(x[:2]) * math.prod(w[:2]) * (w[2] + y[-1])


def _attention(node: Node, query: Shape, key: Shape, y: Shape) -> int:
    return (math.prod(query) + math.prod(y)) * key[-2]


_CONTRIB_PRODUCTS = "DynamicQuantizeMatMul FusedGemm FusedMatMul MatMulIntegerToFloat MatMulNBits QGemm"
# By op, with the index of the second factor.
_FORMULAS: dict[str, tuple[_Formula, int]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "com.microsoft.FusedConv"), (_conv, 1)),
    "QLinearConv": (_conv, 3),
    "ConvTranspose": (_conv_transpose, 1),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"), (_product, 0)),
    **{f"com.microsoft.{op}": (_product, 0) for op in _CONTRIB_PRODUCTS.split()},
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (_recurrent, 1)),
    **dict.fromkeys(("Attention", "com.microsoft.MultiHeadAttention"), (_attention, 1)),
}
_UNCOUNTED = ("Attention", "DeformConv", "DynamicQuantizeLSTM", "Einsum", "GroupQueryAttention", "QAttention")


def is_heavy(node: Node) -> bool:
    """Whether the node does many multiply-adds for each element, as a convolution or a product does."""
    return kind(node) in _FORMULAS or node.op_type in _UNCOUNTED


def counted_values(node: Node) -> list[Value]:
    """The values whose shapes decide the node's multiply-adds. It is empty where there is no formula."""
    if kind(node) not in _FORMULAS:
        return []
    result = next((value for value in node.outputs if value.name), None)
    wanted = input_at(node, 0), input_at(node, _FORMULAS[kind(node)][1]), result
    values = [value for value in wanted if value is not None]
    return values if len(values) == len(wanted) else []


def multiply_adds(node: Node, shape_of: ShapeOf) -> int:
    """The multiply-adds of a heavy node. It is 0 for any other, and where a shape is not known."""
    shapes = [shape_of(value) for value in counted_values(node)]
    if not shapes or not all(shapes[:2]):
        return 0
    return _FORMULAS[kind(node)][0](node, *shapes)


def work(nodes: Iterable[Node], shape_of: ShapeOf) -> int:
    """A rough cost of running the nodes, in multiply-adds: their arithmetic, results and calls."""
    total = 0
    for node in nodes:
        elements = sum(math.prod(shape_of(value)) for value in node.outputs[:1] if value.name)
        total += CALL + MOVE * elements + multiply_adds(node, shape_of)
    return total


class SampleShapes:
    """The shapes of values on one input. `measure` runs the model, and returns the shapes asked for."""

    def __init__(self, measure: Callable[[Sequence[Value]], Iterable[Shape]]) -> None:
        self._measure = measure
        self._measured: dict[Hashable, Shape] = {}

    def knows(self, value: Value) -> bool:
        return size(value) is not None or shape_key(value) in self._measured

    def learn(self, values: Iterable[Value]) -> None:
        """Measure in one run. The runtime is slow to load many outputs, so equal shapes are asked once."""
        distinct = {shape_key(value): value for value in values if not self.knows(value)}
        self._measured.update(zip(distinct, self._measure(list(distinct.values())), strict=True))

    def of(self, value: Value) -> Shape:
        """The shape of a value that is static, or that has been learnt."""
        if size(value) is None:
            return self._measured[shape_key(value)]
        return tuple(map(int, dims(value) or ()))
