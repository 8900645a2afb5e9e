"""The report as the API returns it: the data, and a method for each view of it."""

from __future__ import annotations

from dataclasses import dataclass

from onnxopt.report.data import ReportData


@dataclass(frozen=True, kw_only=True)
class Report(ReportData):
    # Each view brings a library that the others do not need, so it is imported on use.

    def to_markdown(self) -> str:
        from onnxopt.report import markdown

        return markdown.render(self)

    def to_html(self) -> str:
        from onnxopt.report import html

        return html.render(self)
