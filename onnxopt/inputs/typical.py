"""The sizes that a model is likely to be used at, going by its metadata and by the kind of its inputs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from onnx_ir import Value

from onnxopt.analysis.work import multiply_adds
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import input_at, kind
from onnxopt.graph.ops import CONVOLUTIONS
from onnxopt.graph.shapes.evaluation import DimEvaluator, free_symbols
from onnxopt.graph.values import Dim, dims, is_float, name_of, static_dim
from onnxopt.inputs.axes import Assignment, Axes, Axis

_IMAGE_SIZE_KEYS = re.compile(r"imgsz|(im|img|image|input)_?(size|shape)")
_SAMPLE_RATE_KEYS = re.compile(r"(sample|sampling)_?rate|sr")
_AUDIO_NAMES = re.compile(r"audio|wav|speech|pcm|input_values")
_SPECTROGRAM_NAMES = re.compile(r"mel|spec|fbank|audio|speech")
_STATE_NAMES = re.compile(r"state|cache|^[hc]0?$")

_AUDIO_SECONDS, _SAMPLE_RATE, _FRAME_RATE, _MEL_BANDS = 5, 16000, 100, 80
# What a streaming model takes in one call, in samples.
_CHUNK = 512
_DETECTOR_SIDE = 640
# A size that is only our guess must not make each run take seconds.
_MOST_MULTIPLY_ADDS, _MOST_ELEMENTS = 2**36, 2**26


def typical_sizes(model: Model, axes: Axes) -> Assignment:
    """Sizes for those free axes about which there is a hint."""
    metadata = {key.lower(): text for key, text in model.ir.metadata_props.items()}
    stated = _image_sizes(axes, _numbers_under(_IMAGE_SIZE_KEYS, metadata))
    rate = next(iter(_numbers_under(_SAMPLE_RATE_KEYS, metadata)), _SAMPLE_RATE)
    guessed = dict(_audio_lengths(model, axes, rate))
    if any(kind(node) == "NonMaxSuppression" for node in model.nodes()):
        guessed |= _image_sizes(axes, [_DETECTOR_SIDE])
    guessed = {peer: size for axis, size in guessed.items() for peer in _sharing(axis, axes)}
    for sizes in (guessed | stated, stated):
        if sizes and _is_affordable(model, axes, sizes, leeway=8 if sizes == stated else 1):
            return sizes
    return {}


def _numbers_under(keys: re.Pattern[str], metadata: Mapping[str, str]) -> list[int]:
    text = next((text for key, text in metadata.items() if keys.fullmatch(key)), "")
    return [int(number) for number in re.findall(r"(?<![-.\d])[1-9]\d{0,5}(?!\d)", text)]


def _sharing(axis: Axis, axes: Axes) -> list[Axis]:
    """The axis, its peers, and the last axis of a mask."""
    masks = [each for each in axes.free if each.mentions("mask") and each.from_end == 1]
    return axes.peers(axis) + (masks if axis.rank < 4 else [])


def _image_sizes(axes: Axes, numbers: Sequence[int]) -> Assignment:
    """The height and the width of each image, from numbers such as [640], [480, 640] or [1, 3, 480, 640]."""
    sides = [number for number in numbers if number > 4][-2:]
    sizes: Assignment = {}
    for name, declared in axes.declared.items():
        spatial = [axis for axis in axes.free if axis.input == name]
        if sides and len(spatial) >= 2 and len(declared) >= 3:
            sizes |= dict(zip(spatial[-2:], (sides[0], sides[-1]), strict=True))
    return sizes


def _audio_lengths(model: Model, axes: Axes, rate: int) -> Iterator[tuple[Axis, int]]:
    values = {name_of(value): value for value in model.required_inputs}
    is_streaming = any(_STATE_NAMES.search(name.lower()) for name in values)
    for axis in axes.free if not axes.cache else ():
        static = [dim for dim in axes.declared[axis.input] if isinstance(dim, int)]
        is_alone = sum(other.input == axis.input for other in axes.free) == 1
        if not (is_alone and is_float(values[axis.input])) or _STATE_NAMES.search(axis.input.lower()):
            continue
        if max(static, default=1) <= 2:
            if _AUDIO_NAMES.search(axis.input.lower()) or _is_filtered(model, axis) or is_streaming:
                yield axis, _CHUNK if is_streaming else _AUDIO_SECONDS * rate
        elif not is_streaming and (_MEL_BANDS in static or _SPECTROGRAM_NAMES.search(axis.input.lower())):
            yield axis, _AUDIO_SECONDS * _FRAME_RATE


def _is_filtered(model: Model, axis: Axis) -> bool:
    """Whether an STFT, or a convolution of one or two channels, runs along the axis."""
    for node in model.nodes():
        x = input_at(node, 0)
        is_filter = kind(node) in CONVOLUTIONS and (static_dim(input_at(node, 1), 1) or 3) <= 2
        if (is_filter or kind(node) == "STFT") and axis.symbol in free_symbols(*dims(x) or ()):
            return True
    return False


def _is_affordable(model: Model, axes: Axes, sizes: Assignment, leeway: int) -> bool:
    symbols: dict[Dim, int] = {a.symbol: sizes.get(a, 1) for a in axes.all if a.symbol is not None}
    evaluate = DimEvaluator(axes.fixed | symbols)

    def shape_of(value: Value) -> tuple[int, ...]:
        return tuple(max(1, evaluate(dim) or 1) for dim in dims(value) or ())

    nodes = list(model.nodes())
    largest = max((math.prod(shape_of(value)) for node in nodes for value in node.outputs), default=0)
    work = sum(multiply_adds(node, shape_of) for node in nodes)
    return largest <= leeway * _MOST_ELEMENTS and work <= leeway * _MOST_MULTIPLY_ADDS
