"""A chain of Reshapes and Transposes as one permutation of the factors of its input's axes.

The partition of an image into windows, its reverse, and the folding of patches into tokens are such chains.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx_ir import Node, Value

from onnxopt.analysis.views import Perm
from onnxopt.graph.nodes import first_input, kind, perm_of
from onnxopt.graph.shapes.symbols import product, quotient
from onnxopt.graph.values import Dim, Dims, dims


class _Factor(NamedTuple):
    """A factor of an axis, with the distance between its elements in the source."""

    size: Dim
    stride: Dim


@dataclass(frozen=True)
class Rearrangement:
    """The elements of Transpose(Reshape(source, sizes), perm), with as few axes as can say that."""

    source: Value
    sizes: Dims
    perm: Perm

    @property
    def permuted_sizes(self) -> Dims:
        return tuple(self.sizes[axis] for axis in self.perm)


def as_rearrangement(chain: Sequence[Node]) -> Rearrangement | None:
    """What these views do, producers first. None if a Reshape cuts across axes that a Transpose has moved."""
    source = first_input(chain[0])
    shapes = [dims(source), *(dims(node.outputs[0]) for node in chain)]
    if any(shape is None or 0 in shape for shape in shapes):
        return None
    factors = _merged([_Factor(product(shapes[0] or ()), 1)])
    for node, shape in zip(chain, shapes, strict=False):
        if kind(node) == "Transpose":
            if (axes := _by_axis(factors, shape or ())) is None:
                return None
            factors = _merged([factor for axis in perm_of(node) for factor in axes[axis]])
    in_source = _in_source_order(factors)
    return Rearrangement(source, tuple(each.size for each in in_source), tuple(map(in_source.index, factors)))


def _merged(factors: list[_Factor]) -> list[_Factor]:
    """The factors without those of size 1, and with neighbours joined where the source has them so too."""
    merged: list[_Factor] = []
    for factor in (each for each in factors if each.size != 1):
        if merged and merged[-1].stride == factor.size * factor.stride:
            factor = _Factor(merged.pop().size * factor.size, factor.stride)
        merged.append(factor)
    return merged


def _by_axis(factors: list[_Factor], shape: Dims) -> list[list[_Factor]] | None:
    """The factors of each axis of this shape. One that spans several axes is split."""
    pending, axes = deque(factors), []
    for length in shape:
        axis, left = [], length
        while left != 1:
            if not pending:
                return None
            size, stride = factor = pending.popleft()
            if (rest := quotient(left, size)) is not None:
                axis.append(factor)
                left = rest
            elif (rest := quotient(size, left)) is not None:
                axis.append(_Factor(left, stride * rest))
                pending.appendleft(_Factor(rest, stride))
                left = 1
            else:
                return None
        axes.append(axis)
    return None if pending else axes


def _in_source_order(factors: list[_Factor]) -> list[_Factor]:
    by_stride = {factor.stride: factor for factor in factors}
    inner_first: list[_Factor] = []
    while by_stride:
        inner_first.append(by_stride.pop(product(factor.size for factor in inner_first)))
    return inner_first[::-1]


def moves_one_axis(perm: Sequence[int]) -> bool:
    """Whether the other axes keep their order."""
    return any(
        all(a < b for a, b in itertools.pairwise(axis for axis in perm if axis != moved)) for moved in perm
    )
