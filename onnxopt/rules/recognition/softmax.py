from __future__ import annotations

import math

from onnx_ir import Node, Value

from onnxopt.analysis.moments import SPREADING, lines_up, reduced_axes
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.values import is_float, rank, scalar
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule

_MOST_STEPS = 4


@rule(op("Div", op("Exp", op("Sub", "x", "peak"), name="exp"), "total"))
@reorders()
def softmax(g: Builder, x: Value, peak: Value, exp: Node, total: Value) -> Outcome:
    """exp(x − max x) / Σ exp(x − max x) = Softmax(x), as JAX spells it."""
    axes, count = _reduces(peak, "ReduceMax", x), rank(x) or 0
    if (
        axes is None
        or len(axes) != 1
        or axes != _reduces(total, "ReduceSum", exp.outputs[0])
        or not is_float(x)
    ):
        return None
    if g.opset < 13 and axes[0] != count - 1:
        return Declined("below opset 13, Softmax runs over all the axes from its own on")
    return g.replace(g.op("Softmax", x, axis=axes[0]))


def _reduces(value: Value, reduction: str, x: Value) -> tuple[int, ...] | None:
    """The axes, if the value is this reduction of x, in dims that broadcast back against x."""
    steps = [value]
    while (node := steps[-1].producer()) is not None and len(steps) <= _MOST_STEPS:
        if kind(node) == reduction and first_input(node) is x and (axes := reduced_axes(node)):
            # A statistic that has lost its axes must get them back before anything broadcasts it.
            expands = [first_input(n) for v in steps if (n := v.producer()) and kind(n) == "Expand"]
            return axes if all(lines_up(v, x, axes) for v in (value, *expands)) else None
        sources = given_inputs(node)[:1] if kind(node) in SPREADING else []
        if kind(node) == "Max":
            sources = [v for v in given_inputs(node) if scalar(v) != -math.inf]
        if len(sources) != 1:
            return None
        steps += sources
    return None
