"""Heads that the products read where they lie, without the Transposes that would copy them.

FusedMatMul can step over heads, but only in [token, batch, head, depth]. Putting the tokens before the batch
copies whole rows, which is far quicker than splitting them into heads, and one copy serves all projections.
"""

from __future__ import annotations

from typing import NamedTuple

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.affine import Biased, as_biased
from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.nodes import first_input, given_inputs, kind, perm_of
from onnxopt.graph.values import FLOAT, is_constant, only_reader, rank
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Outcome, Stage, op, rule
from onnxopt.rules.attention.heads import (
    BY_HEAD,
    BY_HEAD_TRANSPOSED,
    projection,
    strided_product,
    with_tokens_first,
)


class _Projection(NamedTuple):
    """A linear layer whose result is split into heads for one product."""

    layer: Node
    biased: Biased | None
    split: Node
    turn: Node

    @property
    def nodes(self) -> list[Node]:
        return [self.layer, *([self.biased.add] if self.biased else []), self.split, self.turn]


@rule(WHOLE_GRAPH, stage=Stage.FINISH)
def tokens_before_batch(g: Builder, graph: Graph) -> Outcome:
    """Heads(x · W) = Heads′(Transpose(x) · W), with one Transpose for the queries, keys and values.

    Each projection then has its heads as `strided_heads` reads them.
    """
    siblings: dict[Value, list[_Projection]] = {}
    for found in filter(None, map(_as_projection, graph)):
        siblings.setdefault(first_input(found.layer), []).append(found)
    replacements: dict[Value, Value] = {}
    for x, projections in siblings.items():
        if len(projections) > 1 and 1 not in known_dims(x)[:2]:
            rows = g.op("Transpose", x, perm=(1, 0, 2))
            replacements |= {each.turn.outputs[0]: _heads_from(g, rows, each) for each in projections}
    return g.replace_values(replacements) if replacements else None


def _heads_from(g: Builder, rows: Value, old: _Projection) -> Value:
    """The heads of a projection, from its input as [token, batch, width]."""
    g.consume(*old.nodes)
    result = g.op("MatMul", rows, old.layer.inputs[1], like=old.layer)
    if old.biased:
        result = g.op("Add", result, old.biased.bias, like=old.biased.add)
    heads = reshape(g, result, (*known_dims(rows)[:2], *known_dims(old.split.outputs[0])[2:]))
    return g.op("Transpose", heads, perm=with_tokens_first(perm_of(old.turn)), like=old.turn)


def _as_projection(layer: Node) -> _Projection | None:
    if kind(layer) != "MatMul" or not is_constant(layer.inputs[1]) or rank(layer.inputs[1]) != 2:
        return None
    after = only_reader(layer.outputs[0])
    biased = as_biased(after.outputs[0]) if after else None
    whole = (biased.add if biased else layer).outputs[0]
    split = only_reader(whole)
    turn = only_reader(split.outputs[0]) if split else None
    if split is None or turn is None or kind(turn) != "Transpose":
        return None
    heads = turn.outputs[0]
    if perm_of(turn) not in (BY_HEAD, BY_HEAD_TRANSPOSED) or projection(heads, perm_of(turn)) is not whole:
        return None
    return _Projection(layer, biased, split, turn) if _multiplies_heads(only_reader(heads)) else None


@rule(op("MatMul", name="product"), stage=Stage.FINISH)
def strided_heads(g: Builder, product: Node) -> Outcome:
    """MatMul(Transpose(q), Transpose(k)) = FusedMatMul(q, k, transBatchA=1, transBatchB=1, transB=1)

    The same goes for the product with the values.
    """
    if not _multiplies_heads(product):
        return None
    a, b = given_inputs(product)
    result = strided_product(g, a, b, like=product)
    return None if result is None else g.replace(result)


def _multiplies_heads(node: Node | None) -> bool:
    if node is None or kind(node) != "MatMul" or node.outputs[0].dtype != FLOAT:
        return False
    return all(rank(factor) == 4 and not is_constant(factor) for factor in node.inputs)
