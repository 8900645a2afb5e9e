"""Starts the recorder in each Python process that has this folder on its PYTHONPATH."""

import importlib
import importlib.util
import sys
from pathlib import Path


def _start() -> None:
    package = Path(__file__).parents[1]
    spec = importlib.util.spec_from_file_location("_onnxopt_recorder", package / "__init__.py")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{spec.name}.hooks").start_from_environment()


def _make_way() -> None:
    """Run the sitecustomize module that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        importlib.import_module(__name__)


try:
    _start()
finally:
    _make_way()
