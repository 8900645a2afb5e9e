"""Convolutions that compute their output channels in several parts."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_ir import Node, Value

from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.sample_shapes import sample_shape
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.slicing import span
from onnxopt.graph.values import FLOAT, constant, is_pinned, only_reader, readers, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import Convolution, as_convolution, stored_bias, total
from onnxopt.rules.conv.epilogue import Epilogue, epilogue_of

_SLICES = {"32 channels": 32, "64 channels": 64}
# A tensor with fewer numbers stays in the cache as it is.
_LARGE_TENSOR = 2**20
_MOST_SLICES = 16


@dataclass(frozen=True)
class _Step:
    """A dense or depthwise Conv and its epilogue, of which any run of channels can be computed alone."""

    layer: Layer
    epilogue: Epilogue

    def part(self, g: Builder, x: Value, channels: slice) -> Value:
        """These channels of the result. If the Conv is depthwise, x holds just the same channels."""
        weights, bias = constant(self.layer.weight), stored_bias(self.layer)
        assert weights is not None
        group = len(weights[channels]) if self.layer.groups > 1 else None
        bias = None if bias is None else bias[channels]
        result = g.op("Conv", x, weights[channels], bias, like=self.layer.node, group=group)
        return self.epilogue.build(g, result, lambda vector: vector[channels, None, None])

    def consume(self, g: Builder) -> None:
        g.consume(self.layer.node, *self.epilogue.nodes)


def _step(node: Node | None, *, is_depthwise: bool = False) -> _Step | None:
    layer = as_layer(node) if kind(node) == "Conv" else None
    if layer is None or layer.weight.dtype != FLOAT or len(layer.stored_shape) != 4:
        return None
    one_each = 1 < layer.groups == layer.in_channels == layer.out_channels
    fits = one_each if is_depthwise else layer.groups == 1
    return _Step(layer, epilogue_of(layer.node.outputs[0], with_residuals=False)) if fits else None


def is_as_fast_in_parts(g: Builder, conv: Convolution, counts: Sequence[int]) -> bool:
    """Whether Convs with these numbers of output channels run as well as one with all of them."""
    least = g.target.channel_block * (1 if conv.is_pointwise else 2)
    return conv.axes == 2 and all(n >= least and n % g.target.channel_block == 0 for n in counts)


@rule(op("Conv", "x", name="node"), stage=Stage.RUNTIME)
def split_before_conv(g: Builder, node: Node, x: Value) -> Outcome:
    """Split(f(Conv(x, [a; b]))) = f(Conv(x, a)), f(Conv(x, b)), for elementwise f and parts of whole blocks.

    A Split or a Slice of channels leaves the blocked layout, and so does any Concat of its results.
    """
    conv, step = as_convolution(node), _step(node)
    if conv is None or step is None or not (wanted := _channel_runs(step.epilogue.result)):
        return None
    if not any(kind(reader) == "Conv" for value in wanted for reader in readers(value)):
        return None
    whole, count = step.epilogue.result, conv.layer.out_channels
    bounds = sorted({0, count, *(bound for run in wanted.values() for bound in run)})
    runs = list(itertools.pairwise(bounds))
    if len(runs) < 2 or not set(runs).issuperset(wanted.values()):
        return None
    if not is_as_fast_in_parts(g, conv, [end - start for start, end in runs]):
        return None
    parts = {run: step.part(g, x, slice(*run)) for run in runs}
    replacements = {value: parts[run] for value, run in wanted.items()}
    if any(kind(reader) == "Concat" for reader in readers(whole)):
        replacements[whole] = g.op("Concat", *parts.values(), axis=1)
    step.consume(g)
    return g.replace_values(replacements)


def _channel_runs(image: Value) -> dict[Value, tuple[int, int]]:
    """The start and the end of each run of channels that is cut from the image.

    There are none unless all its other readers are Concats of channels, which can take it in parts.
    """
    runs: dict[Value, tuple[int, int]] = {}
    for node in readers(image):
        if node.graph is not image.graph:
            return {}
        if kind(node) == "Slice" and (cut := span(node)) is not None and cut.axis == 1:
            if not (isinstance(cut.start, int) and isinstance(cut.end, int)):
                return {}
            runs[node.outputs[0]] = (cut.start, cut.end)
        elif kind(node) not in ("Concat", "Split") or operand(node, "axis") % 4 != 1:
            return {}
        elif kind(node) == "Split":
            bounds = itertools.accumulate((static_dim(value, 1) or 0 for value in node.outputs), initial=0)
            runs.update(zip(node.outputs, itertools.pairwise(bounds), strict=True))
    return {} if is_pinned(image) else runs


@rule(op("Conv", "x", name="node"), stage=Stage.CHOICE, variants=list(_SLICES))
def hidden_channels_in_slices(g: Builder, node: Node, x: Value, variant: str) -> Outcome:
    """An expanding Conv, a depthwise Conv and a 1x1 Conv run on one slice of the hidden channels at a time.

    The hidden tensors of a large image then stay in the cache. The last Conv adds the slices up, or else a
    Concat joins them. One of the two later Convs may be missing.
    """
    width, first = _SLICES[variant], _step(node)
    if first is None or not max(width, first.layer.in_channels) < first.layer.out_channels:
        return None
    count, shape = first.layer.out_channels, sample_shape(g, node.outputs[0])
    if count > _MOST_SLICES * width or (shape is not None and math.prod(shape) < _LARGE_TENSOR):
        return None
    depthwise = _step(only_reader(first.epilogue.result), is_depthwise=True)
    steps = [first] if depthwise is None else [first, depthwise]
    reader = only_reader(steps[-1].epilogue.result)
    last = as_convolution(reader) if reader is not None and kind(reader) == "Conv" else None
    last = last if last is not None and last.is_pointwise else None
    if depthwise is None and last is None:
        return None
    for step in steps:
        step.consume(g)
    slices = [slice(start, start + width) for start in range(0, count, width)]
    hidden = [functools.reduce(lambda value, step: step.part(g, value, each), steps, x) for each in slices]
    if last is None:
        return g.replace_values({steps[-1].epilogue.result: g.op("Concat", *hidden, axis=1)}, note=variant)
    terms = (
        g.op("Conv", value, last.weights()[:, channels], None if channels.start else last.bias())
        for value, channels in zip(hidden, slices, strict=True)
    )
    g.consume(last.layer.node)
    return g.replace_values({last.layer.node.outputs[0]: total(g, terms)}, note=variant)
