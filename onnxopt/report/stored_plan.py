"""Reading the plan back from a JSON report, for `--plan`."""

from __future__ import annotations

import dataclasses
import json
import sys
import types
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from onnxopt.errors import BadInput
from onnxopt.precision import PRECISIONS
from onnxopt.report.document import FORMAT_VERSION
from onnxopt.search.int8.findings import LAYER
from onnxopt.search.plan import Plan

_WAY_OUT = "Give a report that `--report FILE.json` wrote."
_TUNE_AGAIN = "Run without --plan to decide again."
_JSON_NAMES = {
    bool: "true or false",
    str: "a string",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "an object",
}


class _Damaged(Exception):
    """A field is missing or has the wrong type. The message says which."""


def read_plan(path: Path, fingerprint: str, precision: str) -> Plan:
    """The plan in a report. Raises BadInput if it is damaged, or is not for this model and precision."""
    try:
        report = _typed(_json(path), dict[str, Any], "the file")
        if (version := _field(report, "format_version", int)) != FORMAT_VERSION:
            raise BadInput(
                f"{path} has format {version}, and this onnxopt reads format {FORMAT_VERSION}. "
                "Upgrade onnxopt, or run without --plan."
            )
        if (made_for := _field(report, "precision", str)) != precision:
            raise BadInput(f"{path} was made with --precision {made_for}, not {precision}. {_TUNE_AGAIN}")
        plan = _plan(report, fingerprint)
    except _Damaged as damage:
        raise BadInput(f"{path} is no plan: {damage}. {_WAY_OUT}") from None
    if plan is None:
        raise BadInput(f"{path} holds no decisions: nothing was tuned in that run. Leave --plan out.")
    if plan.fingerprint != fingerprint:
        raise BadInput(
            f"{path} was made for another model: the graph, its attributes or the dims of its weights "
            f"differ. {_TUNE_AGAIN}"
        )
    return plan


def _json(path: Path) -> object:
    try:
        # From bytes, json tells UTF-8 from UTF-16, and drops a byte order mark.
        return json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read the plan {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise _Damaged(f"it is not JSON ({error})") from None


def _plan(report: dict[str, Any], fingerprint: str) -> Plan | None:
    tuning = _field(report, "tuning", dict[str, Any] | None)
    precision = PRECISIONS[report["precision"]]
    if tuning is not None and ("int8" in tuning or "fp16" in tuning):
        for name in ("int8", "fp16"):
            _field(tuning, name, Any, "tuning.")
        plan: Plan = _typed(tuning, Plan, "tuning")
        if (precision.is_quantized, precision.stores_fp16) != (plan.int8 is not None, plan.fp16 is not None):
            raise _Damaged("tuning.int8 or tuning.fp16 does not suit its precision")
        return plan
    # The first plans lack those two fields, and their fingerprint is not of the model as it was given.
    if tuning is None and not precision.is_quantized:
        return None
    plan = Plan() if tuning is None else _typed({**tuning, "int8": None, "fp16": None}, Plan, "tuning")
    forms = _forms_in_findings(report) if precision.is_quantized else None
    return dataclasses.replace(plan, fingerprint=fingerprint, int8=forms)


def _forms_in_findings(report: dict[str, Any]) -> dict[str, str]:
    """The form of each layer in int8, from where the first plans hold it."""
    forms = {}
    for index, finding in enumerate(_field(report, "findings", list[dict[str, Any]])):
        where = f"findings[{index}]."
        if _field(finding, "topic", str, where) == LAYER:
            data = _field(finding, "data", dict[str, Any], where)
            forms[_field(finding, "subject", str, where)] = _field(data, "form", str, f"{where}data.")
    return {layer: form for layer, form in forms.items() if form != "fp32"}


def _field(holder: dict[str, Any], name: str, hint: Any, where: str = "") -> Any:
    if name not in holder:
        raise _Damaged(f"{where}{name} is missing")
    return _typed(holder[name], hint, where + name)


def _typed(data: Any, hint: Any, where: str) -> Any:
    """The JSON data as the type that `hint` names. Fields that a dataclass does not have are ignored."""
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return data
    if origin is types.UnionType:
        return None if data is None else _typed(data, arguments[0], where)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        holder, types_by_name = _typed(data, dict[str, Any], where), get_type_hints(hint)
        # A field that is None by default was added later, so an older plan lacks it.
        names = [
            each.name for each in dataclasses.fields(hint) if each.name in holder or each.default is not None
        ]
        return hint(**{name: _field(holder, name, types_by_name[name], f"{where}.") for name in names})
    is_number = type(data) in (int, float) and abs(data) <= sys.float_info.max
    if not (is_number if origin is float else type(data) is origin):
        raise _Damaged(f"{where} is not {_JSON_NAMES[origin]}")
    if origin is list:
        return [_typed(item, arguments[0], f"{where}[{index}]") for index, item in enumerate(data)]
    if origin is dict:
        return {key: _typed(item, arguments[1], f"{where}[{key!r}]") for key, item in data.items()}
    return data
