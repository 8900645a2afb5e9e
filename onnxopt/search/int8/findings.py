"""What the report says about the search."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator

from onnxopt.graph.values import name_of
from onnxopt.options import Options
from onnxopt.rewrite.journal import Finding
from onnxopt.search.int8.judge import Judge, Score
from onnxopt.search.int8.margin import rate_bound
from onnxopt.search.int8.quantizable import Quantizable
from onnxopt.search.int8.search import LEAST_SPEEDUP, Int8Search, Point
from onnxopt.search.int8.storage import Storage
from onnxopt.search.int8.unit import INT4_BLOCKS, Assignment, forms_by_layer
from onnxopt.text import counted

LAYER = "int8 layer"


def headline(subject: str, text: str) -> Finding:
    return Finding("int8", subject, text, is_headline=True)


def describe(
    quantizable: Quantizable, search: Int8Search, best: Point | None, options: Options
) -> Iterator[Finding]:
    """The headline, each layer's form with its reason, and the curve of speed against error."""
    chosen, budget = {} if best is None else best.assignment, options.error_budget
    yield headline("result", _summary(quantizable, search, best, options))
    yield from _layers(quantizable, search, chosen, options)
    measured = sorted((point for point in search.points if math.isfinite(point.needs)), key=lambda p: p.needs)
    points = [{"error": 0.0, "speedup": 1.0, "held_out": 0.0, "layers": 0, "chosen": best is None}] + [
        {
            "error": point.needs,
            "speedup": point.speedup.median,
            "held_out": point.score.typical,
            "layers": _count(point.assignment),
            "chosen": point is best,
        }
        for point in measured
        if point.speedup is not None
    ]
    steps = "; ".join(f"{point['speedup']:.2f}x at {point['error']:.2g}" for point in points)
    text = f"Speed over fp32, by the --max-error that it needs: {steps}."
    yield Finding("int8 curve", "model", text, {"points": points, "budget": budget})


def on_measures(judge: Judge, score: Score | None, options: Options) -> Iterator[Finding]:
    """The error in the measure that the budget is not given in, or that the samples are too few for it."""
    if score is not None:
        others = (f"{name} is {error:.2g}" for name, error in score.measures.items() if name != judge.measure)
        if text := next(others, None):
            yield Finding("int8", "measures", f"The error by {text}.", dict(score.measures), is_headline=True)
    elif judge.decisions and rate_bound(0, judge.decisions) > options.error_budget:
        yield headline(
            "evidence",
            f"The held-out samples hold {judge.decisions} decisions. To show that at most "
            f"{options.error_budget:g} of them change takes {math.ceil(1 / options.error_budget)} or more.",
        )


def on_unreached(quantizable: Quantizable) -> Iterator[Finding]:
    """A warning if there are layers in a branch that no sample takes."""
    if nodes := quantizable.unreached:
        shared = sum(node.name not in quantizable.excluded for node in nodes)
        text = f"No sample takes the branch of {counted(len(nodes), 'layer')}, so its error is unknown."
        if shared:
            text += f" {shared} of them share their weights, and so their form, with layers that did run."
        yield headline("branches", f"{text} Give samples of every branch, as `onnxopt record` does.")


def on_storage(storage: Storage, options: Options) -> Finding:
    counts = Counter(storage.types.values())
    parts = " and ".join(f"{count:,} in {stored}" for stored, count in counts.most_common())
    text = (
        f"Of the weights that still compute in fp32, the file holds {parts}. With those, the error is "
        f"{storage.score.typical:.2g} (worst {storage.score.worst_held_out:.2g}), "
        f"in a budget of {options.error_budget:g}."
    )
    return Finding("int8", "storage", text, {"weights": dict(storage.types)}, is_headline=True)


def withdrawn(assignment: Assignment, done: Collection[str]) -> Iterator[Finding]:
    """Findings that correct the account where a chosen layer is still in fp32, as after a rollback."""
    names = [name for name in forms_by_layer(assignment) if name not in done]
    yield from (Finding(LAYER, name, "fp32: its rewrite was withdrawn", {"form": "fp32"}) for name in names)
    if names:
        yield headline("result", f"Of {_count(assignment)} layers chosen, {len(names)} had to stay in fp32.")


def _count(assignment: Assignment) -> int:
    return sum(len(unit.nodes) for unit in assignment)


def _summary(quantizable: Quantizable, search: Int8Search, best: Point | None, options: Options) -> str:
    budget = options.error_budget
    if best is not None:
        total = sum(len(unit.nodes) for unit in quantizable.units) + len(quantizable.excluded)
        in_int4 = _count({unit: form for unit, form in best.assignment.items() if form in INT4_BLOCKS})
        counts = f"{_count(best.assignment) - in_int4} of {total} layers are in int8"
        if options.precision_spec.has_int4:
            counts = (
                f"{in_int4} of {total} layers are in int4, and {_count(best.assignment) - in_int4} in int8"
            )
        return (
            f"{counts}. The error on held-out samples is "
            f"{best.score.typical:.2g} (worst {best.score.worst_held_out:.2g}), in a budget of {budget:g}."
        )
    if not quantizable.units:
        for name, reason in quantizable.excluded.items():
            return f"The model stays in fp32: no layer can be quantized. For {name}, {reason}."
        return "The model stays in fp32: it has no layer with constant weights."
    if options.plan is not None:
        return "The model stays in fp32, as the plan says."
    if not any(search.is_worthwhile(point) or point.needs == math.inf for point in search.points):
        return f"The model stays in fp32: int8 does not make it faster by {LEAST_SPEEDUP}x or more."
    text = f"The model stays in fp32: the budget of {budget:g} allows nothing that is faster."
    if (offer := search.suggestion()) is not None:
        text += f" --max-error {offer.budget:g} would allow {offer.speedup:.2f}x."
    return text


def _layers(
    quantizable: Quantizable, search: Int8Search, chosen: Assignment, options: Options
) -> Iterator[Finding]:
    budget = options.error_budget
    costly = {unit for point in search.points if point.needs > budget for unit in point.assignment}
    costly -= {unit for point in search.points if point.needs <= budget for unit in point.assignment}
    for unit in quantizable.units:
        if (form := chosen.get(unit)) is not None:
            error = math.sqrt(search.sensitivities[unit] * unit.noise(form))
            text = f"{'int4' if form in INT4_BLOCKS else 'int8'}: {form}"
            data = {"form": form.key, "error": error, "saved_ms": search.costs.saved_milliseconds(unit, form)}
        else:
            why = "its error buys too little time" if unit in costly else "int8 would be no faster"
            text = f"fp32: {why if options.plan is None else 'the plan gives it no form that it can take'}"
            data = {"form": "fp32"}
        for node in unit.nodes:
            yield Finding(LAYER, name_of(node), text, data)
    for name, reason in quantizable.excluded.items():
        yield Finding(LAYER, name, f"fp32: {reason}", {"form": "fp32"})
