"""The layers' forms, read back from an earlier report."""

from __future__ import annotations

from pathlib import Path

from onnxopt.errors import BadInput, CheckFailed
from onnxopt.search.choices.plan import read_report
from onnxopt.search.int8.findings import LAYER
from onnxopt.search.int8.search import Point, Search
from onnxopt.search.int8.survey import Survey
from onnxopt.search.int8.unit import Form


def replay(path: Path, survey: Survey, search: Search, budget: float) -> Point | None:
    """The numbers are calibrated anew, and so the error is measured anew too."""
    try:
        findings = read_report(path)["findings"]
        forms = {each["subject"]: each["data"]["form"] for each in findings if each["topic"] == LAYER}
        assignment = {
            unit: Form[forms[unit.name].upper()] for unit in survey.units if forms[unit.name] != "fp32"
        }
        if any(form not in unit.forms for unit, form in assignment.items()):
            raise ValueError("a form of another target")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadInput(
            f"{path} is no plan for this model in int8, with these options. Run without --plan."
        ) from None
    if not assignment:
        return None
    point = search.point(assignment)
    if point.score.worst > budget:
        raise CheckFailed(
            f"With the plan {path}, the error is {point.score.worst:.3g}, over the budget of {budget:g}. "
            "Run without --plan to choose again."
        )
    return point
