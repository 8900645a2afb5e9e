"""Crops of the photographs that ship with scikit-image."""

from functools import cache

import numpy as np
import skimage.data
from PIL import Image, ImageOps

from scripts.corpus.inputs import Draw
from scripts.feeds import Feed

PHOTOGRAPHS = (
    "astronaut", "chelsea", "coffee", "rocket", "camera", "coins",
    "immunohistochemistry", "retina", "hubble_deep_field", "clock", "brick", "grass",
)  # fmt: skip
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


@cache
def _original(name: str) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, name)()).convert("RGB")


def photograph(draw: Draw, height: int, width: int) -> Image.Image:
    """A random crop, mirrored half of the time."""
    image = _original(draw.next_of(draw.half(PHOTOGRAPHS)))
    scale = min(image.width / width, image.height / height) * draw.random.uniform(0.6, 1)
    left = draw.random.uniform(0, image.width - width * scale)
    top = draw.random.uniform(0, image.height - height * scale)
    crop = image.resize((width, height), box=(left, top, left + width * scale, top + height * scale))
    return ImageOps.mirror(crop) if draw.random.random() < 0.5 else crop


def planes(
    image: Image.Image, mean: float | tuple[float, ...] = 0.5, deviation: float | tuple[float, ...] = 0.5
) -> np.ndarray:
    """The image normalized, channels first; by default into [-1, 1]."""
    return ((np.asarray(image) / 255 - mean) / deviation).transpose(2, 0, 1)


def imagenet(draw: Draw) -> Feed:
    batch, _, height, width = draw.shape
    images = [photograph(draw, height, width) for _ in range(batch)]
    return draw.feed([planes(image, IMAGENET_MEAN, IMAGENET_DEVIATION) for image in images])


def centred(draw: Draw) -> Feed:
    batch, _, height, width = draw.shape
    return draw.feed([planes(photograph(draw, height, width)) for _ in range(batch)])


def unit_range(draw: Draw) -> Feed:
    batch, _, height, width = draw.shape
    return draw.feed([planes(photograph(draw, height, width), 0, 1) for _ in range(batch)])


def channels_last(draw: Draw) -> Feed:
    """Values from 0 to 255: the Keras models rescale them themselves."""
    batch, height, width, _ = draw.shape
    return draw.feed([np.asarray(photograph(draw, height, width)) for _ in range(batch)])
