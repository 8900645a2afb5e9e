"""Two linear layers with nothing but views between them."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import as_biased, swamps
from onnxopt.analysis.layer import as_layer
from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.rounding import reorders
from onnxopt.analysis.sizes import known_dims, measured_by
from onnxopt.analysis.subaxis import SubAxis, axis_after_reshape
from onnxopt.graph.nodes import first_input, kind, perm_of
from onnxopt.graph.ops import VIEWS
from onnxopt.graph.values import only_reader, rank
from onnxopt.rewrite import Builder, Outcome, Stage, const, op, rule
from onnxopt.rules.matmul.region import as_linear

_MOST_VIEWS = 4


@rule(op({"Gemm", "MatMul"}, None, const("w"), name="node"), stage=Stage.RUNTIME)
@reorders()
def compose_linear_layers(g: Builder, node: Node, w: Value) -> Outcome:
    """(x·A + a)·B + b = x·(A·B) + (a·B + b), where that is less work.

    Reshapes and Transposes that keep the channels together may lie between the two, and the second may be a
    1x1 Conv.
    """
    first, after = as_linear(node), only_reader(node.outputs[0])
    if first is None or after is None:
        return None
    biased = as_biased(after.outputs[0])
    start = (after if biased else node).outputs[0]
    views, axes = _views_after(start)
    last = views[-1].outputs[0] if views else start
    if (reader := only_reader(last)) is None or first_input(reader) is not last:
        return None
    second = as_layer(reader) if kind(reader) == "Conv" else as_linear(reader)
    if second is None or not second.is_pointwise or axes[-1] != second.in_axis % (rank(last) or 1):
        return None
    depth, middle, width = first.in_channels, first.out_channels, second.out_channels
    if depth * width > middle * (depth + width):
        return None
    later = second.weights()[0, :, :, 0].T
    bias = (first.bias() + (biased.bias if biased else 0)) @ later + second.bias()
    if swamps(bias, w):
        return None
    result = g.op("MatMul", first.x, (first.matrix() @ later).astype(np.float32))
    result = g.op("Add", result, bias.astype(np.float32)) if bias.any() else result
    for view, axis in zip(views, axes[1:], strict=True):
        if kind(view) == "Transpose":
            result = g.op("Transpose", result, like=view)
        else:
            shape = SubAxis(axis, middle).within(known_dims(view.outputs[0]), width)
            result = reshape(g, result, shape, at_hand=measured_by(views))
    g.consume(node, *views, reader)
    return g.replace_values({reader.outputs[0]: result})


def _views_after(value: Value) -> tuple[list[Node], list[int]]:
    """The views that alone follow the value and keep its last axis whole, and where each value has it."""
    views: list[Node] = []
    axes = [(rank(value) or 0) - 1]
    while len(views) < _MOST_VIEWS and (view := only_reader(value)) is not None and kind(view) in VIEWS:
        before, after = known_dims(value), known_dims(view.outputs[0])
        if kind(view) == "Transpose":
            axes.append(perm_of(view).index(axes[-1]))
        elif (axis := axis_after_reshape(axes[-1], before, after)) is not None:
            axes.append(axis)
        else:
            break
        views.append(view)
        value = view.outputs[0]
    return views, axes
