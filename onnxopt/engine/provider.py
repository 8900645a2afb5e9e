"""The last step of a run with --provider: the proven result is checked on that provider too."""

from __future__ import annotations

from dataclasses import replace

from onnxopt.check.compare import Budget, Tolerance
from onnxopt.check.provider import check_on_provider, placement
from onnxopt.errors import BadInput, CheckFailed
from onnxopt.job import Job
from onnxopt.report.data import Check
from onnxopt.runtime.process import RunFailed
from onnxopt.search.variants import Variant


def with_provider_check(job: Job, result: Variant, check: Check) -> Check:
    """The check, with notes on how the job's provider ran the result. Raises CheckFailed if it was wrong."""
    if (runtime := job.provider) is None:
        return check
    options, reference = job.options, job.reference
    if reference.failure is not None:
        raise BadInput(
            f"--provider compares with the CPU, which cannot run {job.source.label}: "
            f"{reference.failure.rstrip('.')}. Give its inputs with --sample, or leave out --provider."
        )
    job.progress(f"Checking on {runtime.provider}")
    if check.method != "end to end":
        try:
            notes = placement(runtime, result.file, reference.feed_of(reference.trials[0]))
        except RunFailed as failure:
            raise CheckFailed(f"The result does not run on {runtime.provider}: {failure}.") from None
        ran = f"It runs on {runtime.provider}. Its outputs there were not compared."
        return replace(check, notes=[*check.notes, ran, *notes])
    tolerance = Tolerance() if options.precision_spec.is_exact else Budget(options.error_budget)
    verdict = check_on_provider(runtime, reference, job.original_file, result.file, tolerance)
    if verdict.problem is not None:
        raise CheckFailed(
            f"The result is right on the CPU, but {verdict.problem.rstrip('.')}. "
            "Leave out rules with --skip, or keep nodes in fp32 with --keep-fp32."
        )
    return replace(check, notes=[*check.notes, *verdict.notes])
