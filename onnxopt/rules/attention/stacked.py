"""Attention that is written with torch.bmm, which has the heads stacked into the batch."""

from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.analysis.affine import as_scaling
from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.sizes import known_dims, measured_by
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand, perm_of, upstream
from onnxopt.graph.values import rank
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.attention.heads import LAST_TWO_SWAPPED


@rule(op("Reshape", op("MatMul", name="product"), name="split"), stage=Stage.RESTRUCTURE)
def unstack_heads(g: Builder, split: Node, product: Node) -> Outcome:
    """Reshape(Reshape(a) · Reshape(b)) = a · b, where the Reshapes join and split the batch and the heads.

    A Softmax, a factor and a Transpose may lie between them. The other rules then see the heads.
    """
    stacked, shape = known_dims(product.outputs[0]), known_dims(split.outputs[0])
    if len(stacked) != 3 or len(shape) != 4 or stacked != (shape[0] * shape[1], *shape[2:]):
        return None
    nodes = upstream(product.outputs, lambda node: node.graph is g.graph and _works_on_each_matrix(node))
    entries = dict.fromkeys(v for node in nodes for v in _matrices(node) if v.producer() not in nodes)
    joins = [join for value in entries if (join := value.producer()) and kind(join) == "Reshape"]
    if not nodes or len(joins) < len(entries) or any(rank(join.inputs[0]) != 4 for join in joins):
        return None
    if any(known_dims(value)[0] != stacked[0] for value in entries):
        return None
    at_hand = measured_by([*joins, split])
    made = {
        value: reshape(g, first_input(join), (*shape[:2], *known_dims(value)[1:]), at_hand=at_hand)
        for value, join in zip(entries, joins, strict=True)
    }
    settings: dict[str, dict[str, object]] = {"Softmax": {"axis": 3}, "Transpose": {"perm": LAST_TWO_SWAPPED}}
    for node in nodes:
        inputs = (made.get(value, value) for value in given_inputs(node))
        made[node.outputs[0]] = g.op(kind(node), *inputs, like=node, **settings.get(kind(node), {}))
    g.consume(*nodes)
    return g.replace(made[product.outputs[0]])


def _works_on_each_matrix(node: Node) -> bool:
    match kind(node):
        case "MatMul":
            return all(rank(factor) == 3 for factor in node.inputs)
        case "Softmax":
            return rank(node.outputs[0]) == 3 and operand(node, "axis") % 3 == 2
        case "Transpose":
            return perm_of(node) == (0, 2, 1)
    return as_scaling(node) is not None and rank(node.outputs[0]) == 3


def _matrices(node: Node) -> list[Value]:
    return [scaling.x] if (scaling := as_scaling(node)) else given_inputs(node)
