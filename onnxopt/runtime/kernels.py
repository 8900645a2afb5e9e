"""The arithmetic of one call of a kernel, from the shapes that the runtime's profiler records for it.

These are the kernels that the runtime chose, with its fusions and padded channels. The profiler
leaves out the weights that a kernel has packed, so the formulas do without them wherever they can.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

Shapes: TypeAlias = Sequence[Sequence[int]]


class Products(NamedTuple):
    multiply_adds: int
    # How often the call uses each element of its weights, or of its second factor.
    reuse: int


def _conv(inputs: Shapes, y: Sequence[int]) -> Products | None:
    if len(inputs) < 2 or len(inputs[1]) != len(y) or not y[1]:
        return None
    return Products(math.prod(y) * math.prod(inputs[1][1:]), math.prod(y) // y[1])


def _matrix_product(inputs: Shapes, y: Sequence[int]) -> Products | None:
    x = inputs[0]
    if not x or not y or not all(y):
        return None
    # The last two axes of the first factor are its rows and the summed axis, whether it is transposed or not.
    is_transposed = len(x) > 1 and len(y) > 1 and x[-2] != y[-2] and x[-1] == y[-2]
    is_batched = len(inputs) > 1 and len(inputs[1]) > 2 and len(y) > 1
    return Products(math.prod(y) * x[-2 if is_transposed else -1], y[-2] if is_batched else math.prod(y[:-1]))


def _recurrent(gates: int) -> Callable[[Shapes, Sequence[int]], Products | None]:
    def products(inputs: Shapes, y: Sequence[int]) -> Products | None:
        if len(y) != 4:  # Only the last state is returned.
            return None
        return Products(gates * math.prod(y) * (inputs[0][-1] + y[-1]), y[2])

    return products


def _attention(inputs: Shapes, y: Sequence[int]) -> Products | None:
    query = inputs[0]
    if len(inputs) < 3 or len(query) < 3 or len(inputs[1]) < 3 or query[-2] == 1:
        return None  # It holds the projections too, or its keys are in a cache.
    return Products((math.prod(query) + math.prod(y)) * inputs[1][-2], query[-2])


_FORMULAS = {
    **dict.fromkeys(("Conv", "FusedConv"), _conv),
    **dict.fromkeys(("FusedGemm", "FusedMatMul", "Gemm", "MatMul"), _matrix_product),
    **dict.fromkeys(("Attention", "MultiHeadAttention"), _attention),
    "LSTM": _recurrent(4),
    "GRU": _recurrent(3),
    "RNN": _recurrent(1),
}
QUANTIZED = frozenset(
    [
        "ConvInteger",
        "DynamicQuantizeLSTM",
        "DynamicQuantizeMatMul",
        "MatMulInteger",
        "MatMulIntegerToFloat",
        "MatMulNBits",
        "QAttention",
        "QGemm",
        "QLinearConv",
        "QLinearMatMul",
    ]
)
# The kernels that do many multiply-adds for each element, with a formula or without.
HEAVY = frozenset({*_FORMULAS, *QUANTIZED, "ConvTranspose", "DeformConv", "Einsum", "GroupQueryAttention"})


def products(op: str, inputs: Shapes, outputs: Shapes) -> Products | None:
    """None for a kernel that is not heavy, that is not fp32, or whose shapes do not tell."""
    return _FORMULAS[op](inputs, outputs[0]) if op in _FORMULAS and inputs and outputs else None
