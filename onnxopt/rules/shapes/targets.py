from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.emptiness import proven_nonzero
from onnxopt.analysis.reshapes import constant_view
from onnxopt.graph.nodes import operand
from onnxopt.graph.values import dims, elements, is_constant
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule

_FACTORS = (1, 2, 4, 8, 16, 32)


@rule(op("Reshape", "x", "target", name="node"))
def constant_reshape(g: Builder, node: Node, x: Value, target: Value) -> Outcome:
    """Reshape(x, [Shape(x)[0], Shape(x)[1], 12, 64]) = Reshape(x, [0, 0, 12, 64])

    Dynamic dims stay dynamic, and a batch that could be empty still can.
    """
    if is_constant(target) or (wanted := dims(node.outputs[0])) is None:
        return None
    result = constant_view(g, x, wanted, nonzero=proven_nonzero(node))
    return (
        Declined("no constant target gives these dims at every size") if result is None else g.replace(result)
    )


@rule(op("Expand", "x", "target", name="node"))
def constant_expand(g: Builder, node: Node, x: Value, target: Value) -> Outcome:
    """Expand(x, [Shape(x)[0], 8]) = Expand(x, [1, 8]), and an Expand that only adds axes is an Unsqueeze."""
    source, wanted = dims(x), dims(node.outputs[0])
    if source is None or wanted is None:
        return None
    padded = (1,) * (len(wanted) - len(source)) + source
    if padded == wanted:
        return g.replace(constant_view(g, x, wanted))
    needed = [1 if have == want else want for have, want in zip(padded, wanted, strict=True)]
    numbers = [dim for dim in needed if isinstance(dim, int)]
    return None if is_constant(target) or numbers != needed else g.replace(g.op("Expand", x, shape=numbers))


@rule(op("Resize", "x", None, None, "sizes", name="node"))
def constant_resize(g: Builder, node: Node, x: Value, sizes: Value) -> Outcome:
    """Resize(x, sizes=Shape(x) · s) = Resize(x, scales=s), where the factors s are powers of two."""
    source, wanted = dims(x), elements(sizes)
    if is_constant(sizes) or source is None or wanted is None or len(source) != len(wanted):
        return None
    if operand(node, "axes") or operand(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    # A crop shortens the result of a scale, but not a size.
    if operand(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    # Runtimes multiply a length by its scale in float32. That is exact for these factors and the sides of an
    # image, but a signal may have more than 2²⁴ samples.
    if len(source) < 4:
        return None
    factors = [
        next((f for f in _FACTORS if f * have == want), 0) for have, want in zip(source, wanted, strict=True)
    ]
    if not all(factors):
        return None
    return g.replace(g.op("Resize", x, node.inputs[1], np.array(factors, np.float32), like=node))
