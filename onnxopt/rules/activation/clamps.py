"""Relu, Clip, Min and Max that are idle or can be merged."""

from __future__ import annotations

from onnx_ir import Node

from onnxopt.analysis.clamp import CLAMPS, Clamp, as_clamp, bounds
from onnxopt.analysis.rounding import ANY_SINK, magnified
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule

# How far a runtime's Sigmoid or Tanh may pass the ends of its range.
_OVERSHOOT = 1e-6


@rule(op(CLAMPS, name="node"))
def idle_clamp(g: Builder, node: Node) -> Outcome:
    """Clip(x, low, high) = x, where x is known to lie within the bounds, as after a Sigmoid or a Relu."""
    if (clamp := as_clamp(node)) is None or not clamp.contains(*bounds(clamp.x)):
        return None
    if clamp.contains(*bounds(clamp.x, slack=_OVERSHOOT)):
        return g.replace(clamp.x)
    return magnified(g, node.outputs, ANY_SINK) or g.replace(clamp.x)


@rule(op(CLAMPS, op(CLAMPS, name="first"), name="second"))
def merge_clamps(g: Builder, first: Node, second: Node) -> Outcome:
    """g(Clip(x, low, high)) = Clip(x, g(low), g(high)), where both are a Relu, Clip, Min or Max."""
    inner, outer = as_clamp(first), as_clamp(second)
    if inner is None or outer is None or outer.x is not first.outputs[0]:
        return None
    merged = Clamp(inner.x, outer(inner.low), outer(inner.high)).build(g)
    return Declined("Clip does not take this type at this opset") if merged is None else g.replace(merged)
