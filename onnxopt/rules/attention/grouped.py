from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.analysis.rounding import reorders
from onnxopt.analysis.sizes import SizeUnavailable, known_dims, shape_tensor
from onnxopt.graph.nodes import first_input, kind
from onnxopt.graph.ops import RESHAPES
from onnxopt.graph.values import dims, rank, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rules.attention.heads import LAST_TWO_SWAPPED, spread, untransposed
from onnxopt.rules.attention.structure import attention_at


@rule(op("Softmax", name="softmax"), stage=Stage.RUNTIME)
@reorders()
def grouped_queries(g: Builder, softmax: Node) -> Outcome:
    """attention(q, repeat(k), repeat(v)) = attention(q with each group of heads as the rows of one, k, v)

    Where several heads share their keys and values, those are then neither copied nor read again for each.
    """
    attention = attention_at(softmax)
    if attention is None or attention.guard or rank(attention.result) != 4:
        return None
    scores, q = attention.scores, attention.scores.q
    repeated_keys, order = untransposed(scores.keys)
    keys, values = _unrepeated(repeated_keys), _unrepeated(attention.values)
    if keys is None or values is None or order != LAST_TWO_SWAPPED:
        return None
    heads, shared = static_dim(q, 1), static_dim(keys, 1)
    depths = static_dim(q, 3) or 0, static_dim(values, 3) or 0
    if not heads or not shared or static_dim(values, 1) != shared or not all(depths):
        return None
    if not heads == static_dim(repeated_keys, 1) == static_dim(attention.values, 1):
        return None
    mask = scores.mask(g)
    if mask is not None and (rank(mask) or 0) > 2 and static_dim(mask, -3) != 1:
        return Declined("the mask differs from head to head")
    if mask is not None and (rank(mask) or 0) > 1 and static_dim(mask, -2) != 1:
        if known_dims(attention.result)[2] != known_dims(q)[2]:
            return Declined("the mask may have more rows than there are queries")
        mask = g.op(
            "Concat", *[spread(g, mask, {-2: (q, -2)})] * (heads // shared), axis=(rank(mask) or 0) - 2
        )
    tokens = known_dims(q)[2]
    try:  # A −1 in place of the tokens could not be resolved in an empty batch.
        grouped = shape_tensor(g, [0, shared, tokens * (heads // shared), depths[0]], [q])
        apart = shape_tensor(g, [0, heads, tokens, depths[1]], [q])
    except SizeUnavailable:
        return Declined("no value holds the number of queries")
    rows = g.op("Reshape", q, grouped)
    result = attention.build(g, rows, g.op("Transpose", keys, perm=LAST_TWO_SWAPPED), values, mask)
    g.consume(*attention.nodes)
    return g.replace_values({attention.result: g.op("Reshape", result, apart)})


def _unrepeated(value: Value) -> Value | None:
    """x, if the value is [batch, head, token, depth] with each head of x several times in a row."""
    nodes = []
    source = value
    for kinds in (RESHAPES, {"Expand", "Tile"}, RESHAPES):
        if (node := source.producer()) is None or kind(node) not in kinds:
            return None
        nodes.append(node)
        source = first_input(node)
    shape, copies = dims(source) or (), static_dim(nodes[1].outputs[0], 2)
    if len(shape) != 4 or not copies:
        return None
    batch, heads, *rest = shape
    wanted = [(batch, heads * copies, *rest), (batch, heads, copies, *rest), (batch, heads, 1, *rest)]
    return source if [dims(node.outputs[0]) for node in nodes] == wanted else None
