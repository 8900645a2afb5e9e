"""Which axis of a model's inputs is the batch, and which values are proven to keep its rows apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from onnx_ir import Graph, Node, Value

from onnxopt.analysis.equal_axes import AxisGroup, InputAxis, Specialized, specialize
from onnxopt.analysis.rows import independent_rows
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.nodes import first_input, kind, nested, operand, reads, upstream
from onnxopt.graph.ops import COMPUTE_BOUND, CONVOLUTIONS, ELEMENTWISE, MEASURES, POOLS
from onnxopt.graph.values import Dim, name_of, rank
from onnxopt.rewrite import Builder

# From here on, a network's weights outweigh the activations of one row.
_LATE_STRIDE = 16
_LEAST_LAYERS = 4


@dataclass(frozen=True)
class Batch:
    """The proof that a model can run on parts of its batch.

    It is by name. A name stands for equal values throughout a run, so the proof outlasts later rewrites.
    """

    # The inputs that have the rows, with their axes.
    inputs: dict[str, int]
    # The proof holds in those runs in which the axes of each group are equally long.
    equal_axes: Sequence[AxisGroup]
    # The values whose rows are independent and fill an axis, with that axis.
    values: dict[str, int]
    # The input [row, token] that hides padding from attention, if there is one.
    mask: str | None
    # Those of `values` in which an image is still large. It is empty unless later layers see a small one.
    early: frozenset[str]


def prove_batch(g: Builder) -> Batch | None:
    """The proof for the axis that gets furthest, or None if no axis stays independent through a layer."""
    copy, masks = specialize(g), list(map(name_of, attention_masks(g.model.graph)))
    early = _early_values(g.model.graph)

    def proof(group: AxisGroup) -> Batch:
        values = _whole_rows(copy, {copy.inputs[name]: axis for name, axis in group}, copy.length(group))
        mask = next((name for name in masks if InputAxis(name, 0) in group), None)
        return Batch(dict(group), copy.groups, values, mask, early.intersection(values))

    layers = [name_of(node.outputs[0]) for node in g.model.graph if is_layer(node)]
    proofs = [(sum(name in each.values for name in layers), each) for each in map(proof, copy.groups)]
    covered, best = max(proofs, key=lambda pair: pair[0], default=(0, None))
    return best if covered else None


def extended(g: Builder, batch: Batch) -> Batch:
    """The proof of an earlier form of the model, with the values that rewrites have made since."""
    graph, copy = g.model.graph, specialize(g)
    length = copy.length([InputAxis(*each) for each in batch.inputs.items()])
    known = {
        new: axis
        for old, new in copy.copies.items()
        if (axis := batch.values.get(name_of(old))) is not None
        and known_dims(new)[axis : axis + 1] == (length,)
    }
    values = batch.values | _whole_rows(copy, known, length)
    late_names = batch.values.keys() - batch.early - batch.inputs.keys()
    late = {value for value in copy.copies if value.name in late_names}
    for node in graph:
        late.update(() if late.isdisjoint(reads(node)) else node.outputs)
    early = values.keys() - map(name_of, late) if batch.early else ()
    return replace(batch, values=values, early=frozenset(early))


def _whole_rows(copy: Specialized, known: Mapping[Value, int], length: Dim) -> dict[str, int]:
    """By name, the values whose independent rows fill an axis, given some of the copy's that do."""
    rows = independent_rows(copy.nodes, known, length)
    found = ((old, rows.get(new)) for old, new in copy.copies.items())
    return {name_of(old): each.axis for old, each in found if each is not None and each.is_whole_axis}


def _early_values(graph: Graph) -> frozenset[str]:
    """Names of the values up to the layer that takes an image to `_LATE_STRIDE`, with its activation."""
    strides: dict[Value, int] = {}
    late: set[Value] = set()
    for node in graph:
        stride = max((strides.get(value, 1) for value in reads(node)), default=1)
        if not late.isdisjoint(reads(node)) or (stride >= _LATE_STRIDE and kind(node) not in ELEMENTWISE):
            late.update(node.outputs)
        own = operand(node, "strides") if kind(node) in CONVOLUTIONS | POOLS else None
        strides.update(dict.fromkeys(node.outputs, stride * max(own or [1])))
    layers = Counter(node.outputs[0] in late for node in graph if is_layer(node))
    has_both = min(layers[True], layers[False]) >= _LEAST_LAYERS
    return frozenset(name_of(value) for value in strides if has_both and value not in late)


def attention_masks(graph: Graph) -> list[Value]:
    """The graph's inputs of rank 2 whose contents reach a Softmax or a fused attention past every layer."""
    starts = [first_input(node) for node in graph if kind(node) == "Softmax"]
    starts += [v for node in graph if node.op_type.endswith("Attention") for v in node.inputs[3:] if v]
    between = upstream(starts, lambda node: not is_layer(node) and kind(node) not in MEASURES)
    sources = {*starts, *(value for node in between for value in reads(node))}
    return [value for value in graph.inputs if value in sources and rank(value) == 2]


def is_layer(node: Node) -> bool:
    """Whether the node sums products, be it plain, fused or quantized."""
    return kind(node) in COMPUTE_BOUND or any(
        word in node.op_type for word in ("Conv", "MatMul", "Attention")
    )


def holds_layers(nodes: Iterable[Node]) -> bool:
    """Whether there is a layer among the nodes, or in a subgraph of theirs."""
    return any(map(is_layer, nested(nodes)))
