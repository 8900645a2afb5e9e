"""The ways to split an input, as the scheduler sees them."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from onnx_ir import Graph

from onnxopt.analysis.batch import Batch, prove_batch
from onnxopt.graph.values import Array
from onnxopt.rewrite import Builder, Rule
from onnxopt.rules.schedule.pieces import BATCH, PIECES, batch_in_pieces
from onnxopt.runtime.process import Feed
from onnxopt.text import counted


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
        is_ragged = any(len(set(self._lengths(feed))) > 1 for feed in feeds)
        fitting = (
            p for p in PIECES.values() if p.rows < most and p.is_by_length == (is_ragged and p.rows > 1)
        )
        return [piece.variant for piece in fitting]

    def part(self, variant: str, feed: Feed) -> Feed:
        rows = PIECES[variant].rows
        if self._rows(feed) <= rows:
            return feed
        order = np.argsort(self._lengths(feed), kind="stable")
        middle = order[(len(order) - rows) // 2 :][:rows]
        return feed | {name: feed[name].take(middle, axis) for name, axis in self.batch.inputs.items()}

    def describe(self, variant: str) -> str:
        piece = PIECES[variant]
        order = ", sorted by their number of real tokens" if piece.is_by_length else ""
        return f"A batch runs in pieces of {counted(piece.rows, 'row')}{order}."

    def _rows(self, feed: Feed) -> int:
        """The size of the batch, or 0 where the inputs disagree on it."""
        counts = {feed[name].shape[axis] for name, axis in self.batch.inputs.items()}
        return counts.pop() if len(counts) == 1 else 0

    def _lengths(self, feed: Feed) -> Array:
        """The real tokens in each row. Without a mask, all rows count alike."""
        if self.batch.mask is None:
            return np.zeros(self._rows(feed), int)
        return np.asarray(np.count_nonzero(feed[self.batch.mask], axis=1))


# From the outermost Loop to the innermost.
SPLITS: tuple[type[Split], ...] = (Pieces,)
