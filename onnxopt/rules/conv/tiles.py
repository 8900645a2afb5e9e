"""Winograd's method or the FFT along every spatial axis, on tiles of pixels that are channels last."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.emptiness import reshape_to
from onnxopt.analysis.sizes import size_of
from onnxopt.analysis.views import axes_of, to_channels_first
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import first_input, given_inputs
from onnxopt.graph.values import Array
from onnxopt.rewrite import Builder
from onnxopt.rules.conv.bilinear import Bilinear, nested
from onnxopt.rules.conv.common import Convolution, channels_first, channels_last
from onnxopt.rules.conv.epilogue import Epilogue
from onnxopt.rules.conv.methods import TileMethod
from onnxopt.rules.conv.scan import scan
from onnxopt.rules.conv.tiling import Pixels, Tiling

# Marks an image that was gathered from rows of which the last is all zeros.
_ENDS_IN_ZEROS = Mark[bool]("ends in zeros")


def convolve_tiles(g: Builder, conv: Convolution, epilogue: Epilogue, method: TileMethod) -> Value:
    """The epilogue's result. Its nodes from the first residual on run on the whole image."""
    algorithms, source = method.algorithms(conv.window), _pixels(g, conv)
    on_tiles, on_image = epilogue.split_at_residual()
    tiling = Tiling(g, size_of(g, source.index, range(conv.axes + 1)), conv.window, algorithms, method.strip)
    reads, by_pixel = tiling.reads(source, tiles_first=method.in_blocks), [-1, conv.layer.out_channels]
    if method.in_blocks:
        tiles = g.op("Gather", source.rows, reads)
        results = _convolve_in_blocks(g, conv, functools.reduce(nested, algorithms), tiles, tiling)
        results = on_tiles.build(g, g.op("Reshape", results, by_pixel), lambda vector: vector)
    else:
        program = _StripProgram(g, conv, method, algorithms, source.rows, tiling.filled, on_tiles)
        results = program(reads) if method.strip is None else scan(g, program, reads)
    pixels = tiling.writes(g.op("Reshape", results, by_pixel), tiles_first=method.in_blocks)
    image = g.op("Gather", pixels.rows, pixels.index)
    if method.strip is not None and on_tiles.keeps_zero():
        _ENDS_IN_ZEROS.set(image, True)
    result = channels_first(g, image, conv.axes)
    return on_image.build(g, result, lambda vector: vector.reshape(-1, *[1] * conv.axes))


def _pixels(g: Builder, conv: Convolution) -> Pixels:
    """The input as rows. Those of a fast convolution just before are read where they lie."""
    transpose = conv.x.producer()
    if transpose is not None and axes_of(transpose) == to_channels_first(conv.axes + 2):
        image = first_input(transpose)
        if _ENDS_IN_ZEROS.get(image) and (gather := image.producer()) is not None:
            rows, index = given_inputs(gather)
            return Pixels(g.op("Identity", rows), index)
    # Reading the shape of the input itself would cost a second copy out of the blocked layout.
    image = channels_last(g, conv.x, conv.axes)
    size = size_of(g, image, range(conv.axes + 1))
    numbers = g.op("Range", 0, g.op("ReduceProd", size, keepdims=0), 1)
    index = g.op("Reshape", numbers, size) if conv.is_never_empty else reshape_to(g, numbers, size)
    rows = g.op("Reshape", image, [-1, conv.layer.in_channels])
    return Pixels(g.op("Pad", rows, [0, 0, 1, 0]), index)


def _convolve_in_blocks(
    g: Builder, conv: Convolution, algorithm: Bilinear, tiles: Value, tiling: Tiling
) -> Value:
    """The results of tiles, both as [tile, position in the tile, channel].

    The products are a 1x1 Conv with a group for each frequency, on an image whose pixels are the tiles. The
    runtime lays its weights out at load, where it would rearrange those of a batched MatMul in every run.
    """
    count, inputs, outputs = algorithm.products, conv.layer.in_channels, conv.layer.out_channels
    weights = g.op("Reshape", _spectra(g, conv, algorithm.kernel, outputs_first=True), [-1, inputs, 1, 1])
    bias = None
    if (stored := conv.bias()) is not None:
        bias = g.op("Reshape", g.op("Mul", algorithm.bias_shares.astype(np.float32), stored), [-1])
    spectra = g.op("MatMul", algorithm.data.astype(np.float32), tiles)
    image = g.op(
        "Reshape", spectra, g.op("Concat", [-1, 1], tiling.tiles_per_image, [count * inputs], axis=0)
    )
    products = channels_last(g, g.op("Conv", channels_first(g, image, 2), weights, bias, group=count), 2)
    return g.op(
        "MatMul", algorithm.result.astype(np.float32), g.op("Reshape", products, [-1, count, outputs])
    )


