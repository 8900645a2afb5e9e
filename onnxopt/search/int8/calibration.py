"""Statistics of the activations. Each sample's are reduced at once, as they can fill the memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.layer import Layer
from onnxopt.check.compare import SENTINEL
from onnxopt.graph.io.source import Source
from onnxopt.graph.values import Array, name_of
from onnxopt.graph.window import Window, window
from onnxopt.job import Job
from onnxopt.runtime.loading import Probes, runnable
from onnxopt.runtime.process import Feed

_ROWS = 1536


@dataclass
class ActivationStats:
    """One value over the calibration samples."""

    # One for each sample.
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    _rows: list[Array] = field(default_factory=list)
    _peaks: list[Array] = field(default_factory=list)

    @property
    def rows(self) -> Array:
        """[position, channel], at random positions."""
        return np.concatenate(self._rows)

    @property
    def peaks(self) -> Array:
        """[2 · sample, channel]: each channel's least and greatest in each sample."""
        return np.stack(self._peaks)

    @property
    def count(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes)

    @property
    def is_usable(self) -> bool:
        """Whether it was seen, with the same channels each time and with no mask or overflow in them."""
        return len({len(peak) for peak in self._peaks}) == 1 and bool(np.abs(self.peaks).max() < SENTINEL)

    def observe(self, data: Array, axis: int, count: int, rng: np.random.Generator) -> None:
        self.shapes.append(data.shape)
        if data.size and data.ndim >= 2:
            cube = data.reshape(int(np.prod(data.shape[:axis])), data.shape[axis], -1)
            positions = len(cube) * cube.shape[2]
            first, last = np.divmod(rng.choice(positions, min(count, positions), False), cube.shape[2])
            self._rows.append(cube[first, :, last])
            self._peaks += [cube.min((0, 2)), cube.max((0, 2))]


@dataclass(frozen=True)
class Calibration:
    """What the calibration samples showed."""

    # By value, and the axis of its channels.
    activations: Mapping[tuple[Value, int], ActivationStats]
    # For each Conv, [position, channel, kernel position]: what its kernel sees at random positions.
    patches: Mapping[Layer, Array]


def calibrate(
    job: Job,
    file: Source,
    feeds: Sequence[Feed],
    watched: Collection[tuple[Value, int]],
    convs: Sequence[Layer],
) -> Calibration:
    """Observe each value along its channel axis, and the input of each Conv through its window."""
    rng, count = np.random.default_rng(0), _ROWS // len(feeds)
    activations = {key: ActivationStats() for key in watched}
    patches: dict[Layer, list[Array]] = {conv: [] for conv in convs}
    probes = Probes(outputs=tuple(dict.fromkeys(name_of(value) for value, _ in watched)), is_random=True)
    with job.runtime.session(runnable(file, probes), optimized=False, threads=job.options.threads) as session:
        for feed in feeds:
            found = session.run(feed)
            for (value, axis), activation in activations.items():
                activation.observe(found[name_of(value)], axis, count, rng)
            for conv, drawn in patches.items():
                if (data := found[name_of(conv.x)]).size:
                    drawn.append(_patches(data, _geometry(conv), count, rng))
    return Calibration(activations, {conv: np.concatenate(drawn) for conv, drawn in patches.items() if drawn})


def _geometry(conv: Layer) -> Window:
    """The Conv's window. Padding that depends on the size is left out, as few windows lie at the border."""
    kernel = conv.stored_shape[2:]
    ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
    return window(conv.node) or Window(kernel, ones, ones, zeros, zeros)


def _patches(data: Array, geometry: Window, count: int, rng: np.random.Generator) -> Array:
    """[position, channel, kernel position]: the data under the window, at up to `count` random positions."""
    lengths = np.array(data.shape[2:])
    starts = np.maximum(lengths + geometry.before + geometry.after - geometry.spans + 1, 1)
    positions = len(data) * int(starts.prod())
    batch, *corner = np.unravel_index(
        rng.choice(positions, min(count, positions), False), (len(data), *starts)
    )
    offsets = np.indices(geometry.kernel).reshape(len(lengths), -1).T * geometry.dilations - geometry.before
    where = np.stack(corner, -1)[:, None] + offsets
    inside = ((where >= 0) & (where < lengths)).all(-1, keepdims=True)
    seen = np.moveaxis(data, 1, -1)[batch[:, None], *np.moveaxis(np.clip(where, 0, lengths - 1), -1, 0)]
    return np.asarray((seen * inside).swapaxes(1, 2))
