"""The nodes that test a model's inputs against a guard's envelope."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from onnx_ir import Value

from onnxopt.analysis.nesting import if_else
from onnxopt.graph.values import FLOAT, name_of, rank, size
from onnxopt.rewrite import Builder
from onnxopt.search.guard.envelope import Guard


def is_inside_envelope(g: Builder, guard: Guard) -> Value:
    """A boolean scalar. The inputs' numbers are read only if their sizes fit."""
    inputs = {name_of(value): value for value in g.model.graph.inputs}
    limits = {inputs[name]: limit for name, limit in guard.peaks.items()}
    sizes_fit = list(_size_tests(g, guard, inputs))
    # Older runtimes cannot take the maximum of an empty tensor.
    sizes_fit += [g.op("Greater", _as_float(g, g.op("Size", x)), 0.0) for x in limits if not size(x)]

    def magnitudes_fit() -> Value:
        return _all_of(g, [test for x, limit in limits.items() for test in _peak_tests(g, x, limit)])

    if not limits:
        return _all_of(g, sizes_fit)
    if not sizes_fit:
        return magnitudes_fit()
    never = g.constant(np.array(False))
    return if_else(g, _all_of(g, sizes_fit), lambda: [magnitudes_fit()], lambda: [never])[0]


def _size_tests(g: Builder, guard: Guard, inputs: dict[str, Value]) -> Iterator[Value]:
    """Sizes are compared as floats, which every opset can do."""
    names = dict.fromkeys(bound.input for bound in guard.sizes)
    shapes = {name: _as_float(g, g.op("Shape", inputs[name])) for name in names}
    for name in (each for each in names if rank(inputs[each]) is None):
        # An input of any rank may come, so the axes that it lacks count as 1.
        count = 1 + max(axis for bound in guard.sizes for axis in bound.axes)
        shapes[name] = g.op("Concat", shapes[name], np.ones(count, np.float32), axis=0)
    for bound in guard.sizes:
        dims = [g.op("Gather", shapes[bound.input], axis) for axis in bound.axes]
        extent = functools.reduce(lambda a, b: g.op("Mul", a, b), dims)
        if bound.least is not None:
            yield g.op("Greater", extent, bound.least - 0.5)
        if bound.most is not None:
            yield g.op("Less", extent, bound.most + 0.5)


def _peak_tests(g: Builder, x: Value, limit: float) -> Iterator[Value]:
    x = _as_float(g, x)
    yield g.op("Less", g.op("ReduceMax", x, keepdims=0), limit)
    yield g.op("Greater", g.op("ReduceMin", x, keepdims=0), -limit)
    # A maximum may pass over a NaN, and a sum never does.
    yield g.op("Less", g.op("ReduceSum", x, keepdims=0), float("inf"))


def _as_float(g: Builder, x: Value) -> Value:
    return x if x.dtype == FLOAT else g.op("Cast", x, to=FLOAT)


def _all_of(g: Builder, tests: Sequence[Value]) -> Value:
    return functools.reduce(lambda a, b: g.op("And", a, b), tests)
