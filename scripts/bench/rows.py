"""What a benchmark found for one model, as the tables read it."""

import statistics
from dataclasses import dataclass

from scripts.bench.contenders import Contender, Onnxopt
from scripts.bench.results import Result
from scripts.bench.timing import Ratio, paired_ratio
from scripts.bench.trial import Outcome
from scripts.manifest import Model


@dataclass(frozen=True)
class Row:
    """One contender on one model."""

    contender: Contender
    outcome: Outcome
    result: Result | None
    """None for the original file, which no tool made."""

    @property
    def name(self) -> str:
        return self.contender.name

    def milliseconds(self, size: str) -> float | None:
        seconds = self.outcome.seconds.get(size)
        return 1000 * statistics.median(seconds) if seconds else None


@dataclass(frozen=True)
class Contest:
    model: Model
    size: str
    """The size that onnxopt tuned for."""
    # Of the original.
    nodes: int
    file_bytes: int
    rows: list[Row]
    """The original's comes first."""

    @property
    def original(self) -> Row:
        return self.rows[0]

    @property
    def ours(self) -> Row | None:
        """onnxopt's first row."""
        return next((row for row in self.rows if isinstance(row.contender, Onnxopt)), None)

    @property
    def others(self) -> list[Row]:
        return [row for row in self.rows[1:] if row is not self.ours]

    def speedup(self, row: Row, size: str | None = None) -> Ratio | None:
        """Over the original in ONNX Runtime, by default at the size that was tuned for."""
        size = size or self.size
        seconds = row.outcome.seconds.get(size)
        return paired_ratio(self.original.outcome.seconds[size], seconds) if seconds else None
