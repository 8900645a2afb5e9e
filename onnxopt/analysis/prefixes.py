"""Computing only the first lanes of the values of which nothing reads the rest."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx_ir import DataType, Graph, Node, Value

from onnxopt.analysis.propagation import rebuild, sources
from onnxopt.analysis.selection import passable_sources, selection
from onnxopt.analysis.sizes import known_dims
from onnxopt.analysis.subaxis import SubAxis
from onnxopt.graph.nodes import kind
from onnxopt.graph.shapes.symbols import new_symbol
from onnxopt.graph.values import Dim, Dims, is_pinned, set_dims
from onnxopt.rewrite import Builder, Patch

# The largest of 1 and some numbers that are known at run time. An axis that is broadcast lies within any.
Bound: TypeAlias = frozenset[int]
# By axis, how many lanes of a value are read.
Claim: TypeAlias = dict[int, Bound]


@dataclass(frozen=True)
class Step:
    """A node that does not read all of its inputs."""

    node: Node
    inputs: list[Claim]
    result: Claim


def prefix_steps(
    graph: Graph,
    sums: Mapping[Node, Sequence[Claim]],
    norms: Mapping[Node, Claim],
    fixed: Collection[Node],
) -> list[Step]:
    """The steps that spare a product some work, and those after them, producers first.

    `sums` add up only zeros beyond their claims. `norms` mix the lanes of an axis, but none beyond the bound
    into those before it. The `fixed` nodes stay as they are.
    """
    steps: dict[Node, Step] = {}
    for node in reversed(graph):
        if node in fixed or (len(node.outputs) != 1 and kind(node) != "Split"):
            continue
        step = Step(node, [dict(claim) for claim in sums.get(node) or _first_lane(node)], {})
        for axis, bound in _needed(node.outputs, steps).items():
            found = [axis] if norms.get(node) == {axis: bound} else _source_axes(node, axis)
            if found is not None:
                step.result[axis] = bound
                for claim, source in zip(step.inputs, found, strict=True):
                    claim.update({} if source is None else {source: bound})
        if any(step.inputs):
            steps[node] = step
    kept: list[Step] = []
    short: set[Value] = set()
    for node, step in reversed(steps.items()):
        if kind(node) in ("MatMul", "Gemm") or not short.isdisjoint(node.inputs):
            kept.append(step)
            short.update(node.outputs if step.result else ())
    return kept


def _first_lane(node: Node) -> list[Claim]:
    claims: list[Claim] = [{} for _ in node.inputs]
    taken = selection(node) if kind(node) in ("Gather", "Slice") else None
    if taken is not None and taken.only_lane == 0:
        claims[0][taken.sub_axis.axis] = frozenset()
    return claims


def _needed(values: Sequence[Value], steps: Mapping[Node, Step]) -> Claim:
    """The most that any reader of the values reads, on the axes that none reads whole."""
    uses = (use for value in values for use in value.uses())
    claims = [steps[reader].inputs[index] if reader in steps else {} for reader, index in uses]
    if any(map(is_pinned, values)) or not claims:
        return {}
    shared = (axis for axis in claims[0] if all(axis in claim for claim in claims))
    bounds = {axis: frozenset[int]().union(*(claim[axis] for claim in claims)) for axis in shared}
    return {axis: bound for axis, bound in bounds.items() if bound}


def _source_axes(node: Node, axis: int) -> list[int | None] | None:
    find = sources if kind(node) == "Split" else passable_sources
    found = find(node, SubAxis(axis, known_dims(node.outputs[0])[axis]))
    if found is None or not all(sub_axis is None or sub_axis.is_whole_axis for sub_axis in found):
        return None
    return [None if sub_axis is None else sub_axis.axis for sub_axis in found]


def prefix_patch(g: Builder, steps: Sequence[Step], numbers: Sequence[Value]) -> Patch:
    """The patch that carries the steps out. Bounds index `numbers`, which are vectors of one."""
    counts: dict[tuple[Bound, Dim], Dim] = {}
    short: dict[Value, tuple[Value, Claim]] = {}
    cuts: dict[tuple[Value, int, Bound], Value] = {}

    @functools.cache
    def end(bound: Bound) -> Value:
        first, *others = (numbers[index] for index in sorted(bound))
        largest = g.op("ReduceMax", g.op("Concat", first, *others, axis=0)) if others else first
        return g.op("Cast", largest, to=DataType.INT64)

    def within(value: Value, claim: Claim) -> Dims:
        return tuple(
            counts.setdefault((claim[axis], length), new_symbol()) if axis in claim else length
            for axis, length in enumerate(known_dims(value))
        )

    def read(old: Value, claim: Claim) -> Value:
        value, done = short.get(old, (old, {}))
        for axis, bound in claim.items():
            if bound and bound != done.get(axis):
                if (key := (value, axis, bound)) not in cuts:
                    cuts[key] = g.op("Slice", value, starts=[0], ends=end(bound), axes=[axis])
                value, done = cuts[key], {**done, axis: bound}
                set_dims(value, within(old, done))
        return value

    replacements = {}
    for step in steps:
        inputs = [v and read(v, claim) for v, claim in zip(step.node.inputs, step.inputs, strict=True)]
        made = rebuild(g, step.node, inputs, [within(old, step.result) for old in step.node.outputs])
        for old, new in zip(step.node.outputs, made, strict=True):
            short[old] = new, step.result
            if not step.result:
                replacements[old] = new
    g.consume(*(step.node for step in steps))
    return g.replace_values(replacements)
