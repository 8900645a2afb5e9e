"""How far a model's outputs are from the original's."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from onnxopt.check.probes import before_saturation
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.inputs.feeds import Trial
from onnxopt.job import Job
from onnxopt.runtime.loading import runnable
from onnxopt.runtime.process import Feed
from onnxopt.search.int8.margin import mean_bound, rate_bound, root_mean_square, stratified_bound
from onnxopt.search.int8.metrics import Metric, fitting_metric
from onnxopt.search.int8.split import SampleSplit

RELATIVE = "relative L2"
# The rewrites that follow move the rounding a little, and must not tip the worst sample over the budget.
_SLACK = 1.05


@dataclass(frozen=True)
class Score:
    """A model's errors on the samples, in the measure that the budget is given in."""

    # On the held-out samples. Under a metric, both are its mean.
    typical: float = math.inf
    worst_held_out: float = math.inf
    # On any sample.
    worst: float = math.inf
    # The least budget that admits the model, with a margin for unseen inputs.
    needs: float = math.inf
    # The typical error on the held-out samples in each measure that the report gives, by its name.
    measures: Mapping[str, float] = field(default_factory=dict)


class Judge:
    """Measures a model against the original, as users will run it: with the runtime's optimizations on."""

    def __init__(self, job: Job, split: SampleSplit, metric: Metric | None) -> None:
        self._job, self._split, self._metric = job, split, metric
        names = job.reference.output_names
        # A confident Softmax hides errors that a less clear input would show.
        self._watched = [*names, *map(before_saturation, names)]
        wanted = [self._outputs(job.reference.outputs_of(trial)) for trial in split.held_out]
        self._reported = metric or fitting_metric(wanted[0])
        # How many decisions the held-out samples hold, if the metric is a share of wrong ones.
        self.decisions = sum(map(metric.decisions, wanted)) if metric and metric.decisions else None

    @property
    def measure(self) -> str:
        """The name of the measure that the budget is given in."""
        return RELATIVE if self._metric is None else self._metric.name

    def distance(self, wanted: Feed, got: Feed) -> float:
        """The largest relative error of any output, in its worst part and row."""
        return self._job.reference.measure.error(wanted, got, self._watched)

    def score(self, file: Source, model: Model, also_run: Sequence[Trial] = ()) -> Score:
        """The model's errors. Raises RunFailed if it does not run on the samples, or on `also_run`."""
        trials, count = [*self._split.held_out, *self._split.others], len(self._split.held_out)
        distances, errors = [], []
        for index, got in enumerate(self._results(file, model, [*trials, *also_run])):
            if index < len(trials):
                wanted = self._job.reference.outputs_of(trials[index])
                distances.append(self.distance(wanted, got))
                if self._reported is not None and (index < count or self._metric is not None):
                    errors.append(self._reported.error(self._outputs(wanted), self._outputs(got)))
        measures = {RELATIVE: root_mean_square(distances[:count])}
        if self._reported is not None:
            measures[self._reported.name] = statistics.fmean(errors[:count])
        if self._metric is None:
            held_out, worst = distances[:count], max(distances)
            phases = [self._job.reference.sizes.axes.phase(trial.shapes) for trial in trials]
            bound = stratified_bound(distances, phases, count)
            return Score(measures[RELATIVE], max(held_out), worst, max(bound, _SLACK * worst), measures)
        # A rate, such as that of wrong words, means something only over many samples.
        mean = measures[self._metric.name]
        worst = max(mean, statistics.fmean(errors[count:] or [mean]))
        bound = max(mean_bound(errors[:count]), rate_bound(mean, self.decisions or 0))
        return Score(mean, mean, worst, max(bound, _SLACK * worst), measures)

    def _results(self, file: Source, model: Model, trials: Sequence[Trial]) -> Iterator[Feed]:
        """The outputs and probes on each trial."""
        job, probes = self._job, self._job.reference.probes_for(model)
        feed, trials_so_far = job.reference.feed_of, job.reference.trials
        with job.runtime.session(runnable(file, probes), optimized=True, threads=job.options.threads) as run:
            # Seeded noise is the original's only if the inputs come in the same order.
            replayed = {id(t): run.run(feed(t)) for t in trials_so_far if probes.is_random}
            for trial in trials:
                yield replayed.get(id(trial)) or run.run(feed(trial))

    def _outputs(self, results: Feed) -> Feed:
        return {name: results[name] for name in self._job.reference.output_names}
