from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.padding import absorb_pad, fill_value
from onnxopt.graph.nodes import input_at, kind
from onnxopt.graph.ops import DEQUANTIZE, QUANTIZE, QUANTIZED_CONVOLUTIONS
from onnxopt.graph.values import Array, constant
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule
from onnxopt.rules.quantized.params import qdq_params

_PAD = op("Pad", "x", name="pad")
_QUANTIZED_PAD = op(QUANTIZE, _PAD, name="quantize")
_NOT_THE_ZERO_POINT = Declined("the Pad does not fill with the zero point")


@rule(
    op(QUANTIZED_CONVOLUTIONS, _PAD, name="conv"),
    op(QUANTIZED_CONVOLUTIONS, _QUANTIZED_PAD, name="conv"),
    op("Conv", op(DEQUANTIZE, _PAD, name="dequantize"), name="conv"),
    op("Conv", op(DEQUANTIZE, _QUANTIZED_PAD, name="dequantize"), name="conv"),
)
def fold_pad_into_quantized_conv(
    g: Builder, conv: Node, pad: Node, x: Value, quantize: Node | None = None, dequantize: Node | None = None
) -> Outcome:
    """Conv(Pad(q, p, zero point), pads=r) = Conv(q, pads=p + r): a quantized Conv pads with its zero point.

    The Conv is a QLinearConv, a ConvInteger, or one behind a DequantizeLinear. A Pad before the
    QuantizeLinear must fill with 0.
    """
    between = [node for node in (quantize, dequantize) if node is not None]
    if any((params := qdq_params(node)) is None or params.axis not in (None, 1) for node in between):
        return Declined("the scale is not a constant for the tensor or for each channel")
    fill, zero = fill_value(pad), _zero_point(dequantize or conv)
    if fill is None or zero is None:
        return _NOT_THE_ZERO_POINT
    is_neutral = fill == 0 and np.all(_zero_point(quantize) == zero) if quantize else np.all(zero == fill)
    if not is_neutral:
        return _NOT_THE_ZERO_POINT
    padded = absorb_pad(g, pad, conv)
    if isinstance(padded, Declined):
        return padded
    for node in between:
        x = g.op(kind(node), x, *node.inputs[1:], like=node)
    return g.replace(g.op(kind(conv), x, *conv.inputs[1:], like=conv, pads=padded.pads, auto_pad=None))


@rule(op("ConvInteger", op("DynamicQuantizeLinear", _PAD, name="quantize", shared=True), name="conv"))
def fold_pad_into_dynamic_conv(g: Builder, conv: Node, quantize: Node, pad: Node, x: Value) -> Outcome:
    """ConvInteger(DynamicQuantize(Pad(x, p, 0)), pads=r) = ConvInteger(DynamicQuantize(x), pads=p + r)

    The range that is measured always holds 0, so the Pad changes neither the scale nor the zero point.
    """
    if fill_value(pad) != 0 or input_at(conv, 2) is not quantize.outputs[2]:
        return _NOT_THE_ZERO_POINT
    padded = absorb_pad(g, pad, conv)
    if isinstance(padded, Declined):
        return padded
    q, scale, zero = g.node(kind(quantize), x, like=quantize).outputs
    result = g.op(
        kind(conv), q, conv.inputs[1], zero, *conv.inputs[3:], like=conv, pads=padded.pads, auto_pad=None
    )
    g.consume(quantize, conv)
    return g.replace_values(
        dict(zip((conv.outputs[0], *quantize.outputs[1:]), (result, scale, zero), strict=True))
    )


def _zero_point(node: Node) -> Array | None:
    """That of the first input, or of the result of a QuantizeLinear. All these ops have it third."""
    given = input_at(node, 2)
    return np.zeros(1) if given is None else constant(given)
