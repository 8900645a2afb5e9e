"""Writing a report to a file, in the form that its name asks for."""

from __future__ import annotations

from pathlib import Path

from onnxopt.errors import BadInput
from onnxopt.graph.io.publish import check_writable, publish_text
from onnxopt.report.public import Report

_VIEWS = {".json": Report.to_json, ".md": Report.to_markdown, ".html": Report.to_html}


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in _VIEWS:
        raise BadInput(
            f"Cannot tell the format of the report {path}. Its name must end in one of {', '.join(_VIEWS)}."
        )
    check_writable(path)


def write_report(report: Report, path: Path) -> None:
    try:
        publish_text(_VIEWS[path.suffix.lower()](report), path)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
