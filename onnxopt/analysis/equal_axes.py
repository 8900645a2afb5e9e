"""Reasoning about a model on the assumption that input axes of one name are equally long.

A caller may break that assumption, so whatever relies on it tests it in each run.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.analysis.nesting import recomputed
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.values import Dim, name_of, rank, set_dims
from onnxopt.rewrite import Builder


class InputAxis(NamedTuple):
    name: str
    axis: int


AxisGroup: TypeAlias = Sequence[InputAxis]


@dataclass(frozen=True)
class Specialized:
    """A copy of the main graph, for analysis, in whose dims the axes of each group have one symbol."""

    # Every dynamic axis of the inputs is in one group.
    groups: Sequence[AxisGroup]
    inputs: dict[str, Value]
    nodes: Sequence[Node]
    # The copy of each input and of each node's result.
    copies: dict[Value, Value]

    def length(self, group: AxisGroup) -> Dim:
        return known_dims(self.inputs[group[0].name])[group[0].axis]


def specialize(g: Builder) -> Specialized:
    graph, inputs = g.model.graph, g.model.required_inputs
    groups = _groups(inputs)
    shapes = {name_of(value): list(known_dims(value)) for value in inputs}
    for first, *others in groups:
        for name, axis in others:
            shapes[name][axis] = shapes[first.name][first.axis]
    stand_ins = {value: Value(type=value.type) for value in inputs}
    for value, stand_in in stand_ins.items():
        set_dims(stand_in, None if rank(value) is None else shapes[name_of(value)])
    results, made_before = [value for node in graph for value in node.outputs], len(g.nodes)
    copies = dict(zip(results, recomputed(g, list(graph), results, stand_ins), strict=True))
    by_name = {name_of(value): stand_in for value, stand_in in stand_ins.items()}
    return Specialized(groups, by_name, g.nodes[made_before:], stand_ins | copies)


def are_equal(g: Builder, groups: Sequence[AxisGroup]) -> Value | None:
    """A scalar that tells at run time whether the assumption holds. None if it cannot fail."""
    shape_of = functools.cache(lambda name: g.op("Shape", g.model.value(name)))
    length = functools.cache(lambda each: g.op("Gather", shape_of(each.name), each.axis))
    tests = [g.op("Equal", length(first), length(other)) for first, *others in groups for other in others]
    return functools.reduce(functools.partial(g.op, "And"), tests) if tests else None


def _groups(inputs: Sequence[Value]) -> list[AxisGroup]:
    """The dynamic axes, by their names. Leading axes that share a name with no other form one group."""
    by_name: dict[Hashable, list[InputAxis]] = defaultdict(list)
    for value in inputs:
        labels = [dim.value if isinstance(dim, ir.SymbolicDim) else None for dim in value.shape or ()]
        for axis, (label, dim) in enumerate(zip(labels, known_dims(value), strict=False)):
            if not isinstance(dim, int):
                # Some exporters give every dynamic dim the same name.
                is_named = label is not None and labels.count(label) == 1
                by_name[label if is_named else dim].append(InputAxis(name_of(value), axis))
    groups: dict[Hashable, list[InputAxis]] = defaultdict(list)
    for key, group in by_name.items():
        groups[None if len(group) == 1 and group[0].axis == 0 else key] += group
    return list(groups.values())
