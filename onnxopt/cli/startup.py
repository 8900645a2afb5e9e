"""Settings for a process that onnxopt owns: its cycle collector, and the signals that stop it."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import signal
import sys
from collections.abc import Iterator

from onnxopt.graph.collector import ALLOCATIONS_BETWEEN_RUNS


def import_quickly() -> None:
    """Import onnx-ir with the collector off. On a small model, imports take longer than all the work."""
    if "onnx_ir" in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module("onnx_ir")
    finally:
        gc.freeze()
        gc.set_threshold(ALLOCATIONS_BETWEEN_RUNS)
        gc.enable()
    # The last collection would take a large graph apart, object by object, for nothing.
    atexit.register(gc.freeze)


@contextlib.contextmanager
def stopping_tidily() -> Iterator[None]:
    """Make a cancelled job or a closed terminal unwind as Ctrl-C does, so that temporary files go.

    A signal that is ignored, as under nohup, stays so.
    """
    with contextlib.ExitStack() as stack:
        for number in signal.Signals:
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
