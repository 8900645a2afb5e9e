"""The index arithmetic of a tiled convolution, written in ONNX ops so that it holds at any size.

Where sizes are static, the runtime folds all of it at load.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from onnxopt.graph.window import Window
from onnxopt.rewrite import Builder
from onnxopt.rules.conv.bilinear import Bilinear


@dataclass(frozen=True)
class Pixels:
    """An image as a matrix with a row of channels for each pixel, in any order, and a last row of zeros."""

    rows: Value
    # [batch, *spatial]: the row of each pixel.
    index: Value


class Tiling:
    """The division of the output into tiles, which may be dealt out to strips of equal length.

    With dilation d, a tile takes every d-th pixel, so d tiles interleave in one block. The last slot of each
    strip is a blank that reads only zeros: it gives the next convolution its row of zeros.
    """

    def __init__(
        self, g: Builder, shape: Value, window: Window, algorithms: Sequence[Bilinear], strip: int | None
    ) -> None:
        """`shape` is [batch, *spatial] of the input, and `strip` the most slots to a strip."""
        self._g, self._shape = g, shape
        # Each of these has an entry for the batch, which is tiled like an axis with a kernel of one.
        self._spans = [1, *(algorithm.span for algorithm in algorithms)]
        self._outputs = np.array([1, *(algorithm.outputs for algorithm in algorithms)])
        self._dilations = np.array([1, *window.dilations])
        self._block = self._dilations * self._outputs
        self._halo = np.array([1, *window.spans]) - 1
        self._before = np.array([0, *window.before])
        self._size = g.op("Add", shape, self._before + np.array([0, *window.after]) - self._halo)
        self._blocks = g.op("Div", g.op("Add", self._size, self._block - 1), self._block)
        self._covered = g.op("Mul", self._blocks, self._block)
        self._tiles = g.op("ReduceProd", g.op("Mul", self._blocks, self._dilations))
        self._strips = None
        # The tiles and the slots to a strip, each as a vector of one.
        self.filled = self._slots = self._tiles
        if strip is not None:
            # Adding one, where a ceiling would do, keeps both counts above zero for an empty batch.
            self._strips = g.op("Add", g.op("Div", self._tiles, [strip - 1]), [1])
            self.filled = g.op("Add", g.op("Div", self._tiles, self._strips), [1])
            self._slots = g.op("Add", self.filled, [1])

    @property
    def tiles_per_image(self) -> Value:
        counts = self._g.op("Mul", self._blocks, self._dilations)
        return self._g.op("ReduceProd", self._g.op("Gather", counts, np.arange(1, len(self._spans))))

    def reads(self, source: Pixels, *, tiles_first: bool = False) -> Value:
        """The row to read for each [strip, position in the tile, slot]. The first axis needs strips.

        With `tiles_first`, which does not go with strips, it is for each [tile, position in the tile].
        """
        g = self._g
        zero = g.op("Sub", self._entry(g.op("Shape", source.rows), 0), 1)
        padded = g.op("Add", self._covered, self._halo)
        after = g.op("Sub", g.op("Sub", padded, self._shape), self._before)
        index = self._flat(g.op("Pad", source.index, g.op("Concat", self._before, after, axis=0), zero))
        starts, offsets = self._starts(0), g.constant(np.array([0]))
        for axis in range(1, len(self._spans)):
            length, steps = self._entry(padded, axis), np.arange(self._spans[axis]) * self._dilations[axis]
            starts = self._all_sums(g.op("Mul", starts, length), self._starts(axis))
            offsets = self._all_sums(g.op("Mul", offsets, length), g.constant(steps))
        if self._strips is not None:
            # Blanks start past the end of the image, where there is room for one tile of zeros.
            beyond = g.op("ReduceProd", padded, keepdims=0)
            index = self._extended(index, g.op("Add", g.op("Gather", offsets, [-1]), [1]), zero)
            starts = self._extended(
                starts, g.op("Sub", g.op("Mul", self._strips, self.filled), self._tiles), beyond
            )
            starts = g.op("Reshape", starts, g.op("Concat", self._strips, [1, -1], axis=0))
            starts = g.op("Pad", starts, [0, 0, 0, 0, 0, 1], beyond)
        outer, inner, shape = offsets, starts, [math.prod(self._spans), -1]
        if tiles_first:
            outer, inner, shape = inner, outer, shape[::-1]
        # For single elements, GatherElements is several times as quick as Gather.
        found = g.op("GatherElements", index, self._all_sums(outer, inner))
        return g.op(
            "Reshape", found, shape if self._strips is None else g.op("Concat", self._strips, shape, axis=0)
        )

    def writes(self, rows: Value, *, tiles_first: bool = False) -> Pixels:
        """The image whose rows are ordered as those of `reads` are."""
        g, area = self._g, self._outputs.prod()
        first = g.op("Range", 0, self._entry(self._tiles, 0), 1)
        if self._strips is not None:
            skipped = g.op("Sub", g.op("Mul", self._slots, area), self.filled)
            first = g.op("Add", first, g.op("Mul", g.op("Div", first, self.filled), skipped))
        # Along each axis, a pixel's place is (block, position in the tile, which of the interleaved tiles).
        others = np.stack([np.ones_like(self._block), self._dilations], axis=1)
        places = self._flat(g.op("Concat", g.op("Unsqueeze", self._blocks, axes=[1]), others, axis=1))
        positions = np.arange(area).reshape([size for count in self._outputs for size in (1, count, 1)])
        if tiles_first:
            index = g.op("Add", g.op("Reshape", g.op("Mul", first, area), places), positions)
        else:
            index = g.op("Add", g.op("Reshape", first, places), g.op("Mul", positions, self._slots))
        index = g.op("Slice", g.op("Reshape", index, self._covered), 0 * self._block, self._size)
        return Pixels(rows, index)

    def _starts(self, axis: int) -> Value:
        """Where each tile starts along one axis."""
        blocks = self._g.op("Range", 0, self._entry(self._covered, axis), self._block[axis])
        dilation = self._dilations[axis]
        return blocks if dilation == 1 else self._all_sums(blocks, self._g.constant(np.arange(dilation)))

    def _all_sums(self, outer: Value, inner: Value) -> Value:
        return self._flat(self._g.op("Add", self._g.op("Unsqueeze", outer, axes=[1]), inner))

    def _extended(self, vector: Value, count: Value, fill: Value) -> Value:
        return self._g.op("Pad", vector, self._g.op("Concat", [0], count, axis=0), fill)

    def _entry(self, vector: Value, index: int) -> Value:
        return self._g.op("Gather", vector, index)

    def _flat(self, value: Value) -> Value:
        return self._g.op("Reshape", value, [-1])
