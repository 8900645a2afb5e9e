"""The check of a model on another execution provider than the CPU's."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence

from onnxopt.check.compare import Difference, Tolerance, worst
from onnxopt.check.reference import Reference, Verdict
from onnxopt.errors import BadInput
from onnxopt.graph.io.source import Source
from onnxopt.inputs.feeds import Trial, real_if_any
from onnxopt.runtime.loading import runnable
from onnxopt.runtime.process import Feed, RunFailed, Runtime
from onnxopt.runtime.profile import profile
from onnxopt.text import counted, some

# Two equal models that a provider computes in narrower numbers round differently, but not by more than this.
_MARGIN = 4


def check_on_provider(
    runtime: Runtime, reference: Reference, original: Source, other: Source, tolerance: Tolerance
) -> Verdict:
    """The verdict on `other` when the runtime's provider runs it, against the original's results on the CPU.

    Many providers compute in bf16, TF32 or fp16 unasked. So the model may be as far off as the original is
    on that provider. Raises BadInput if the provider does not run the original.
    """
    provider, trials = runtime.provider, reference.trials
    if tolerance.is_lossy:
        trials = real_if_any(trials)
    try:
        accepted = _accepted(runtime, original, trials)
    except RunFailed as failure:
        raise BadInput(f"{provider} cannot run {original.label}: {str(failure).rstrip('.')}.") from None
    trials = [trial for trial, _ in accepted]

    def differences(results: list[Feed]) -> dict[str, Difference]:
        wanted = [reference.outputs_of(trial) for trial in trials]
        return {
            name: worst(
                reference.measure.compare(name, want, got, tolerance)
                for want, got in zip(wanted, results, strict=True)
            )
            for name in reference.output_names
        }

    own = differences([reference.adapted(trial.feed, result) for trial, result in accepted])
    try:
        found = differences(_run(runtime, other, [reference.feed_of(trial) for trial in trials]))
        notes = placement(runtime, other, reference.feed_of(trials[0]))
    except RunFailed as failure:
        return Verdict(float("inf"), f"the model does not run on {provider}: {failure}")
    for name, each in found.items():
        if each.problem and (each.is_certain or each.error > _MARGIN * own[name].error):
            return Verdict(each.error, f"{name} {each.problem}, on {provider}", trials=trials)
    error, own_error = _largest(found), _largest(own)
    summary = f"On {provider}, the largest error is {error:.1e}, and the original's is {own_error:.1e}."
    return Verdict(error, notes=(summary, *notes), trials=trials)


def placement(runtime: Runtime, model: Source, feed: Feed) -> list[str]:
    """A note on any nodes that are left to the CPU. Raises BadInput if that is all of them."""
    nodes = profile(runtime, runnable(model), feed, threads=None, runs=1)
    left = Counter(node.op for node in nodes if node.provider != runtime.provider)
    if not left:
        return []
    ops = some(list(left))
    if left.total() == len(nodes):
        raise BadInput(
            f"{runtime.provider} runs no part of the model, and leaves it all to the CPU: {ops}. "
            "Leave out --provider."
        )
    return [f"{runtime.provider} leaves {counted(left.total(), 'node')} to the CPU: {ops}."]


def _accepted(runtime: Runtime, original: Source, trials: Sequence[Trial]) -> list[tuple[Trial, Feed]]:
    """The trials that the provider runs, with their results. It may refuse any but the first."""
    with runtime.session(runnable(original), optimized=True) as session:
        accepted = [(trials[0], session.run(trials[0].feed))]
        for trial in trials[1:]:
            with contextlib.suppress(RunFailed):
                accepted.append((trial, session.run(trial.feed)))
    return accepted


def _run(runtime: Runtime, model: Source, feeds: list[Feed]) -> list[Feed]:
    with runtime.session(runnable(model), optimized=True) as session:
        return [session.run(feed) for feed in feeds]


def _largest(differences: Mapping[str, Difference]) -> float:
    return max((each.error for each in differences.values()), default=0.0)
