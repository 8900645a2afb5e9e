"""Where 1x1 Convs that run as dense layers have to change the layout of their data.

Such a layer works with its channels last. Elementwise ops work in any layout, so the Transposes between
two such layers cancel if nothing else lies between them. Next to an fp32 Conv, the runtime merges a Transpose
with the reorder into its own blocked layout, so each is put as far out as it can go.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import Affine, as_affine, narrowed
from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.ops import ELEMENTWISE
from onnxopt.graph.values import dims, is_constant, is_pinned, only_reader, rank, readers, size, static_dim
from onnxopt.rewrite import Builder
from onnxopt.rules.conv.common import channels_first, channels_last
from onnxopt.search.int8.smoothing import Smoothing

# An activation function that is spelled out has at most this many nodes.
_LONGEST_TAIL = 8


def entering(
    g: Builder, conv: Node, spatial: int, smoothing: Smoothing, *, alone: bool
) -> tuple[Value, Smoothing]:
    """The Conv's input with its channels last, and what is left to do of its smoothing.

    A squeeze-excite's gate is applied in that layout, and takes in the divisors. For a Conv that is timed
    `alone` it is left out, as fp32 has it too.
    """
    x = first_input(conv)
    if (gated := _as_gated_image(conv)) is None:
        return channels_last(g, x, spatial), smoothing
    (image, gate), divisors = gated, smoothing.divisors
    rest = replace(smoothing, centre=smoothing.centre / divisors, divisors=np.ones_like(divisors))
    if alone:
        return channels_last(g, x, spatial), rest
    # The runtime would push two Transposes back through the Mul.
    row = g.op("Reshape", gate, [0, *[1] * spatial, len(divisors)])
    scaled = row if (divisors == 1).all() else g.op("Mul", row, 1 / divisors)
    return g.op("Mul", channels_last(g, image, spatial), scaled), rest


def _as_gated_image(conv: Node) -> tuple[Value, Value] | None:
    """The image, and the gate with a number for each of its channels, whose product only the Conv reads."""
    x = first_input(conv)
    if (product := x.producer()) is None or kind(product) != "Mul" or only_reader(x) is not conv:
        return None
    wanted = (static_dim(x, 1) or -1, *[1] * ((rank(x) or 0) - 2))
    pairs = itertools.permutations(given_inputs(product))
    return next(((a, b) for a, b in pairs if dims(a) == dims(x) and tuple(dims(b) or ())[1:] == wanted), None)


def leaving(g: Builder, conv: Node, y: Value, spatial: int) -> dict[Value, Value]:
    """The replacement that applies the Conv's activation function to `y`, then puts the channels first."""
    result = conv.outputs[0]
    copies = {result: y}
    for node in _tail(result):
        result = node.outputs[0]
        if (affine := along_channels(node)) is not None:
            built = replace(affine, x=copies[affine.x]).build(g)
            assert built is not None
            copies[result] = built
        else:
            inputs = (None if value is None else copies.get(value, value) for value in node.inputs)
            copies[result] = g.op(kind(node), *inputs, like=node)
    return {result: channels_first(g, copies[result], spatial)}


def along_channels(node: Node) -> Affine | None:
    """A scale and shift for each channel, such as a BatchNormalization, in vectors or single numbers."""
    affine = as_affine(node)
    if affine is None or (rank(affine.x) or 0) < 3 or (count := static_dim(affine.x, 1)) is None:
        return None
    vectors = affine.along(1 - (rank(affine.x) or 0), count)
    if vectors is None or any(narrowed(vector, affine.x) is None for vector in vectors):
        return None
    scale, shift = (vector[0] if (vector == vector[0]).all() else vector for vector in vectors)
    return Affine(affine.x, np.asarray(scale), np.asarray(shift))


def _tail(result: Value) -> list[Node]:
    """The most elementwise nodes that work on the value and on constants alone, and give a single result."""
    values, nodes, sealed = [result], list[Node](), 0

    def is_ready(node: Node) -> bool:
        if node.graph is not result.graph or node in nodes:
            return False
        if (affine := along_channels(node)) is not None:
            return affine.x in values
        return kind(node) in ELEMENTWISE and all(
            v in values or (is_constant(v) and rank(v) in (0, 1) and size(v) == 1) for v in given_inputs(node)
        )

    while len(nodes) < _LONGEST_TAIL:
        if (node := next((each for v in values for each in readers(v) if is_ready(each)), None)) is None:
            break
        nodes.append(node)
        if all(not is_pinned(value) and set(readers(value)) <= set(nodes) for value in values):
            sealed = len(nodes)
        values.append(node.outputs[0])
    return nodes[:sealed]


def sources(conv: Node) -> frozenset[Node | None]:
    """The nodes whose results reach the Conv through elementwise ops. None stands for a graph's input."""

    def before(node: Node) -> list[Node | None]:
        return [value.producer() for value in given_inputs(node) if not is_constant(value)]

    if _as_gated_image(conv) is not None:  # Such a Mul leaves the blocked layout in fp32 too.
        return frozenset()
    return _beyond_elementwise([first_input(conv).producer()], before)


def sinks(conv: Node) -> frozenset[Node | None]:
    """The nodes that the Conv's result reaches through elementwise ops. None stands for a graph's output."""

    def after(node: Node) -> list[Node | None]:
        return [None] if is_pinned(node.outputs[0]) else [*readers(node.outputs[0])]

    return _beyond_elementwise(after(conv), after)


def _beyond_elementwise(
    start: Iterable[Node | None], neighbours: Callable[[Node], Iterable[Node | None]]
) -> frozenset[Node | None]:
    pending = list(start)
    seen = set(pending)
    while pending:
        if (node := pending.pop()) is not None and kind(node) in ELEMENTWISE:
            fresh = set(neighbours(node)) - seen
            seen |= fresh
            pending += fresh
    return frozenset(node for node in seen if kind(node) not in ELEMENTWISE)
