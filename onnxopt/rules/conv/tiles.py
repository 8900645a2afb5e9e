"""Winograd's method or the FFT along every spatial axis, on tiles of pixels that are channels last."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.sizes import size_of
from onnxopt.analysis.views import axes_of, to_channels_first
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import first_input, given_inputs
from onnxopt.graph.values import Array
from onnxopt.rewrite import Builder
from onnxopt.rules.conv.bilinear import Bilinear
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
    program = _StripProgram(g, conv, method, algorithms, source.rows, tiling.filled, on_tiles)
    reads = tiling.reads(source)
    results = program(reads) if method.strip is None else scan(g, program, reads)
    pixels = tiling.writes(g.op("Reshape", results, [-1, conv.layer.out_channels]))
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
    index = g.op("Reshape", g.op("Range", 0, g.op("ReduceProd", size, keepdims=0), 1), size)
    rows = g.op("Reshape", image, [-1, conv.layer.in_channels])
    return Pixels(g.op("Pad", rows, [0, 0, 1, 0]), index)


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
        self._weights = self._transformed_weights()
        self._bias = self._wide_bias(filled)

    def _transformed_weights(self) -> Value:
        g, stored = self._g, self._conv.weights()
        by_tap = stored.reshape(*stored.shape[:2], -1).transpose(
            (2, 0, 1) if self._method.weights_first else (2, 1, 0)
        )
        transform = functools.reduce(np.kron, (algorithm.kernel for algorithm in self._algorithms))
        weights = g.op("MatMul", transform.astype(np.float32), by_tap.reshape(len(by_tap), -1))
        return g.op("Reshape", weights, [self._products, *by_tap.shape[1:]])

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
