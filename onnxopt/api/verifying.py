"""`onnxopt.verify`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxopt.api.arguments import (
    ModelLike,
    Paths,
    Samples,
    open_job,
    silently,
    source_of,
    trials_of,
)
from onnxopt.check.compare import Budget, Difference, Scale, Tolerance
from onnxopt.check.divergence import Divergence, first_divergence
from onnxopt.check.provider import check_on_provider
from onnxopt.errors import BadInput
from onnxopt.graph.io.load import load
from onnxopt.graph.model import Model
from onnxopt.graph.values import Array, name_of
from onnxopt.inputs.feeds import real_if_any
from onnxopt.job import Progress
from onnxopt.options import GivenShapes, Options
from onnxopt.report.data import Check
from onnxopt.report.document import Document
from onnxopt.target import CPU_PROVIDER


@dataclass(frozen=True, kw_only=True)
class Verification(Document):
    """True only if the models were shown to be the same."""

    a: str
    b: str
    # Undecided: they differ, but in a way that rounding alone can cause in such a model, or show nothing.
    outcome: Literal["same", "different", "undecided"]
    problem: str | None = None
    excuse: str | None = None
    divergence: Divergence | None = None
    check: Check | None = None

    def __bool__(self) -> bool:
        return self.outcome == "same"


def verify(
    a: ModelLike,
    b: ModelLike,
    *,
    samples: Samples = (),
    shapes: GivenShapes | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_error: float | None = None,
    provider: str = CPU_PROVIDER,
    custom_ops: Paths = (),
    progress: Progress = silently,
) -> Verification:
    """Check that `b` gives the outputs of `a`, on inputs that `a` accepts. A mismatch raises nothing."""
    tolerance, other = _tolerance(rtol, atol, max_error), source_of(b)
    options = Options(samples=samples, shapes=shapes or {}, target="portable", provider=provider)
    with open_job(a, options, custom_ops, progress) as job:
        progress("Loading")
        models = job.load(), load(other)
        result = Verification(a=job.source.label, b=other.label, outcome="different")
        if (problem := _interface_problem(*models)) is not None:
            return replace(result, problem=problem)
        frozen = {v.name for v in models[0].overridable} - {v.name for v in models[1].graph.inputs}
        job.options = replace(job.options, freeze_initializers=bool(frozen))
        if not frozen:
            job.prepare(models[0])
        reference, trials = job.reference, trials_of(job)
        progress("Checking the outputs")
        if tolerance.is_lossy:
            # As the int8 search judges: narrow numbers are fitted to real data, and to the fused kernels.
            trials = real_if_any(trials)
            verdict = reference.check(other, models[1], tolerance, levels=[True], samples_only=True)
        else:
            verdict = reference.check(other, models[1], tolerance)
        if verdict.problem is None and verdict.excuse is not None:
            return replace(result, outcome="undecided", problem=verdict.excuse)
        if verdict.problem is None:
            check = Check.of(verdict)
            check.notes.extend(job.sample_notes)
            if job.provider is not None:
                progress(f"Checking on {provider}")
                there = check_on_provider(job.provider, reference, job.source, other, tolerance)
                if there.problem is not None:
                    return replace(result, problem=there.problem)
                check.notes.extend(there.notes)
            if frozen:
                check.notes.append(f"A lets a caller override {len(frozen)} of the weights, and B does not.")
            return replace(result, outcome="same", check=check)
        progress("Finding where they part")
        sides = (job.source, models[0]), (other, models[1])
        return replace(
            result,
            outcome="different" if verdict.failed else "undecided",
            problem=verdict.problem,
            excuse=verdict.excuse,
            divergence=first_divergence(
                job.runtime, *sides, [t.feed for t in verdict.trials or trials], tolerance
            ),
        )


def _interface_problem(a: Model, b: Model) -> str | None:
    for role, wanted, side, offered in (
        ("input", a.required_inputs, "B", b.graph.inputs),
        ("input", b.required_inputs, "A", a.graph.inputs),
        ("output", a.graph.outputs, "B", b.graph.outputs),
    ):
        names = {name_of(value) for value in offered}
        if missing := [name_of(value) for value in wanted if value.name not in names]:
            return f"{side} has no {role} named {missing[0]!r}"
    # Callers take outputs by position too. Any that B adds must come last.
    for place, (one, other) in enumerate(zip(a.graph.outputs, b.graph.outputs, strict=False), start=1):
        if one.name != other.name:
            return f"the order of outputs differs: number {place} is {one.name!r} in A, {other.name!r} in B"
    return None


@dataclass(frozen=True)
class _Close(Tolerance):
    """Limits for each element, as in numpy.allclose."""

    is_relative = False
    rtol: float
    atol: float

    def compare_finite(self, want: Array, got: Array, scale: Scale) -> Difference:
        error = super().compare_finite(want, got, scale).error
        gaps = np.abs(np.subtract(got, want, dtype=np.float64))
        wrong = gaps[gaps > self.atol + self.rtol * np.abs(want, dtype=np.float64)]
        if not wrong.size:
            return Difference(error)
        return Difference(error, f"is off by up to {wrong.max():.2g} in {wrong.size} of {want.size} values")


def _tolerance(rtol: float | None, atol: float | None, max_error: float | None) -> Tolerance:
    for flag, limit in (("--rtol", rtol), ("--atol", atol), ("--max-error", max_error)):
        if limit is not None and not 0 <= limit < math.inf:
            raise BadInput(f"{flag} takes a number, 0 or more, not {limit}.")
    if rtol is None and atol is None:
        return Tolerance() if max_error is None else Budget(max_error)
    if max_error is not None:
        raise BadInput("--max-error judges whole outputs, and --rtol and --atol each element. Give one kind.")
    return _Close(rtol or 0.0, atol or 0.0)
