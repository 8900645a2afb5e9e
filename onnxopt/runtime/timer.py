"""The one object through which an optimization measures time and memory."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx_ir import Node, Value

from onnxopt.graph.cut import Cutout, cut_out
from onnxopt.graph.model import Model
from onnxopt.runtime.memory import peak_megabytes
from onnxopt.runtime.process import Feed, Runnable, Runtime, Session
from onnxopt.runtime.profile import NodeTime, profile
from onnxopt.runtime.timing import Race, race

# A model, and the input that it is measured on.
Entrant: TypeAlias = tuple[Runnable, Feed]
# Gives the data of some values.
DataSource: TypeAlias = Callable[[Sequence[Value]], Sequence[Any]]

_SECONDS_PER_REGION = 0.06


class RegionTime(NamedTuple):
    milliseconds: float
    outputs: list[Any]


@dataclass
class Timer:
    """Measures models with the job's threads. A test hands the job a subclass that makes its figures up.

    Each measurement raises RunFailed if a model does not run.
    """

    runtime: Runtime
    threads: int | None
    # Opens a session for a race, from the model and the threads. None stands for a new one each time.
    _kept_session: Callable[[Runnable, int | None], Session] | None = field(default=None, init=False)

    def now(self) -> float:
        """The seconds on the clock that deadlines read."""
        return time.monotonic()

    def race(self, entrants: Sequence[Entrant], *, threads: int | None = None, **settings: Any) -> Race:
        """The times of models that run in turns, on the job's threads unless `threads` are given.

        The settings are those of `timing.race`.
        """
        threads = threads or self.threads
        if (kept := self._kept_session) is not None:
            settings["open_session"] = lambda model: contextlib.nullcontext(kept(model, threads))
        return race(self.runtime, entrants, threads, **settings)

    @contextlib.contextmanager
    def keeping_sessions(self) -> Iterator[None]:
        """Within the block, each model is loaded once for all its races."""
        with contextlib.ExitStack() as stack:

            @functools.cache
            def opened(model: Runnable, threads: int | None) -> Session:
                return stack.enter_context(self.runtime.session(model, optimized=True, threads=threads))

            def loaded(model: Runnable, threads: int | None) -> Session:
                (session := opened(model, threads)).load()  # It may have gone down in a crash.
                return session

            outer, self._kept_session = self._kept_session, loaded
            try:
                yield
            finally:
                self._kept_session = outer

    def time_regions(
        self, entrants: Sequence[Entrant], rounds: tuple[int, int], seconds: float | None = None
    ) -> list[RegionTime]:
        """The best time of each cut-out region, as whatever disturbs a short run only adds to it."""
        seconds = _SECONDS_PER_REGION * len(entrants) if seconds is None else seconds
        times = self.race(entrants, seconds=seconds, rounds=rounds, outputs=True)
        return [
            RegionTime(1000 * min(laps), list(outputs.values()))
            for laps, outputs in zip(zip(*times.rounds, strict=True), times.outputs, strict=True)
        ]

    def profile(self, entrant: Entrant, runs: int = 3) -> list[NodeTime]:
        return profile(self.runtime, *entrant, self.threads, runs)

    def peak_megabytes(self, entrant: Entrant) -> float:
        return peak_megabytes(self.runtime, *entrant, self.threads)


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def region_entrants(
    model: Model,
    nodes: Sequence[Node],
    results: Sequence[Value],
    sources: Sequence[DataSource],
    extend: Callable[[Cutout], None] = lambda _: None,
) -> list[Entrant]:
    """Some nodes as a model of their own, with an input from each source of the values that they read.

    `extend` may add nodes to that model.
    """
    cut = cut_out(model, nodes, results)
    extend(cut)
    feeds = [dict(zip(cut.inputs, source(list(cut.inputs.values())), strict=True)) for source in sources]
    for info in cut.proto.graph.input:
        # After an op that we do not know, only the data tells the type.
        if not info.HasField("type") and isinstance(data := feeds[0][info.name], np.ndarray):
            dtype = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
            shape = data.shape if len(feeds) == 1 else [None] * data.ndim
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, shape))
    region = Runnable(cut.proto.SerializeToString())
    return [(region, feed) for feed in feeds]


def region_entrant(
    model: Model, nodes: Sequence[Node], results: Sequence[Value], source: DataSource
) -> Entrant:
    """As `region_entrants`, with one input."""
    return region_entrants(model, nodes, results, [source])[0]
