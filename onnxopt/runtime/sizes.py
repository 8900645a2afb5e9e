"""Sizes to try for the dynamic dims. The model says little about them, so the caller tries each in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir
from onnx_ir import Value

from onnxopt.graph.values import name_of

Shapes: TypeAlias = dict[str, tuple[int, ...]]

# Common sizes first: many networks take only multiples of 32, or only the size that they were made for.
_EXTENTS = (224, 128, 64, 48, 32, 256, 512, 16, 8, 4, 3, 2, 1, 1024, 16000)


@dataclass(frozen=True)
class _Axis:
    """A dynamic dim of an input."""

    input: str
    index: int
    rank: int
    label: str


def _declared(value: Value) -> list[int | str]:
    """An input of unknown rank is tried as a matrix."""
    shape = value.shape if value.shape is not None else ir.Shape([None, None])
    return [dim if isinstance(dim, int) and dim >= 0 else getattr(dim, "value", None) or "" for dim in shape]


class Sizes:
    def __init__(self, inputs: Sequence[Value]) -> None:
        self._inputs = {name_of(value): _declared(value) for value in inputs}
        self._axes = [
            _Axis(name, index, len(shape), "" if dim == "?" else dim)
            for name, shape in self._inputs.items()
            for index, dim in enumerate(shape)
            if isinstance(dim, str)
        ]
        self._batch_labels = {axis.label for axis in self._axes if axis.index == 0 and axis.rank > 1}

    def _is_batch(self, axis: _Axis) -> bool:
        leads = axis.index == 0 and (axis.rank > 1 or axis.label in self._batch_labels)
        return leads or (bool(axis.label) and axis.label in self._batch_labels)

    def _shapes(self, size: Callable[[_Axis], int]) -> Shapes:
        shapes = {name: list(shape) for name, shape in self._inputs.items()}
        for axis in self._axes:
            shapes[axis.input][axis.index] = size(axis)
        return {name: tuple(map(int, shape)) for name, shape in shapes.items()}

    def first(self, given: Mapping[str, Sequence[int]]) -> Iterator[Shapes]:
        """Guesses at the size that the model is used at, around the shapes that the user gave."""
        fixed = {axis: given[axis.input][axis.index] for axis in self._axes if axis.input in given}
        by_label = {axis.label: size for axis, size in fixed.items() if axis.label}
        batch = next((size for axis, size in fixed.items() if self._is_batch(axis)), 1)
        free = [axis for axis in self._axes if not self._is_batch(axis)]
        spatial = max((sum(other.input == axis.input for other in free) for axis in free), default=0)
        usual = {1: 128, 2: 224}.get(spatial, 32)

        def guess(extent: int, convention: Callable[[_Axis, int], int]) -> Shapes:
            def size(axis: _Axis) -> int:
                known = fixed.get(axis, by_label.get(axis.label))
                return (
                    known
                    if known is not None
                    else batch
                    if self._is_batch(axis)
                    else convention(axis, extent)
                )

            return self._shapes(size) | {name: tuple(shape) for name, shape in given.items()}

        labels = {axis.label for axis in free if "mask" not in axis.input}

        def whole_context(axis: _Axis, extent: int) -> int:
            """A decoder's mask covers the cached tokens and the new ones."""
            is_its_own = "mask" in axis.input and axis.label not in labels
            return (is_its_own and sum(by_label.get(label, extent) for label in labels)) or extent

        conventions: tuple[Callable[[_Axis, int], int], ...] = (
            whole_context,
            lambda axis, extent: extent,
            # A recurrent state has its batch on an inner axis.
            lambda axis, extent: batch if axis.index < axis.rank - 1 else extent,
            lambda axis, extent: 3 if axis.rank == 4 and axis.index == 1 else extent,
        )
        for convention in conventions:
            for extent in (usual, *(size for size in _EXTENTS if size**spatial <= 2**21)):
                yield guess(extent, convention)

    def near(
        self, base: Shapes, batch: int, resizings: Sequence[Callable[[int, int], int]]
    ) -> Iterator[Shapes]:
        """Shapes unlike `base`, the most unlike first. A resizing takes a size and its axis."""
        axes = [axis for axis in self._axes if len(base.get(axis.input, ())) == axis.rank]
        old = {axis: base[axis.input][axis.index] for axis in axes}
        old_batch = next((size for axis, size in old.items() if self._is_batch(axis)), None)
        batches = {a for a in axes if self._is_batch(a) or (old[a] == old_batch and a.index < a.rank - 1)}
        # A model that the user runs on a large batch is not run on a larger one.
        for new_batch in (batch + (batch == old_batch), old_batch or 1):
            for moving in (set(axes), {axis for axis in axes if axis.index == axis.rank - 1}, set()):
                for resize in resizings:
                    sizes = {a: resize(old[a], a.rank - a.index) if a in moving else old[a] for a in axes}
                    sizes |= dict.fromkeys(batches, new_batch)
                    yield self._shapes(lambda axis: sizes.get(axis, 1)) | {  # noqa: B023
                        name: shape
                        for name, shape in base.items()
                        if len(shape) != len(self._inputs.get(name, ()))
                    }


def _to_32(size: float) -> int:
    return max(32, round(size / 32) * 32)


# For the second and the third input: one smaller, and one that is odd and not square where the model allows.
OTHER_SIZES: tuple[tuple[int, Sequence[Callable[[int, int], int]]], ...] = (
    (2, (lambda size, _: max(1, size // 2), lambda size, _: _to_32(size / 2), lambda size, _: size * 2)),
    (
        3,
        (
            lambda size, from_end: (size // 4 + 2 * from_end) | 1,
            lambda size, _: (size // 4) | 1,
            lambda size, from_end: _to_32(size / 4) + 32 * (from_end - 1),
            lambda size, _: max(1, size // 4),
        ),
    ),
)
