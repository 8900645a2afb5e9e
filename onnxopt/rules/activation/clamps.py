from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.analysis.clamp import CLAMPS, Clamp, as_clamp, bounds
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import readers
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule

# These give NaN just outside their domain.
_PARTIAL = frozenset({"Acos", "Acosh", "Asin", "Atanh", "Log", "Pow", "Sqrt"})
_NEAR = 32


@rule(op(CLAMPS, name="node"))
def idle_clamp(g: Builder, node: Node) -> Outcome:
    """Clip(x, low, high) = x, where x is known to lie within the bounds, as after a Sigmoid or a Relu."""
    if (clamp := as_clamp(node)) is None:
        return None
    low, high = bounds(clamp.x)
    if low < clamp.low or clamp.high < high:
        return None
    if 1 in (-clamp.low, clamp.high) and _guards_a_domain(node.outputs[0]):
        return Declined(
            "a runtime's Sigmoid or Tanh can pass 1 by a rounding error, which would give NaN here"
        )
    return g.replace(clamp.x)


def _guards_a_domain(value: Value) -> bool:
    """Whether one of the nearest nodes after the value is a partial function."""
    near = readers(value)[:_NEAR]
    for node in near:
        near += [reader for result in node.outputs for reader in readers(result)][: _NEAR - len(near)]
    return not _PARTIAL.isdisjoint(map(kind, near))


@rule(op(CLAMPS, op(CLAMPS, name="first"), name="second"))
def merge_clamps(g: Builder, first: Node, second: Node) -> Outcome:
    """g(Clip(x, low, high)) = Clip(x, g(low), g(high)), where both are a Relu, Clip, Min or Max."""
    inner, outer = as_clamp(first), as_clamp(second)
    if inner is None or outer is None or outer.x is not first.outputs[0]:
        return None
    merged = Clamp(inner.x, outer(inner.low), outer(inner.high)).build(g)
    return Declined("Clip does not take this type at this opset") if merged is None else g.replace(merged)
