"""Starting the recorder when the program imports ONNX Runtime, and not before."""

from __future__ import annotations

import importlib.machinery
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .settings import VARIABLE, Settings

if TYPE_CHECKING:
    from .sessions import Recorder

_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"


class Hook:
    """A finder on `sys.meta_path` that leaves the finding to the others."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recorder: Recorder | None = None
        settings.tell("started")
        if _SESSIONS in sys.modules:
            self._attach(sys.modules[_SESSIONS])
        else:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        if self._recorder is not None:
            self._recorder.stop()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _SESSIONS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        if (spec := next(filter(None, specs), None)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_attach(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _SESSIONS:
                self._attach(module)

        loader.exec_module = execute_and_attach
        return spec

    def _attach(self, module: ModuleType) -> None:
        self._settings.tell("imported")
        try:
            from .sessions import Recorder

            self._recorder = Recorder(self._settings, module)
        except Exception as error:  # The program must run all the same.
            self._settings.tell("problem", f"This onnxruntime cannot be recorded: {error!r}")


def start_from_environment() -> None:
    if VARIABLE in os.environ:
        Hook(Settings(*json.loads(os.environ[VARIABLE])))
