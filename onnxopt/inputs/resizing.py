"""Real inputs at other sizes."""

from __future__ import annotations

import numpy as np

from onnxopt.inputs.axes import Shapes
from onnxopt.runtime.process import Feed


def shapes_of(feed: Feed) -> Shapes:
    """The shapes of the feed's tensors."""
    return {name: data.shape for name, data in feed.items() if isinstance(data, np.ndarray)}


def resized(feed: Feed, shapes: Shapes) -> Feed:
    """The feed with these shapes: its data is cropped or repeated, and an empty tensor grows with zeros."""
    result = dict(feed)
    for name, shape in shapes.items():
        data = feed[name]
        if data.shape == tuple(shape):
            continue
        if data.size:
            places = (np.arange(new) % old for new, old in zip(shape, data.shape, strict=True))
            result[name] = np.ascontiguousarray(data[np.ix_(*places)])
        else:
            result[name] = np.zeros(shape, data.dtype)
    return result
