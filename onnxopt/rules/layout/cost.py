"""What converting a cluster saves."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnx_ir import Node, Value

from onnxopt.analysis.views import View, axes_of, moves_data, steps, view_by
from onnxopt.graph.nodes import DYNAMIC, first_input, kind, operand
from onnxopt.graph.ops import (
    ALL_CONVOLUTIONS,
    DEQUANTIZE,
    QUANTIZE,
    RESIZES,
    SHUFFLES,
)
from onnxopt.graph.values import Dim, dims, only_reader, rank, readers
from onnxopt.rules.layout.cluster import Cluster
from onnxopt.rules.layout.ops import data_inputs, extra_passes

# A conversion must pay whether the dynamic dims turn out small or large.
_GUESSES = (2, 256)


class Saving(NamedTuple):
    """What a conversion saves, in order of importance."""

    bytes_moved: float
    nodes: int
    # Transposes right beside a Conv, where they keep its bias, activation and padding from fusing with it.
    wedges: int


NOTHING = Saving(0, 0, 0)
_LOSS = Saving(-math.inf, 0, 0)


class GuessedSizes:
    """GuessedSizes of tensors, with a guess for each dynamic dim that enters the cluster."""

    def __init__(self, cluster: Cluster, guess: int) -> None:
        self._guess = guess
        self._derived: dict[Dim, float] = {}
        for node in cluster.nodes:
            sources = [self._lengths(value) for value in data_inputs(node)]
            for result in (value for value in node.outputs if rank(value) == len(cluster.perm)):
                for axis, dim in enumerate(dims(result) or (), -len(cluster.perm)):
                    lengths = [source[axis] for source in sources if len(source) >= -axis]
                    self._derived.setdefault(dim, _length_after(node, axis, lengths))

    def _lengths(self, value: Value) -> list[float]:
        return [
            d if isinstance(d, int) else self._derived.setdefault(d, self._guess) for d in dims(value) or ()
        ]

    def elements(self, value: Value) -> float:
        return math.prod(self._lengths(value))

    def bytes(self, values: Iterable[Value]) -> float:
        return math.fsum(self.elements(value) * _itemsize(value) for value in values)


def _itemsize(value: Value) -> float:
    """The bytes that a Transpose moves for each element.

    Runtimes transpose the integers of a Q/DQ pair wherever the Transpose stands, so no side wins.
    """
    if value.dtype is None or value.dtype.is_string() or kind(value.producer()) in QUANTIZE:
        return 4
    return value.dtype.itemsize


def _length_after(node: Node, axis: int, lengths: Sequence[float]) -> float:
    count = rank(node.outputs[0]) or 1
    if kind(node) == "Concat" and (operand(node, "axis") - axis) % count == 0:
        return sum(lengths)
    if kind(node) in RESIZES | {"Tile"}:
        factors = operand(node, "repeats" if kind(node) == "Tile" else "scales")
        is_known = factors and factors is not DYNAMIC and len(factors) == count
        return lengths[0] * (float(factors[axis]) if is_known else 2)
    if kind(node) in SHUFFLES and axis >= -2:
        return float(lengths[0] * operand(node, "blocksize") ** (1 if kind(node) == "DepthToSpace" else -1))
    return max(lengths)


def saving(cluster: Cluster) -> Saving:
    """The least that the conversion saves, at any size. It pays if that is more than NOTHING."""
    old = [node for node in cluster.vanishing if not _exists(cluster, view_by(node))]
    new = [view for view in dict.fromkeys(_wanted(cluster)) if _steps(view) and not _exists(cluster, view)]
    if _splits_quantized_op(cluster):
        return _LOSS
    before = [first_input(node) for node in old if _copies(node)]
    after = [view.source for view in new if moves_data(view.axes)]
    after += [first_input(node) for node in cluster.nodes for _ in range(extra_passes(node, cluster.perm))]
    if after and not before:
        return _LOSS
    old_wedges = sum(_after_layer(first_input(node)) + _before_layer(node.outputs[0]) for node in old)
    new_wedges = sum(_after_layer(view.source) for view in new)
    new_wedges += sum(_before_layer(value) for value, view in cluster.exits.items() if _steps(view))
    return Saving(
        min(
            sizes.bytes(before) - sizes.bytes(after) for sizes in (GuessedSizes(cluster, n) for n in _GUESSES)
        ),
        len(old) - sum(map(_steps, new)),
        old_wedges - new_wedges,
    )


def _wanted(cluster: Cluster) -> list[View]:
    return [*cluster.entries.values(), *cluster.exits.values()]


def _steps(view: View) -> int:
    return len(steps(view.axes, rank(view.source) or 0))


def _exists(cluster: Cluster, view: View) -> bool:
    """Whether a Transpose that stays gives this view already, so that the two will be merged."""
    twins = (r for r in readers(view.source) if kind(r) == "Transpose" and r not in cluster.vanishing)
    return any(view_by(twin) == view for twin in twins)


def _copies(node: Node) -> bool:
    """A MatMul reads a transposed operand in place, even through the scale of an attention."""
    reader = only_reader(node.outputs[0])
    if reader is not None and kind(reader) in ("Mul", "Div"):
        reader = only_reader(reader.outputs[0])
    axes = view_by(node).axes
    swaps_last_two = axes[:-2] == View.whole(first_input(node)).axes[:-2]
    return moves_data(axes) and not (swaps_last_two and kind(reader) in ("MatMul", "Gemm"))


def _after_layer(value: Value) -> bool:
    return kind(value.producer()) in ALL_CONVOLUTIONS


def _before_layer(value: Value) -> bool:
    return any(kind(reader) in ALL_CONVOLUTIONS for reader in readers(value))


def _splits_quantized_op(cluster: Cluster) -> bool:
    """Whether a Transpose would come between an op and its DequantizeLinear or QuantizeLinear.

    Runtimes run DequantizeLinear → op → QuantizeLinear on integers only if nothing comes between.
    """
    for value, view in (*cluster.entries.items(), *cluster.exits.items()):
        node = value.producer()
        if node is None or not _steps(view) or axes_of(node) is not None:
            continue
        if kind(node) in DEQUANTIZE or any(kind(reader) in QUANTIZE for reader in readers(value)):
            return True
    return False
