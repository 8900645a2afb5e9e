"""Moving a selection up, through the nodes that compute nothing but its input."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import NamedTuple

from onnx_ir import Node, Value

from onnxopt.analysis.propagation import Sources, rebuild, spans
from onnxopt.analysis.selection import Selection, passable_sources, selection
from onnxopt.analysis.sizes import SizeUnavailable, known_dims
from onnxopt.analysis.subaxis import SubAxis
from onnxopt.graph.nodes import first_input, kind
from onnxopt.graph.ops import (
    COMPUTE_BOUND,
    ELEMENTWISE,
    NORMALIZATIONS,
    POOLS,
    REDUCTIONS,
    SOFTMAXES,
)
from onnxopt.graph.values import all_readers, is_constant, is_float, is_pinned
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule

# These cost far more than copying their inputs, so any lane that they are spared is a gain.
_COSTLY = COMPUTE_BOUND | NORMALIZATIONS | SOFTMAXES
# These make one pass over memory, as the selection does, so it must leave out most of the lanes.
_CHEAP = ELEMENTWISE | POOLS | REDUCTIONS
_LARGEST_CHEAP_SHARE = 0.25


class _HoistedNode(NamedTuple):
    """A node of whose result only the selected lanes are needed."""

    node: Node
    sub_axis: SubAxis
    sources: Sources

    @property
    def narrowed_inputs(self) -> list[tuple[Value, SubAxis]]:
        pairs = zip(self.node.inputs, self.sources, strict=True)
        return [(value, sub_axis) for value, sub_axis in pairs if value is not None and sub_axis is not None]


@rule(op({"Gather", "Slice"}, "x", name="node"), stage=Stage.RESTRUCTURE)
def hoist_selection(g: Builder, node: Node, x: Value) -> Outcome:
    """f(a, b)[i] = f(a[i], b[i]), through all the ops that work lane by lane and feed nothing else.

    It passes residual connections and the queries of an attention, so a classifier computes its last layer
    for one token. It moves no further than it removes work.
    """
    if x.producer() is None or (taken := selection(node)) is None:
        return None
    steps = _worthwhile(_exclusive_steps(taken), taken)
    if not steps:
        return None
    narrow: dict[tuple[Value, SubAxis], Value] = {}
    try:
        for step in steps:
            for value, sub_axis in step.narrowed_inputs:
                if (value, sub_axis) not in narrow:
                    narrow[value, sub_axis] = taken.take(g, value, sub_axis)
            pairs = zip(step.node.inputs, step.sources, strict=True)
            inputs = [narrow[v, sub_axis] if v is not None and sub_axis else v for v, sub_axis in pairs]
            result = step.node.outputs[0]
            shape = step.sub_axis.within(known_dims(result), taken.count_of(step.sub_axis))
            narrow[result, step.sub_axis] = rebuild(g, step.node, inputs, [shape])[0]
    except SizeUnavailable:
        return Declined("a Reshape or an Expand above it needs a size that no value holds")
    g.consume(*(step.node for step in steps))
    result = narrow[x, taken.sub_axis]
    return g.replace(g.op("Squeeze", result, axes=[taken.sub_axis.axis]) if taken.drops_axis else result)


def _exclusive_steps(taken: Selection) -> list[_HoistedNode]:
    """A node joins once all its readers have, and want the same lanes of it. Readers come first."""
    steps: list[_HoistedNode] = []
    claims: Counter[tuple[Value, SubAxis]] = Counter()
    pending = [(first_input(taken.node), taken.sub_axis)]
    while pending:
        value, sub_axis = claim = pending.pop()
        node = value.producer()
        if node is None or node.graph is not taken.node.graph or is_pinned(value):
            continue
        claims[claim] += 1
        # Counting stops at the first reader too many, as a mask may have thousands.
        is_last = next(itertools.islice(all_readers(value), claims[claim], None), None) is None
        if is_last and (step := _step(node, sub_axis, taken)) is not None:
            steps.append(step)
            pending += step.narrowed_inputs
    return steps


def _step(node: Node, sub_axis: SubAxis, taken: Selection) -> _HoistedNode | None:
    if (found := passable_sources(node, sub_axis)) is None:
        return None
    for index, (value, source) in enumerate(zip(node.inputs, found, strict=True)):
        if source is None or spans(source, value):
            continue
        # It may be broadcast at run time, and then has no lane but the first.
        if not (taken.only_lane in (0, -1) and source.is_whole_axis):
            return None
        found[index] = SubAxis(source.axis, known_dims(value)[source.axis])
    return _HoistedNode(node, sub_axis, found)


def _worthwhile(steps: list[_HoistedNode], taken: Selection) -> list[_HoistedNode]:
    """The steps that save work, and those below them. Producers come first."""
    kept: dict[Node | None, _HoistedNode] = {}
    for step in reversed(steps):
        if _saves_work(step, taken) or any(value.producer() in kept for value, _ in step.narrowed_inputs):
            kept[step.node] = step
    return list(kept.values())


def _saves_work(step: _HoistedNode, taken: Selection) -> bool:
    if kind(step.node) in _COSTLY:
        return True
    is_real_work = kind(step.node) in _CHEAP and is_float(step.node.outputs[0])
    # Each further input would need a selection of its own.
    variables = {value for value, _ in step.narrowed_inputs if not is_constant(value)}
    return is_real_work and len(variables) == 1 and taken.share <= _LARGEST_CHEAP_SHARE
