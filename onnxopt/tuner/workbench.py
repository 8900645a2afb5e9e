"""Sets of choices, tried in the whole model."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxopt.graph.load import load
from onnxopt.graph.ops import is_random
from onnxopt.graph.save import write
from onnxopt.graph.source import Source
from onnxopt.job import Job
from onnxopt.rewrite.builder import Context
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.memory import peak_megabytes
from onnxopt.runtime.probes import Probes, runnable
from onnxopt.runtime.process import Feed, Runnable
from onnxopt.runtime.timing import Race, race
from onnxopt.tuner.passes import apply_all


class Workbench:
    """Works on copies, so that the real run sees nothing but the decisions."""

    def __init__(self, job: Job, driver: Driver) -> None:
        self._job, self._rules, self._denied = job, driver.rules, driver.denied
        self._folder = Path(tempfile.mkdtemp(dir=job.scratch))
        self._start = Source(write(driver.model, self._folder / "start.onnx")[-1])
        self._probes = Probes(is_random=any(map(is_random, driver.model.nodes())))
        self._built: dict[frozenset[tuple[str, str]], Runnable] = {
            frozenset(): runnable(self._start, self._probes)
        }

    def copy(self) -> Driver:
        model = load(self._start, keep=self._job.options.keep)
        return Driver(
            Context(model, self._job.options, self._job.runtime.evaluate), self._rules, self._denied
        )

    def build(self, chosen: Mapping[str, str], done: Driver | None = None) -> Runnable:
        """The model with these choices. `done` is a copy that already has them."""
        key = frozenset(chosen.items())
        if key not in self._built:
            if done is None:
                apply_all(done := self.copy(), chosen)
            path = write(done.model, self._folder / f"{len(self._built)}.onnx")[-1]
            self._built[key] = runnable(Source(path), self._probes)
        return self._built[key]

    def race(self, plans: Sequence[Mapping[str, str]], feed: Feed, seconds: float) -> Race:
        entrants = [(self.build(chosen), feed) for chosen in plans]
        return race(self._job.runtime, entrants, self._job.options.threads, seconds=seconds, rounds=(3, 60))

    def peak_megabytes(self, chosen: Mapping[str, str], feed: Feed) -> float:
        return peak_megabytes(
            self.build(chosen), feed, self._job.options.threads, self._job.runtime.libraries
        )
