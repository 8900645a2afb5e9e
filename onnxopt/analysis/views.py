"""A tensor with its axes in another order, however that is spelled.

Exporters mix Transposes with Squeezes, Unsqueezes and Reshapes that only move axes of size 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx_ir import Node, Value

from onnxopt.analysis.subaxis import axis_after_reshape
from onnxopt.graph.nodes import first_input, kind, perm_of
from onnxopt.graph.ops import VIEWS
from onnxopt.graph.values import dims, rank
from onnxopt.rewrite import Builder

# As Transpose has it: axis i of the result is axis perm[i] of the source.
Perm: TypeAlias = tuple[int, ...]
# Likewise, with None for an axis of size 1.
Axes: TypeAlias = tuple[int | None, ...]

_LONGEST_CHAIN = 8


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def to_channels_first(count: int) -> Perm:
    return (0, count - 1, *range(1, count - 1))


@dataclass(frozen=True)
class View:
    source: Value
    axes: Axes

    @staticmethod
    def whole(value: Value) -> View:
        return View(value, tuple(None if dim == 1 else axis for axis, dim in enumerate(dims(value) or ())))

    def then(self, axes: Sequence[int | None]) -> View:
        return View(self.source, tuple(None if axis is None else self.axes[axis] for axis in axes))

    def broadcast(self, count: int) -> View:
        return View(self.source, (None,) * (count - len(self.axes)) + self.axes)

    @property
    def forward(self) -> Perm:
        """The permutation that gives the source the element order of the view."""
        return _permutation(self.axes, rank(self.source) or 0)

    @property
    def backward(self) -> Perm:
        """The permutation that gives the view the element order of the source."""
        back = (self.axes.index(a) if a in self.axes else None for a in range(rank(self.source) or 0))
        return _permutation(tuple(back), len(self.axes))


def _permutation(axes: Axes, count: int) -> Perm:
    """The permutation of `count` axes that has these in this order.

    Axes of size 1 fill the gaps, or stay where they are if the gaps do not match.
    """
    moved = [axis for axis in axes if axis is not None]
    if len(axes) != count:
        places = dict(zip(sorted(moved), moved, strict=True))
        return tuple(places.get(axis, axis) for axis in range(count))
    spare = (axis for axis in range(count) if axis not in moved)
    return tuple(next(spare) if axis is None else axis for axis in axes)


def axes_of(node: Node) -> Axes | None:
    """Where the axes of the node's result come from, if it does no more than rearrange them."""
    if kind(node) not in VIEWS:
        return None
    before, after = dims(first_input(node)), dims(node.outputs[0])
    if before is None or after is None:
        return None
    if kind(node) == "Transpose":
        return perm_of(node)
    if len(before) - before.count(1) != len(after) - after.count(1):
        return None
    axes = tuple(None if dim == 1 else axis_after_reshape(at, after, before) for at, dim in enumerate(after))
    return axes if axes.count(None) == after.count(1) else None


def view_by(node: Node) -> View:
    """The result of such a node, as a view of its input."""
    return View.whole(first_input(node)).then(axes_of(node) or ())


def view_of(value: Value) -> tuple[View, list[Node]]:
    """The value as a view of the first tensor that is none, and the nodes on the way, last first."""
    chain: list[Node] = []
    source = value
    while len(chain) < _LONGEST_CHAIN and (node := source.producer()) and node.graph is value.graph:
        if axes_of(node) is None:
            break
        chain.append(node)
        source = first_input(node)
    view = View.whole(source)
    for node in reversed(chain):
        view = view.then(axes_of(node) or ())
    return view, chain


def moves_data(axes: Axes) -> bool:
    order = [axis for axis in axes if axis is not None]
    return order != sorted(order)


def steps(axes: Axes, count: int) -> list[tuple[str, list[int]]]:
    """The ops, each with its axes, that make such a view of a tensor of rank `count`."""
    spare = [axis for axis in range(count) if axis not in axes]
    gaps = [index for index, axis in enumerate(axes) if axis is None]
    dropped, added = spare[len(gaps) :], gaps[len(spare) :]
    left = [axis for axis in range(count) if axis not in dropped]
    inner = tuple(None if a is None else left.index(a) for i, a in enumerate(axes) if i not in added)
    perm = list(_permutation(inner, len(left)))
    found = [("Squeeze", dropped), ("Transpose", [] if perm == sorted(perm) else perm), ("Unsqueeze", added)]
    return [(op_type, numbers) for op_type, numbers in found if numbers]


def build(g: Builder, view: View) -> Value:
    result = view.source
    for op_type, numbers in steps(view.axes, rank(result) or 0):
        settings = {"perm" if op_type == "Transpose" else "axes": numbers}
        result = g.op(op_type, result, like=None, **settings)
    return result
