"""Types and dims after ONNX Runtime's own ops, for which the onnx package has no schema."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.nodes import MICROSOFT, input_at, operand
from onnxopt.graph.shapes.facts import UNKNOWN, Inferred, Partial
from onnxopt.graph.shapes.formulas import broadcast_dims, product_dims
from onnxopt.graph.shapes.symbols import Dim, quotient
from onnxopt.graph.values import FLOAT, Dims, dims

# The first output is typed and shaped like the first input.
_LIKE_INPUT = (
    *("BiasAdd", "BiasDropout", "BiasGelu", "BiasSoftmax", "FastGelu", "Gelu", "GroupNorm", "Inverse", "MoE"),
    *(
        "QLinearLeakyRelu",
        "QLinearSigmoid",
        "QLinearSoftmax",
        "QMoE",
        "QuickGelu",
        "RotaryEmbedding",
        "Trilu",
    ),
)
# The runtime puts these in the standard domain, at any opset.
RUNTIME_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")


def by_runtime_definition(node: Node) -> list[Inferred]:
    x = input_at(node, 0)
    if x is None or node.domain != ("" if node.op_type in RUNTIME_NORMS else MICROSOFT):
        return []
    shape, second = dims(x), input_at(node, 1)
    if node.op_type in _LIKE_INPUT:
        return [(x.type, shape)]
    if node.op_type in RUNTIME_NORMS:
        return [(None if second is None else second.type, shape)]
    match node.op_type:
        case "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization":
            return [(x.type, shape), UNKNOWN, UNKNOWN, (x.type, shape)]
        case "QLinearAdd" | "QLinearMul":
            return [(x.type, broadcast_dims([shape, dims(input_at(node, 3))]))]
        case "DynamicQuantizeMatMul" | "MatMulIntegerToFloat" if (scale := input_at(node, 2)) is not None:
            return [(scale.type, product_dims(shape, dims(second)))]
        case "FusedMatMul":
            return [(x.type, product_dims(_factor(node, 0), _factor(node, 1)))]
        case "QGemm":
            zero, a, b = input_at(node, 8), _factor(node, 0), _factor(node, 3)
            result = product_dims(a, b) if len(a or ()) == len(b or ()) == 2 else None
            return [(ir.TensorType(FLOAT) if zero is None else zero.type, result)]
        case "MatMulNBits" | "MatMulBnb4":
            return [(x.type, _with_last(shape, operand(node, "N" if operand(node, "transB", 1) else "K")))]
        case "QLinearGlobalAveragePool" if shape:
            kept = (0, len(shape) - 1 if operand(node, "channels_last") else 1)
            return [(x.type, [dim if axis in kept else 1 for axis, dim in enumerate(shape)])]
        case "EmbedLayerNormalization" if shape and (table := input_at(node, 2)) is not None:
            embedded = (table.type, [*shape, _last(dims(table))])
            return [embedded, (ir.TensorType(ir.DataType.INT32), shape[:1]), embedded]
        case "DynamicQuantizeLSTM" if shape and len(shape) == 3:
            state = [
                2 if operand(node, "direction") == "bidirectional" else 1,
                shape[1],
                operand(node, "hidden_size"),
            ]
            return [(x.type, [shape[0], *state]), (x.type, state), (x.type, state)]
        case "Attention":
            widths, packed = operand(node, "qkv_hidden_sizes"), _last(dims(second))
            return [(x.type, _with_last(shape, widths[-1] if widths else packed and quotient(packed, 3)))]
        case "MultiHeadAttention" | "GroupQueryAttention":
            return _attention(node, x)
    return [(x.type, None)] if node.op_type == "QLinearAveragePool" else []


def _attention(node: Node, query: Value) -> list[Inferred]:
    # GroupQueryAttention's cache may be quantized, and its queries may come without a batch axis.
    past = input_at(node, 3) if node.op_type == "GroupQueryAttention" else None
    cache_type, shape = (past or query).type, dims(query)
    if shape is None or len(shape) < 3:
        return [(query.type, None), (cache_type, None), (cache_type, None)]
    heads = operand(node, "kv_num_heads") or operand(node, "num_heads")
    present = (cache_type, [shape[0], heads, None, None])
    return [(query.type, [*shape[:2], _attended_width(node, shape)]), present, present]


def _last(shape: Dims | None) -> Dim | None:
    return shape[-1] if shape else None


def _with_last(shape: Dims | None, last: Dim | None) -> Partial:
    return shape and [*shape[:-1], last]


def _factor(node: Node, index: int) -> Dims | None:
    shape = dims(input_at(node, index))
    if shape and operand(node, "transBatchB" if index else "transBatchA"):
        shape = (*shape[1:-1], shape[0], shape[-1]) if len(shape) > 2 else None
    is_swapped = operand(node, "transB" if index else "transA")
    return (*shape[:-2], *reversed(shape[-2:])) if shape and is_swapped else shape


def _attended_width(node: Node, query: Dims) -> Dim | None:
    value = dims(input_at(node, 2))
    if node.op_type == "GroupQueryAttention":
        heads, shared = operand(node, "num_heads"), operand(node, "kv_num_heads")
        if input_at(node, 1) is not None:
            return query[-1]
        return quotient(query[-1] * heads, heads + 2 * shared) if heads and shared else None
    if not value:
        return None
    return value[1] * value[3] if len(value) == 4 else value[-1]
