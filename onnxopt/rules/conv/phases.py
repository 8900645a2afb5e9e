"""Convolutions that compute several neighbouring pixels as channels, and then interleave them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.phases import as_phases, cropped, interleaved
from onnxopt.analysis.resize import repeat_factors, repeated
from onnxopt.analysis.rounding import reorders
from onnxopt.analysis.sizes import size_of
from onnxopt.graph.nodes import first_input, kind
from onnxopt.graph.values import Array, only_reader, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import (
    NEEDS_OPSET_11,
    Convolution,
    as_convolution,
    channels_first,
    channels_last,
)

_FOLDS = {
    f"{channels} channels by {name}": (channels, axis)
    for channels in (16, 32, 64)
    for name, axis in (("rows", -2), ("columns", -1))
}


@rule(op("Conv", name="node"), stage=Stage.CHOICE, variants=list(_FOLDS))
def fold_pixels_into_channels(g: Builder, node: Node, variant: str) -> Outcome:
    """A Conv with few output channels computes s neighbouring rows or columns at once, as s times as many.

    The runtime works on whole blocks of channels, so the added ones are nearly free.
    """
    conv, (channels, axis) = as_convolution(node), _FOLDS[variant]
    if conv is None or conv.axes > 2 or conv.axes < -axis or conv.layer.out_channels > min(16, channels // 2):
        return None
    count, geometry = channels // conv.layer.out_channels, conv.window
    stride, taps = geometry.strides[axis], geometry.kernel[axis]
    widening = (count - 1) * stride
    too_few = (static_dim(conv.result, axis) or count) < count
    # The work grows with the wider kernel, and shrinks at best with the number of pixels at a time.
    if geometry.dilations[axis] > 1 or too_few or (taps + widening) * channels > 0.8 * taps * count * 32:
        return None
    if g.opset < 11:
        return NEEDS_OPSET_11
    phases = [count if each == axis else 1 for each in range(-conv.axes, 0)]

    after = [
        pad + (phase - 1) * step
        for pad, phase, step in zip(geometry.after, phases, geometry.strides, strict=True)
    ]
    wide = _phased(
        g,
        conv,
        conv.x,
        _shifted_copies(g, conv.weights(), axis, np.arange(count) * stride),
        phases,
        pads=[*geometry.before, *after],
        strides=np.multiply(geometry.strides, phases),
        dilations=geometry.dilations,
    )
    slack = geometry.before[axis] + geometry.after[axis] - taps + stride
    length = g.op("Div", g.op("Add", size_of(g, conv.x, [axis]), [slack]), [stride])
    exact = g.op("Slice", wide, starts=[0], ends=length, axes=[axis - 1])
    return conv.replace(g, channels_first(g, exact, conv.axes), note=variant)


def _shifted_copies(g: Builder, weights: Array, axis: int, shifts: Array) -> Value:
    """The kernel moved along an axis by each shift, stacked as filters. It is spelled out only at load."""
    axis, widening = axis % weights.ndim, int(shifts[-1])
    margins = [widening * (each == axis) for each in range(weights.ndim)]
    padded = g.op("Pad", g.constant(weights), pads=margins * 2)
    places = g.op("Add", widening - shifts[:, None], np.arange(weights.shape[axis] + widening))
    others = [each for each in range(weights.ndim + 1) if each != axis]
    copies = g.op("Transpose", g.op("Gather", padded, places, axis=axis), perm=[axis, *others])
    return g.op("Reshape", copies, [-1, *np.add(weights.shape, margins)[1:]])


@rule(op("ConvTranspose", name="node"), stage=Stage.CHOICE)
def transposed_as_conv(g: Builder, node: Node) -> Outcome:
    """ConvTranspose(x, stride=s) = the s phases of a Conv with a kernel s times shorter, interleaved."""
    conv, phases = as_convolution(node), as_phases(node)
    if conv is None or phases is None:
        return None
    wide = _phased(g, conv, conv.x, phases.weights(conv.weights()), phases.counts, pads=phases.window.pads)
    return conv.replace(g, channels_first(g, cropped(g, wide, phases.before, phases.after), conv.axes))


@rule(op("Conv", op({"Resize", "Concat"}), name="node"), stage=Stage.CHOICE)
@reorders()
def conv_before_resize(g: Builder, node: Node) -> Outcome:
    """Conv(Resize(x), w) = the phases of a Conv of x with sums of w, interleaved, for a nearest Resize.

    Each tap that reads the same pixel of x is one product instead of many. Of a Concat, the inputs that are
    not resized keep a Conv of their own.
    """
    conv = as_convolution(node)
    if conv is None or conv.axes != 2 or max(*conv.window.strides, *conv.window.dilations) > 1:
        return None
    parts, counts = zip(*((part, weights.shape[1]) for part, weights in conv.shares()), strict=True)
    resizes = {part: found for part in parts if (found := _doubling(part)) is not None}
    if not resizes or min(conv.window.kernel) == 1:
        return None
    is_small = np.repeat([part in resizes for part in parts], counts)
    small = _concat(g, [repeated(g, *resizes[part]) for part in parts if part in resizes])
    weights, pads, crop = _halved(conv.weights()[:, is_small], conv)
    is_whole = bool(is_small.all())
    wide = _phased(g, conv, small, weights, (2, 2), finish=is_whole, pads=pads)
    result = channels_first(g, cropped(g, wide, *crop), 2)
    if not is_whole:
        rest = _concat(g, [part for part in parts if part not in resizes])
        own = g.op("Conv", rest, conv.weights()[:, ~is_small], conv.bias(), like=node)
        result = conv.activate(g, g.op("Add", own, result))
    return conv.replace(g, result)


def _doubling(value: Value) -> tuple[Value, Array] | None:
    """x and factors such that value is x repeated by them, and then by 2 along H and W."""
    resize = value.producer()
    if resize is None or kind(resize) != "Resize" or only_reader(value) is None:
        return None
    factors = repeat_factors(resize, first_input(resize))
    if factors is None or (factors[2:] % 2).any():
        return None
    return first_input(resize), factors / np.array([1, 1, 2, 2], np.float32)


def _halved(weights: Array, conv: Convolution) -> tuple[Array, list[int], tuple[list[int], list[int]]]:
    """The four phases' weights, the padding, and how much to crop before and after.

    Windows start on an even pixel of the doubled image, so that an odd kernel covers the fewest of x's.
    """
    geometry, merges, before, after, lead, trail = conv.window, [], [], [], [], []
    for taps, first, last in zip(geometry.kernel, geometry.before, geometry.after, strict=True):
        short = taps // 2 + 1
        merges.append([np.eye(short)[(phase + np.arange(taps)) // 2] for phase in (0, 1)])
        before.append(math.ceil(first / 2))
        lead.append(2 * before[-1] - first)
        # Past the last pixel of x, the result has last - taps + 1 more pixels, and the Conv must reach them.
        after.append(max(0, math.ceil((last - taps + 1) / 2) + short - 1))
        trail.append(2 * (after[-1] - short + 1) - (last - taps + 1))
    phases = [
        np.einsum("kcyx,yi,xj->kcij", weights, rows, columns, optimize=True)
        for rows, columns in itertools.product(*merges)
    ]
    return np.concatenate(phases).astype(np.float32), before + after, (lead, trail)


def _concat(g: Builder, parts: Sequence[Value]) -> Value:
    return parts[0] if len(parts) == 1 else g.op("Concat", *parts, axis=1)


def _phased(
    g: Builder,
    conv: Convolution,
    x: Value,
    weights: Array | Value,
    phases: Sequence[int],
    *,
    finish: bool = True,
    **settings: Any,
) -> Value:
    """A Conv whose channels are [*phase, channel], interleaved, and channels last.

    With `finish`, the bias and the activation of `conv` go in too.
    """
    bias, channels = conv.bias() if finish else None, conv.layer.out_channels
    wide = g.op("Conv", x, weights, None if bias is None else np.tile(bias, math.prod(phases)), **settings)
    wide = conv.activate(g, wide) if finish else wide
    return interleaved(g, channels_last(g, wide, conv.axes), phases, channels)
