"""Channels that hold one number, whatever the input: a zero filter's bias, and what later ops make of it."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import as_affine
from onnxopt.analysis.channels import ChannelCluster
from onnxopt.analysis.emptiness import never_empty
from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.padding import counts_zeros, fill_value
from onnxopt.graph.nodes import DYNAMIC, first_input, kind, operand
from onnxopt.graph.ops import ELEMENTWISE, MAX_POOLS, PICKING, RESIZES
from onnxopt.graph.values import Array, constant, is_float, numpy_dtype, rank, size
from onnxopt.graph.window import window
from onnxopt.rewrite import Builder

# They pick elements, or average them.
_KEEPING = PICKING | RESIZES | MAX_POOLS | {"GlobalAveragePool"}
_KEEPING_UNLESS_EMPTY = frozenset({"ReduceMax", "ReduceMean", "ReduceMin"})
_KEEPING_ZERO = frozenset({"AveragePool", "GlobalLpPool", "LpPool", "ReduceL1", "ReduceL2", "ReduceSum"})


def levels(g: Builder, cluster: ChannelCluster) -> dict[Value, Array]:
    """For each value and channel, that number. NaN stands for a channel that varies."""
    found = {value: np.full(len(channels), np.nan) for value, channels in cluster.channels.items()}
    for node in cluster.nodes:
        result = node.outputs[0]
        if node in cluster.writers:
            found[result] = _after_layer(cluster.writers[node], np.full(1, np.nan))
        elif node in cluster.passing and is_float(result):
            with np.errstate(all="ignore"):
                level = np.broadcast_to(_after(g, cluster, node, found), found[result].shape)
            found[result] = np.where(np.isfinite(level), level, np.nan)
    return found


def _after_layer(layer: Layer, level: Array) -> Array:
    """The level of each output channel, or NaN where it varies. `level` is for each filter, or for all."""
    filters, bias = layer.weights().reshape(layer.out_channels, -1), layer.bias()
    if len(np.atleast_2d(bias)) > 1:
        return np.full(layer.out_channels, np.nan)  # A Gemm's bias that varies from row to row.
    level = level if layer.sees_only_its_input else _only(0, level)
    return np.where(filters.any(axis=1), filters.sum(axis=1) * level, 0) + bias.ravel()


def _only(number: float | None, level: Array) -> Array:
    return np.where(level == number, level, np.nan)


def _after(g: Builder, cluster: ChannelCluster, node: Node, found: dict[Value, Array]) -> Array:
    op, result, level = kind(node), node.outputs[0], cluster.carry(node, found)
    if cluster.joins(node) or (op in _KEEPING and cluster.sources(node) == [node.inputs[0]]):
        return level
    if op in _KEEPING_UNLESS_EMPTY:
        axes = operand(node, "axes")
        if axes and axes is not DYNAMIC and never_empty(first_input(node), axes):
            return level
        # The mean of nothing is 0, and its maximum and minimum are infinite.
        return _only(0 if op == "ReduceMean" else None, level)
    if (layer := as_layer(node)) is not None and layer.groups > 1 and cluster.axes[result] == 1:
        return _after_layer(layer, level)
    affine = as_affine(node)
    if vectors := affine and affine.along(cluster.axes[result] - (rank(result) or 0), len(level)):
        scale, shift = vectors
        return np.where(scale == 0, 0, scale * level) + shift
    if op == "Pad":
        return _only(fill_value(node), level) if operand(node, "mode") == "constant" else level
    if op == "AveragePool" and (geometry := window(node)) is not None:
        return _only(0, level) if counts_zeros(node, geometry) else level
    if op in _KEEPING_ZERO:
        return _only(0, level)
    return _elementwise(g, cluster, node, found) if op in ELEMENTWISE else np.full(1, np.nan)


def _elementwise(g: Builder, cluster: ChannelCluster, node: Node, found: dict[Value, Array]) -> Array:
    count = len(found[node.outputs[0]])
    vectors: dict[Value, Array] = {}
    for value, axis in zip(node.inputs, cluster.passing[node], strict=True):
        if value is None:
            continue
        if (array := constant(value)) is not None and size(value) == (1 if axis is None else count):
            vectors[value] = array.reshape(() if axis is None else -1)
        else:
            vectors[value] = found[value] if value in found and axis is not None else np.full(count, np.nan)
    table = np.array(np.broadcast_arrays(*vectors.values()), np.float64)
    is_known, level = ~np.isnan(table).any(axis=0), np.full(count, np.nan)
    if is_known.any():
        inputs = (None if v is None else np.asarray(vectors[v], numpy_dtype(v)) for v in node.inputs)
        results = g.evaluate(g.op(kind(node), *inputs, like=node))
        level = level if results is None else np.where(is_known, results[0], np.nan)
    return np.where((table == 0).any(axis=0), 0, level) if kind(node) == "Mul" else level
