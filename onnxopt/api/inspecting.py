"""`onnxopt.inspect`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from onnxopt.api.arguments import ModelLike, Paths, Samples, open_job, silently
from onnxopt.engine.pipeline import Pipeline
from onnxopt.graph.model import Model
from onnxopt.inputs.axes import Shapes
from onnxopt.job import Job, Progress
from onnxopt.options import GivenShapes, Options, TargetName
from onnxopt.report.data import Summary
from onnxopt.report.document import Document
from onnxopt.report.hints import hints
from onnxopt.report.outline import Outline
from onnxopt.rewrite import Stage
from onnxopt.rewrite.site import Proposal, Site
from onnxopt.rules import catalog
from onnxopt.runtime.flops import Flops, count_flops
from onnxopt.runtime.limit import Limit, limit, measure_peak
from onnxopt.runtime.loading import runnable
from onnxopt.runtime.process import RunFailed


@dataclass(frozen=True)
class Outlook:
    """What `optimize` would try. Nothing here has been checked or timed."""

    # How often each rule would be applied, and how many nodes that would leave.
    rewrites: dict[str, int]
    nodes: int
    # The places where the tuner could measure each rule.
    choices: dict[str, int]
    hints: list[str]


@dataclass(frozen=True, kw_only=True)
class Inspection(Document):
    model: Outline
    # For one run at `shapes`. Both are None where the model does not run, and `failure` says why.
    flops: Flops | None
    shapes: Shapes | None
    failure: str | None
    optimize: Outlook
    # Of the model as it is, on one thread.
    limit: Limit | None = None


def inspect(
    model: ModelLike,
    *,
    samples: Samples = (),
    shapes: GivenShapes | None = None,
    target: TargetName = "ort-cpu",
    custom_ops: Paths = (),
    progress: Progress = silently,
) -> Inspection:
    """Describe a model, where its time goes, and what `optimize` would try on it."""
    options = Options(samples=samples, shapes=shapes or {}, target=target, tune=0, verify=False, threads=1)
    with open_job(model, options, custom_ops, progress, catalog()) as job:
        progress("Loading")
        loaded, flops, sizes, found = job.load(), None, None, None
        job.prepare(loaded)
        outline, failure = Outline.of(job.source, loaded), job.reference.failure
        for trial in job.reference.trials[:1]:
            try:
                flops, sizes = count_flops(job.runtime, job.source, loaded, trial.feed), trial.shapes
                progress("Profiling")
                found = limit(job.timer.profile((runnable(job.source), trial.feed)), measure_peak(job.timer))
            except RunFailed as error:
                failure = str(error)
        progress("Trying the rules")
        return Inspection(
            model=outline,
            flops=flops,
            shapes=sizes,
            failure=failure,
            optimize=_outlook(job, loaded),
            limit=found,
        )


def _outlook(job: Job, model: Model) -> Outlook:
    # The choices come before the fusions, which would hide their places.
    fusions = [rule for rule in job.rules if rule.stage is Stage.FUSE]
    driver = Pipeline(replace(job, rules=[rule for rule in job.rules if rule not in fusions])).run(model)
    places: dict[str, str] = {}

    def note(site: Site) -> None:
        for variant in site.rule.variants or ("",):
            with site.propose(variant) as outcome:
                if isinstance(outcome, Proposal):
                    places[site.id] = site.rule.name
                    return

    if job.options.target_spec.runs(Stage.CHOICE):
        driver.run(Stage.CHOICE, choose=note)
        driver.run_rules(fusions)
    return Outlook(
        dict(Counter(rewrite.rule for rewrite in driver.journal.rewrites).most_common()),
        Summary.of(model, 0).nodes,
        dict(Counter(places.values()).most_common()),
        hints(model, job.options, None),
    )
