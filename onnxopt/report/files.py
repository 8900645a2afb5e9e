"""Writing a report to a file, in the form that its name asks for."""

from __future__ import annotations

from pathlib import Path

from onnxopt.errors import BadInput
from onnxopt.graph.save import check_writable
from onnxopt.report.data import Report


def check_report_path(path: Path) -> None:
    if path.suffix.lower() != ".json":
        raise BadInput(f"Cannot tell the format of the report {path}. Its name must end in .json.")
    check_writable(path)


def write_report(report: Report, path: Path) -> None:
    try:
        path.write_text(report.to_json(), encoding="utf-8")
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
