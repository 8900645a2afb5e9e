"""Shapes to try for a model's inputs. The runtime has the last word, so the caller tries each in turn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnxopt.graph.model import Model
from onnxopt.inputs.axes import Assignment, Axes, Axis
from onnxopt.inputs.axes import Shapes as Shapes
from onnxopt.inputs.constraints import constraints
from onnxopt.inputs.solver import Solver
from onnxopt.inputs.typical import typical_sizes

# Takes a size, and the place of its axis counted from the end.
Resizing: TypeAlias = Callable[[int, int], int]

# For what the constraints do not show. Common sizes come first.
_EXTENTS = (224, 128, 64, 48, 32, 256, 512, 16, 8, 4, 3, 2, 1, 1024, 16000, 80000)
# By the number of an input's free axes: a text, and an image.
_USUAL_EXTENT = {1: 128, 2: 224}
_MOST_POSITIONS, _MOST_GUESSED = 2**21, 2**26
# A real batch: many rows, or fewer where each is a long text or an image.
_FEWEST_ROWS, _MOST_ROWS, _BATCH_TOKENS = 4, 64, 1024
_PROMPT_TOKENS = 32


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


class Sizes:
    """Proposes shapes for a model's inputs. It keeps no hold on the model, which may be rewritten."""

    def __init__(self, model: Model) -> None:
        always = constraints(model.graph)
        self.axes = Axes(model, always)
        branches = [constraints(model.graph, name) for name in ("then_branch", "else_branch")]
        alternatives = dict.fromkeys(map(tuple, (always, *branches)))
        self._solvers = [Solver(self.axes, each) for each in alternatives]
        self._typical = typical_sizes(model, self.axes)

    def first(self, given: Shapes, example: Shapes) -> Iterator[Shapes]:
        """Guesses at the size that the model is used at, around the given shapes and like the example."""
        axes, known = self.axes, self._implied(given)
        batch = next((known[axis] for axis in axes.batch if axis in known), 1)
        guesses = [axes.sizes_in(example)] if example else []
        for guess in itertools.chain(guesses, self._guesses(batch, known)):
            sizes = guess | known
            if context := next((known[axis] for axis in axes.context if axis in known), None):
                sizes |= dict.fromkeys(axes.cache, max(0, context - axes.new_tokens(sizes))) | known
            yield from (shapes | given for shapes in self._valid(sizes, locked=known))

    def prefill(self, base: Shapes) -> Iterator[Shapes]:
        """A decoder's shapes for a prompt, with an empty cache. Other models have none."""
        axes = self.axes
        if axes.cache and axes.tokens:
            prompt = dict.fromkeys(axes.cache, 0) | dict.fromkeys(axes.tokens, _PROMPT_TOKENS)
            yield from self._valid(axes.sizes_in(base) | prompt, locked=prompt)

    def with_batch(self, base: Shapes, rows: int) -> Shapes:
        """The shapes at another batch size."""
        batch = dict.fromkeys(self.axes.batch, rows)
        return next(self._valid(self.axes.sizes_in(base) | batch, locked=batch))

    def resized(self, base: Shapes, sizes: Assignment) -> Iterator[Shapes]:
        """The shapes with some axes at new sizes, or as near to those as the graph allows."""
        moved = {peer: size for axis, size in sizes.items() for peer in self.axes.peers(axis)}
        yield from self._valid(self.axes.sizes_in(base) | moved | sizes)

    def batched(self, shapes: Shapes, given: Shapes) -> Shapes:
        """The shapes at a real batch size, unless the given shapes set one."""
        axes = self.axes
        if not axes.batch or not self._implied(given).keys().isdisjoint(axes.batch):
            return shapes
        sizes = axes.sizes_in(shapes)
        tokens = max((sizes[axis] for axis in axes.free if axis in sizes), default=1)
        elements = max(map(math.prod, shapes.values()))
        rows = min(_MOST_ROWS, _BATCH_TOKENS // max(tokens, 1), _MOST_POSITIONS // max(elements, 1))
        return self.with_batch(shapes, max(rows, _FEWEST_ROWS)) | given

    def near(self, base: Shapes, variation: Variation) -> Iterator[Shapes]:
        """Shapes unlike `base`, the most unlike first."""
        axes, old = self.axes, self.axes.sizes_in(base)
        old_batch = next((old[axis] for axis in axes.batch if axis in old), None)
        # A recurrent state has its batch on an inner axis.
        inner = [a for a in axes.free if old.get(a) == old_batch and a.from_end > 1 and not axes.cache]
        unranked = {name: shape for name, shape in base.items() if len(shape) != len(axes.declared[name])}
        for batch, moving, resize, cache in itertools.product(
            (variation.batch + (variation.batch == old_batch), old_batch or 1),
            (list(old), [axis for axis in old if axis.from_end == 1], []),
            variation.resizings,
            (axes.cache if variation.empties_cache else [], []),
        ):
            sizes = old | _agreeing({axis: resize(old[axis], axis.from_end) for axis in moving}, old)
            sizes |= dict.fromkeys(axes.batch + inner, batch) | dict.fromkeys(cache, 0)
            yield from (shapes | unranked for shapes in self._valid(sizes, locked=cache))

    def _valid(self, guess: Assignment, locked: Collection[Axis] = ()) -> Iterator[Shapes]:
        """The guess as the constraints would have it, and then as it is, in case they are misread."""
        plain = dict.fromkeys(self.axes.all, 1) | guess
        covering = self.axes.with_context(plain) | {axis: plain[axis] for axis in locked}
        repaired = (solver.repaired(covering, locked) for solver in self._solvers)
        yield from distinct(map(self.axes.shapes, itertools.chain(repaired, [covering, plain])))

    def _guesses(self, batch: int, known: Assignment) -> Iterator[Assignment]:
        axes = self.axes
        free = [axis for axis in axes.free if axis not in axes.tokens]
        counts = (min(sum(b.input == a.input for b in free), max(a.rank - 2, 2)) for a in free)
        spatial = 1 if axes.cache else max(counts, default=0)
        extents = [known[axis] for axis in free if axis in known and not axis.label]
        extents += [_USUAL_EXTENT.get(spatial, 32), *(n for n in _EXTENTS if n**spatial <= _MOST_POSITIONS)]
        conventions: tuple[Callable[[Axis, int], int], ...] = (
            # A decoder spends its time on one new token after another.
            lambda axis, n: n - 1 if axis in axes.cache else 1 if axis in axes.tokens else n,
            lambda axis, n: n - 1 if axis in axes.cache else 1 if axes.cache else n,
            lambda axis, n: n,
            lambda axis, n: batch if axis.from_end > 1 else n,
            lambda axis, n: 3 if (axis.rank, axis.index) == (4, 1) else n,
        )
        attempts = [(each, extents[0], self._typical) for each in conventions if self._typical]
        attempts += [(each, extent, {}) for each in conventions for extent in extents]
        for index, (convention, n, hints) in enumerate(attempts):
            guess = {axis: batch if axis in axes.batch else convention(axis, n) for axis in axes.all} | hints
            if (
                n == 1
                or not index
                or max(map(math.prod, axes.shapes(guess).values()), default=0) <= _MOST_GUESSED
            ):
                yield guess

    def _implied(self, given: Shapes) -> Assignment:
        """The given sizes, and those of the axes that have the same name or play the same part."""
        sizes = self.axes.sizes_in(given)
        return {peer: size for axis, size in sizes.items() for peer in self.axes.peers(axis)} | sizes


def _agreeing(new: Assignment, old: Assignment) -> Assignment:
    """The new sizes, with one for all the inputs whose axes had one name and one size."""
    first = {(axis.label, old[axis]): axis for axis in reversed(new) if axis.label}
    leaders = {axis: first.get((axis.label, old[axis]), axis) for axis in new}
    return {axis: new[leader] for axis, leader in leaders.items()}


def distinct(candidates: Iterable[Shapes]) -> Iterator[Shapes]:
    """The candidates without their repetitions."""
    seen: list[Shapes] = []
    for shapes in candidates:
        if shapes not in seen:
            seen.append(shapes)
            yield shapes
