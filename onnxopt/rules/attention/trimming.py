"""Cutting the padding off a model's inputs, where its outputs do not depend on it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from onnx_ir import DataType, Graph, Node, Value

from onnxopt.analysis.axis_flow import Axisless
from onnxopt.analysis.batch import is_layer
from onnxopt.analysis.equal_axes import AxisGroup, Specialized, are_equal, specialize
from onnxopt.analysis.layer import as_layer
from onnxopt.analysis.nesting import frontier, recomputed
from onnxopt.analysis.sizes import known_dims, size_of
from onnxopt.analysis.subaxis import SubAxis
from onnxopt.analysis.tokens import TokenFlow, summed_axes
from onnxopt.graph.marks import LIKE
from onnxopt.graph.nodes import given_inputs, kind, reads, subgraphs, upstream
from onnxopt.graph.ops import is_pure
from onnxopt.graph.slicing import TO_THE_END
from onnxopt.graph.values import is_pinned
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Declined, Outcome, Stage, rule
from onnxopt.rules.attention.hidden import Hiding, masks_of, zeros_of
from onnxopt.rules.attention.padding import is_wide, may_be_padded

# Those for which ONNX Runtime has a Pad.
_PADDED_TYPES = {
    DataType[name] for name in ("FLOAT", "FLOAT16", "DOUBLE", "INT64", "INT32", "INT8", "UINT8", "BOOL")
}


@rule(WHOLE_GRAPH, stage=Stage.RESTRUCTURE)
def trim_padding(g: Builder, graph: Graph) -> Outcome:
    """f(ids, mask) = f(ids[:, :n], mask[:, :n]), if the tokens from n on have no bearing on any output.

    That holds where attention hides them, and the model ends in its first token, in a masked sum, or in
    outputs that are zero at padded positions. n is read off the model's own masks in each run, so holes, left
    padding and empty rows keep their results. It applies for the target ort-cpu.
    """
    if graph is not g.model.graph or not g.target.runs(Stage.RUNTIME):
        return None
    if not any(kind(node) == "Softmax" for node in graph):
        return None
    cheap = _before_any_layer(graph)
    hidings = {node: found for node in graph if (found := _hiding(node, cheap)) is not None}
    padded = (
        node for node, each in hidings.items() if kind(node) == "Softmax" and may_be_padded(g, each.values)
    )
    if (softmax := next(padded, None)) is None:
        return None
    copy = specialize(g)
    keys = known_dims(copy.copies[softmax.outputs[0]])[-1:]
    if (group := next((each for each in copy.groups if (copy.length(each),) == keys), None)) is None:
        return None
    twins = dict(zip(graph, copy.nodes, strict=True))
    inputs = {copy.inputs[name]: axes for name, axes in _axes_by_input(group).items()}
    flow = TokenFlow.of_inputs(inputs, copy.length(group), {twins[node] for node in hidings})
    flow.run(copy.nodes)
    facts = {old: flow.of(new) for old, new in copy.copies.items()}
    if not any(isinstance(facts[node.outputs[0]], tuple) and is_wide(as_layer(node)) for node in graph):
        return None

    needed = [hidings[node] for node in hidings if twins[node] in flow.relied_on]
    pinned = [value for node in graph for value in node.outputs if is_pinned(value)]
    # The outputs that run over the tokens, with their axes.
    refilled: dict[Value, int] = {}
    for value in pinned:
        if (fact := facts[value]) is Axisless.SHARED:
            continue
        if not isinstance(fact, tuple) or fact != (SubAxis(fact[0].axis, flow.length),):
            return Declined(f"{value.name} may depend on the padding")
        if (zeros := zeros_of(value, fact[0].axis - len(known_dims(value)), cheap)) is None:
            return Declined(f"{value.name} has values at padded positions, which --zero-padding gives up")
        if value.dtype not in _PADDED_TYPES or (value.dtype == DataType.BOOL and g.opset < 13):
            return Declined(f"{value.name} has a type that cannot be padded again")
        needed.append(zeros)
        refilled[value] = fact[0].axis

    def is_unchanged(node: Node) -> bool:
        return all(
            facts.get(value, Axisless.SHARED) is Axisless.SHARED for value in (*reads(node), *node.outputs)
        )

    results = frontier(graph, is_unchanged)
    return _trimmed(g, group, _length(g, copy, needed, flow.least), results, refilled)


def _before_any_layer(graph: Graph) -> set[Value]:
    """The values that cost little to compute twice: once to read the masks, and once without the padding."""
    cheap = {*graph.inputs, *graph.initializers.values()}
    for node in graph:
        if cheap.issuperset(reads(node)) and is_pure(node) and not is_layer(node) and not subgraphs(node):
            cheap.update(node.outputs)
    return cheap


def _hiding(node: Node, cheap: Collection[Value]) -> Hiding | None:
    """What tells which lanes add nothing to the node, if it is a Softmax or a sum."""
    if kind(node) == "Softmax":
        return masks_of(node, cheap)
    terms = ((given_inputs(node)[index], axis) for index, axis in summed_axes(node))
    found = (zeros_of(value, axis - len(known_dims(value)), cheap) for value, axis in terms)
    return next(filter(None, found), None)


def _axes_by_input(group: AxisGroup) -> dict[str, list[int]]:
    return {name: [each.axis for each in group if each.name == name] for name, _ in group}


def _length(g: Builder, copy: Specialized, needed: Iterable[Hiding], least: int) -> Value:
    """How many tokens to keep, as a vector of one. It is endless where the inputs disagree in their sizes."""
    distinct = dict.fromkeys(needed)
    values = [value for each in distinct for value in each.values]
    masks = dict(zip(values, _copied(g, upstream(values, lambda _: True), values, {}), strict=True))
    ends = [each.end(g, masks) for each in distinct]
    end = g.op("ReduceMax", g.op("Concat", *ends, np.array([least], np.int32), axis=0))
    if (fits := are_equal(g, copy.groups)) is not None:
        end = g.op("Where", fits, end, [TO_THE_END])
    return g.op("Cast", end, to=DataType.INT64)


def _trimmed(
    g: Builder, group: AxisGroup, length: Value, results: Sequence[Value], refilled: Mapping[Value, int]
) -> Outcome:
    """The patch that computes the results from inputs of that length."""
    short = {}
    for name, axes in _axes_by_input(group).items():
        value = short[g.model.value(name)] = g.model.value(name)
        for axis in axes:
            short[value] = g.op("Slice", short[value], starts=[0], ends=length, axes=[axis])
    changed, nodes = set(short), []
    for node in upstream(results, lambda _: True):
        if not changed.isdisjoint(reads(node)):
            changed.update(node.outputs)
            nodes.append(node)
    made_before = len(g.nodes)
    replacements = dict(zip(results, _copied(g, nodes, results, short), strict=True))
    for old, new in zip(nodes, g.nodes[made_before:], strict=True):
        LIKE.set(new, old)
    first, along = g.model.value(group[0].name), [group[0].axis]
    missing = g.op("Sub", size_of(g, first, along), size_of(g, short[first], along))
    for value, axis in refilled.items():
        count = len(known_dims(value))
        pads = g.op("Mul", missing, np.eye(2 * count, dtype=np.int64)[count + axis])
        replacements[value] = g.op("Pad", replacements[value], pads)
    return g.replace_values(replacements)


def _copied(
    g: Builder, nodes: Sequence[Node], results: Sequence[Value], inputs: Mapping[Value, Value]
) -> list[Value]:
    """As `recomputed`, under new names: a name must not pass to a value that is not equal."""
    made_before = len(g.nodes)
    copies = recomputed(g, nodes, results, inputs)
    for value in (value for node in g.nodes[made_before:] for value in node.outputs if value.name):
        value.name, value.shape = None, None
    return copies
