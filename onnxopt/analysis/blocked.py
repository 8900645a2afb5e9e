"""Where ONNX Runtime uses its blocked layout, as far as that is the same on every x86 machine."""

from __future__ import annotations

import numpy as np
from onnx_ir import Value

from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.ops import CONVOLUTIONS, ELEMENTWISE, GLOBAL_POOLS, POOLS
from onnxopt.graph.values import (
    FLOAT,
    dims,
    is_constant,
    rank,
    readers,
    static_dim,
)
from onnxopt.rewrite import Builder

# A depthwise Conv, and one with a block of input channels or more, is blocked only for multiples of this.
CHANNEL_ALIGNMENT = 4
_PASSING = ELEMENTWISE | POOLS | GLOBAL_POOLS | {"BatchNormalization", "Concat", "Resize", "Upsample"}
_GATES = frozenset({"HardSigmoid", "Sigmoid"})
_STAYING = _GATES | {"BatchNormalization", "Relu", "Tanh"}


def channels(value: Value) -> int | None:
    """The channel count of a float32 tensor of rank 4."""
    return static_dim(value, 1) if value.dtype == FLOAT and rank(value) == 4 else None


def comes_from_conv(value: Value, depth: int = 8) -> bool:
    """Whether the value can arrive in the blocked layout, once the ops on its way are repaired."""
    node = value.producer()
    if node is None or depth == 0 or channels(value) is None:
        return False
    if kind(node) in CONVOLUTIONS:
        return True
    return kind(node) in _PASSING and any(comes_from_conv(v, depth - 1) for v in given_inputs(node)[:2])


def leads_to_conv(value: Value, depth: int = 8) -> bool:
    """Whether a Conv can read the value in the blocked layout, once the ops on its way are repaired."""
    if depth == 0 or channels(value) is None:
        return False
    return any(
        kind(node) in CONVOLUTIONS or (kind(node) in _PASSING and leads_to_conv(node.outputs[0], depth - 1))
        for node in readers(value)
    )


def is_conv_result(value: Value) -> bool:
    """Whether the value comes from a Conv, through nothing but ops that always stay in the blocked layout."""
    node = value.producer()
    if node is None or kind(node) in CONVOLUTIONS:
        return node is not None
    if kind(node) == "Mul":
        x, gate = sorted(given_inputs(node), key=lambda factor: kind(factor.producer()) in _GATES)
        source = gate.producer()
        return source is not None and kind(source) in _GATES and source.inputs[0] is x and is_conv_result(x)
    return kind(node) in _STAYING and is_conv_result(first_input(node))


def is_gate(gate: Value, x: Value) -> bool:
    """Whether `gate` is computed, and holds one number for each channel of the image x."""
    shape = (channels(x), 1, 1)
    return not is_constant(gate) and (dims(gate) or ())[1:] == shape != (dims(x) or ())[1:]


def unit_conv(g: Builder, x: Value, count: int) -> Value:
    """x itself, as the result of a Conv, and so in the blocked layout."""
    return g.op("Conv", x, np.ones((count, 1, 1, 1), np.float32), group=count)
