"""Channel clusters: the values, weights and constants that share one channel axis.

Layers write a cluster and layers read it. Between them lie ops that work channel by channel, such as
activations, depthwise Convs, pools and residual Adds, and Concats, which put channels side by side. So a
channel can be dropped or added throughout a cluster, and nothing outside it notices.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.lanes import Lanes, dims_operand, lanes
from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.subaxis import SubAxis
from onnxopt.graph.nodes import first_input, kind, operand, upstream
from onnxopt.graph.partition import Partition
from onnxopt.graph.shapes.symbols import product
from onnxopt.graph.values import (
    Array,
    constant,
    dims,
    is_constant,
    is_pinned,
    rank,
    readers,
    static_dim,
    why_pinned,
)
from onnxopt.rewrite import Builder, Declined, Patch
from onnxopt.rewrite.builder import Input

NEW = -1


@dataclass
class ChannelCluster:
    # The channel axis of each value.
    axes: dict[Value, int] = field(default_factory=dict)
    # Layers without groups. One that closes a residual block is among both.
    writers: dict[Node, Layer] = field(default_factory=dict)
    readers: dict[Node, Layer] = field(default_factory=dict)
    # The nodes in between, with the channel axis of each of their inputs.
    passing: dict[Node, Lanes] = field(default_factory=dict)
    # The values whose channels must stay as they are, with the reason.
    obstacles: dict[Value, str] = field(default_factory=dict)
    # For each value, which of the cluster's channels lies at each position along its axis.
    channels: dict[Value, Array] = field(default_factory=dict)
    # All nodes, producers first.
    nodes: list[Node] = field(default_factory=list)
    count: int = 0

    def fixed(self) -> Array:
        """For each channel, whether an obstacle holds it."""
        mask = np.zeros(self.count, bool)
        for value in self.obstacles:
            mask[self.channels[value]] = True
        return mask

    def sources(self, node: Node) -> list[Value]:
        """The inputs of a passing node that belong to the cluster."""
        pairs = zip(node.inputs, self.passing[node], strict=True)
        return [value for value, axis in pairs if value and axis is not None and not is_constant(value)]

    def joins(self, node: Node) -> bool:
        return kind(node) == "Concat" and _is_along(node, self.axes[node.outputs[0]])

    def carry(self, node: Node, vectors: Mapping[Value, Array]) -> Array:
        """What a vector with an entry for each channel becomes in a Concat or a Flatten."""
        if self.joins(node):
            return np.concatenate([vectors[value] for value in self.sources(node)])
        x = self.sources(node)[0]
        outer, inner = _flattening(node, self.axes[x]) or (1, 1)
        return np.tile(np.repeat(vectors[x], inner), outer)


def channel_cluster(seed: Value, axis: int) -> ChannelCluster | None:
    """The cluster round this axis of a value. None if the axis is dynamic, or is tied to another axis."""
    cluster, pending = ChannelCluster(), [(seed, axis % (rank(seed) or 1))]
    while pending:
        value, axis = pending.pop()
        if value in cluster.axes:
            if cluster.axes[value] != axis:
                return None
            continue
        if not static_dim(value, axis):
            return None
        cluster.axes[value] = axis
        if is_pinned(value):
            cluster.obstacles[value] = why_pinned(value)
        if value.producer() is None or value.graph is not seed.graph:
            cluster.obstacles[value] = f"{value.name} is an input"
        for node in (value.producer(), *readers(value)):
            if node is not None and (
                node.graph is not seed.graph or not _admit(cluster, node, value, pending)
            ):
                cluster.obstacles.setdefault(value, f"{node.name} ({node.op_type}) needs all of its channels")
    members = {**cluster.writers, **cluster.passing, **cluster.readers}
    cluster.nodes = upstream((node.outputs[0] for node in members), members.__contains__)
    _number(cluster)
    return cluster


def _admit(cluster: ChannelCluster, node: Node, value: Value, pending: list[tuple[Value, int]]) -> bool:
    """Enter a node that makes or reads the value, unless it cannot do with other channels."""
    axis, result, layer = cluster.axes[value], node.outputs[0], _dense(node)
    if layer and axis - (rank(value) or 0) == (layer.out_axis if value is result else layer.in_axis):
        (cluster.writers if value is result else cluster.readers)[node] = layer
        return True
    if value is result and node in cluster.passing:
        return True
    if len(node.outputs) > 1:
        return False
    if value is node.inputs[0] and _flattening(node, axis):
        cluster.passing[node] = (axis, *[None] * (len(node.inputs) - 1))
        pending.append((result, 1))
        return True
    for along in [axis] if value is result else range(rank(result) or 0):
        found = _lanes(node, along)
        pairs = list(zip(node.inputs, found or (), strict=False))
        if found and all(at == axis for source, at in pairs if source is value):
            if node not in cluster.passing:
                pending += [(v, at) for v, at in pairs if v and at is not None and not is_constant(v)]
            cluster.passing[node] = found
            pending.append((result, along))
            return True
    return False


def _dense(node: Node) -> Layer | None:
    layer = as_layer(node)
    return layer if layer is not None and layer.groups == 1 else None


def _is_along(concat: Node, axis: int) -> bool:
    return bool(operand(concat, "axis") % (rank(concat.outputs[0]) or 1) == axis)


def _has_constant_dims(node: Node) -> bool:
    index = dims_operand(node)
    return index is None or is_constant(node.inputs[index])


def _lanes(node: Node, axis: int) -> Lanes | None:
    count, layer = static_dim(node.outputs[0], axis), as_layer(node)
    if kind(node) == "Concat" and _is_along(node, axis):
        return None if any(map(is_constant, node.inputs)) else (axis,) * len(node.inputs)
    if layer is not None and axis == 1 and layer.groups > 1:
        return (1, 0, 0)[: len(node.inputs)] if layer.groups == layer.in_channels == count else None
    found = lanes(node, axis) if _has_constant_dims(node) else None
    laned = [(value, at) for value, at in zip(node.inputs, found or (), strict=False) if at is not None]
    if all(is_constant(value) for value, _ in laned) or any(static_dim(v, at) != count for v, at in laned):
        return None
    return found


def _flattening(node: Node, axis: int) -> tuple[int, int] | None:
    """The number of elements in a row before the axis and after it, for a Flatten that only layers read."""
    if kind(node) not in ("Flatten", "Reshape") or not _has_constant_dims(node) or axis == 0:
        return None
    result, shape = node.outputs[0], dims(first_input(node)) or ()
    if rank(result) != 2 or static_dim(result, 1) != product(shape[1:]):
        return None
    if is_pinned(result) or not all((layer := _dense(r)) and layer.in_axis == -1 for r in readers(result)):
        return None
    found = next(SubAxis(axis, shape[axis]).placements(shape, dims(result) or (), [1]), None)
    return None if found is None else (int(found.outer), int(found.inner))


def _number(cluster: ChannelCluster) -> None:
    """Number the cluster's channels. Those that meet, as in a residual Add, get the same number."""
    found, total = cluster.channels, 0
    for value in (value for value in cluster.axes if value.producer() not in cluster.passing):
        found[value] = total + np.arange(static_dim(value, cluster.axes[value]) or 0)
        total += len(found[value])
    sets = Partition[int]()

    for node in (node for node in cluster.nodes if node in cluster.passing):
        found[node.outputs[0]] = mine = cluster.carry(node, found)
        for other in [] if cluster.joins(node) else cluster.sources(node)[1:]:
            for a, b in zip(mine.tolist(), found[other].tolist(), strict=True):
                sets.join(*sorted((sets.leader(a), sets.leader(b))))
    roots, numbers = np.unique([sets.leader(channel) for channel in range(total)], return_inverse=True)
    cluster.channels, cluster.count = {value: numbers[each] for value, each in found.items()}, len(roots)


