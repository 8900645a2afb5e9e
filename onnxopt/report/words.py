"""What the report says, in the same words in every view."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from onnxopt.inputs.axes import Shapes
from onnxopt.report.compatibility import NEWEST, OLDEST
from onnxopt.report.data import Check, Environment, ReportData, Timing
from onnxopt.runtime.limit import Limit
from onnxopt.runtime.timing import Estimate, outcome
from onnxopt.search.plan import TuningConditions
from onnxopt.target import CPU_PROVIDER
from onnxopt.text import counted, some

_MOST_LINES = 6
# A bound below the first is not worth a mention, and one below the second explains a lack of gain.
_WORTH_TELLING, _NEAR_THE_LIMIT = 1.1, 1.35
_DISTURBED = "Other programs held the cores during the timing. With --threads 1, they would not disturb it."


def tally(counts: Mapping[str, int], most: int) -> list[str]:
    """A line for each of the first counts, and one for the rest."""
    pairs = list(counts.items())
    if len(rest := pairs[most:]) > 1:
        pairs[most:] = [(f"of {len(rest)} other kinds", sum(count for _, count in rest))]
    width = max((len(f"{count:,}") for _, count in pairs), default=0)
    return [f"{count:>{width},} {name}" for name, count in pairs]


def number(value: float) -> str:
    """Three digits, and no exponent for a large number."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def scaled(value: float, unit: str = "") -> str:
    power = min(4, int(math.log10(max(value, 1)) // 3))
    return f"{number(value / 1000**power)} {('', 'k', 'M', 'G', 'T')[power]}{unit}".rstrip()


def shapes(sizes: Shapes, most: int = 3) -> str:
    listed = [f"{name}:{','.join(map(str, shape))}" for name, shape in sizes.items() if shape]
    return some(listed, most, between=" ") or "fixed sizes"


def machine(environment: Environment) -> str:
    provider = "" if environment.provider == CPU_PROVIDER else f" with {environment.provider}"
    threads = _threads(environment.threads)
    return f"{environment.cpu}, {threads}, ONNX Runtime {environment.onnxruntime}{provider}"


def loads_in(oldest: str | None) -> str:
    if oldest is None:
        return f"no ONNX Runtime up to {NEWEST}"
    return f"ONNX Runtime {oldest} and later" + ", and perhaps earlier" * (oldest == OLDEST)


def interval(speedup: Estimate) -> str:
    return f"{speedup.low:.2f}x to {speedup.high:.2f}x"


def speed(speedup: Estimate) -> str:
    return {
        "faster": f"{speedup.median:.2f}x faster",
        "slower": f"{speedup.median:.2f}x the speed (slower)",
        "no change": "no change in speed",
    }[outcome(speedup)]


def limit(found: Limit) -> str:
    """Where a model's time goes, and what could still be gained."""
    split = (
        f"{found.arithmetic:.0%} of the time is arithmetic near this CPU's peak of "
        f"{found.peak.fp32:.0f} GFLOP/s, {found.slow_kernels:.0%} slower kernels and "
        f"{found.data_movement:.0%} data movement"
    )
    bounds = (
        [f"fp32 could give at most {found.fp32_speedup:.2f}x with these products"]
        if found.fp32_speedup
        else []
    )
    for means, speedup in (("int8", found.int8_speedup), ("a batch", found.batch_speedup)):
        if speedup is not None and speedup >= _WORTH_TELLING:
            bounds.append(f"{means} {'' if bounds else 'could give '}up to {speedup:.1f}x")
    return f"{split}; {', '.join(bounds)}." if bounds else f"{split}."


def _limit_of_result(report: ReportData) -> list[str]:
    if (found := report.limit) is None or report.timing is None:
        return []
    if report.timing.outcome == "faster":
        return [f"In the result, {limit(found)}"]
    if found.fp32_speedup is not None and found.fp32_speedup < _NEAR_THE_LIMIT:
        return [f"There was little to gain: {limit(found)}"]
    return [f"Nothing sped up {found.largest_loss}, which loses most time: {limit(found)}"]


def checked(check: Check, max_error: float | None = None) -> str:
    if check.method == "none":
        return "nothing (--no-verify)"
    error = f"largest error {check.largest_error:.1e}"
    if check.method == "by region":
        skipped = f", and {check.regions_unchecked:,} not checked" if check.regions_unchecked else ""
        done = f"{counted(check.regions_checked, 'rewrite')}, each on its own inputs{skipped}"
        return f"{done}; {error}" if check.regions_checked else done
    real = sum(not each.generated for each in check.inputs)
    kinds = ((real, "real"), (len(check.inputs) - real, "generated"))
    inputs = " and ".join(f"{count} {kind}" for count, kind in kinds if count)
    sizes = counted(len({str(each.shapes) for each in check.inputs}), "size")
    budget = f" (budget {max_error:g})" if max_error else ""
    return f"end to end on {inputs} input{'s' * (len(check.inputs) > 1)} of {sizes}; {error}{budget}"


def subject(report: ReportData) -> str:
    return (report.output if report.written else None) or report.input or "the model"


def verdict(report: ReportData) -> str:
    proof = {
        "end to end": "same outputs" if report.exact else "outputs within the error budget",
        "by region": "checked by region" if report.exact else "error of the narrowed numbers not measured",
        "none": "not verified",
    }[report.check.method]
    if report.check.method == "by region" and report.exact and not report.check.regions_checked:
        proof = "not verified"
    timed = "not timed" if report.timing is None else speed(report.timing.speedup)
    if report.precision != "fp32" and report.tuning is not None and not report.tuning.converted:
        timed = f"nothing converted to {report.precision}; {timed}"
    if len(report.workload) > 1:
        timed += f" at the {report.workload[0].label or 'main size'}"
    return f"{timed}, {proof}" + ("" if report.written else "; nothing written")


def mood(report: ReportData) -> Literal["good", "bad", "neutral"]:
    result = report.timing and report.timing.outcome
    if result == "slower" or (report.gate is not None and not report.gate.passed):
        return "bad"
    return "good" if result == "faster" else "neutral"


def timings(report: ReportData) -> dict[str, tuple[Timing, float | None]]:
    """By label: the timing at each size, and its share of the runs if there are several sizes."""
    if report.timing is None:
        return {}
    if len(report.workload) < 2:
        return {"latency": (report.timing, None)}
    labels = [size.label or "size" for size in report.workload]
    found: dict[str, tuple[Timing, float | None]] = {}
    for index, (label, size) in enumerate(zip(labels, report.workload, strict=True)):
        numbered = f"{label} {labels[: index + 1].count(label)}" if labels.count(label) > 1 else label
        # A gate may have timed the first size again.
        found[numbered] = size.timing if index else report.timing, size.share
    return found


def _latency(timing: Timing, share: float | None, everywhere: Sequence[Shapes]) -> str:
    times = f"{number(timing.before_ms.median)} ms -> {number(timing.after_ms.median)} ms"
    measured = f"({interval(timing.speedup)}) at {shapes(_varying_first(timing.shapes, everywhere))}"
    if share is None:
        return f"{times} {measured}"
    return f"{times}, {timing.speedup.median:.2f}x {measured}; {number(100 * share)}% of the runs"


def _varying_first(sizes: Shapes, everywhere: Sequence[Shapes]) -> Shapes:
    """The shapes, starting with those that tell one size of the workload from the others."""
    return dict(
        sorted(sizes.items(), key=lambda item: all(each.get(item[0]) == item[1] for each in everywhere))
    )


def _tuned_for(conditions: TuningConditions) -> str:
    everywhere = [{name: tuple(dims) for name, dims in each.items()} for each in conditions.shapes]
    sizes = "; ".join(shapes(_varying_first(each, everywhere), 1) for each in everywhere)
    also = ", and no slower on 2" if conditions.holds_on_two_threads else ""
    if loss := conditions.loss_on_two_threads:
        also = f"; on 2 the choices cost {loss:.0%}, so tune with --threads 2 to run there"
    return f"{sizes}, on {_threads(conditions.threads)}{also}"


def _threads(count: int | None) -> str:
    return "default threads" if count is None else counted(count, "thread")


def facts(report: ReportData) -> dict[str, str]:
    found = {
        "nodes": f"{report.before.nodes:,} -> {report.after.nodes:,}",
        "size": f"{scaled(report.before.bytes, 'B')} -> {scaled(report.after.bytes, 'B')}",
    }
    if (timing := report.timing) is not None:
        everywhere = [size.timing.shapes for size in report.workload]
        found |= {
            label: _latency(each, share, everywhere) for label, (each, share) in timings(report).items()
        }
        found["load time"] = f"{number(timing.before_load_ms)} ms -> {number(timing.after_load_ms)} ms"
    if (memory := report.memory) is not None:
        found["memory"] = f"{number(memory.before_mb)} MB -> {number(memory.after_mb)} MB at its peak"
    if (tuning := report.tuning) is not None and tuning.decisions:
        made = sum(decision.chosen is not None for decision in tuning.decisions)
        found["tuned"] = f"{made:,} of {counted(len(tuning.decisions), 'choice')} taken"
        if tuning.tuned_for is not None:
            found["tuned for"] = _tuned_for(tuning.tuned_for)
        if (guard := tuning.guard) is not None:
            found["guard"] = f"{counted(len(guard.choices), 'choice')} only for inputs with {guard}"
    if timing is not None or "tuned" in found:
        found["machine"] = machine(report.environment)
    found["checked"] = checked(report.check, report.max_error)
    if report.gate is not None:
        found["gate"] = f"{'passed' if report.gate.passed else 'FAILED'}: {report.gate.reason}"
    return found | {"loads in": loads_in(report.oldest_onnxruntime)}


def warnings(report: ReportData) -> list[str]:
    lines = [f"Rolled back {r.rule if r.whole_rule else r.id}: {r.reason}" for r in report.rollbacks]
    lines += [
        f"The rule {f.rule} failed at {f.node} and was skipped there: {f.reason}" for f in report.faults
    ]
    return _first(lines, "warning")


def notes(report: ReportData) -> list[str]:
    return [*observations(report), *report.hints]


def observations(report: ReportData) -> list[str]:
    """What the check, the rules and the timing found worth telling."""
    findings = [finding.text for finding in report.findings if finding.is_headline]
    if report.timing is not None and report.timing.disturbed:
        findings.append(_DISTURBED)
    return [*_first(report.check.notes, "note"), *_first(findings, "finding"), *_limit_of_result(report)]


def _first(lines: list[str], noun: str) -> list[str]:
    if len(lines) <= _MOST_LINES:
        return lines
    rest = counted(len(lines) - _MOST_LINES + 1, f"more {noun}")
    return [*lines[: _MOST_LINES - 1], f"The JSON report has {rest}."]
