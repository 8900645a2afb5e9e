"""Sizes that follow from what other nodes demand, since a rewrite need only hold where the model runs.

torch.export takes sizes to be equal that its tracer saw to be so. It then reads a length off another input,
or computes it from a formula, and inference alone cannot tell that this is the length of the tokens.
"""

from __future__ import annotations

from onnx_ir import DataType, Node, Value

from onnxopt.analysis.affine import as_biased
from onnxopt.analysis.emptiness import demanded_by
from onnxopt.analysis.layer import as_layer
from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.sizes import known_dims, measured_by
from onnxopt.graph.nodes import kind
from onnxopt.graph.shapes.symbols import Dim, Symbolic, at_most, product, quotient
from onnxopt.graph.values import dim_at, elements, rank, scalar, size
from onnxopt.rewrite import Builder, Outcome, Stage, const, op, rule


@rule(op("Div", "a", const("b"), name="node"))
def floor_of_size(g: Builder, node: Node, a: Value, b: Value) -> Outcome:
    """(n − c) / d = (n + (k·d − c)) / d − k, where a Conv or a pool rejects any n below c.

    Div rounds towards zero. Now that its dividend is never negative, it is known to round down, as the
    length after a stride does.
    """
    dividend, divisor = (elements(a) or [None])[0], scalar(b)
    if a.dtype != DataType.INT64 or size(a) != 1 or not isinstance(dividend, Symbolic) or (divisor or 0) < 2:
        return None
    steps = -(dividend.terms.get((), 0) // divisor)
    if steps <= 0 or not at_most(0, dividend + steps * divisor):
        return None
    if not any(at_most(positive - 1, dividend // divisor) for positive in demanded_by(g.graph)):
        return None
    return g.replace(g.op("Sub", g.op("Div", g.op("Add", a, steps * divisor), b, like=node), steps))


@rule(op("Reshape", "x", "target", name="node"))
def demanded_reshape(g: Builder, node: Node, x: Value, target: Value) -> Outcome:
    """Reshape(x, [b, n, −1, 64]) = Reshape(x, [b, n, 12, 64]), where a later layer rejects any other size."""
    entries, shape = elements(target) or [], known_dims(node.outputs[0])
    if -1 not in entries or len(entries) != len(shape) or isinstance(shape[entries.index(-1)], int):
        return None
    if demanded_reshape not in g.memo:
        g.memo[demanded_reshape] = _widths_demanded(g)
    open_size = shape[entries.index(-1)]
    for width, number in g.memo[demanded_reshape].items():
        if isinstance(factor := quotient(width, open_size), int) and factor > 0 and number % factor == 0:
            fixed = tuple(number // factor if dim == open_size else dim for dim in shape)
            return g.replace(reshape(g, x, fixed, like=node, at_hand=measured_by([node])))
    return None


def _widths_demanded(g: Builder) -> dict[Dim, int]:
    """The dynamic sizes that the graph's linear layers take as their input's width, and that width."""
    layers = filter(None, (as_layer(node) for node in g.graph if kind(node) == "MatMul"))
    widths = {dim_at(layer.x, -1): layer.in_channels for layer in layers}
    return {dim: width for dim, width in widths.items() if isinstance(dim, Symbolic)}


@rule(op("Reshape", op({"Add", "MatMul"}, name="last"), name="split"), stage=Stage.RUNTIME)
def reshape_before_projection(g: Builder, split: Node, last: Node) -> Outcome:
    """Reshape(x · W, [b, n, h, d]) = Reshape(Reshape(x, [b, n, c]) · W, [b, n, h, d])

    It applies where x is not proven to have the dims b and n. The rules for attention then see the heads.
    """
    biased = as_biased(last.outputs[0])
    layer = as_layer(biased.x.producer() if biased else last)
    shape = known_dims(split.outputs[0])
    if layer is None or kind(layer.node) != "MatMul" or (rank(layer.x), len(shape)) != (3, 4):
        return None
    leading = known_dims(layer.x)[:2]
    if product(shape[2:]) != layer.out_channels or product(leading) == product(shape[:2]):
        return None
    at_hand = measured_by([split])
    rows = reshape(g, layer.x, (*shape[:2], layer.in_channels), at_hand=at_hand)
    result = g.op("MatMul", rows, layer.weight, like=layer.node)
    if biased:
        result = g.op("Add", result, biased.bias, like=biased.add)
    g.consume(layer.node)
    return g.replace(reshape(g, result, shape, like=split))
