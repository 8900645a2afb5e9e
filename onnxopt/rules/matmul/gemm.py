from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.reshapes import constant_view
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import input_at, kind, operand, perm_of
from onnxopt.graph.ops import QUANTIZERS, RESHAPES
from onnxopt.graph.values import broadcasts_into, constant, dims, is_constant, is_float, only_reader, rank
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, const, op, rule
from onnxopt.rules.matmul.region import as_linear

# Of a Gemm whose rows were flattened because that measured faster.
IS_FLAT_BY_CHOICE = Mark[bool]("is flat by choice")


@rule(op("Add", op({"Gemm", "MatMul"}, "x", name="left"), op({"Gemm", "MatMul"}, "x", name="right")))
@reorders()
def merge_summed_layers(g: Builder, x: Value, left: Node, right: Node) -> Outcome:
    """(x·A + a) + (x·B + b) = x·(A + B) + (a + b), as in the two heads of a distilled classifier."""
    first, second = as_linear(left), as_linear(right)
    if first is None or second is None or left is right or first.out_channels != second.out_channels:
        return None
    product, bias = g.op("MatMul", x, first.matrix() + second.matrix()), first.bias() + second.bias()
    return g.replace(g.op("Add", product, bias.astype(np.float32)) if bias.any() else product)


@rule(op("Add", op("MatMul", "a", "b", name="product"), "c"))
def matmul_add_as_gemm(g: Builder, product: Node, a: Value, b: Value, c: Value) -> Outcome:
    """MatMul(a, b) + c = Gemm(a, b, c), for matrices."""
    shape = dims(c)
    if not rank(a) == rank(b) == 2 or not is_float(a) or shape is None or c is product.outputs[0]:
        return None
    if not broadcasts_into(shape, dims(product.outputs[0])):
        return Declined("the addend may be larger than the product, and Gemm's cannot be")
    if any(kind(value.producer()) in QUANTIZERS for value in (a, b)):
        return Declined("the MatMul is quantized, and runtimes would no longer see that")
    return g.replace(g.op("Gemm", a, b, c, like=product))


@rule(
    op("Gemm", op("Transpose", "x", name="turn"), name="gemm"),
    op("Gemm", None, op("Transpose", "x", name="turn"), name="gemm"),
)
def transpose_into_gemm(g: Builder, gemm: Node, turn: Node, x: Value) -> Outcome:
    """Gemm(Transpose(a), b) = Gemm(a, b, transA=1), and likewise for b."""
    if operand(turn, "perm", [1, 0]) != [1, 0] or kind(x.producer()) in QUANTIZERS:
        return None
    inputs, flags = list(gemm.inputs), {}
    for index, flag in enumerate(("transA", "transB")):
        if inputs[index] is turn.outputs[0]:
            inputs[index], flags[flag] = x, int(not operand(gemm, flag))
    return g.replace(g.op("Gemm", *inputs, like=gemm, **flags))


@rule(op({"Gemm", "MatMul"}, op(RESHAPES, "x", name="flatten"), const("w"), name="product"))
def unflatten_product(g: Builder, product: Node, flatten: Node, x: Value, w: Value) -> Outcome:
    """Reshape(Gemm(Reshape(x, [−1, K]), w, b), [..., N]) = MatMul(x, w) + b

    MatMul takes any leading axes, so the Reshapes and the arithmetic on their dims are not needed.
    """
    restore, bias, matrix = only_reader(product.outputs[0]), input_at(product, 2), dims(w) or ()
    if restore is None or kind(restore) not in RESHAPES or len(matrix) != 2 or operand(product, "transA"):
        return None
    if IS_FLAT_BY_CHOICE.get(product):
        return None
    depth, width = matrix[::-1] if operand(product, "transB") else matrix
    shape = dims(restore.outputs[0]) or ()
    if shape[-1:] != (width,) or (rank(flatten.outputs[0]) or 0) >= len(shape):
        return None
    if operand(product, "alpha", 1) != 1 or (bias is not None and operand(product, "beta") != 1):
        return None
    if bias is not None and (dims(bias) not in ((), (1,), (width,)) or not is_constant(bias)):
        return Declined("the addend is not one constant for each column")
    if (rows := constant_view(g, x, (*shape[:-1], depth))) is None:
        return None
    weight = constant(w) if operand(product, "transB") else None
    result = g.op("MatMul", rows, w if weight is None else weight.T)
    g.consume(product, restore)
    return g.replace_values({restore.outputs[0]: result if bias is None else g.op("Add", result, bias)})


@rule(op("Transpose", op("MatMul", "a", "b"), name="turn"), stage=Stage.RESTRUCTURE)
def transposed_product(g: Builder, turn: Node, a: Value, b: Value) -> Outcome:
    """(A·Bᵀ)ᵀ = B·Aᵀ, and (Aᵀ·B)ᵀ = Bᵀ·A. Runtimes read a transposed factor in place, but copy a result."""
    if not _swaps_last_axes(turn) or any((rank(factor) or 0) < 2 or is_constant(factor) for factor in (a, b)):
        return None
    sources = [factor.producer() if only_reader(factor) else None for factor in (b, a)]
    if not any(map(_swaps_last_axes, sources)) or any(kind(v.producer()) in QUANTIZERS for v in (a, b)):
        return None
    factors = (g.op("Transpose", factor, perm=_last_axes_swapped(rank(factor) or 0)) for factor in (b, a))
    return g.replace(g.op("MatMul", *factors))


def _last_axes_swapped(count: int) -> tuple[int, ...]:
    return (*range(count - 2), count - 1, count - 2)


def _swaps_last_axes(node: Node | None) -> bool:
    return (
        node is not None
        and kind(node) == "Transpose"
        and perm_of(node) == _last_axes_swapped(len(perm_of(node)))
    )
