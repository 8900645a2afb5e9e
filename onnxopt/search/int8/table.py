"""Embedding tables. Only the rows that are looked up become floats again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.graph.nodes import first_input, given_inputs, kind, operand
from onnxopt.graph.values import FLOAT, Array, constant, is_constant, rank, readers, size, static_dim
from onnxopt.rewrite import Builder
from onnxopt.search.int8.calibration import ActivationStats
from onnxopt.search.int8.linear import Linear
from onnxopt.search.int8.rounding import round_blocks
from onnxopt.search.int8.unit import Form, Inlet, ModelCopy, Unit, mean_square, slices, some
from onnxopt.search.int8.weights import BlockWeights, ChannelWeights

# A smaller table saves too little to be worth the nodes, and a narrower one has too many scales.
_LEAST_ELEMENTS, _LEAST_WIDTH = 2**15, 16
# Two copies of a matrix that were scaled apart agree to this share of its largest element.
_TIE_TOLERANCE = 1e-5


def is_lookup(node: Node) -> bool:
    """Whether the node picks rows from a large constant matrix of floats."""
    if kind(node) != "Gather" or operand(node, "axis") not in (0, -2):
        return False
    table, ids = given_inputs(node)
    if not is_constant(table) or table.dtype != FLOAT or rank(table) != 2 or rank(ids) is None:
        return False
    return (size(table) or 0) >= _LEAST_ELEMENTS and (static_dim(table, 1) or 0) >= _LEAST_WIDTH


class Table(Unit):
    """The Gathers that read one table."""

    holds_table = True

    def __init__(
        self, lookups: Sequence[Node], seen: Sequence[ActivationStats], forms: Sequence[Form]
    ) -> None:
        """`seen` has the results of each lookup."""
        super().__init__([[node] for node in lookups])
        self.weight, self.forms = first_input(lookups[0]), forms
        self.matrix = np.asarray(constant(self.weight))
        # Another reader would keep the fp32 table in the file.
        self.weights_before = self.matrix.size if set(readers(self.weight)) <= set(lookups) else 0
        self.weights_after = self.matrix.size
        self.inlets = [Inlet(node, each.shapes) for node, each in zip(lookups, seen, strict=True)]
        pooled = ActivationStats.pooled(seen)
        self.shapes = {lookups[0].outputs[0]: pooled.timed_shape}
        self._rows = some(pooled.rows)
        self.power = mean_square(self._rows)
        self._rounded = functools.cache(lambda form: _rounded(self.matrix, form))

    def noise(self, form: Form) -> float:
        return mean_square(_rounded(self._rows, form).values - self._rows)

    def build(self, g: Builder, copy: ModelCopy, group: int, form: Form) -> dict[Value, Value]:
        node = copy.node(self.nodes[group])
        return {node.outputs[0]: self._rounded(form).look_up(g, copy, given_inputs(node)[1])}


def _rounded(matrix: Array, form: Form) -> ChannelWeights | BlockWeights:
    if form.is_blockwise:
        return BlockWeights.joined([BlockWeights.of(matrix[rows], form) for rows in slices(matrix)])
    parts = (round_blocks(matrix[rows], matrix.shape[1]) for rows in slices(matrix))
    return ChannelWeights.joined([ChannelWeights(each.integers[:, 0], each.scale.ravel()) for each in parts])


@dataclass(frozen=True)
class Tie:
    """A table that is a layer's matrix, up to a factor for each column, such as the gain of a norm."""

    table: Table
    layer: Linear
    factors: Array


def find_tie(table: Table, layers: Sequence[Linear]) -> Tie | None:
    """The tie between the table and the first of these layers that has one."""
    for layer in layers:
        if (matrix := layer.matrix).shape != table.matrix.shape:
            continue
        own, other = some(table.matrix).astype(np.float64), some(matrix).astype(np.float64)
        factors = ((own * other).sum(0) / np.maximum(np.square(other).sum(0), 1e-60)).astype(np.float32)
        limit = _TIE_TOLERANCE * np.abs(own).max()
        gaps = (np.abs(matrix[rows] * factors - table.matrix[rows]).max() for rows in slices(matrix, 2**16))
        if all(gap <= limit for gap in gaps):
            return Tie(table, layer, factors)
    return None