def reindexed(
    g: Builder,
    cluster: ChannelCluster,
    index: Sequence[int],
    shifts: Mapping[Node, Array] | None = None,
    note: str = "",
) -> Patch | Declined:
    """The patch after which the cluster has the channels in `index`, which ascend.

    NEW stands for a further channel, which all readers weigh with zero. It repeats the channel before it, and
    so stays finite through any op. `shifts` is added to the biases of readers.
    """
    order = np.asarray(index)
    copies = np.bincount(np.maximum.accumulate(order), minlength=cluster.count)
    for value, reason in cluster.obstacles.items():
        if np.any(copies[cluster.channels[value]] != 1):
            return Declined(reason)
    picks = {value: _picks(cluster, value, copies) for value in cluster.axes}
    changed = {value for value, each in cluster.channels.items() if np.any(copies[each] != 1)}
    new: dict[Value | None, Value] = {}
    for node in cluster.nodes:
        result = node.outputs[0]
        if changed.isdisjoint((result, node.inputs[0] if node in cluster.readers else None)):
            continue
        if node in cluster.passing:
            built: Value | None = _passed(g, cluster, node, picks[result], new)
        else:
            layer = cluster.readers.get(node) or cluster.writers[node]
            rows = picks[result] if node in cluster.writers else None
            columns = picks[layer.x] if node in cluster.readers else None
            weights, bias = _picked(layer, rows, columns, (shifts or {}).get(node, np.zeros(())))
            built = layer.rebuild(g, new.get(layer.x, layer.x), weights, bias)
        if built is None:
            return Declined(f"the weights of {node.name} would not fit their type")
        new[result] = built
        g.consume(node)
    outer = {old: value for old, value in new.items() if old is not None and old not in changed}
    return g.replace_values(outer, note=note) if outer else Declined("no layer reads these channels")


