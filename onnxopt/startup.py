"""For a process that onnxopt owns. On a small model, imports take longer than all the work."""

from __future__ import annotations

import atexit
import gc
import importlib
import sys
import types
from typing import Any

from onnxopt.graph.collector import ALLOCATIONS_BETWEEN_RUNS


def import_quickly() -> None:
    """Import onnx-ir, but not sympy: it needs that only for arithmetic on dims, which we never ask of it."""
    if "sympy" in sys.modules or "onnx_ir" in sys.modules:
        return
    gc.disable()
    sys.modules["sympy"] = stand_in = _Deferred("sympy")
    try:
        importlib.import_module("onnx_ir")
    finally:
        del sys.modules["sympy"]
        stand_in.is_needed = True
        gc.freeze()
        gc.set_threshold(ALLOCATIONS_BETWEEN_RUNS)
        gc.enable()
    # The last collection would take a large graph apart, object by object, for nothing.
    atexit.register(gc.freeze)


class _Deferred(types.ModuleType):
    """Stands for a module, and imports it when it is first put to use."""

    is_needed = False

    def __getattr__(self, name: str) -> Any:
        if self.is_needed:
            return getattr(importlib.import_module(self.__name__), name)
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: getattr(self, name)(*arguments, **keywords)
