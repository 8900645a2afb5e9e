"""Tokens that a mask hides from every query need not be computed."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.batch import is_layer
from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.prefixes import Claim, Step, prefix_patch, prefix_steps
from onnxopt.analysis.sizes import SizeUnavailable
from onnxopt.graph.nodes import kind, reads, upstream
from onnxopt.graph.ops import MEASURES
from onnxopt.graph.values import rank, static_dim
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Declined, Outcome, Stage, rule
from onnxopt.rules.attention.hidden import end_of_needed, hidden_keys
from onnxopt.rules.attention.structure import Attention, attention_at

# A narrower layer costs too little to be worth a look at the mask in every run.
_LEAST_WIDTH = 64


@rule(WHOLE_GRAPH, stage=Stage.RUNTIME)
def skip_padding(g: Builder, graph: Graph) -> Outcome:
    """Softmax(q·kᵀ + mask) · v = Softmax(q·k[:n]ᵀ + mask[:n]) · v[:n], if the mask hides the keys from n on.

    n is read off the mask in each run. What serves only the hidden keys is not computed: their projections,
    or the padding's whole way through a classifier. A fully masked row keeps all its keys.
    """
    found = (attention_at(node) for node in graph if kind(node) == "Softmax")
    by_mask: dict[tuple[Value, ...], list[Attention]] = {}
    for each in found:
        if each is not None and may_be_padded(g, each.scores.masks):
            by_mask.setdefault(each.scores.masks, []).append(each)
    groups = list(by_mask.values())
    spared = (step for step in _steps(graph, groups) if is_wide(as_layer(step.node)))
    paying = sorted({index for step in spared for bound in step.result.values() for index in bound})
    if not (groups := [groups[index] for index in paying]):
        return None
    try:
        return prefix_patch(g, _steps(graph, groups), [_open_keys(g, group[0]) for group in groups])
    except SizeUnavailable:
        return Declined("a Reshape or an Expand on the way needs a size that no value holds")


def is_wide(layer: Layer | None) -> bool:
    return layer is not None and min(layer.in_channels, layer.out_channels) >= _LEAST_WIDTH


def may_be_padded(g: Builder, masks: Sequence[Value]) -> bool:
    """Whether the caller has a say in the mask, and it has not been cut to its open keys already.

    What comes out of a layer, such as scores for relative positions, is too large to look at in every run.
    """
    if may_be_padded not in g.memo:
        given, unfit = set(g.model.required_inputs), set[Value]()
        for node in g.graph:
            if kind(node) in MEASURES:
                continue
            inputs = reads(node)
            given.update(() if given.isdisjoint(inputs) else node.outputs)
            is_costly = is_layer(node) and not given.isdisjoint(inputs)
            if is_costly or _cuts_by_data(node, given) or not unfit.isdisjoint(inputs):
                unfit.update(node.outputs)
        g.memo[may_be_padded] = given, unfit
    given, unfit = g.memo[may_be_padded]
    if all(rank(mask) and static_dim(mask, -1) == 1 for mask in masks):  # It treats all keys alike.
        return False
    return g.opset >= 11 and all(map(rank, masks)) and not given.isdisjoint(masks) and unfit.isdisjoint(masks)


def _cuts_by_data(node: Node, given: set[Value]) -> bool:
    return kind(node) == "Slice" and not given.isdisjoint(node.inputs[2:3])


def _steps(graph: Graph, groups: Sequence[Sequence[Attention]]) -> list[Step]:
    """The attentions of a group have the same mask, and its number stands for their open keys."""
    sums: dict[Node, list[Claim]] = {}
    norms: dict[Node, Claim] = {}
    for index, group in enumerate(groups):
        for each in group:
            last, bound = (rank(each.values) or 0) - 1, frozenset([index])
            sums[each.mix], norms[each.softmax] = [{last: bound}, {last - 1: bound}], {last: bound}
    masks = (mask for group in groups for mask in group[0].scores.masks)
    return prefix_steps(graph, sums, norms, set(upstream(masks, lambda _: True))) if groups else []


def _open_keys(g: Builder, attention: Attention) -> Value:
    """Where the keys end that some row attends to."""
    mask = attention.scores.mask(g)
    assert mask is not None
    return end_of_needed(g, hidden_keys(g, mask), -1)
