from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from onnx_ir import Graph, Node, Value

from onnxopt.analysis.blocked import channels
from onnxopt.analysis.channels import ChannelCluster, channel_cluster, reindexed
from onnxopt.analysis.layer import as_layer
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import kind
from onnxopt.graph.ops import LAYERS
from onnxopt.graph.values import Array, constant, name_of, rank
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rewrite.journal import Finding
from onnxopt.rules.pruning.levels import levels

# A dense model has the odd zero too.
_LEAST_SHARE = 0.01
# ONNX Runtime's blocked Conv takes input channels in fours.
_QUAD = 4
_HAS_ZEROS = Mark[bool]("has zeros")
_IS_COUNTED = Mark[bool]("zeros counted")


@rule(op(LAYERS | {"BatchNormalization"}, name="node"), stage=Stage.RESTRUCTURE)
def cut_dead_channels(g: Builder, node: Node) -> Outcome:
    """W·[x, c] + b = W[:, :n]·x + (W[:, n:]·c + b), for channels c that are constant, or weighed with zero.

    They go from the layers that write them, the layers that read them, and everything between. For ONNX
    Runtime, some stay so that a Conv's channels fill whole blocks.
    """
    outcome: Outcome = None
    for cluster in _clusters_at(node, g.memo.setdefault("pruning", set())):
        found = levels(g, cluster)
        dead = _dead(cluster, found)
        if not dead.any():
            continue
        cut = _affordable(g, cluster, dead)
        if isinstance(cut, Declined):
            outcome = cut
            continue
        shifts = {}
        for reader, layer in cluster.readers.items():
            level = np.where(cut[cluster.channels[layer.x]], np.nan_to_num(found[layer.x]), 0)
            shifts[reader] = layer.weights()[0].sum(axis=2) @ level
        note = f"{cut.sum()} of {cluster.count} channels"
        return reindexed(g, cluster, np.flatnonzero(~cut).tolist(), shifts, note)
    return outcome


def _clusters_at(node: Node, seen: set[tuple[Value, int]]) -> Iterator[ChannelCluster]:
    """The clusters on either side of a node whose weights have zeros, unless they have been seen."""
    layer, result = as_layer(node), node.outputs[0]
    if (layer is None and kind(node) != "BatchNormalization") or not _has_zeros(node.inputs[1]):
        return
    sides = [(result, 1)] if layer is None else [(result, layer.out_axis), (layer.x, layer.in_axis)]
    for value, axis in sides:
        is_new = (value, axis % (rank(value) or 1)) not in seen
        if is_new and (cluster := channel_cluster(value, axis)) is not None:
            seen.update(cluster.axes.items())
            yield cluster


def _has_zeros(weight: Value | None) -> bool:
    """A channel of zeros crosses the first row or the first column, so the rest need not be read."""
    if weight is not None and _HAS_ZEROS.get(weight) is None:
        array = np.atleast_2d(np.ones(1) if (stored := constant(weight)) is None else stored)
        _HAS_ZEROS.set(weight, array.size > 0 and not (array[0].all() and array[:, 0].all()))
    return weight is not None and bool(_HAS_ZEROS.get(weight))


def _dead(cluster: ChannelCluster, found: dict[Value, Array]) -> Array:
    """The channels that no layer learns anything from."""
    is_read, is_needed = np.zeros(cluster.count, bool), np.zeros(cluster.count, bool)
    for layer in cluster.readers.values():
        level, ids = found[layer.x], cluster.channels[layer.x]
        # Padding would put zeros beside any other number.
        fits_in_bias = ~np.isnan(level) if layer.sees_only_its_input else level == 0
        is_read[ids] = True
        is_needed[ids[layer.weights()[0].any(axis=(0, 2)) & ~fits_in_bias]] = True
    return is_read & ~is_needed


def _affordable(g: Builder, cluster: ChannelCluster, dead: Array) -> Array | Declined:
    """As many of the dead channels as can go."""
    cut = dead & ~cluster.fixed()
    if not cut.any():
        return Declined(next(why for v, why in cluster.obstacles.items() if dead[cluster.channels[v]].any()))
    has_convs = any(kind(node) == "Conv" and channels(node.outputs[0]) for node in cluster.nodes)
    step = g.target.channel_block if has_convs else 1
    is_blocked = step > 1
    for band in _bands(cluster):
        live = int(np.sum(~cut[band]))
        cut[band[cut[band]][: max(step, live + -live % step) - live]] = False
    counts = [(len(ids), int(np.sum(~cut[ids]))) for ids in cluster.channels.values()]
    if is_blocked and any(old % n == 0 and new % n for old, new in counts for n in (step, _QUAD)):
        return Declined("the channels that are left would not suit the runtime's blocked layout")
    if not cut.any():
        return Declined(f"the runtime computes whole blocks of {step} channels, and none would be saved")
    return cut


def _bands(cluster: ChannelCluster) -> list[Array]:
    """The channels, grouped by the layers that write them. Only a Concat makes more than one group."""
    writers: list[list[int]] = [[] for _ in range(cluster.count)]
    for index, node in enumerate(cluster.writers):
        for channel in cluster.channels[node.outputs[0]].tolist():
            writers[channel].append(index)
    bands = defaultdict(list)
    for channel, indices in enumerate(writers):
        bands[tuple(indices)].append(channel)
    return [np.array(band) for band in bands.values()]


@rule(WHOLE_GRAPH, stage=Stage.RESTRUCTURE)
def count_zero_weights(g: Builder, graph: Graph) -> Outcome:
    """Report the share of zeros in the weights that write each cluster of channels, before any is cut."""
    if _IS_COUNTED.get(graph):
        return None
    _IS_COUNTED.set(graph, True)
    seen: set[tuple[Value, int]] = set()
    for cluster in (cluster for node in graph for cluster in _clusters_at(node, seen)):
        layers = [
            layer for node in cluster.nodes if node.outputs[0] in cluster.axes and (layer := as_layer(node))
        ]
        arrays = [array for layer in layers if (array := constant(layer.weight)) is not None]
        total = sum(array.size for array in arrays)
        zeros = total - sum(int(np.count_nonzero(array)) for array in arrays)
        if zeros and zeros >= _LEAST_SHARE * total:
            dead = int(_dead(cluster, levels(g, cluster)).sum())
            text = f"{zeros / total:.0%} of {total:,} weights are zero"
            text += f", and {dead} of {cluster.count} channels are constant or unread"
            data = {"weights": total, "zeros": zeros, "channels": cluster.count, "dead_channels": dead}
            g.tell(Finding("zero weights", name_of(layers[0].node), text, data))
    return None