def _picks(cluster: ChannelCluster, value: Value, copies: Array) -> Array:
    """For each new position along the value's channel axis, the old one that it takes after."""
    node = value.producer()
    if node is not None and node in cluster.passing:
        x = cluster.sources(node)[0]
        if (shape := _flattening(node, cluster.axes[x])) is not None:
            positions = np.arange(len(cluster.channels[value])).reshape(shape[0], -1, shape[1])
            return np.repeat(positions, copies[cluster.channels[x]], axis=1).ravel()
    return np.repeat(np.arange(len(cluster.channels[value])), copies[cluster.channels[value]])


def _picked(layer: Layer, rows: Array | None, columns: Array | None, shift: Array) -> tuple[Array, Array]:
    weights, bias = layer.weights(), layer.bias() + shift + np.zeros(layer.out_channels)
    if rows is not None:
        weights, bias = weights[:, rows], bias[..., rows]
    if columns is not None:
        is_first = np.zeros(len(columns), bool)
        is_first[np.unique(columns, return_index=True)[1]] = True
        weights = weights[:, :, columns]
        weights[:, :, ~is_first] = 0
    return weights, bias


def _passed(
    g: Builder, cluster: ChannelCluster, node: Node, picks: Array, new: Mapping[Value | None, Value]
) -> Value:
    inputs: list[Input] = [new.get(value, value) for value in node.inputs]
    for index, (value, axis) in enumerate(zip(node.inputs, cluster.passing[node], strict=True)):
        if axis is not None and (array := constant(value)) is not None:
            inputs[index] = array.take(picks, axis)
    if (place := dims_operand(node)) is not None:
        result = node.outputs[0]
        target, from_end = np.array(constant(node.inputs[place])), cluster.axes[result] - (rank(result) or 0)
        if len(target) >= -from_end and target[from_end] == len(cluster.channels[result]):
            target[from_end] = len(picks)
        inputs[place] = target
    # Along any other axis, the channels are the batch of a grouped Conv.
    is_depthwise = operand(node, "group", 1) > 1 and cluster.axes[node.outputs[0]] == 1
    settings = {"group": len(picks)} if is_depthwise else {}
    return g.op(kind(node), *inputs, like=node, **settings)
