from __future__ import annotations

import numpy as np
from onnx_ir import DataType, Node, Value

from onnxopt.analysis.clamp import CLAMPS, as_clamp
from onnxopt.graph.nodes import kind
from onnxopt.graph.ops import DEQUANTIZE, QUANTIZE
from onnxopt.graph.values import only_reader, readers
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rules.quantized.params import qdq_params

# Short of half a step, at which the direction of rounding would matter.
_SLACK = 0.49


@rule(op(QUANTIZE, op(DEQUANTIZE, "q", name="inner", shared=True), name="outer"))
def requantize_to_same_grid(g: Builder, outer: Node, inner: Node, q: Value) -> Outcome:
    """Quantize(Dequantize(q)) = q, where both have the same type, scale and zero point."""
    before, after = qdq_params(inner), qdq_params(outer)
    if before is None or after is None or not before.is_same(after):
        return None
    if before.dtype == DataType.INT8 and g.target.runs(Stage.RUNTIME) and not _is_unbranched(q, 4):
        return Declined("the runtime has fast kernels for an int8 tensor only while it has one reader")
    return g.replace(q)


def _is_unbranched(value: Value, length: int) -> bool:
    for _ in range(length):
        if (reader := only_reader(value)) is None:
            return not readers(value)
        value = reader.outputs[0]
    return True


@rule(op(QUANTIZE, op(CLAMPS, name="node"), name="quantize"))
def clamp_into_quantize(g: Builder, quantize: Node, node: Node) -> Outcome:
    """Quantize(Clip(x, low, high)) = Quantize(x), where the bounds round to the ends of the range."""
    clamp, params = as_clamp(node), qdq_params(quantize)
    if clamp is None or params is None:
        return None
    (least, greatest), scale = params.steps, params.scale.astype(np.float64)
    if np.any(clamp.low / scale > least + _SLACK) or np.any(clamp.high / scale < greatest - _SLACK):
        return Declined("the clamp is narrower than the quantized range")
    return g.replace(g.op(kind(quantize), clamp.x, *quantize.inputs[1:], like=quantize))


@rule(op(CLAMPS, op(DEQUANTIZE, name="dequantize", shared=True), name="node"))
def clamp_after_dequantize(g: Builder, dequantize: Node, node: Node) -> Outcome:
    """Clip(Dequantize(q), low, high) = Dequantize(q), where no integer of that type falls outside."""
    clamp, params = as_clamp(node), qdq_params(dequantize)
    if clamp is None or params is None or clamp.x is not dequantize.outputs[0]:
        return None
    least, greatest = (steps * params.scale for steps in params.steps)
    if float(least.min()) < clamp.low or float(greatest.max()) > clamp.high:
        return Declined("the clamp is narrower than the quantized range")
    return g.replace(clamp.x)
