"""Winograd's method along the height of an image only, on whole rows.

Along the width, the products of each frequency are an ordinary convolution. All frequencies together are one
grouped Conv, which the runtime runs in its blocked layout at the CPU's peak.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType, Value

from onnxopt.analysis.sizes import known_dims, size_of
from onnxopt.graph.nodes import given_inputs, kind, operand
from onnxopt.graph.shapes.symbols import new_symbol
from onnxopt.graph.values import Array, dims, rank, set_dims, static_dim
from onnxopt.rewrite import Builder
from onnxopt.rules.conv.bilinear import Bilinear
from onnxopt.rules.conv.common import Convolution
from onnxopt.rules.conv.epilogue import Epilogue
from onnxopt.rules.conv.scan import scan
from onnxopt.rules.conv.stem import stem_of


def convolve_rows(
    g: Builder, conv: Convolution, epilogue: Epilogue, algorithm: Bilinear, *, in_strips: bool
) -> Value:
    """The epilogue's result. With `in_strips`, a Scan takes one row of tiles at a time."""
    return _RowConvolution(g, conv, algorithm, in_strips).build(epilogue)


@dataclass(frozen=True)
class _Rows:
    """An image as a matrix of its rows, in any order: image[n, c, h] = matrix[starts[n, h] + offsets[c]]."""

    matrix: Value
    # [batch, 1, height]
    starts: Value
    # [channel, 1]
    offsets: Value


def _parts(g: Builder, image: Value, channels: int) -> list[_Rows]:
    """The image as rows, in runs of channels. What an earlier layer left as rows is read where it lies."""
    if (found := _gathered(image)) is not None:
        return [found]
    concat = image.producer()
    if concat is not None and kind(concat) == "Concat" and operand(concat, "axis") % 4 == 1:
        parts = given_inputs(concat)
        counts = [static_dim(part, 1) or 0 for part in parts]
        if any(map(_gathered, parts)) and all(counts):
            return [
                rows for part, count in zip(parts, counts, strict=True) for rows in _parts(g, part, count)
            ]
    height = size_of(g, image, [2])
    first_rows = _multiples(g, size_of(g, image, [0]), g.op("Mul", height, channels))
    starts = g.op("Add", g.op("Reshape", first_rows, [-1, 1, 1]), _count_to(g, height))
    return [_Rows(g.op("Flatten", image, axis=3), starts, _channel_offsets(g, channels, height))]


def _gathered(image: Value) -> _Rows | None:
    gather = image.producer()
    if gather is None or kind(gather) != "Gather" or operand(gather, "axis") != 0:
        return None
    matrix, index = given_inputs(gather)
    add = index.producer()
    if rank(matrix) != 2 or add is None or kind(add) != "Add":
        return None
    starts, offsets = given_inputs(add)
    is_separable = rank(starts) == 3 and static_dim(starts, 1) == 1 and (dims(offsets) or ())[1:] == (1,)
    return _Rows(matrix, starts, offsets) if is_separable and offsets.dtype == DataType.INT64 else None


def _count_to(g: Builder, count: Value) -> Value:
    return g.op("Range", 0, g.op("Squeeze", count, axes=[0]), 1)


def _multiples(g: Builder, count: Value, step: Value | int) -> Value:
    return g.op("Mul", _count_to(g, count), step)


def _channel_offsets(g: Builder, channels: int, step: Value) -> Value:
    return g.op("Mul", g.op("Reshape", g.op("Range", 0, channels, 1), [-1, 1]), step)


