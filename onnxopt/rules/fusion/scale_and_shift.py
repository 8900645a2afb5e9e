from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.activations import is_part_of_activation
from onnxopt.analysis.affine import ARITHMETIC, Affine, as_affine, chain_to, swamps
from onnxopt.analysis.layer import LARGEST_PIXEL, Layer, as_layer
from onnxopt.analysis.rounding import magnified, sinks_after
from onnxopt.graph.nodes import given_inputs, kind, operand, upstream
from onnxopt.graph.ops import CONVOLUTIONS, ELEMENTWISE, LAYERS
from onnxopt.graph.values import Array, only_reader, rank, readers
from onnxopt.rewrite import Builder, Declined, Outcome, op, rule

_OUT_OF_RANGE = Declined("the folded constants would not fit their type")
_NOT_PER_CHANNEL = Declined("the constant varies along another axis than the channels")

_PART_OF_A_WHOLE = Declined("the constant is part of a norm or a Gelu, which runtimes fuse whole")


@rule(op("BatchNormalization", op(LAYERS, name="producer"), name="norm"))
def fold_batchnorm(g: Builder, producer: Node, norm: Node) -> Outcome:
    """BatchNormalization(W·x + b) = (s·W)·x + s·(b − mean) + β, where s = γ / √(var + ε)

    The layer is a Conv (grouped too), ConvTranspose, Gemm or MatMul. The arithmetic is done in float64.
    """
    layer, affine = as_layer(producer), as_affine(norm)
    if affine is None:
        return Declined("it is in training mode, or its statistics are not constant")
    if layer is None:
        return Declined("the weights are not constant")
    return _fold_into_outputs(g, layer, affine)


@rule(op(ARITHMETIC | {"BatchNormalization"}, name="last"))
def fold_into_layer_before(g: Builder, last: Node) -> Outcome:
    """s·(W·x + b) + c = (s·W)·x + (s·b + c), for a Mul, Div, Add or Sub by a scalar or by channel."""
    chain = chain_to(last.outputs[0])
    layer, steps = as_layer(chain.x.producer()), [kind(node) for node in chain.nodes]
    if layer is None or steps in ([], ["BatchNormalization"]):
        return None
    if kind(layer.node) == "MatMul" and not chain.scales:
        return None  # That is its bias.
    g.consume(layer.node, *chain.nodes)
    return _fold_into_outputs(g, layer, chain)


def _fold_into_outputs(g: Builder, layer: Layer, affine: Affine) -> Outcome:
    vectors = affine.along(layer.out_axis, layer.out_channels)
    if vectors is None:
        return _NOT_PER_CHANNEL
    result = _scaled_and_shifted(g, layer, *vectors, affine.nodes[-1])
    return result if isinstance(result, Declined) else g.replace(result)


def _scaled_and_shifted(g: Builder, layer: Layer, scale: Array, shift: Array, last: Node) -> Value | Declined:
    """The layer with a scale and a shift for each output channel in it, which `last` used to finish."""
    if objection := magnified(g, last.outputs, sinks_after(layer.node)):
        return objection
    weights = layer.weights() * scale.reshape(layer.groups, -1, 1, 1) if (scale != 1).any() else None
    return layer.rebuild(g, layer.x, weights, layer.bias() * scale + shift) or _OUT_OF_RANGE


@rule(op(ARITHMETIC | {"BatchNormalization"}, name="last"))
def fold_into_joined_convs(g: Builder, last: Node) -> Outcome:
    """s·Concat(Conv(x), Conv(y)) + c = Concat(s₀·Conv(x) + c₀, s₁·Conv(y) + c₁), folded into the Convs."""
    chain = chain_to(last.outputs[0])
    concat, count = chain.x.producer(), rank(chain.x)
    if not chain.nodes or concat is None or kind(concat) != "Concat" or not count:
        return None
    sources = [part.producer() if only_reader(part) else None for part in given_inputs(concat)]
    layers = [layer for node in sources if kind(node) in CONVOLUTIONS and (layer := as_layer(node))]
    if operand(concat, "axis") % count != 1 or len(layers) < len(sources) or not only_reader(chain.x):
        return None
    edges = np.cumsum([layer.out_channels for layer in layers])
    if (vectors := chain.along(1 - count, edges[-1])) is None:
        return _NOT_PER_CHANNEL
    parts = []
    for layer, scale, shift in zip(layers, *(np.split(each, edges[:-1]) for each in vectors), strict=True):
        if isinstance(part := _scaled_and_shifted(g, layer, scale, shift, last), Declined):
            return part
        parts.append(part)
    g.consume(concat, *chain.nodes, *(layer.node for layer in layers))
    return g.replace(g.op("Concat", *parts, like=concat))


@rule(op(LAYERS, "x", name="consumer"))
def fold_into_layer_after(g: Builder, consumer: Node, x: Value) -> Outcome:
    """W·(s·x + c) + b = (W·s)·x + (W·c + b), for constant arithmetic or a BatchNormalization.

    Before a layer that pads, c would reach the padding too, so only s goes in and c/s stays behind. The
    same goes for a c so large that W·x and W·c could cancel.
    """
    layer, chain = as_layer(consumer), chain_to(x)
    if layer is None or len(readers(x)) > 1:
        return None
    if not chain.nodes:
        return _PART_OF_A_WHOLE if is_part_of_activation(x.producer()) else None
    if _ends_a_norm(chain):
        return _PART_OF_A_WHOLE
    vectors = chain.along(layer.in_axis, layer.in_channels)
    if vectors is None:
        return _NOT_PER_CHANNEL
    if objection := magnified(g, consumer.outputs, sinks_after(consumer)):
        return objection
    scale, shift = (vector.reshape(layer.groups, 1, -1, 1) for vector in vectors)
    source: Value | None = chain.x
    if chain.shifts and (objection := layer.objection_to_shift(shift)):
        with np.errstate(all="ignore"):
            rest = replace(chain, scale=np.ones(()), shift=np.asarray(chain.shift / chain.scale))
        if len(chain.nodes) == 1 or swamps(rest.shift, x, LARGEST_PIXEL):
            return objection
        source, shift = rest.build(g), np.zeros(())
    weights = layer.weights()
    bias = layer.bias() + (weights * shift).sum(axis=(2, 3)).ravel() if shift.any() else layer.bias()
    result = source and layer.rebuild(g, source, weights * scale if chain.scales else None, bias)
    g.consume(*chain.nodes)
    return _OUT_OF_RANGE if result is None else g.replace(result)


def _ends_a_norm(chain: Affine) -> bool:
    seen: list[str] = []

    def is_near(node: Node) -> bool:
        seen.append(kind(node))
        return len(seen) < 12 and kind(node) in ELEMENTWISE

    if kind(chain.x.producer()) in ("Mul", "Div"):
        upstream([chain.x], is_near)
    return "Sqrt" in seen


@rule(op(ARITHMETIC, name="last"))
def merge_scales_and_shifts(g: Builder, last: Node) -> Outcome:
    """A run of Mul, Div, Add and Sub by constants is one Mul and one Add at most.

    Vectors stay as they are: sizes are computed that way, to the last bit.
    """
    result = last.outputs[0]
    chain = chain_to(result)
    if len(chain.nodes) <= max(1, chain.scales + chain.shifts) or (rank(result) or 0) < 2:
        return None
    if objection := magnified(g, [result], sinks_after(chain.x.producer())):
        return objection
    merged = chain.build(g)
    g.consume(*chain.nodes)
    return _OUT_OF_RANGE if merged is None else g.replace(merged)
