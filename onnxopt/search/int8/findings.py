"""What the report says about the search."""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnxopt.analysis.layer import as_layer
from onnxopt.graph.model import Model
from onnxopt.graph.values import name_of
from onnxopt.rewrite.journal import Finding
from onnxopt.search.int8.search import Point, Search
from onnxopt.search.int8.survey import Survey
from onnxopt.search.int8.unit import Assignment

LAYER = "int8 layer"


def headline(subject: str, text: str) -> Finding:
    return Finding("int8", subject, text, is_headline=True)


def describe(survey: Survey, search: Search, best: Point | None, budget: float) -> Iterator[Finding]:
    chosen = {} if best is None else best.assignment
    yield headline("result", _summary(survey, search, best, budget))
    yield from _layers(survey, search, chosen, budget)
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


def withdrawn(assignment: Assignment, model: Model) -> Iterator[Finding]:
    """Corrects the account where a chosen layer is still in fp32, as after a rollback."""
    floats = {name_of(node) for node in model.graph if as_layer(node)}
    names = [name for unit in assignment for layer in unit.layers if (name := name_of(layer.node)) in floats]
    yield from (Finding(LAYER, name, "fp32: its rewrite was withdrawn", {"form": "fp32"}) for name in names)
    if names:
        count = _count(assignment)
        yield headline("result", f"Of {count} layers chosen for int8, {len(names)} had to stay in fp32.")


def _count(assignment: Assignment) -> int:
    return sum(len(unit.layers) for unit in assignment)


def _summary(survey: Survey, search: Search, best: Point | None, budget: float) -> str:
    if best is not None:
        total = sum(len(unit.layers) for unit in survey.units) + len(survey.excluded)
        return (
            f"{_count(best.assignment)} of {total} layers are in int8. The error on held-out samples is "
            f"{best.score.typical:.2g} (worst {best.score.worst:.2g}), in a budget of {budget:g}."
        )
    if not survey.units:
        for name, reason in survey.excluded.items():
            return f"The model stays in fp32: no layer can be quantized. For {name}, {reason}."
        return "The model stays in fp32: it has no Conv, MatMul or Gemm with constant weights."
    faster = [p for p in search.points if p.speedup and p.speedup.low > 1 and budget < p.needs < math.inf]
    if not faster and all(point.needs < math.inf for point in search.points):
        return "The model stays in fp32: int8 does not make it faster."
    text = f"The model stays in fp32: the budget of {budget:g} allows nothing that is faster."
    if nearest := min(faster, key=lambda point: point.needs, default=None):
        assert nearest.speedup is not None
        text += f" --max-error {nearest.needs * 1.05:.2g} would allow {nearest.speedup.median:.2f}x."
    return text


def _layers(survey: Survey, search: Search, chosen: Assignment, budget: float) -> Iterator[Finding]:
    costly = {unit for point in search.points if point.needs > budget for unit in point.assignment}
    costly -= {unit for point in search.points if point.needs <= budget for unit in point.assignment}
    for unit in survey.units:
        if (form := chosen.get(unit)) is not None:
            error = math.sqrt(search.sensitivities[unit] * unit.noise(form))
            text = f"int8: {form}"
            data = {"form": form.name.lower(), "error": error, "saved_ms": search.costs.gains[unit].get(form)}
        else:
            text = (
                f"fp32: {'its error buys too little time' if unit in costly else 'int8 would be no faster'}"
            )
            data = {"form": "fp32"}
        for layer in unit.layers:
            yield Finding(LAYER, name_of(layer.node), text, data)
    for name, reason in survey.excluded.items():
        yield Finding(LAYER, name, f"fp32: {reason}", {"form": "fp32"})
