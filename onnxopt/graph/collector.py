"""Keeping Python's cycle collector from walking a large graph again and again."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

ALLOCATIONS_BETWEEN_RUNS = 1_000_000


@contextlib.contextmanager
def rarely_collecting() -> Iterator[None]:
    """Run Python's garbage collector rarely within the block.

    Weights are in no cycle, so they are freed at once all the same.
    """
    first, *later = gc.get_threshold()
    gc.set_threshold(first and max(first, ALLOCATIONS_BETWEEN_RUNS), *later)
    try:
        yield
    finally:
        gc.set_threshold(first, *later)
