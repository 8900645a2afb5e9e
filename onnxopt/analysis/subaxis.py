"""A factor of an axis, and where a Reshape puts it. Everything that follows an axis through one asks here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from onnxopt.graph.shapes.symbols import product, quotient
from onnxopt.graph.values import Dim, Dims


@dataclass(frozen=True)
class SubAxis:
    """Lanes that are a factor of an axis, whose length is outer · count · inner.

    In [sequence, batch · heads, width] the batch is SubAxis(axis=1, count=batch, inner=heads).
    """

    axis: int
    count: Dim
    outer: Dim = 1
    inner: Dim = 1

    @property
    def length(self) -> Dim:
        return self.outer * self.count * self.inner

    @property
    def is_whole_axis(self) -> bool:
        return self.outer == self.inner == 1

    def within(self, shape: Dims, count: Dim) -> Dims:
        """The dims that `shape` would have with `count` lanes."""
        return (*shape[: self.axis], self.outer * count * self.inner, *shape[self.axis + 1 :])

    def reshaped(self, before: Dims, after: Dims) -> SubAxis | None:
        """Where the lanes are after a Reshape, unless it spreads them over several axes."""
        return next(self.placements(before, after, range(len(after))), None)

    def placements(self, before: Dims, after: Dims, axes: Iterable[int]) -> Iterator[SubAxis]:
        """Where the lanes are after a Reshape, among these axes. Only a single lane has several places."""
        for axis in axes:
            if (both := quotient(after[axis], self.count)) is None:
                continue
            # Either side proves it, and the other may hold a size that nothing is known about.
            inner = quotient(self.inner * product(before[self.axis + 1 :]), product(after[axis + 1 :]))
            if inner is not None and (outer := quotient(both, inner)) is not None:
                yield SubAxis(axis, self.count, outer, inner)
                continue
            outer = quotient(product(before[: self.axis]) * self.outer, product(after[:axis]))
            if outer is not None and (inner := quotient(both, outer)) is not None:
                yield SubAxis(axis, self.count, outer, inner)


def axis_after_reshape(axis: int, before: Dims, after: Dims) -> int | None:
    """The axis that this one becomes in a Reshape, unless it is split or merged."""
    candidates = (at for at, dim in enumerate(after) if dim == before[axis])
    return next(
        (found.axis for found in SubAxis(axis, before[axis]).placements(before, after, candidates)), None
    )
