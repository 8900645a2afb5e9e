"""Two linear layers with nothing but views between them."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import as_biased, narrowed, swamps
from onnxopt.analysis.layer import as_layer
from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.rounding import reorders
from onnxopt.analysis.sizes import known_dims, measured_by, only_data_reader, remeasured_along
from onnxopt.analysis.subaxis import SubAxis, axis_after_reshape
from onnxopt.graph.nodes import first_input, kind, perm_of
from onnxopt.graph.ops import VIEWS
from onnxopt.graph.values import rank
from onnxopt.rewrite import Builder, Outcome, Stage, const, op, rule
from onnxopt.rules.matmul.region import as_linear

_MOST_VIEWS = 4


@rule(
    op(
        {"Conv", "Gemm", "MatMul"},
        op(VIEWS | {"Add", "Gemm", "MatMul"}, shared=True),
        const("w"),
        name="node",
    ),
    stage=Stage.RUNTIME,
)
@reorders()
def compose_linear_layers(g: Builder, node: Node, w: Value) -> Outcome:
    """(x·A + a)·B + b = x·(A·B) + (a·B + b), where that is less work.

    Reshapes and Transposes that keep the channels together may lie between the two, and the second may be a
    1x1 Conv.
    """
    second = as_layer(node) if kind(node) == "Conv" else as_linear(node)
    if second is None or not second.is_pointwise or not (count := rank(second.x)):
        return None
    views, axes = _views_before(second.x, second.in_axis % count)
    start = first_input(views[0]) if views else second.x
    biased = as_biased(start)
    product = (biased.x if biased else start).producer()
    if product is None or (first := as_linear(product)) is None or axes[0] != (rank(start) or 0) - 1:
        return None
    if not (only_data_reader(start) and only_data_reader(product.outputs[0])):
        return None
    depth, middle, width = first.in_channels, first.out_channels, second.out_channels
    if depth * width > middle * (depth + width):
        return None
    later = second.weights()[0, :, :, 0].T
    bias = (first.bias() + (biased.bias if biased else 0)) @ later + second.bias()
    if swamps(bias, w) or (matrix := narrowed(first.matrix() @ later, w)) is None:
        return None
    result = g.op("MatMul", first.x, matrix)
    result = g.op("Add", result, bias.astype(np.float32)) if bias.any() else result
    chain = [first.node, *([biased.add] if biased else []), *views]
    at_hand = [value for value in measured_by(views) if value.producer() not in chain]
    for view, axis in zip(views, axes[1:], strict=True):
        if kind(view) == "Transpose":
            result = g.op("Transpose", result, like=view)
        else:
            shape = SubAxis(axis, middle).within(known_dims(view.outputs[0]), width)
            result = reshape(g, result, shape, at_hand=at_hand)
    g.consume(*chain, node)
    return g.replace_values({**remeasured_along(g, chain), node.outputs[0]: result})


def _views_before(value: Value, axis: int) -> tuple[list[Node], list[int]]:
    """The views that serve only the value and keep this axis whole, and where each value has that axis."""
    views: list[Node] = []
    axes = [axis]
    while (
        len(views) < _MOST_VIEWS
        and (view := value.producer())
        and kind(view) in VIEWS
        and only_data_reader(value)
    ):
        source = first_input(view)
        if kind(view) == "Transpose":
            axes.insert(0, perm_of(view)[axes[0]])
        elif (earlier := axis_after_reshape(axes[0], known_dims(value), known_dims(source))) is not None:
            axes.insert(0, earlier)
        else:
            break
        views.insert(0, view)
        value = source
    return views, axes
