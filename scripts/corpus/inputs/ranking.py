"""A ranking request: one user, repeated for each candidate item."""

import numpy as np

from scripts.corpus.inputs import Draw
from scripts.feeds import Feed

VOCABULARY = 10_000


def request(draw: Draw) -> Feed:
    feed = {}
    for name, (batch, *rest) in draw.shapes.items():
        size = (1 if name.startswith("user_") else batch, *rest)
        if name.endswith("_dense"):
            values = draw.random.standard_normal(size, dtype=np.float32)
        else:
            values = draw.random.integers(1, VOCABULARY, size)
        feed[name] = np.broadcast_to(values, (batch, *rest)).copy()
    history = feed["user_history"]
    history[:, draw.random.integers(history.shape[1] // 2, history.shape[1]) :] = 0  # padding
    return feed