class _RowConvolution:
    """The builder of one layer. Tensors are [batch, row of the tile, channel, tile, column].

    A strip has no axis for the tiles. Sizes are vectors of one number, so that the patch holds at any size.
    """

    def __init__(self, g: Builder, conv: Convolution, algorithm: Bilinear, in_strips: bool) -> None:
        self._g, self._conv, self._algorithm, self._in_strips = g, conv, algorithm, in_strips
        block = g.target.channel_block
        # The runtime blocks a grouped Conv only if each group is made of whole blocks.
        self._inputs = conv.layer.in_channels + -conv.layer.in_channels % block
        self._outputs = conv.layer.out_channels + -conv.layer.out_channels % block
        self._stem = stem = stem_of(g, conv.x) if in_strips else None
        reader = conv if stem is None else stem.conv
        self._source = _parts(g, reader.x, reader.layer.in_channels)
        first = self._source[0]
        self._batch, self._height = size_of(g, first.starts, [0]), size_of(g, first.starts, [2])
        self._width = size_of(g, first.matrix, [1])
        self._source_height, self._source_width = self._height, self._width
        if stem is not None:
            g.consume(stem.conv.layer.node, *stem.epilogue.nodes)
            self._height, self._width = stem.length(g, self._height, 0), stem.length(g, self._width, 1)
        growth = np.array(conv.window.growth)
        self._out_height = g.op("Add", self._height, growth[:1]) if growth[0] else self._height
        self._out_width = g.op("Add", self._width, growth[1:]) if growth[1] else self._width
        # With dilation d, a tile takes every d-th row, so d tiles interleave in one band of the image.
        self._dilation = conv.window.dilations[0]
        band = algorithm.outputs * self._dilation
        self._tiles = g.op("Div", g.op("Add", self._out_height, band - 1), band)
        self._tops = g.op("Reshape", _multiples(g, self._tiles, band), [-1, 1])
        if self._dilation > 1:
            self._tiles = g.op("Mul", self._tiles, self._dilation)
            self._tops = g.op("Reshape", g.op("Add", self._tops, np.arange(self._dilation)), [-1, 1])

    def build(self, epilogue: Epilogue) -> Value:
        g, algorithm = self._g, self._algorithm
        steps = np.arange(algorithm.span) * self._dilation
        wanted = g.op("Add", self._tops, steps - self._conv.window.before[0])
        numbers, is_inside = self._inside(wanted, self._height)
        if (stem := self._stem) is None:
            reads = self._reads(self._source, numbers, self._inputs, self._conv.layer.in_channels)
        else:
            under, is_real = self._inside(stem.rows_under(g, numbers), self._source_height)
            reads = self._reads(self._source, under, stem.conv.layer.in_channels, stem.conv.layer.in_channels)
            reads.append(g.op("Unsqueeze", is_real, axes=[2, 3]))
        residuals = {value: _parts(g, value, self._conv.layer.out_channels) for value in epilogue.residuals}
        own = self._clamped(g.op("Add", self._tops, steps[: algorithm.outputs]), self._out_height)
        for parts in residuals.values():
            reads += self._reads(parts, own, self._outputs, self._conv.layer.out_channels)

        def compute(mask: Value, *indices: Value) -> Value:
            remaining = iter(indices)

            def gather(parts: Sequence[_Rows]) -> Value:
                rows = [g.op("Gather", part.matrix, next(remaining)) for part in parts]
                return rows[0] if len(rows) == 1 else g.op("Concat", *rows, axis=2)

            rows = gather(self._source)
            if stem is not None:
                rows = stem.compute(g, g.op("Mul", rows, next(remaining)), self._source_width)
            results = self._convolve(rows, mask)
            gathered = {value: gather(parts) for value, parts in residuals.items()}
            return epilogue.build(g, results, self._by_channel, gathered)

        if self._in_strips:
            matrices = g.op("Mul", g.op("Unsqueeze", is_inside, axes=[1]), algorithm.data.astype(np.float32))
            return self._image(scan(g, compute, matrices, *reads))
        mask = g.op("Reshape", g.op("Transpose", is_inside), [algorithm.span, 1, -1, 1])
        return self._image(compute(g.op("Expand", mask, self._width), *reads))

    def _inside(self, wanted: Value, height: Value) -> tuple[Value, Value]:
        """The rows to read, and their weights: one of the padding is read from the edge, and weighs 0."""
        numbers = self._clamped(wanted, height)
        return numbers, self._g.op("Cast", self._g.op("Equal", numbers, wanted), to=DataType.FLOAT)

    def _clamped(self, numbers: Value, height: Value) -> Value:
        """The row numbers, moved inside the image. Clip takes no integers before opset 12."""
        g = self._g
        below = g.op("Where", g.op("Less", numbers, height), numbers, g.op("Sub", height, 1))
        return g.op("Where", g.op("Less", numbers, 0), np.array(0, np.int64), below)

    def _reads(self, parts: Sequence[_Rows], numbers: Value, padded: int, channels: int) -> list[Value]:
        """For each part, where the rows with these numbers lie. Added channels repeat the last one."""
        g, found = self._g, []
        for part in parts:
            offsets = g.op("Reshape", part.offsets, [-1])
            if part is parts[-1] and padded > channels:
                offsets = g.op("Pad", offsets, pads=[0, padded - channels], mode="edge")
            starts = g.op("Transpose", g.op("Gather", part.starts, numbers, axis=2), perm=[2, 0, 3, 1])
            index = g.op("Add", starts, offsets)
            found.append(index if self._in_strips else g.op("Transpose", index, perm=[1, 2, 3, 0]))
        return found

    def _convolve(self, rows: Value, mask: Value) -> Value:
        """Aᵀ·Conv(Bᵀ·rows). In a strip, `mask` is Bᵀ itself with zeros for the rows of the padding."""
        g, algorithm, geometry = self._g, self._algorithm, self._conv.window
        count, data = algorithm.products, mask if self._in_strips else algorithm.data.astype(np.float32)
        tiles = g.constant(np.array([1])) if self._in_strips else self._tiles
        rows = rows if self._in_strips else g.op("Mul", rows, mask)

        def length(channels: int, width: Value) -> Value:
            return g.op("Mul", width if self._in_strips else g.op("Mul", width, tiles), channels)

        spectra = g.op("MatMul", data, self._reshaped(rows, count, length(self._inputs, self._width)))
        products = g.op(
            "Conv",
            self._reshaped(spectra, count * self._inputs, tiles, self._width),
            self._weights(),
            self._bias(),
            group=count,
            pads=[0, geometry.before[1], 0, geometry.after[1]],
            dilations=[1, geometry.dilations[1]],
        )
        flat = self._reshaped(products, count, length(self._outputs, self._out_width))
        results = g.op("MatMul", algorithm.result.astype(np.float32), flat)
        pixels = [self._out_width] if self._in_strips else [tiles, self._out_width]
        return self._reshaped(results, algorithm.outputs, self._outputs, *pixels)

    def _weights(self) -> Value:
        """G·w, as the filters of one frequency after another. The runtime computes it at load."""
        g, stored = self._g, self._conv.weights()
        outputs, inputs, taps, columns = stored.shape
        by_tap = g.constant(stored.transpose(2, 0, 1, 3).reshape(taps, -1))
        weights = g.op("MatMul", self._algorithm.kernel.astype(np.float32), by_tap)
        if (outputs, inputs) != (self._outputs, self._inputs):
            added = [0, self._outputs - outputs, self._inputs - inputs, 0]
            weights = g.op("Pad", g.op("Reshape", weights, [-1, outputs, inputs, columns]), [0] * 4 + added)
        return g.op("Reshape", weights, [-1, self._inputs, 1, columns])

    def _bias(self) -> Value | None:
        """The bias in each frequency."""
        if (bias := self._conv.bias()) is None:
            return None
        shares = self._algorithm.bias_shares.astype(np.float32)
        padded = np.pad(bias, (0, self._outputs - bias.size))
        return self._g.op("Reshape", self._g.op("Mul", shares, padded), [-1])

    def _by_channel(self, vector: Array) -> Array:
        padded = np.pad(vector, (0, self._outputs - vector.size), mode="edge")
        return padded[:, None] if self._in_strips else padded[:, None, None]

    def _image(self, results: Value) -> Value:
        """The results as [batch, channel, height, width], without the rows and channels beyond its end."""
        g, step, channels = self._g, self._algorithm.outputs, self._conv.layer.out_channels
        numbers = _count_to(g, self._out_height)
        spaced = numbers if self._dilation == 1 else g.op("Div", numbers, self._dilation)
        tile, within = g.op("Div", spaced, step), g.op("Mod", spaced, step)
        if self._dilation > 1:
            tile = g.op("Add", g.op("Mul", tile, self._dilation), g.op("Mod", numbers, self._dilation))
        if self._in_strips:
            channel_stride = g.constant(np.array([1]))
            tile = g.op("Mul", tile, g.op("Mul", self._batch, step * self._outputs))
        else:
            channel_stride = self._tiles
        row_stride = g.op("Mul", channel_stride, self._outputs)
        first_rows = g.op("Reshape", _multiples(g, self._batch, g.op("Mul", row_stride, step)), [-1, 1, 1])
        starts = g.op("Add", first_rows, g.op("Add", tile, g.op("Mul", within, row_stride)))
        index = g.op("Add", starts, _channel_offsets(g, channels, channel_stride))
        matrix = self._reshaped(results, self._out_width)
        # Inference cannot tell that the width is not 0, and later layers compare dims to find residuals.
        set_dims(matrix, [new_symbol(), known_dims(self._conv.result)[3]])
        return g.op("Gather", matrix, index)

    def _reshaped(self, x: Value, *sizes: int | Value) -> Value:
        """x with these dims after its first, which alone may be empty."""
        vectors = [size if isinstance(size, Value) else np.array([size]) for size in (-1, *sizes)]
        return self._g.op("Reshape", x, self._g.op("Concat", *vectors, axis=0))
