"""A residual stream: values that only layer norms read, so that nothing needs their mean."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_ir import Value

from onnxopt.analysis.moments import Norm, layer_norm_of
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import is_constant, is_pinned, rank, readers, size
from onnxopt.rules.norms.channels import LINEAR, Channels, passed_on, sources

# A larger table of embeddings is not worth a copy.
_LARGEST_CONSTANT = 2**20


@dataclass(frozen=True)
class Stream:
    # The values whose mean nothing needs, each with the inputs that a linear op makes it of, if one does.
    members: dict[Channels, list[Channels]]
    # The other values that go into them.
    inflows: list[Channels]
    # Those that read a member or an inflow.
    norms: list[Norm]


def stream_at(start: Channels) -> Stream:
    """The stream that linear ops connect with the value, inside the value's own graph."""
    found = {start: _inputs(start)}
    norms: dict[Channels, list[Norm]] = {}
    needed = []
    for each in (pending := [start]):
        if each.value.graph is not start.value.graph:
            found[each], norms[each] = [], []
            needed.append(each)
            continue
        norms[each] = _norms_of(each)
        results, has_other_readers = _read_by(each, norms[each])
        if has_other_readers:
            needed.append(each)
        for other in (*found[each], *results):
            if other not in found:
                found[other] = _inputs(other)
                pending.append(other)
    members = dict(found)
    for each in needed:
        if inputs := members.pop(each, []):
            # A Split is copied whole or not at all.
            needed += [*inputs, *(each._replace(value=part) for part in _siblings(each.value))]
    inflows = list(
        dict.fromkeys(each for inputs in members.values() for each in inputs if each not in members)
    )
    return Stream(members, inflows, [norm for each in (*members, *inflows) for norm in norms[each]])


def _siblings(value: Value) -> Sequence[Value]:
    node = value.producer()
    return () if node is None else node.outputs


def _inputs(result: Channels) -> list[Channels]:
    found = sources(result, LINEAR)
    is_large = any(is_constant(each.value) and (size(each.value) or 0) > _LARGEST_CONSTANT for each in found)
    return [] if is_large else found


def _norms_of(each: Channels) -> list[Norm]:
    if each.axis != (rank(each.value) or 0) - 1 or is_constant(each.value):
        return []
    own = (node for node in readers(each.value) if node.graph is each.value.graph)
    return [norm for node in own if (norm := layer_norm_of(each.value, node))]


def _read_by(each: Channels, norms: list[Norm]) -> tuple[list[Channels], bool]:
    """The results of the linear ops that read the value, and whether anything else needs its mean."""
    if is_constant(each.value):
        return [], True
    normalizing = {node for norm in norms for node in norm.nodes}
    measuring = {n for n in readers(each.value) if kind(n) == "Shape" and n.graph is each.value.graph}
    others = [node for node in readers(each.value) if node not in normalizing | measuring]
    results = [result for node in others for result in passed_on(each, node, LINEAR) if _inputs(result)]
    return results, is_pinned(each.value) or len(results) < sum(len(node.outputs) for node in others)
