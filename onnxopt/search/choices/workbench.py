"""Sets of choices, tried in the whole model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxopt.graph.calls import draws_noise
from onnxopt.graph.io.source import Source
from onnxopt.job import Job
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.loading import Probes, runnable
from onnxopt.runtime.memory import peak_megabytes
from onnxopt.runtime.process import Feed, Runnable
from onnxopt.runtime.timing import Race, race
from onnxopt.search.choices.passes import apply_all
from onnxopt.search.snapshot import Snapshot


class Workbench:
    """Works on copies, so that the real run sees nothing but the decisions."""

    def __init__(self, job: Job, driver: Driver) -> None:
        self._job, self.start = job, Snapshot(job, driver)
        self._probes = Probes(is_random=draws_noise(driver.model, driver.model.graph))
        self._files: dict[frozenset[tuple[str, str]], Source] = {frozenset(): self.start.file}

    def build(self, chosen: Mapping[str, str], done: Driver | None = None) -> Runnable:
        """The model with these choices. `done` is a copy that already has them."""
        key = frozenset(chosen.items())
        if key not in self._files:
            if done is None:
                apply_all(done := self.start.copy(), chosen)
            self._files[key] = self._job.on_disk(done.model)
        return runnable(self._files[key], self._probes)

    def race(self, plans: Sequence[Mapping[str, str]], feeds: Sequence[Feed], seconds: float) -> Race:
        """All plans on the first input, then all on the second."""
        models = [self.build(chosen) for chosen in plans]
        entrants = [(model, feed) for feed in feeds for model in models]
        return race(self._job.runtime, entrants, self._job.options.threads, seconds=seconds, rounds=(3, 60))

    def peak_megabytes(self, chosen: Mapping[str, str], feed: Feed) -> float:
        return peak_megabytes(
            self.build(chosen), feed, self._job.options.threads, self._job.runtime.libraries
        )
