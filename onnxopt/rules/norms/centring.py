"""Layer norms as RMS norms, whose kernel takes half the time, on a stream whose mean is 0 by construction."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.analysis.moments import Norm, layer_norm_of
from onnxopt.analysis.normalizing import normalized
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import kind, upstream
from onnxopt.graph.values import FLOAT, Array, constant, is_constant, only_reader, rank, readers, static_dim
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rewrite.builder import Unavailable
from onnxopt.rules.norms.affines import fan_after
from onnxopt.rules.norms.channels import Channels
from onnxopt.rules.norms.streams import Stream, stream_at
from onnxopt.text import counted

# Beside wider layers, the norms take too little time to be worth a copy of the weights.
_MOST_CHANNELS = 1024
# Of narrower rows, both kernels take about as long.
_LEAST_CHANNELS = 16
# Centring a value at run time costs up to what this many norms save.
_NORMS_FOR_A_PASS = 2


@rule(op({"LayerNormalization", "ReduceMean"}, "x", name="reader"), stage=Stage.RUNTIME)
@reorders()
def centre_residual_stream(g: Builder, reader: Node, x: Value) -> Outcome:
    """LayerNorm(Σ W·h + b) = RMSNorm(Σ W′·h + b′), where W′ and b′ have a mean of 0 over the outputs.

    That is SliceGPT's first step. What no layer writes into the stream, such as embeddings, is centred as it
    enters. The layers that read a norm take its shift into their biases.
    """
    seen: set[Value] = g.memo.setdefault(centre_residual_stream, set())
    if x in seen or x.dtype != FLOAT or not _LEAST_CHANNELS <= (static_dim(x, -1) or 0) <= _MOST_CHANNELS:
        return None
    if g.options.precision_spec.stores_fp16 or x.graph is not g.graph or layer_norm_of(x, reader) is None:
        return None
    stream = stream_at(Channels(x, (rank(x) or 0) - 1))
    seen.update(norm.x for norm in stream.norms)
    weighted = _with_weights(stream)
    cheaper = [norm for norm in stream.norms if norm.x in weighted and _gains_as_rms(g, norm, stream)]
    if not cheaper:
        return None
    writer = _StreamWriter(g, stream)
    if len(cheaper) <= _NORMS_FOR_A_PASS * writer.passes:
        return Declined("too much of what its input sums up would have to be centred in each run")
    return g.replace_values(writer.rewritten(cheaper), note=counted(len(cheaper), "norm"))


def _parameters(norm: Norm) -> tuple[Array, Array]:
    found = norm.parameters(norm.axes)
    assert found is not None
    return found


def _gains_as_rms(g: Builder, norm: Norm, stream: Stream) -> bool:
    """Whether the runtime would run it as one RMS kernel, with no Add of a shift after it."""
    scale, shift = _parameters(norm)
    if not g.has("RMSNormalization") and not _is_fused_when_spelled_out(norm, scale, stream):
        return False
    if not shift.any():
        return True
    fan = fan_after(Channels(norm.result, norm.axes[0]))
    return fan is not None and fan.objection_to(shift) is None


def _with_weights(stream: Stream) -> set[Value]:
    """The values into each of whose rows a layer or a constant goes.

    Without one, a row may hold one number throughout. Centring it at run time leaves the rounding error of
    its mean, which an RMS norm would magnify.
    """
    values = {each.value for each in (*stream.members, *stream.inflows)}
    found = {value for value in values if is_constant(value) or as_layer(value.producer())}
    terms = {each.value: [term.value for term in inputs] for each, inputs in stream.members.items()}
    for value in (pending := list(found)):
        for result in (result for node in readers(value) for result in node.outputs):
            # A Concat keeps the rows of its inputs apart.
            is_reached = kind(result.producer()) != "Concat" or found.issuperset(terms.get(result, ()))
            if value in terms.get(result, ()) and result not in found and is_reached:
                found.add(result)
                pending.append(result)
    return found


def _is_fused_when_spelled_out(norm: Norm, scale: Array, stream: Stream) -> bool:
    """It needs a Mul at its end, no steps in common with another norm, and no Transpose pushed through it."""
    has_twin = any(other.x is norm.x and other is not norm for other in stream.norms)
    return not (np.all(scale == 1) or has_twin or kind(norm.x.producer()) == "Transpose")


def _own_layer(each: Channels) -> Layer | None:
    """The layer that writes these channels, if it can be centred in its weights."""
    layer = as_layer(each.value.producer())
    if layer is None or layer.groups != 1 or layer.out_axis != each.axis - (rank(each.value) or 0):
        return None
    return layer if only_reader(layer.weight) and layer.bias().shape == (layer.out_channels,) else None


def _shapes_of(value: Value) -> list[Node]:
    return [node for node in readers(value) if kind(node) == "Shape"]


class _StreamWriter:
    """Writes a stream again, with its mean taken off."""

    def __init__(self, g: Builder, stream: Stream) -> None:
        self._g, self._stream = g, stream
        ends = [each for each, inputs in stream.members.items() if not inputs]
        self._layers = {each: layer for each in ends if (layer := _own_layer(each))}
        computed = (each for each in (*ends, *stream.inflows) if not is_constant(each.value))
        # How many values are centred at run time.
        self.passes = sum(each not in self._layers for each in computed)
        self._centred: dict[Channels, Value] = {}
        # New values that equal old ones.
        self._equal: dict[Value | None, Value] = {}

    def rewritten(self, as_rms: list[Norm]) -> dict[Value, Value]:
        """Replacements for the results of the norms, and for those of the Shapes that read the stream."""
        stream = self._stream
        computed = (each for each, inputs in stream.members.items() if inputs or each in self._layers)
        members: dict[Node | None, list[Channels]] = defaultdict(list)
        for each in computed:
            members[each.value.producer()].append(each)
        norms = {norm.result.producer(): norm for norm in stream.norms}
        shapes = {n: each for parts in members.values() for each in parts for n in _shapes_of(each.value)}
        old = {*members, *shapes, *(node for norm in stream.norms for node in norm.nodes)}
        results = [node.outputs[0] for node in (*norms, *shapes) if node]
        for node in upstream(results, lambda node: node.graph is self._g.graph):
            if node in members:
                self._write(node, members[node])
            elif node in shapes:
                self._equal[node.outputs[0]] = self._g.op("Shape", self._centred[shapes[node]], like=node)
            if node in norms:
                self._equal[node.outputs[0]] = self._norm(norms[node], any(norms[node] is n for n in as_rms))
            if node in old:
                self._g.consume(node)
        return {value: self._equal[value] for value in results}

    def _write(self, node: Node, results: list[Channels]) -> None:
        if layer := self._layers.get(results[0]):
            self._centred[results[0]] = self._layer(layer)
            return
        copy = self._copy(node, {each.value: self._of(each) for each in self._stream.members[results[0]]})
        self._centred |= {each: copy[node.outputs.index(each.value)] for each in results}

    def _layer(self, layer: Layer) -> Value:
        weights, bias = layer.weights(), layer.bias()
        x = self._equal.get(layer.x, layer.x)
        made = layer.rebuild(self._g, x, weights - weights.mean(axis=1, keepdims=True), bias - bias.mean())
        if made is None:
            raise Unavailable("the centred weights would not fit their type")
        return made

    def _of(self, each: Channels) -> Value:
        if each not in self._centred:
            g, array = self._g, constant(each.value)
            if array is None:
                x = self._equal.get(each.value, each.value)
                axis = each.axis - (rank(x) or 0) if g.opset >= 11 else each.axis
                self._centred[each] = g.op("Sub", x, g.op("ReduceMean", x, axes=[axis]))
            else:
                mean = array.mean(axis=each.axis, keepdims=True, dtype=np.float64)
                self._centred[each] = g.constant((array - mean).astype(np.float32))
        return self._centred[each]

    def _norm(self, norm: Norm, as_rms: bool) -> Value:
        g, x = self._g, self._of(Channels(norm.x, norm.axes[0]))
        if not as_rms:
            made = {norm.x: x}
            for node in upstream([norm.result], set(norm.nodes).__contains__):
                made[node.outputs[0]] = self._copy(node, made)[0]
            return made[norm.result]
        scale, shift = (array.astype(np.float32) for array in _parameters(norm))
        if g.has("RMSNormalization"):
            result = g.op("RMSNormalization", x, scale, epsilon=norm.epsilon)
        else:
            result = g.op("Mul", normalized(g, x, norm.axes, norm.epsilon, is_centred=False).result, scale)
        return g.op("Add", result, shift) if shift.any() else result

    def _copy(self, node: Node, changes: dict[Value, Value]) -> Sequence[Value]:
        inputs = (value and changes.get(value, self._equal.get(value, value)) for value in node.inputs)
        return self._g.node(kind(node), *inputs, like=node).outputs
