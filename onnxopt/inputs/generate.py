"""Generated inputs that are valid: indices within their table, masks with real padding, known categories."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import Value

from onnxopt.errors import BadInput
from onnxopt.graph.nodes import kind
from onnxopt.graph.shapes.evaluation import DimEvaluator
from onnxopt.graph.values import Array, Dim, dims, name_of, size
from onnxopt.inputs.axes import Shapes
from onnxopt.inputs.uses import Read, Uses, decides_a_size, sets_an_image_size, switch_settings, uses_of

MOST_ELEMENTS = 2**28
_WORDS = np.array(["a", "b", "cat", "red", ""], object)
_SIZE_NAMES = re.compile(r"size|shape|height|width")
# For an input that holds the sides of an image, and for one that counts steps or elements.
_SIDE, _COUNT = 224, 16
_MOST_SIZES = 8


def generate(value: Value, shapes: Shapes, variant: int, *, positive: bool = False) -> Any:
    """Data for one input. Each variant gives other data, the same on every run."""
    name, shape = name_of(value), shapes[name_of(value)]
    if math.prod(shape) > MOST_ELEMENTS:
        raise BadInput(
            f"An input {name!r} of shape {list(shape)} has more than {MOST_ELEMENTS:,} elements, too many to "
            "make up. Give a smaller --shape or a --sample, or pass --no-verify --tune 0."
        )
    generator = _Generator(value, uses_of(value), shapes, variant, positive, _random(name, variant))
    value_type = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    if isinstance(value_type, ir.SequenceType):
        return [generator.tensor(), generator.tensor()]
    return generator.tensor()


def generate_map(value: Value, declared: onnx.TypeProto, variant: int) -> Any:
    """Data for an input that is a map, or a sequence of maps: most of the keys that the model knows."""
    if declared.HasField("sequence_type"):
        return [generate_map(value, declared.sequence_type.elem_type, variant + row) for row in range(2)]
    rng, map_type = _random(name_of(value), variant), declared.map_type
    keys = [word for vocabulary in uses_of(value).vocabularies for word in vocabulary.words]
    keys = keys or (_WORDS.tolist() if map_type.key_type == onnx.TensorProto.STRING else [0, 1, 2])
    if variant and len(keys) > 1:
        del keys[variant % len(keys)]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(map_type.value_type.tensor_type.elem_type)
    numbers = rng.uniform(0.1, 3, len(keys))
    contents = numbers.round(2).astype(str) if dtype.kind == "O" else numbers.astype(dtype)
    return dict(zip(keys, contents.tolist(), strict=True))


def _random(name: str, variant: int) -> np.random.Generator:
    return np.random.default_rng([variant, *name.encode()])


@dataclass
class _Generator:
    value: Value
    uses: Uses
    # Those of all inputs.
    shapes: Shapes
    variant: int
    positive: bool
    rng: np.random.Generator

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[name_of(self.value)]

    def tensor(self) -> Array:
        dtype = (self.value.dtype or ir.DataType.FLOAT).numpy()
        data = np.array(self._numbers(dtype)).astype(dtype)
        # A list for some columns says more than one for all.
        for columns, words in sorted(self.uses.vocabularies, key=lambda each: each.columns is not None):
            place = ... if columns is None else (..., list(columns))
            data[place] = self.rng.choice(np.array(words, dtype), data[place].shape)
        return data

    def _numbers(self, dtype: np.dtype[Any]) -> Any:
        uses, shape, rng = self.uses, self.shape, self.rng
        if dtype.kind == "O":
            return rng.choice(_WORDS, shape)
        if settings := switch_settings(self.value):
            return np.full(shape, settings[0])
        if uses.tables:
            return self._indices()
        if uses.is_length:
            return self._lengths()
        if uses.is_mask and shape:
            return _padding_mask(shape, self.variant)
        if dtype.kind == "b":
            return rng.random(shape) < 0.7 if math.prod(shape) > 1 else np.full(shape, self.variant % 2 == 0)
        if (sizes := self._sizes()) is not None:
            return np.resize(sizes, shape)
        if dtype.kind in "iu":
            return self._integers()
        return rng.uniform(0.1, 1, shape) if self.positive else rng.standard_normal(shape)

    def _indices(self) -> Array:
        count = max(1, min(self._size_of(rows) or 1 for rows in self.uses.tables))
        indices = self.rng.integers(0, count, self.shape)
        # A model that makes its own mask does so by looking for the padding token.
        pad = next((number for number in self.uses.compared if 0 <= number < count), None)
        if pad is None or not self.shape:
            return indices
        return np.where(_padding_mask(self.shape, self.variant), indices, pad)

    def _lengths(self) -> Array:
        """A length for each row: the first is full, and each later one is shorter."""
        longest = max(filter(None, map(self._size_of, self.uses.lengths)), default=0) or self._longest_axis()
        rows = math.prod(self.shape)
        return np.reshape(longest - np.arange(rows) * longest // (2 * max(rows, 1)), self.shape)

    def _longest_axis(self) -> int:
        """The longest dynamic axis, or else the longest at all, of the input whose name is most like ours."""

        def likeness(other: Value) -> tuple[int, int, int]:
            sizes = list(zip(dims(other) or (), self.shapes[name_of(other)], strict=False))
            dynamic = [number for dim, number in sizes if not isinstance(dim, int)]
            shared = _words_in(other) & _words_in(self.value)
            longest = max(dynamic if len(dynamic) > 1 else self.shapes[name_of(other)])
            return len(shared), len(dynamic), longest

        others = (value for value in self._inputs if len(self.shapes[name_of(value)]) > 1)
        return max(map(likeness, others), default=(0, 0, 1))[-1]

    def _sizes(self) -> list[int] | None:
        """Numbers for an input that holds sizes or scales. It is None for any other."""
        if math.prod(self.shape) > _MOST_SIZES:
            return None
        if reads := sorted(self.uses.sizes, key=lambda read: (kind(read.node) == "Slice", read.place)):
            numbers = np.resize(self._sizes_for(reads[0]), self.shape)
            for read in reversed(reads):
                if kind(read.node) == kind(reads[0].node) == "Slice" and read.columns:
                    numbers[..., list(read.columns)] = self._sizes_for(read)[0]
            return list(numbers.flat)
        is_named = _SIZE_NAMES.search(name_of(self.value).lower()) and math.prod(self.shape) > 1
        is_image_size = (is_named and decides_a_size(self.value)) or sets_an_image_size(self.value)
        return self._sides() if is_image_size else None

    def _sizes_for(self, read: Read) -> list[int]:
        node, count = read.node, math.prod(self.shape)
        operand = node.inputs[read.place]
        data = [self._size_of(dim) or 1 for dim in dims(node.inputs[0]) or ()]
        is_whole = operand is not None and size(operand) == count
        match kind(node), read.place:
            case "Reshape", _ if is_whole and len(data) > count > 0:
                merged = len(data) - count + 1
                return [math.prod(data[:merged]), *data[merged:]]
            case "Reshape", _ if is_whole:
                return [1] * (count - len(data)) + data
            case "Expand", _ if is_whole:
                return [n if n > 1 else 2 + self.variant for n in [1] * count + data][-count:]
            case "Resize", 3:
                return [*data[:-2], *self._sides()] if count == len(data) > 2 else self._sides()
            case "Resize" | "Upsample", _ if operand is node.inputs[-1]:
                return [1] * (2 if count > 2 else 0) + [2 + self.variant % 2] * count
            case "Slice", place:
                return [self.variant % 2] if place == 1 else self._sides()
            case ("ConstantOfShape" | "Loop", _) | ("OneHot" | "Range", 1) if count <= 2:
                return [_COUNT - 3 * (self.variant % 4)]
        return [1 + self.variant % 3]

    def _sides(self) -> list[int]:
        return [_SIDE - 32 * (self.variant % 4), _SIDE - 48 * (self.variant % 4)]

    def _integers(self) -> Array:
        compared, shape, rng = self.uses.compared, self.shape, self.rng
        if compared and math.prod(shape) == 1:
            return np.full(shape, compared[self.variant % len(compared)])
        if compared:
            return rng.choice(compared + [1, 2, 3] * (len(compared) <= 2), shape)
        if self.value.dtype in (ir.DataType.UINT8, ir.DataType.INT8):
            return rng.integers(0, 256, shape)
        return rng.integers(1, 2 + 4 * (math.prod(shape) > 1) + self.variant, shape)

    def _size_of(self, dim: Dim | None) -> int | None:
        return None if dim is None else self._evaluate(dim)

    @functools.cached_property
    def _inputs(self) -> list[Value]:
        graph = self.value.graph
        return [] if graph is None else [value for value in graph.inputs if value.name in self.shapes]

    @functools.cached_property
    def _evaluate(self) -> DimEvaluator:
        pairs = (zip(dims(v) or (), self.shapes[name_of(v)], strict=False) for v in self._inputs)
        return DimEvaluator({dim: number for each in pairs for dim, number in each})


def _words_in(value: Value) -> set[str]:
    return set(re.findall("[a-z]+", name_of(value).lower()))


def _padding_mask(shape: tuple[int, ...], variant: int) -> Array:
    """A mask that is full, padded on the right or padded on the left, by another amount in each row."""
    length, rows = shape[-1], math.prod(shape[:-1])
    padding = (np.arange(rows) + 1) * length // (rows + 1) if variant else np.zeros(rows)
    mask = np.arange(length) < length - padding[:, None]
    return np.asarray((mask[:, ::-1] if variant % 3 == 2 else mask).reshape(shape))
