"""What a graph's nodes demand of its dynamic dims, such as the channels that a weight fixes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from onnx_ir import Graph, Node, Value

from onnxopt.graph.equation import einsum_labels
from onnxopt.graph.marks import MISFIT
from onnxopt.graph.nodes import given_inputs, input_at, kind, operand, symbolic_operand, upstream
from onnxopt.graph.ops import BROADCASTING, CONVOLUTIONS, MEASURES, POOLS, QUANTIZED_CONVOLUTIONS
from onnxopt.graph.shapes.evaluation import DimEvaluator
from onnxopt.graph.shapes.symbols import Dim, product
from onnxopt.graph.values import dim_at, dims, elements, rank, scalar
from onnxopt.graph.window import window

# By op: an axis of the first input, and the input and the axis that it must match.
_MATCHING: dict[str, tuple[int, int, int]] = {
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization", "ConvTranspose"), (1, 1, 0)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), (-1, 1, -1)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (2, 1, 2)),
    **dict.fromkeys(("MatMul", "MatMulInteger"), (-1, 1, -2)),
    "QLinearMatMul": (-1, 3, -2),
    "com.microsoft.Attention": (-1, 1, 0),
    "com.microsoft.DynamicQuantizeMatMul": (-1, 1, -2),
    "com.microsoft.SkipLayerNormalization": (-1, 2, -1),
    "com.microsoft.SkipSimplifiedLayerNormalization": (-1, 2, -1),
}
# By op: an attribute with an entry for each feature, and one with an entry for each result of a feature.
_FEATURES = {
    "ai.onnx.ml.Imputer": ("imputed_value_floats", ""),
    "ai.onnx.ml.LinearClassifier": ("coefficients", "intercepts"),
    "ai.onnx.ml.LinearRegressor": ("coefficients", "intercepts"),
    "ai.onnx.ml.Scaler": ("scale", ""),
}


@dataclass(frozen=True)
class Constraint:
    """A relation between two dims, without which a node fails."""

    left: Dim
    relation: Literal["==", ">=", "broadcasts with"]
    right: Dim

    def gap(self, evaluate: DimEvaluator) -> int:
        """How far the left side is above the right, or 0 if the constraint holds or cannot be evaluated."""
        left, right = evaluate(self.left), evaluate(self.right)
        if left is None or right is None or (self.relation == "broadcasts with" and 1 in (left, right)):
            return 0
        return min(left - right, 0) if self.relation == ">=" else left - right


def constraints(graph: Graph, branch: str | None = None) -> list[Constraint]:
    """The constraints of the nodes that always run, and of one branch of each If that an input decides."""
    found = (each for node in _running(graph, branch) if not MISFIT.get(node) for each in _demands(node))
    return [
        each
        for each in dict.fromkeys(found)
        if each.left != each.right and not (isinstance(each.left, int) and isinstance(each.right, int))
    ]


def _running(graph: Graph, branch: str | None) -> Iterator[Node]:
    for node in graph:
        yield node
        # A branch that tests a dim demands nothing of it: the other branch takes the other sizes.
        if branch and kind(node) == "If" and not _depends_on_a_dim(given_inputs(node)):
            yield from _running(operand(node, branch), branch)


def _depends_on_a_dim(values: Iterable[Value]) -> bool:
    return any(kind(node) in MEASURES for node in upstream(values, lambda _: True))


def _demands(node: Node) -> Iterator[Constraint]:
    if dims(input_at(node, 0)) is None:
        return
    for demand in (_equal_dims, _broadcast_dims, _least_dims):
        yield from demand(node)


def _equal_dims(node: Node) -> Iterator[Constraint]:
    for left, right in _equal_pairs(node):
        if left is not None and right is not None:
            yield Constraint(left, "==", right)


def _equal_pairs(node: Node) -> Iterator[tuple[Dim | None, Dim | None]]:
    op, x = kind(node), input_at(node, 0)
    if op in _MATCHING:
        axis, index, other_axis = _MATCHING[op]
        yield dim_at(x, axis), dim_at(input_at(node, index), other_axis)
        if op in ("GRU", "LSTM", "RNN") and not operand(node, "layout"):
            yield dim_at(x, 1), dim_at(input_at(node, 4), 0)
            state = dim_at(node.inputs[2], 0), dim_at(x, 1), dim_at(node.inputs[2], 2)
            for initial in node.inputs[5:7]:
                yield from zip(dims(initial) or (), state, strict=False)
    elif op in CONVOLUTIONS | QUANTIZED_CONVOLUTIONS:
        channels = dim_at(input_at(node, 3 if op == "QLinearConv" else 1), 1)
        yield dim_at(x, 1), channels and channels * operand(node, "group", 1)
    elif op in ("Gemm", "com.microsoft.FusedGemm"):
        yield (
            dim_at(x, 0 if operand(node, "transA") else 1),
            dim_at(node.inputs[1], operand(node, "transB", 0)),
        )
    elif op == "com.microsoft.MatMulNBits":
        yield dim_at(x, -1), operand(node, "K")
    elif op in _FEATURES:
        weights, results = (len(operand(node, name) or [0]) for name in _FEATURES[op])
        yield dim_at(x, -1), weights // results if weights > 1 else None
    elif op == "Reshape" and (result := dims(node.outputs[0])) is not None:
        yield product(dims(x) or ()), product(result)
    elif op == "Squeeze" and isinstance(axes := operand(node, "axes"), list):
        yield from ((dim_at(x, axis), 1) for axis in axes)
    elif op == "Split" and isinstance(sizes := symbolic_operand(node, "split"), list) and None not in sizes:
        yield dim_at(x, operand(node, "axis")), sum(sizes)
    elif op == "Concat" and (count := rank(x)):
        others = [axis for axis in range(count) if axis != operand(node, "axis") % count]
        yield from ((dim_at(x, axis), dim_at(value, axis)) for value in node.inputs[1:] for axis in others)


def _broadcast_dims(node: Node) -> Iterator[Constraint]:
    columns: dict[object, list[Dim]] = {}
    if kind(node) in BROADCASTING:
        for value in node.inputs:
            for from_end, dim in enumerate(reversed(dims(value) or ())):
                columns.setdefault(from_end, []).append(dim)
    elif kind(node) == "Einsum" and (labels := einsum_labels(node)) is not None:
        for term, value in zip(labels[0], node.inputs, strict=True):
            for label, dim in zip(term, dims(value) or (), strict=False):
                columns.setdefault(label, []).append(dim)
    for column in columns.values():
        sizes = [dim for dim in column if dim != 1]
        yield from (Constraint(sizes[0], "broadcasts with", dim) for dim in sizes[1:])


def _least_dims(node: Node) -> Iterator[Constraint]:
    for axis, least in _least_sizes(node):
        if (dim := dim_at(node.inputs[0], axis)) is not None and least is not None:
            yield Constraint(dim, ">=", least)


def _least_sizes(node: Node) -> Iterator[tuple[int, Dim | None]]:
    """Axes of the first input, each with the least size that it must have."""
    op = kind(node)
    if op in CONVOLUTIONS | QUANTIZED_CONVOLUTIONS | POOLS and (geometry := window(node)) is not None:
        sides = zip(geometry.spans, geometry.before, geometry.after, strict=True)
        yield from enumerate((max(1, span - before - after) for span, before, after in sides), start=2)
    elif op == "STFT":
        yield 1, scalar(input_at(node, 3)) or dim_at(input_at(node, 2), 0)
    elif op == "TopK" and isinstance(k := operand(node, "K"), int | list):
        yield operand(node, "axis"), k if isinstance(k, int) else max(k, default=0)
    elif op in ("Gather", "ai.onnx.ml.ArrayFeatureExtractor"):
        indices = [index for index in elements(node.inputs[1]) or () if isinstance(index, int)]
        yield operand(node, "axis", -1), max((max(index + 1, -index) for index in indices), default=None)
    elif op == "Pad" and operand(node, "mode") == "reflect" and not operand(node, "axes"):
        pads = operand(node, "pads")
        for place, pad in enumerate(pads if isinstance(pads, list) else ()):
            yield place % max(len(pads) // 2, 1), pad + 1 if pad > 0 else None
    elif op.startswith("ai.onnx.ml.TreeEnsemble"):
        yield -1, max(operand(node, "nodes_featureids") or [0]) + 1
