"""A model's inputs, as the corpus stores them."""

from pathlib import Path

import numpy as np

Feed = dict[str, np.ndarray]


def load_feed(path: Path) -> Feed:
    with np.load(path) as arrays:
        return dict(arrays)


def load_feeds(folder: Path) -> list[Feed]:
    return [load_feed(path) for path in sorted(folder.glob("*.npz"))]
