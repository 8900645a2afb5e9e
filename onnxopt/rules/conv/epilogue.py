"""The elementwise ops after a convolution, which a tiled form runs while its results are in the cache."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import Affine, as_affine, narrowed
from onnxopt.analysis.clamp import as_clamp
from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.ops import ELEMENTWISE
from onnxopt.graph.values import FLOAT, Array, constant, dims, is_constant, is_pinned, readers
from onnxopt.rewrite import Builder

_MOST_NODES = 16
# Ops that give 0 where their first input is 0.
_ZERO_AT_ZERO = frozenset(
    {"Abs", "Elu", "Erf", "Gelu", "HardSwish", "LeakyRelu", "Mish", "Neg", "PRelu", "Sin", "Tanh"}
    | {"com.microsoft.Gelu", "com.microsoft.QuickGelu"}
)
# Ops that give a finite number for any finite input.
_BOUNDED = frozenset({"HardSigmoid", "Sigmoid", "Tanh"})

# From one number for each channel to a constant that broadcasts against the tiled results.
ChannelLayout = Callable[[Array], Array]


@dataclass(frozen=True)
class Epilogue:
    """Elementwise nodes from `source` on, of whose values only the last is read elsewhere.

    Their other inputs are constants that vary at most by channel, and residuals: tensors of equal shape.
    """

    source: Value
    # Producers first.
    nodes: tuple[Node, ...] = ()

    @property
    def result(self) -> Value:
        return self.nodes[-1].outputs[0] if self.nodes else self.source

    @property
    def residuals(self) -> list[Value]:
        inside = {self.source, *(node.outputs[0] for node in self.nodes)}
        return list(dict.fromkeys(value for node in self.nodes for value in _outside(node, inside)))

    def split_at_residual(self) -> tuple[Epilogue, Epilogue]:
        """The part before the first node that reads a residual, and the rest."""
        residuals = set(self.residuals)
        count = next((at for at, n in enumerate(self.nodes) if residuals & set(n.inputs)), len(self.nodes))
        head = Epilogue(self.source, self.nodes[:count])
        return head, Epilogue(head.result, self.nodes[count:])

    def keeps_zero(self) -> bool:
        """Whether the result is sure to be 0 where the source is."""
        zeros, finite = {self.source}, {self.source}
        for node in self.nodes:
            if _gives_zero(node, zeros, finite):
                zeros.add(node.outputs[0])
            if node.outputs[0] in zeros or kind(node) in _BOUNDED or _is_moderate(node, finite):
                finite.add(node.outputs[0])
        return self.result in zeros

    def build(
        self, g: Builder, x: Value, layout: ChannelLayout, residuals: dict[Value, Value] | None = None
    ) -> Value:
        """The same ops on x, which stands for the source in another layout, as the `residuals` do."""
        copies = {**(residuals or {}), self.source: x}

        def placed(array: Array) -> Array:
            return array.reshape(()) if array.size == 1 else layout(array.ravel())

        def copy_of(value: Value | None) -> Value | Array | None:
            array = constant(value)
            return placed(array) if array is not None else value and copies.get(value, value)

        for node in self.nodes:
            if kind(node) == "BatchNormalization":
                affine = as_affine(node)
                assert affine is not None
                result = Affine(copies[affine.x], placed(affine.scale), placed(affine.shift)).build(g)
                assert result is not None
            elif (slope := _gentle_slope(node)) is not None:
                # PRelu's own kernel branches on each sign.
                before = copies[first_input(node)]
                result = g.op("Max", before, g.op("Mul", before, placed(slope)))
            else:
                result = g.op(kind(node), *map(copy_of, node.inputs), like=node)
            copies[node.outputs[0]] = result
        return copies[self.result]


def epilogue_of(source: Value, *, with_residuals: bool = True) -> Epilogue:
    """The longest epilogue after a tensor whose second axis holds the channels. It may have no nodes."""
    longest, nodes, inside = Epilogue(source), dict[Node, None](), {source: None}
    while len(nodes) < _MOST_NODES:
        waiting = list(dict.fromkeys(r for value in inside for r in readers(value) if r not in nodes))
        # Only the one reader of a finished epilogue may have a residual, which then cannot depend on it.
        takes_residual = with_residuals and len(waiting) == 1 and len(nodes) == len(longest.nodes)
        ready = [n for n in waiting if _fits(n, source) and (takes_residual or not _outside(n, inside))]
        if not ready:
            break
        nodes[ready[0]] = None
        if all(not is_pinned(value) and all(r in nodes for r in readers(value)) for value in inside):
            longest = Epilogue(source, tuple(nodes))
        inside[ready[0].outputs[0]] = None
    return longest


def _gentle_slope(node: Node) -> Array | None:
    """The slopes a of a PRelu that equals Max(x, a·x)."""
    slope = constant(node.inputs[1]) if kind(node) == "PRelu" else None
    return slope if slope is not None and slope.max() <= 1 and slope.all() else None


def _outside(node: Node, inside: Collection[Value]) -> list[Value]:
    return [value for value in given_inputs(node) if value not in inside and not is_constant(value)]


def _fits(node: Node, source: Value) -> bool:
    shape, producer = dims(source), source.producer()
    if shape is None or producer is None or node.graph is not producer.graph:
        return False
    if kind(node) == "BatchNormalization":
        affine = as_affine(node)
        return bool(affine and all(narrowed(a, source) is not None for a in (affine.scale, affine.shift)))
    if kind(node) not in ELEMENTWISE or any(v.dtype != FLOAT for v in (*given_inputs(node), *node.outputs)):
        return False
    by_channel = (1, shape[1], *[1] * (len(shape) - 2))

    def fits(value: Value) -> bool:
        if (array := constant(value)) is None:
            return dims(value) == shape
        aligned = (1,) * (len(shape) - array.ndim) + array.shape
        return aligned in (by_channel, (1,) * len(shape))

    return all(map(fits, given_inputs(node)))


def _gives_zero(node: Node, zeros: set[Value], finite: set[Value]) -> bool:
    inputs = given_inputs(node)
    if (clamp := as_clamp(node)) is not None:
        return clamp.x in zeros and clamp.contains(0, 0)
    if (affine := as_affine(node)) is not None:
        return affine.x in zeros and not affine.shifts
    if kind(node) == "Mul":
        return not zeros.isdisjoint(inputs) and _is_moderate(node, finite)
    if kind(node) in ("Add", "Sub"):
        return zeros.issuperset(inputs)
    if kind(node) == "Div":
        divisor = constant(inputs[1])
        return inputs[0] in zeros and divisor is not None and bool((np.abs(divisor) > 0).all())
    return kind(node) in _ZERO_AT_ZERO and inputs[0] in zeros


def _is_moderate(node: Node, finite: set[Value]) -> bool:
    """Whether the node only adds, multiplies or clamps finite values and constants of an ordinary size."""
    return (kind(node) in ("Add", "Mul", "Sub") or as_clamp(node) is not None) and all(
        value in finite if (array := constant(value)) is None else bool((np.abs(array) < 2**7).all())
        for value in given_inputs(node)
    )
