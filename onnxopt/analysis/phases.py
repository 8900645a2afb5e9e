"""Phases: neighbouring pixels that a Conv computes as channels, and that are then interleaved."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.sizes import size_of
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.slicing import TO_THE_END
from onnxopt.graph.values import Array
from onnxopt.graph.window import Window, window
from onnxopt.rewrite import Builder


@dataclass(frozen=True)
class Phases:
    """A ConvTranspose as a Conv with a shorter kernel, whose channels are [*phase, channel]."""

    # Along each axis: the phases, and the taps that each has.
    counts: tuple[int, ...]
    taps: tuple[int, ...]
    # The pixels to crop from the interleaved result.
    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def window(self) -> Window:
        """That of the Conv."""
        ones, pads = (1,) * len(self.taps), tuple(count - 1 for count in self.taps)
        return Window(self.taps, ones, ones, pads, pads)

    def weights(self, original: Array) -> Array:
        """The Conv's weights, from the ConvTranspose's as [output channel, input channel, *kernel]."""
        missing = np.multiply(self.taps, self.counts) - original.shape[2:]
        full = np.pad(original, [(0, 0), (0, 0), *((0, more) for more in missing)])
        # Along each axis, tap t·s + p is tap t of phase p, and a Conv meets the taps in reverse.
        split = full.reshape(*full.shape[:2], *np.stack([self.taps, self.counts], axis=1).flat)
        tap_axes = tuple(range(2, split.ndim, 2))
        phases = np.flip(split, tap_axes).transpose(*range(3, split.ndim, 2), 0, 1, *tap_axes)
        return phases.reshape(-1, full.shape[1], *self.taps)


def as_phases(node: Node) -> Phases | None:
    """The phases of an ungrouped, undilated ConvTranspose over one or two axes, with explicit padding."""
    geometry = window(node) if kind(node) == "ConvTranspose" else None
    if geometry is None or len(geometry.kernel) > 2 or max(geometry.dilations) > 1:
        return None
    if operand(node, "group") != 1 or operand(node, "output_shape"):
        return None
    extra, strides = operand(node, "output_padding") or [0] * len(geometry.kernel), geometry.strides
    ends = [k + more - pad for k, more, pad in zip(geometry.kernel, extra, geometry.after, strict=True)]
    taps = tuple(math.ceil(max(k, end) / s) for k, end, s in zip(geometry.kernel, ends, strides, strict=True))
    after = tuple(count * s - end for count, s, end in zip(taps, strides, ends, strict=True))
    return Phases(strides, taps, geometry.before, after)


def interleaved(g: Builder, image: Value, phases: Sequence[int], channels: int) -> Value:
    """A channels-last image whose channels are [*phase, channel], with each phase at its own pixel."""
    size = size_of(g, image, range(len(phases) + 1))
    if len(phases) == 2 and phases[0] > 1:
        split = g.op("Reshape", image, [0, 0, 0, phases[0], phases[1] * channels])
        image = g.op("Transpose", split, perm=[0, 1, 3, 2, 4])
    return g.op("Reshape", image, g.op("Concat", g.op("Mul", size, [1, *phases]), [channels], axis=0))


def cropped(g: Builder, image: Value, before: Sequence[int], after: Sequence[int]) -> Value:
    """A channels-last image without so many pixels before and after, along each spatial axis."""
    if not any(before) and not any(after):
        return image
    ends = [-count or TO_THE_END for count in after]
    return g.op("Slice", image, starts=list(before), ends=ends, axes=range(1, len(ends) + 1))
