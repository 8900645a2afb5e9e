"""Real files of several types, taken from the data environment's pinned packages."""

import sysconfig
from pathlib import Path

import numpy as np

from scripts.corpus.inputs import Draw
from scripts.feeds import Feed

PATTERNS = ("*.py", "*.png", "*.h", "*.so", "*.txt", "*.npz", "*.csv", "*.f90")
BLOCK = 4096
PADDING = 256


def both_ends(draw: Draw) -> Feed:
    """Magika's features: a file's first and last bytes without outer white space, padded in the middle."""
    batch, width = draw.shape
    packages = Path(sysconfig.get_path("purelib"))
    rows = []
    for _ in range(batch):
        files = sorted(path for path in packages.rglob(draw.next_of(PATTERNS)) if path.stat().st_size > 256)
        content = draw.random.choice(draw.half(files)).read_bytes()
        head, tail = content[:BLOCK].lstrip()[: width // 2], content[-BLOCK:].rstrip()[-width // 2 :]
        rows.append(np.array([*head, *[PADDING] * (width - len(head) - len(tail)), *tail]))
    return draw.feed(rows, np.int32)
