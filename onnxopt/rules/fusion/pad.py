from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.analysis.clamp import bounds
from onnxopt.analysis.emptiness import never_empty
from onnxopt.analysis.padding import absorb_pad, fill_value, may_overhang
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.ops import POOLS
from onnxopt.graph.values import is_float
from onnxopt.graph.window import window
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule

_PAD = op("Pad", "x", name="pad", shared=True)


@rule(op("Conv", _PAD, name="conv"))
def fold_pad_into_conv(g: Builder, conv: Node, pad: Node, x: Value) -> Outcome:
    """Conv(Pad(x, p), pads=q) = Conv(x, pads=p + q), for a zero fill of the spatial axes."""
    if fill_value(pad) != 0:
        return Declined("the Pad does not fill with zeros")
    padded = absorb_pad(g, pad, conv)
    if isinstance(padded, Declined):
        return padded
    return g.replace(g.op("Conv", x, *conv.inputs[1:], like=conv, pads=padded.pads, auto_pad=None))


@rule(op(POOLS, _PAD, name="pool"))
def fold_pad_into_pool(g: Builder, pool: Node, pad: Node, x: Value) -> Outcome:
    """Pool(Pad(x, p), pads=q) = Pool(x, pads=p + q), where the fill is what the pool would assume.

    For AveragePool and LpPool that is zeros, counted in the average. For MaxPool it is anything that cannot
    win: the edge repeated, −∞, or zeros after a Relu.
    """
    padded, fill, settings = absorb_pad(g, pad, pool), fill_value(pad), {}
    if isinstance(padded, Declined):
        return padded
    if operand(pool, "ceil_mode") or max(padded.dilations) > 1 or len(pool.outputs) > 1:
        return Declined("the pool has ceil_mode, dilation or indices, which depend on where the padding is")
    if any(amount >= k for amount, k in zip(padded.pads, padded.kernel * 2, strict=True)):
        return Declined("a window would lie wholly in the padding")
    if kind(pool) == "MaxPool":
        if operand(pad, "mode") != "edge" and not (fill is not None and is_float(x) and fill <= bounds(x)[0]):
            return Declined("the fill could be the largest value in a window")
    elif fill != 0:
        return Declined("the Pad does not fill with zeros")
    if kind(pool) == "AveragePool":
        own = window(pool)
        if own is not None and any(own.pads) and not operand(pool, "count_include_pad"):
            return Declined("the pool does not count its own padding")
        if may_overhang(padded, x) and not operand(pool, "count_include_pad"):
            return Declined("the pool may overhang a thin image, and would then count more zeros")
        settings = {"count_include_pad": 1}
    # A Pad that repeats the edge rejects an empty axis itself.
    if fill is not None and not never_empty(x, range(2, 2 + len(padded.kernel))):
        return Declined("the input may be empty, which a pool rejects")
    return g.replace(g.op(kind(pool), x, like=pool, pads=padded.pads, auto_pad=None, **settings))
