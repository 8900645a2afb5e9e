"""How far a model's outputs are from the original's."""

from __future__ import annotations

import math
import pkgutil
import statistics
import sys
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxopt.check.probes import before_saturation
from onnxopt.errors import BadInput
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.inputs.feeds import Trial
from onnxopt.job import Job
from onnxopt.runtime.loading import runnable
from onnxopt.runtime.process import Feed

_METRIC_FORM = "It is called with two dicts of outputs by name, the original's first, and returns an error."


@dataclass(frozen=True)
class Score:
    typical: float
    worst: float


class Judge:
    """Measures a model against the original, as users will run it: with the runtime's optimizations on."""

    def __init__(self, job: Job, metric: Callable[..., float] | None) -> None:
        self._job, self._metric = job, metric
        names = job.reference.output_names
        # A confident Softmax hides errors that a less clear input would show.
        self._watched = [*names, *map(before_saturation, names)]

    def results(self, file: Source, model: Model, trials: Sequence[Trial]) -> Generator[Feed]:
        """The outputs and probes on each trial. Raises RunFailed if the model does not run."""
        job, probes = self._job, self._job.reference.probes_for(model)
        feed, trials_so_far = job.reference.feed_of, job.reference.trials
        with job.runtime.session(runnable(file, probes), optimized=True, threads=job.options.threads) as run:
            # Seeded noise is the original's only if the inputs come in the same order.
            replayed = {id(t): run.run(feed(t)) for t in trials_so_far if probes.is_random}
            for trial in trials:
                yield replayed.get(id(trial)) or run.run(feed(trial))

    def distance(self, wanted: Feed, got: Feed) -> float:
        """The largest relative error of any output, in its worst part and row."""
        return self._job.reference.measure.error(wanted, got, self._watched)

    def score(self, trials: Sequence[Trial], results: Sequence[Feed]) -> Score:
        wanted = [self._job.reference.outputs_of(trial) for trial in trials]
        pairs = list(zip(wanted, results, strict=True))
        if self._metric is not None:
            # A rate, such as that of wrong words, means something only over many samples.
            mean = statistics.fmean(self._measured(self._metric, *pair) for pair in pairs)
            return Score(mean, mean)
        errors = [self.distance(*pair) for pair in pairs]
        return Score(math.hypot(*errors) / math.sqrt(len(errors)), max(errors))

    def _measured(self, metric: Callable[..., float], wanted: Feed, got: Feed) -> float:
        names = self._job.reference.output_names
        try:
            error = float(metric(*({name: side[name] for name in names} for side in (wanted, got))))
        except Exception as failure:  # It is the user's code.
            raise BadInput(f"The metric failed with {failure!r}. {_METRIC_FORM}") from failure
        return math.inf if math.isnan(error) else error


def load_metric(given: str | Callable[..., float] | None) -> Callable[..., float] | None:
    if not isinstance(given, str):
        return given
    sys.path.insert(0, str(Path.cwd()))
    try:
        found: Callable[..., float] = pkgutil.resolve_name(given)
    except Exception as failure:  # Importing runs the user's code.
        raise BadInput(
            f"Cannot load the metric {given!r}: {failure}. Give MODULE:FUNCTION, importable from here."
        ) from failure
    finally:
        sys.path.pop(0)
    if not callable(found):
        raise BadInput(f"The metric {given!r} is no function. Give MODULE:FUNCTION. {_METRIC_FORM}")
    return found
