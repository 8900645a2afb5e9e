"""The loop of each step's process. One process takes many models, so that its imports are paid for once."""

import sys
import time
import traceback
from collections.abc import Callable

from scripts.manifest import Model, models


def for_each_named_model(step: Callable[[Model], None], names: list[str] | None = None) -> None:
    """Do `step` for `names`, or the models on the command line. One that fails is left without its files."""
    for name in names or sys.argv[1:]:
        start = time.perf_counter()
        try:
            step(models()[name])
        except Exception:
            print(f"{name}: {step.__name__} failed\n{traceback.format_exc()}", file=sys.stderr)
        else:
            print(f"{name}: {step.__name__}, {time.perf_counter() - start:.0f} s", file=sys.stderr)
