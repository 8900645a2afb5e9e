"""A model's inputs at sizes other than the manifest's: other batches, areas and lengths."""

import math
from dataclasses import dataclass
from pathlib import Path

from scripts.manifest import CORPUS, Model, Shapes

BATCHES = {"batch1": 1, "batch2": 2, "batch4": 4, "batch8": 8, "batch32": 32, "texts": 32}
SCALES = {"quarter": 1 / 4, "fourfold": 4}
LARGEST_STRIDE = 32


@dataclass(frozen=True)
class Inputs:
    """The inputs of one size."""

    shapes: Shapes
    maker: str
    sample: Path
    """The held-out input that is timed."""
    calibration: Path
    """A folder of other inputs of this size, to tune on."""


def resized(model: Model, size: str) -> Inputs | None:
    """The model's inputs at a size in BATCHES or SCALES, or at its `own`. None if it takes no such size.

    `texts` is a batch of texts of mixed length, padded to the longest.
    """
    if size == "own":
        shapes = model.shapes
    elif size in BATCHES:
        shapes = _with_batch(model, BATCHES[size])
    elif not (shapes := _scaled(model, SCALES[size])):
        return None
    maker = "text.mixed_lengths" if size == "texts" else model.inputs
    if (shapes, maker) == (model.shapes, model.inputs):
        return Inputs(shapes, maker, model.sample, model.calibration)
    stem = f"{model.name}.{size}"
    return Inputs(shapes, maker, CORPUS / f"{stem}.npz", CORPUS / f"{stem}.calibration")


def _sizes(model: Model) -> dict[str, list[tuple[int, int]]]:
    """Each axis of each input at the model's two sizes. An axis is free where they differ."""
    return {
        name: list(zip(shape, model.other_shapes[name], strict=True)) for name, shape in model.shapes.items()
    }


def _batch_axis(model: Model) -> tuple[int, int]:
    return next(iter(_sizes(model).values()))[0]


def _with_batch(model: Model, batch: int) -> Shapes:
    return {
        name: [batch if axis == _batch_axis(model) else axis[0] for axis in axes]
        for name, axes in _sizes(model).items()
    }


def _scaled(model: Model, factor: float) -> Shapes | None:
    """The shapes with `factor` times the area or length, as near as the model's strides allow."""
    sizes = _sizes(model)
    free = {
        name: [axis for axis in axes if axis[0] not in (1, axis[1]) and axis != _batch_axis(model)]
        for name, axes in sizes.items()
    }
    if model.fixed_length or not any(free.values()):
        return None
    longest = max(size for axes in free.values() for size, _ in axes)

    def scale(name: str, size: int, other: int) -> int:
        if len(free[name]) == 1:  # lengths move together, so that a cache stays one token short of its mask
            return size + round((factor - 1) * longest)
        stride = math.gcd(size, other, LARGEST_STRIDE)
        return round(size * math.sqrt(factor) / stride) * stride

    return {
        name: [scale(name, *axis) if axis in free[name] else axis[0] for axis in axes]
        for name, axes in sizes.items()
    }
