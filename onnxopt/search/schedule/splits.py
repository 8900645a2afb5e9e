"""The ways to split an input, as the scheduler sees them."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from onnx_ir import Graph, Value

from onnxopt.analysis.batch import Batch, prove_batch
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.values import Array, name_of
from onnxopt.rewrite import Builder, Rule
from onnxopt.rules.schedule.pieces import BATCH, PIECES, Piece, batch_in_pieces
from onnxopt.rules.schedule.strips import CHAIN, LENGTHS, Chain, chain_in_strips, prove_chain
from onnxopt.runtime.process import Feed
from onnxopt.text import counted

_LEAST_ROWS = 16
# A chain whose largest value is smaller than this has too little to gain from strips.
_CACHED_BYTES = 2**24
# What a wider halo costs is more than the cache can give back.
_LARGEST_HALO_SHARE = 1 / 8
_MOST_STRIPS = 128


class Split(abc.ABC):
    """A rule of Stage.SCHEDULE, with the proof that it applies to one model."""

    rule: ClassVar[Rule]

    @classmethod
    @abc.abstractmethod
    def prove(cls, g: Builder) -> Split | None:
        """The split of the builder's model, if it allows one."""

    @abc.abstractmethod
    def attach(self, graph: Graph) -> None:
        """Hand the proof to the rule, for a later form of the model."""

    @abc.abstractmethod
    def variants(self, feeds: Sequence[Feed]) -> list[str]:
        """Those that would split one of these inputs, from the smallest parts to the largest."""

    @abc.abstractmethod
    def part(self, variant: str, feed: Feed) -> Feed:
        """What the model sees of the input in a typical trip."""

    def thinned(self, feed: Feed, share: float) -> Feed:
        """About that share of the input, or as much more as it takes to rank the variants."""
        return feed

    @abc.abstractmethod
    def describe(self, variant: str) -> str:
        """The summary's sentence on it."""


@dataclass(frozen=True)
class Pieces(Split):
    rule = batch_in_pieces
    batch: Batch

    @classmethod
    def prove(cls, g: Builder) -> Pieces | None:
        return None if (batch := prove_batch(g)) is None else cls(batch)

    def attach(self, graph: Graph) -> None:
        BATCH.set(graph, self.batch)

    def variants(self, feeds: Sequence[Feed]) -> list[str]:
        most = max(map(self._rows, feeds))
        is_ragged = any(map(self._is_ragged, feeds))

        def fits(piece: Piece) -> bool:
            if piece.starts_by_row:
                return bool(self.batch.early) and 2 * most >= piece.rows
            return piece.rows < most and piece.is_by_length == (is_ragged and piece.rows > 1)

        return [variant for variant, piece in PIECES.items() if fits(piece)]

    def part(self, variant: str, feed: Feed) -> Feed:
        # One size must stand for both Loops. At this one, as in them, every layer's activations are cached.
        rows = 2 if PIECES[variant].starts_by_row else PIECES[variant].rows
        if self._rows(feed) <= rows:
            return feed
        order = np.argsort(self._lengths(feed), kind="stable")
        return self._taken(feed, order[(len(order) - rows) // 2 :][:rows])

    def thinned(self, feed: Feed, share: float) -> Feed:
        # Among fewer texts, those that share a piece differ more in length.
        least = _LEAST_ROWS * (2 if self._is_ragged(feed) else 1)
        rows = max(least, round(share * self._rows(feed)))
        return self._taken(feed, np.arange(rows)) if rows < self._rows(feed) else feed

    def _taken(self, feed: Feed, rows: Array) -> Feed:
        return feed | {name: feed[name].take(rows, axis) for name, axis in self.batch.inputs.items()}

    def _is_ragged(self, feed: Feed) -> bool:
        """Whether the rows differ in length by enough for sorting them to matter."""
        lengths = self._lengths(feed)
        return bool(lengths.size and lengths.mean() < 0.9 * lengths.max())

    def describe(self, variant: str) -> str:
        piece = PIECES[variant]
        order = ", sorted by their number of real tokens" if piece.is_by_length else ""
        start = ", and through the early layers row by row" if piece.starts_by_row else ""
        return f"A batch runs in pieces of {counted(piece.rows, 'row')}{order}{start}."

    def _rows(self, feed: Feed) -> int:
        """The size of the batch, or 0 where the inputs disagree on it."""
        counts = {feed[name].shape[axis] for name, axis in self.batch.inputs.items()}
        return counts.pop() if len(counts) == 1 else 0

    def _lengths(self, feed: Feed) -> Array:
        """The real tokens in each row. Without a mask, all rows count alike."""
        if self.batch.mask is None:
            return np.zeros(self._rows(feed), int)
        return np.asarray(np.count_nonzero(feed[self.batch.mask], axis=1))


@dataclass(frozen=True)
class Strips(Split):
    rule = chain_in_strips
    chain: Chain
    # For each element of the input, how many the largest value of the chain has, at most.
    growth: float

    @classmethod
    def prove(cls, g: Builder) -> Strips | None:
        if (chain := prove_chain(g)) is None:
            return None

        def width(value: Value) -> int:
            return math.prod(dim for dim in known_dims(value) if isinstance(dim, int))

        source = g.model.value(chain.source)
        # The other dynamic axes, but for the batch, are taken to be scaled like the one that is cut.
        scaled = sum(not isinstance(dim, int) for dim in known_dims(source)[1:])
        proven = (value for value in g.model.values() if value.name in chain.values)
        largest = max(width(value) * chain.values[name_of(value)].scale ** scaled for value in proven)
        return cls(chain, float(largest / max(width(source), 1)))

    def attach(self, graph: Graph) -> None:
        CHAIN.set(graph, self.chain)

    def variants(self, feeds: Sequence[Feed]) -> list[str]:
        largest = max((feed[self.chain.source] for feed in feeds), key=np.size)
        whole, halo = largest.shape[self.chain.axis], self.chain.halo
        if largest.nbytes * self.growth < _CACHED_BYTES:
            return []
        shortest = max(halo / _LARGEST_HALO_SHARE, whole / _MOST_STRIPS)
        return [
            name
            for name, n in LENGTHS.items()
            if self.chain.allows(n) and shortest <= n <= (whole - halo) / 2
        ]

    def part(self, variant: str, feed: Feed) -> Feed:
        data, axis = feed[self.chain.source], self.chain.axis
        length = LENGTHS[variant] + 2 * self.chain.halo
        # Layers after the chain see the whole input, and may not accept a strip.
        if not self.chain.is_whole_model or data.shape[axis] < 2 * LENGTHS[variant] + self.chain.halo:
            return feed
        return feed | {self.chain.source: data.take(range(length), axis)}

    def describe(self, variant: str) -> str:
        layers = "all layers" if self.chain.is_whole_model else "the first layers"
        return f"A long input goes through {layers} in strips of {variant}."


# From the outermost Loop to the innermost.
SPLITS: tuple[type[Split], ...] = (Pieces, Strips)
