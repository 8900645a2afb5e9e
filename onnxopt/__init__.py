"""Makes ONNX models faster under ONNX Runtime, and proves that their outputs are the same."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from onnxopt.errors import BadInput, CheckFailed, OnnxoptError

if TYPE_CHECKING:
    from onnxopt.api import Result, optimize
    from onnxopt.report.data import Report

__all__ = ["BadInput", "CheckFailed", "OnnxoptError", "Report", "Result", "optimize"]

# Importing onnx takes over a second, which `onnxopt --help` must not pay.
_HOMES = {"optimize": "api", "Result": "api", "Report": "report.data"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
