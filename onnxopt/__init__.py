"""Makes ONNX models faster under ONNX Runtime, and proves that their outputs are the same."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from onnxopt.errors import BadInput, CheckFailed, OnnxoptError

if TYPE_CHECKING:
    from onnxopt.api.benching import Benchmark, bench
    from onnxopt.api.diffing import Diff, diff
    from onnxopt.api.folders import FolderReport, optimize_folder
    from onnxopt.api.gate import GateFailed
    from onnxopt.api.inspecting import Inspection, inspect
    from onnxopt.api.listing import RuleInfo, list_rules
    from onnxopt.api.optimizing import Result, optimize
    from onnxopt.api.recording import Recording, record
    from onnxopt.api.verifying import Verification, verify
    from onnxopt.report.public import Report

__all__ = [
    "BadInput",
    "Benchmark",
    "CheckFailed",
    "Diff",
    "FolderReport",
    "GateFailed",
    "Inspection",
    "OnnxoptError",
    "Recording",
    "Report",
    "Result",
    "RuleInfo",
    "Verification",
    "bench",
    "diff",
    "inspect",
    "list_rules",
    "optimize",
    "optimize_folder",
    "record",
    "verify",
]

# Importing onnx takes over a second, which `onnxopt --help` must not pay.
_HOMES = {
    "api.benching": ("Benchmark", "bench"),
    "api.diffing": ("Diff", "diff"),
    "api.folders": ("FolderReport", "optimize_folder"),
    "api.gate": ("GateFailed",),
    "api.inspecting": ("Inspection", "inspect"),
    "api.listing": ("RuleInfo", "list_rules"),
    "api.optimizing": ("Result", "optimize"),
    "api.recording": ("Recording", "record"),
    "api.verifying": ("Verification", "verify"),
    "report.public": ("Report",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
