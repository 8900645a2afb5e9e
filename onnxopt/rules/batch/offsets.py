"""The offsets of bags that all have one length."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx_ir import Value

from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.shapes.symbols import at_most, quotient
from onnxopt.graph.slicing import TO_THE_VERY_END, slices
from onnxopt.graph.values import Dim, constant, elements, rank


class Bags(NamedTuple):
    number: Dim
    # Never 0.
    length: Dim


class Offsets(NamedTuple):
    """The vector 0, length, 2 · length, ..., number · length, without its first `skipped` entries."""

    bags: Bags
    skipped: int = 0


def as_offsets(value: Value) -> Offsets | None:
    node = value.producer()
    if rank(value) != 1 or value.dtype is None or not value.dtype.is_integer():
        return None
    if node is None:
        return _stored(value)
    if kind(node) == "Slice" and slices(node) == {0: (1, TO_THE_VERY_END, 1)}:
        bags = _computed(first_input(node))
        return None if bags is None else Offsets(bags, skipped=1)
    return None if (bags := _computed(value)) is None else Offsets(bags)


def only_element(value: Value | None) -> Dim | None:
    held = elements(value)
    return held[0] if held is not None and len(held) == 1 else None


def _stored(value: Value) -> Offsets | None:
    if (array := constant(value)) is None or not array.any():
        return None
    skipped = int(array[0] != 0)
    bags = Bags(array.size + skipped - 1, int(array[1 - skipped]))
    is_even = int(bags.length) > 0 and np.array_equal(
        array, (np.arange(array.size) + skipped) * int(bags.length)
    )
    return Offsets(bags, skipped) if is_even else None


def _computed(value: Value) -> Bags | None:
    """The bags whose offsets are Concat(Range(0, total, length), [total])."""
    joined = value.producer()
    if joined is None or kind(joined) != "Concat" or len(joined.inputs) != 2:
        return None
    head, last = given_inputs(joined)
    if (ramp := head.producer()) is None or kind(ramp) != "Range":
        return None
    start, total, length = map(only_element, ramp.inputs)
    if start != 0 or total is None or length is None or only_element(last) != total or not at_most(0, length):
        return None
    return None if (number := quotient(total, length)) is None else Bags(number, length)