def _spectra(g: Builder, conv: Convolution, transform: Array, *, outputs_first: bool) -> Value:
    """G·w, as a matrix for each frequency. The runtime computes it at load."""
    stored, transform = conv.weights(), transform.astype(np.float32)
    by_tap = stored.reshape(*stored.shape[:2], -1).transpose((2, 0, 1) if outputs_first else (2, 1, 0))
    if g.has("Einsum"):  # The runtime keeps the result of each step until it has folded them all.
        return g.op("Einsum", transform, by_tap, equation="ft,tab->fab")
    return g.op(
        "Reshape", g.op("MatMul", transform, by_tap.reshape(len(by_tap), -1)), [-1, *by_tap.shape[1:]]
    )


class _StripProgram:
    """The nodes from one strip's row numbers to its results: [position in the tile, slot, channel]."""

    def __init__(
        self,
        g: Builder,
        conv: Convolution,
        method: TileMethod,
        algorithms: Sequence[Bilinear],
        rows: Value,
        filled: Value,
        epilogue: Epilogue,
    ) -> None:
        self._epilogue = epilogue
        self._g, self._conv, self._method, self._rows = g, conv, method, rows
        self._algorithms = [algorithm for algorithm in algorithms if algorithm.span > 1]
        self._products = math.prod(algorithm.products for algorithm in algorithms)
        transform = functools.reduce(np.kron, (algorithm.kernel for algorithm in algorithms))
        self._weights = _spectra(g, conv, transform, outputs_first=method.weights_first)
        self._bias = self._wide_bias(filled)

    def _wide_bias(self, filled: Value) -> Value | None:
        """The bias for a whole row of the last Gemm, which is far quicker than broadcasting it."""
        g, bias = self._g, self._conv.bias()
        if bias is None:
            return None
        if self._method.weights_first:
            wide = g.op("Reshape", g.op("Tile", bias[:, None], g.op("Concat", [1], filled, axis=0)), [-1])
        else:
            wide = g.op("Tile", bias, filled)
        if self._method.strip is not None:  # The blank gets none.
            wide = g.op("Pad", wide, [0, bias.size])
        return g.op("Tile", wide, [self._algorithms[1].outputs]) if len(self._algorithms) > 1 else wide

    def __call__(self, reads: Value) -> Value:
        g, inputs = self._g, self._conv.layer.in_channels
        spectra = self._transform(g.op("Gather", self._rows, reads), [a.data for a in self._algorithms], None)
        spectra = g.op("Reshape", spectra, [self._products, -1, inputs])
        if self._method.weights_first:
            products = g.op("MatMul", self._weights, g.op("Transpose", spectra, perm=[0, 2, 1]))
        else:
            products = g.op("MatMul", spectra, self._weights)
        result = self._transform(products, [a.result for a in self._algorithms], self._bias)
        if self._method.weights_first:
            area = math.prod(algorithm.outputs for algorithm in self._algorithms)
            by_channel = g.op("Reshape", result, [area, self._conv.layer.out_channels, -1])
            result = g.op("Transpose", by_channel, perm=[0, 2, 1])
        rows = g.op("Reshape", result, [-1, self._conv.layer.out_channels])
        return self._epilogue.build(g, rows, lambda vector: vector)

    def _transform(self, x: Value, matrices: Sequence[Array], bias: Value | None) -> Value:
        """x times a matrix along each leading axis. One axis at a time is far less work than all at once."""
        g, (outer, *inner) = self._g, (matrix.astype(np.float32) for matrix in matrices)
        if inner:
            x = g.op("MatMul", inner[0], g.op("Reshape", x, [outer.shape[1], inner[0].shape[1], -1]))
        return g.op("Gemm", outer, g.op("Reshape", x, [outer.shape[1], -1]), bias)
