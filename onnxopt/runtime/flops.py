"""A model's arithmetic: two FLOPs for each multiply-add of its convolutions and matrix products."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx
from onnx_ir import Node, Value

from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import input_at, kind, operand
from onnxopt.graph.values import dims, name_of, shape_key, size
from onnxopt.runtime.loading import Probes, runnable
from onnxopt.runtime.process import Feed, Runtime

Shape: TypeAlias = Sequence[int]
# From the node and the shapes of its data, its weight or second factor, and its result.
Formula: TypeAlias = Callable[[Node, Shape, Shape, Shape], int]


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
_FORMULAS: dict[str, tuple[Formula, int]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "com.microsoft.FusedConv"), (_conv, 1)),
    "QLinearConv": (_conv, 3),
    "ConvTranspose": (_conv_transpose, 1),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"), (_product, 0)),
    **{f"com.microsoft.{op}": (_product, 0) for op in _CONTRIB_PRODUCTS.split()},
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (_recurrent, 1)),
    **dict.fromkeys(("Attention", "com.microsoft.MultiHeadAttention"), (_attention, 1)),
}
_UNCOUNTED = ("Attention", "DeformConv", "DynamicQuantizeLSTM", "Einsum", "GroupQueryAttention", "QAttention")


@dataclass(frozen=True)
class Flops:
    total: int
    by_op: dict[str, int]
    # Heavy nodes that the total leaves out: those in subgraphs, and those that have no formula here.
    uncounted: int


def count_flops(runtime: Runtime, source: Source, model: Model, feed: Feed) -> Flops:
    """Sizes that are not static are read off one run. Raises RunFailed if that fails."""
    heavy = [node for node in model.nodes() if kind(node) in _FORMULAS or node.op_type in _UNCOUNTED]
    counted = {node: values for node in heavy if node.graph is model.graph and (values := _operands(node))}
    every = dict.fromkeys(value for values in counted.values() for value in values)
    # One value speaks for all that are proven to have its dims. The runtime is slow to load many outputs.
    speakers = {shape_key(value): value for value in every if size(value) is None}
    probes = {key: f"{name_of(value)} (its shape)" for key, value in speakers.items()}
    nodes = tuple(onnx.helper.make_node("Shape", [name_of(speakers[key])], [probes[key]]) for key in probes)
    with runtime.session(runnable(source, Probes(nodes, tuple(probes.values()))), optimized=False) as session:
        results = session.run(feed)
    by_op: Counter[str] = Counter()
    for node, values in counted.items():
        shapes = (results[probes[shape_key(v)]] if size(v) is None else dims(v) or () for v in values)
        x, w, y = ([*map(int, shape)] for shape in shapes)
        by_op[kind(node)] += 2 * _FORMULAS[kind(node)][0](node, x, w, y)
    return Flops(by_op.total(), dict(by_op.most_common()), len(heavy) - len(counted))


def _operands(node: Node) -> list[Value] | None:
    if kind(node) not in _FORMULAS:
        return None
    result = next((value for value in node.outputs if value.name), None)
    values = [
        v for v in (input_at(node, 0), input_at(node, _FORMULAS[kind(node)][1]), result) if v is not None
    ]
    return values if len(values) == 3 else None
