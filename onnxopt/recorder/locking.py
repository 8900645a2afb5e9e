"""Taking turns with other processes at a folder."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for the folder's lock, and hold it. It needs no file, and ends with the process."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # Some network file systems lock no folders.
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # A child that was forked meanwhile shares the descriptor, so closing it is not enough.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
