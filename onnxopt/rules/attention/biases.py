from __future__ import annotations

from onnx_ir import Node

from onnxopt.analysis.affine import as_biased
from onnxopt.analysis.layer import as_layer
from onnxopt.analysis.rounding import reorders
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.values import only_reader, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule
from onnxopt.rules.attention.heads import (
    BY_HEAD,
    BY_HEAD_TRANSPOSED,
    between,
    joining,
    projection,
    rebuilt,
)
from onnxopt.rules.attention.levels import keeps_or_absorbs
from onnxopt.rules.attention.structure import attention_at, scores_of


@rule(op("Softmax", name="softmax"))
@reorders()
def drop_key_bias(g: Builder, softmax: Node) -> Outcome:
    """Softmax(q · (k + b)ᵀ) = Softmax(q · kᵀ): the bias adds the same to every score of a row."""
    if (scores := scores_of(softmax)) is None or (
        keys := projection(scores.keys, BY_HEAD_TRANSPOSED)
    ) is None:
        return None
    if (biased := as_biased(keys)) is None:
        return None
    if not all(map(keeps_or_absorbs, scores.masks)):
        return Declined("a fully masked row might round differently")
    nodes = between(keys, scores.keys)
    if not {keys, *(node.outputs[0] for node in nodes)}.isdisjoint((scores.q, *scores.masks)):
        return Declined("the keys also serve as queries or as a mask, which need the bias")
    g.consume(biased.add)
    return g.replace(rebuilt(g, [*nodes, *scores.nodes, softmax], {keys: biased.x}))


@rule(op("Softmax", name="softmax"))
@reorders()
def defer_value_bias(g: Builder, softmax: Node) -> Outcome:
    """p · (v + b) = p · v + b, as each row of p sums to 1. The next layer takes b into its own bias."""
    attention = attention_at(softmax)
    if attention is None or attention.guard or (values := projection(attention.values, BY_HEAD)) is None:
        return None
    if (biased := as_biased(values)) is None or not (tail := joining(attention.result)):
        return None
    layer = as_layer(only_reader(tail[-1].outputs[0]))
    if layer is None or layer.x is not tail[-1].outputs[0]:
        return None
    if static_dim(layer.x, -1) != biased.bias.size:
        return Declined("several heads share the values")
    tokens = known_dims(values)[1]
    if not static_dim(values, 1) and tokens != known_dims(attention.scores.q)[-2]:
        return Declined("there may be no keys, and then a row of p sums to 0")
    g.consume(biased.add)
    result = rebuilt(g, [*between(values, attention.values), attention.mix, *tail], {values: biased.x})
    return g.replace_values({layer.x: g.op("Add", result, biased.bias)})
