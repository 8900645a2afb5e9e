"""Statistics of the activations. Each sample's are reduced at once, as they can fill the memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.layer import Layer
from onnxopt.analysis.phases import as_phases
from onnxopt.analysis.work import Shape
from onnxopt.check.compare import SENTINEL
from onnxopt.graph.io.source import Source
from onnxopt.graph.values import Array, name_of, static_dim
from onnxopt.graph.window import Window, window
from onnxopt.job import Job
from onnxopt.runtime.exposing import expose
from onnxopt.runtime.loading import Probes, probed
from onnxopt.runtime.process import Feed, Runnable

# The rows that are kept of each value, and for int4, whose error compensation gains from more.
_ROWS, _ROWS_FOR_INT4 = 1536, 4096
# Those of all values together are to fit in this many bytes, unless that leaves fewer than the least.
_MOST_BYTES, _LEAST_ROWS = 2**30, 512


@dataclass
class ActivationStats:
    """One value over the calibration samples."""

    # One for each sample. None where the value was empty, or its branch did not run.
    shapes: list[Shape | None] = field(default_factory=list)
    # Its shape on the input that is timed, likewise.
    when_timed: Shape | None = None
    _rows: list[Array] = field(default_factory=list)
    _peaks: list[Array] = field(default_factory=list)

    @classmethod
    def pooled(cls, parts: Sequence[ActivationStats]) -> ActivationStats:
        """Values with the same channels, as one."""
        return cls(
            [shape for part in parts for shape in part.shapes],
            next((part.when_timed for part in parts if part.is_timed), None),
            [rows for part in parts for rows in part._rows],
            [peak for part in parts for peak in part._peaks],
        )

    def only_with(self, other: ActivationStats) -> ActivationStats:
        """The value as a reader sees it that runs only when the `other` value is made."""
        if not other.count:
            return other
        shapes = [
            own if made is not None else None for own, made in zip(self.shapes, other.shapes, strict=True)
        ]
        return replace(self, shapes=shapes, when_timed=self.when_timed if other.is_timed else None)

    def halves(self) -> list[ActivationStats]:
        """The rows and peaks of each half of the samples. One sample has no halves."""
        if not (cut := len(self._rows) // 2):
            return []
        parts = (self._rows[:cut], self._peaks[: 2 * cut]), (self._rows[cut:], self._peaks[2 * cut :])
        return [ActivationStats(_rows=rows, _peaks=peaks) for rows, peaks in parts]

    @property
    def is_timed(self) -> bool:
        return self.when_timed is not None

    @property
    def timed_shape(self) -> Shape:
        """Its shape on the input that is timed, or else on the first sample that reached it."""
        return next(shape for shape in (self.when_timed, *self.shapes) if shape is not None)

    @property
    def row_count(self) -> int:
        return sum(map(len, self._rows))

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
        return sum(int(np.prod(shape)) for shape in self.shapes if shape is not None)

    @property
    def is_usable(self) -> bool:
        """Whether it was seen, with the same channels each time and with no mask or overflow in them."""
        return len({len(peak) for peak in self._peaks}) == 1 and bool(np.abs(self.peaks).max() < SENTINEL)

    def observe(self, data: Array, axis: int, count: int, rng: np.random.Generator) -> None:
        self.shapes.append(_shape(data))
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
    # For some values that belong together, the first item of their batch, on the sample where it is largest.
    excerpts: Mapping[tuple[Value, ...], Sequence[Array]] = field(default_factory=dict)


def calibrate(
    job: Job,
    file: Source,
    feeds: Sequence[Feed],
    watched: Collection[tuple[Value, int]],
    convs: Sequence[Layer],
    together: Sequence[tuple[Value, ...]] = (),
) -> Calibration:
    """Observe each value along its channel axis, and the input of each Conv through its window.

    An excerpt is kept of each group of watched values in `together`.
    """
    rng, activations = np.random.default_rng(0), {key: ActivationStats() for key in watched}
    patches: dict[Layer, list[Array]] = {conv: [] for conv in convs}
    excerpts: dict[tuple[Value, ...], list[Array]] = {group: [] for group in together}
    channels = sum(static_dim(value, axis) or 1 for value, axis in activations)
    most = _ROWS_FOR_INT4 if job.options.precision_spec.has_int4 else _ROWS
    rows = min(most, max(_LEAST_ROWS, _MOST_BYTES // (4 * channels or 1)))
    model, names = _exposing(file, {name_of(value) for value, _ in watched})
    with job.runtime.session(model, optimized=False, threads=job.options.threads) as session:
        for index, feed in enumerate(feeds):
            job.progress(f"{job.options.precision}: calibrating on sample {index + 1} of {len(feeds)}")
            found = session.run(feed)
            for (value, axis), stats in activations.items():
                # What a small sample leaves of its share goes to the larger ones that follow.
                count = (rows - stats.row_count) // (len(feeds) - index)
                stats.observe(found[names[name_of(value)]], axis, count, rng)
            for conv, drawn in patches.items():
                if (data := found[names[name_of(conv.x)]]).size:
                    drawn.append(_patches(data, _geometry(conv), rows // len(feeds), rng))
            for group, kept in excerpts.items():
                whole = [found[names[name_of(value)]] for value in group]
                if all(data.size for data in whole) and (not kept or whole[-1][0].size > kept[-1].size):
                    kept[:] = [data[0].copy() for data in whole]
        found = session.run(job.workload.main.feed)
        for (value, _), stats in activations.items():
            stats.when_timed = _shape(found[names[name_of(value)]])
    joined = {conv: np.concatenate(drawn) for conv, drawn in patches.items() if drawn}
    return Calibration(activations, joined, excerpts)


def _exposing(file: Source, values: Collection[str]) -> tuple[Runnable, dict[str, str]]:
    """The model with these values as outputs, those in subgraphs too, and the name of each one's output."""
    proto = probed(file, Probes(is_random=True))
    names = {name: name for name in sorted(values)} | expose(proto, values)
    present = {info.name for info in proto.graph.output}
    for name in (name for name in names.values() if name not in present):
        proto.graph.output.add(name=name)
    return Runnable(proto.SerializeToString(), file.folder), names


def _shape(data: Array) -> Shape | None:
    return data.shape if data.size else None


def _geometry(conv: Layer) -> Window:
    """The Conv's window. Padding that depends on the size is left out, as few windows lie at the border."""
    if (phases := as_phases(conv.node)) is not None:
        return phases.window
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
