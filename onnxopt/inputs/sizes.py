"""Sizes to try for the dynamic dims. The model says little about them, so the caller tries each in turn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir
from onnx_ir import Value

from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.values import name_of, readers

Shapes: TypeAlias = dict[str, tuple[int, ...]]
# Takes a size, and the place of its axis counted from the end.
Resizing: TypeAlias = Callable[[int, int], int]

# Common sizes first: many networks take only multiples of 32, or only the size that they were made for.
_EXTENTS = (224, 128, 64, 48, 32, 256, 512, 16, 8, 4, 3, 2, 1, 1024, 16000)
_USUAL_EXTENT = {1: 128, 2: 224}
_MOST_POSITIONS = 2**21
# A real batch: many rows, or fewer where each is a long text or an image.
_FEWEST_ROWS, _MOST_ROWS, _BATCH_TOKENS = 4, 64, 1024


@dataclass(frozen=True)
class Variation:
    """How to get from the first input's sizes to another's."""

    batch: int
    resizings: Sequence[Resizing]
    empties_cache: bool = False


def _to_32(size: float) -> int:
    return max(32, round(size / 32) * 32)


VARIATIONS = (
    # Smaller, though a single token becomes several.
    Variation(2, (lambda n, _: n // 2 or 2, lambda n, _: _to_32(n / 2), lambda n, _: n * 2)),
    # Odd and not square, where the model allows.
    Variation(
        3,
        (
            lambda n, from_end: (n // 4 + 2 * from_end + 4 * (n == 1)) | 1,
            lambda n, _: (n // 4) | 1,
            lambda n, from_end: _to_32(n / 4) + 32 * (from_end - 1),
            lambda n, _: max(1, n // 4),
        ),
        empties_cache=True,
    ),
)


@dataclass(frozen=True)
class _Axis:
    """A dynamic dim of an input."""

    input: str
    index: int
    rank: int
    label: str

    @property
    def from_end(self) -> int:
        return self.rank - self.index


class Sizes:
    def __init__(self, inputs: Sequence[Value]) -> None:
        self._declared = {name_of(value): _declared(value) for value in inputs}
        self._axes = [
            _Axis(name, index, len(shape), "" if dim == "?" else dim)
            for name, shape in self._declared.items()
            for index, dim in enumerate(shape)
            if isinstance(dim, str)
        ]
        leading = [axis for axis in self._axes if axis.index == 0 and axis.rank > 1]
        labels = {axis.label for axis in leading if axis.label}
        self._batch = [a for a in self._axes if a in leading or a.label in labels]
        others = [axis for axis in self._axes if axis not in self._batch]
        values = {name_of(value): value for value in inputs}
        # A decoder's cache holds the tokens so far. Its mask covers those and the new ones.
        self._cache = [a for a in others if a.rank > 2 and _is_cache(a, values[a.input])]
        self._context = [a for a in others if self._cache and "mask" in a.input.lower() and a.from_end == 1]
        self._free = [axis for axis in others if axis not in self._cache + self._context]
        special = {axis.input for axis in self._cache + self._context}
        self._tokens = next((n for n, s in self._declared.items() if len(s) > 1 and n not in special), None)

    def first(self, given: Shapes, example: Shapes) -> Iterator[Shapes]:
        """Guesses at the size that the model is used at, around the given shapes and like the example."""
        known = self._implied(given)
        batch = next((known[axis] for axis in self._batch if axis in known), 1)
        guesses = [self._sizes_in(example)] if example else []
        for guess in itertools.chain(guesses, self._guesses(batch, known)):
            sizes = dict.fromkeys(self._axes, 1) | guess | known
            if self._tokens and (context := next((known[a] for a in self._context if a in known), None)):
                past = max(0, context - self._shapes(sizes)[self._tokens][1])
                sizes |= dict.fromkeys(self._cache, past) | known
            yield self._with_context(sizes) | given
            yield self._shapes(sizes) | given

    def batched(self, shapes: Shapes, given: Shapes) -> Shapes:
        """The same at a real batch size, unless the given shapes set one."""
        if not self._batch or not self._implied(given).keys().isdisjoint(self._batch):
            return shapes
        sizes = self._sizes_in(shapes)
        tokens = max((sizes[axis] for axis in self._free if axis in sizes), default=1)
        elements = max(map(math.prod, shapes.values()))
        rows = min(_MOST_ROWS, _BATCH_TOKENS // max(tokens, 1), _MOST_POSITIONS // max(elements, 1))
        return (
            self._shapes(
                dict.fromkeys(self._axes, 1) | sizes | dict.fromkeys(self._batch, max(rows, _FEWEST_ROWS))
            )
            | given
        )

    def near(self, base: Shapes, variation: Variation) -> Iterator[Shapes]:
        """Shapes unlike `base`, the most unlike first."""
        old = self._sizes_in(base)
        old_batch = next((old[axis] for axis in self._batch if axis in old), None)
        # A recurrent state has its batch on an inner axis.
        inner = [a for a in self._free if old.get(a) == old_batch and a.from_end > 1 and not self._cache]
        unranked = {name: shape for name, shape in base.items() if len(shape) != len(self._declared[name])}
        for batch, moving, resize, cache in itertools.product(
            (variation.batch + (variation.batch == old_batch), old_batch or 1),
            (list(old), [axis for axis in old if axis.from_end == 1], []),
            variation.resizings,
            (self._cache if variation.empties_cache else [], []),
        ):
            sizes = dict.fromkeys(self._axes, 1) | old | {a: resize(old[a], a.from_end) for a in moving}
            sizes |= dict.fromkeys(self._batch + inner, batch) | dict.fromkeys(cache, 0)
            yield self._with_context(sizes) | unranked
            yield self._shapes(sizes) | unranked

    def single_row(self, base: Shapes) -> Shapes:
        """The same with a batch of one."""
        return self._resized(base, self._batch, 1)

    def emptied(self, base: Shapes) -> Iterator[Shapes]:
        """The same with one dynamic dim of 0: first the batch, and then each other axis with its peers."""
        groups = [self._batch]
        for axis in self._free:
            peers = [a for a in self._free if (a.label or a.from_end) == (axis.label or axis.from_end)]
            groups += [peers] if peers not in groups else []
        # Two inputs may share a length under different names, or have different lengths under none.
        groups += [self._free] if self._free not in groups else []
        groups += [[axis] for axis in self._free if not axis.label and [axis] not in groups]
        for group in groups:
            if (shapes := self._resized(base, group, 0)) != base:
                yield shapes

    def _resized(self, base: Shapes, axes: Sequence[_Axis], size: int) -> Shapes:
        shapes = {name: list(shape) for name, shape in base.items()}
        for axis in self._sizes_in(base).keys() & axes:
            shapes[axis.input][axis.index] = min(size, base[axis.input][axis.index])
        return {name: tuple(shape) for name, shape in shapes.items()}

    def _guesses(self, batch: int, known: Mapping[_Axis, int]) -> Iterator[dict[_Axis, int]]:
        spatial = max((sum(b.input == a.input for b in self._free) for a in self._free), default=0)
        extents = [known[axis] for axis in self._free if axis in known and not axis.label]
        extents += [_USUAL_EXTENT.get(spatial, 32), *(n for n in _EXTENTS if n**spatial <= _MOST_POSITIONS)]
        conventions: tuple[Callable[[_Axis, int], int], ...] = (
            # A decoder spends its time on one new token after another.
            lambda axis, n: n if not self._cache else n - 1 if axis in self._cache else 1,
            lambda axis, n: n,
            lambda axis, n: batch if axis.from_end > 1 else n,
            lambda axis, n: 3 if (axis.rank, axis.index) == (4, 1) else n,
        )
        for convention, extent in itertools.product(conventions, extents):
            yield {axis: batch if axis in self._batch else convention(axis, extent) for axis in self._axes}

    def _sizes_in(self, shapes: Shapes) -> dict[_Axis, int]:
        return {a: shapes[a.input][a.index] for a in self._axes if len(shapes.get(a.input, ())) == a.rank}

    def _implied(self, given: Shapes) -> dict[_Axis, int]:
        """The given sizes, and those of the axes that have the same name or play the same part."""
        sizes = self._sizes_in(given)
        implied: dict[_Axis, int] = {}
        for axis, size in sizes.items():
            peers = [other for other in self._axes if axis.label and other.label == axis.label]
            peers += next((group for group in (self._batch, self._cache) if axis in group), [])
            implied |= dict.fromkeys(peers, size)
        return implied | sizes

    def _with_context(self, sizes: dict[_Axis, int]) -> Shapes:
        if self._tokens is None or not self._context:
            return self._shapes(sizes)
        total = sizes[self._cache[0]] + self._shapes(sizes)[self._tokens][1]
        return self._shapes(sizes | dict.fromkeys(self._context, total))

    def _shapes(self, sizes: Mapping[_Axis, int]) -> Shapes:
        shapes = {name: list(shape) for name, shape in self._declared.items()}
        for axis, size in sizes.items():
            shapes[axis.input][axis.index] = size
        return {name: tuple(map(int, shape)) for name, shape in shapes.items()}


def _declared(value: Value) -> list[int | str]:
    """An input of unknown rank is tried as a matrix."""
    shape = value.shape if value.shape is not None else ir.Shape([None, None])
    return [dim if isinstance(dim, int) and dim >= 0 else getattr(dim, "value", None) or "" for dim in shape]


def _is_cache(axis: _Axis, value: Value) -> bool:
    """Whether the model hands the input back, longer along this axis."""
    return "past" in axis.label.lower() or any(
        kind(node) == "Concat"
        and node.inputs[0] is value
        and operand(node, "axis") % axis.rank == axis.index
        and node.outputs[0].is_graph_output()
        for node in readers(value)
    )
