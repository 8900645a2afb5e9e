"""Quantized matrices as they are stored in the file, and the nodes that multiply by them or look rows up."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType, Value

from onnxopt.graph.values import FLOAT, Array, rank
from onnxopt.rewrite import Builder
from onnxopt.search.int8.rounding import round_blocks, round_nibbles
from onnxopt.search.int8.unit import INT4_BLOCKS, Form, ModelCopy

# The two 4-bit numbers in each byte, the low one first.
_NIBBLES = np.stack([np.arange(256) % 16, np.arange(256) // 16], 1).astype(np.float32)
_BYTE_ZERO = 128


@dataclass(frozen=True, eq=False)
class ChannelWeights:
    """int8 weights of [output, input], with a scale for each output."""

    integers: Array
    scale: Array

    @classmethod
    def joined(cls, parts: Sequence[ChannelWeights]) -> ChannelWeights:
        return cls(np.concatenate([p.integers for p in parts]), np.concatenate([p.scale for p in parts]))

    @property
    def values(self) -> Array:
        return np.asarray(self.integers * self.scale[:, None])

    @functools.cached_property
    def transposed(self) -> Array:
        return self.integers.T

    def look_up(self, g: Builder, copy: ModelCopy, ids: Value) -> Value:
        """The rows at `ids`, as floats."""
        rows = g.op("Cast", g.op("Gather", copy.constant(self.integers), ids), to=FLOAT)
        return g.op("Mul", rows, _with_last_axis(g, g.op("Gather", copy.constant(self.scale), ids)))


@dataclass(frozen=True, eq=False)
class BlockWeights:
    """Weights as MatMulNBits holds them, with a scale for each block of inputs."""

    # uint8, as [output, block, byte].
    data: Array
    # [output, block]
    scale: Array
    # For 4 bits, the blocks' zero points, two to a byte. With 8 bits there are none.
    zeros: Array | None
    inputs: int

    @classmethod
    def of(cls, weights: Array, form: Form, rows: Array | None = None) -> BlockWeights:
        """Round weights of [output, input]. `rows` of the input, if given, guide the rounding to 4 bits."""
        count = weights.shape[1]
        if form not in INT4_BLOCKS:
            rounded = round_blocks(weights, block_size(form, count))
            unsigned = rounded.integers.view(np.uint8) ^ np.uint8(_BYTE_ZERO)
            return cls(unsigned, np.ascontiguousarray(rounded.scale[..., 0]), None, count)
        integers, scale, zeros = round_nibbles(weights, INT4_BLOCKS[form], rows)
        return cls(_packed(integers), scale, _packed(zeros), count)

    @classmethod
    def joined(cls, parts: Sequence[BlockWeights]) -> BlockWeights:
        zeros = [part.zeros for part in parts if part.zeros is not None]
        data, scale = np.concatenate([p.data for p in parts]), np.concatenate([p.scale for p in parts])
        return cls(data, scale, np.concatenate(zeros) if zeros else None, parts[0].inputs)

    @property
    def bits(self) -> int:
        return 8 if self.zeros is None else 4

    @property
    def block(self) -> int:
        return int(self.data.shape[2]) * 8 // self.bits

    @property
    def values(self) -> Array:
        outputs, blocks = self.scale.shape
        if self.zeros is None:
            steps = self.data - np.float32(_BYTE_ZERO)
        else:
            zeros = _NIBBLES[self.zeros].reshape(outputs, -1, 1)[:, :blocks]
            steps = _NIBBLES[self.data].reshape(outputs, blocks, -1) - zeros
        return np.asarray((steps * self.scale[..., None]).reshape(outputs, -1)[:, : self.inputs])

    def multiply(self, g: Builder, copy: ModelCopy, x: Value, bias: Array) -> Value:
        zeros = None if self.zeros is None else copy.constant(self.zeros)
        return g.op(
            "com.microsoft.MatMulNBits",
            *(x, copy.constant(self.data), copy.constant(self.scale), zeros, None),
            bias if bias.any() else None,
            K=self.inputs,
            N=len(self.data),
            bits=self.bits,
            block_size=self.block,
            accuracy_level=4,
        )

    def look_up(self, g: Builder, copy: ModelCopy, ids: Value) -> Value:
        """The rows at `ids`, as floats."""
        leading, blocks = [0] * (rank(ids) or 0), self.scale.shape[1]

        def rows(array: Array) -> Value:
            return g.op("Gather", copy.constant(array), ids)

        def unpacked(array: Array, *shape: int) -> Value:
            pairs = g.op("Gather", _NIBBLES, g.op("Cast", rows(array), to=DataType.INT32))
            return g.op("Reshape", pairs, [*leading, *shape])

        def first(x: Value, count: int) -> Value:
            return g.op("Slice", x, starts=[0], ends=[count], axes=[len(leading)])

        if self.zeros is None:
            steps = g.op("Sub", g.op("Cast", rows(self.data), to=FLOAT), _BYTE_ZERO)
        else:
            zeros = first(unpacked(self.zeros, 2 * self.zeros.shape[1], 1), blocks)
            steps = g.op("Sub", unpacked(self.data, blocks, self.block), zeros)
        scaled = g.op("Mul", steps, _with_last_axis(g, rows(self.scale)))
        return first(g.op("Reshape", scaled, [*leading, blocks * self.block]), self.inputs)


def block_size(form: Form, inputs: int) -> int:
    """The weights in a block. With 8 bits it is 128, unless 64 spares the padding."""
    return INT4_BLOCKS.get(form, 64 if inputs % 128 == 64 else 128)


def _packed(nibbles: Array) -> Array:
    """Numbers below 16, two to a byte along the last axis."""
    even = np.pad(nibbles, [(0, 0)] * (nibbles.ndim - 1) + [(0, nibbles.shape[-1] % 2)])
    return np.ascontiguousarray(even[..., ::2] | (even[..., 1::2] << 4))


def _with_last_axis(g: Builder, x: Value) -> Value:
    return g.op("Unsqueeze", x, axes=[-1])
