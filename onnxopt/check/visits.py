"""The values inside If, Loop and Scan, each time that a run of the model comes there."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
from onnx_ir import Graph, Node

from onnxopt.check.trace import Trace
from onnxopt.graph.nodes import given_inputs, input_at, kind, operand, opset_of, owner, reads
from onnxopt.graph.values import graph_of, is_constant


def visits(trace: Trace, graph: Graph) -> Iterator[Trace]:
    """A trace for each time that the graph runs on the trace's feed, in order.

    That is one for the main graph, one or none for a branch, and one for each trip of a loop. The trips are
    run one by one, as they are asked for. Raises RunFailed if the nodes on the way do not run.
    """
    if (holder := owner(graph)) is None:
        yield trace
        return
    for outer in visits(trace, graph_of(holder)):
        if kind(holder) == "If":
            (condition,) = outer.data(given_inputs(holder))
            if operand(holder, "then_branch" if condition.item() else "else_branch") is graph:
                yield outer
        elif kind(holder) == "Loop":
            yield from _loop_trips(outer, holder, graph)
        elif kind(holder) == "Scan" and opset_of(holder) > 8:
            yield from _scan_trips(outer, holder, graph)


def _loop_trips(outer: Trace, loop: Node, body: Graph) -> Iterator[Trace]:
    data = _operands(outer, loop)
    limit, condition = (None if input_at(loop, index) is None else data[index] for index in (0, 1))
    goes_on, states = condition is None or bool(condition.item()), data[2:]
    counter_shape, flag_shape = ([1] * len(formal.shape or ()) for formal in body.inputs[:2])
    for count in itertools.count() if limit is None else range(limit.item()):
        if not goes_on:
            return
        formals = [np.full(counter_shape, count, np.int64), np.full(flag_shape, True), *states]
        yield (trip := outer.given(dict(zip(body.inputs, formals, strict=True))))
        flag, *states = trip.data(body.outputs[: 1 + len(states)])
        goes_on = bool(flag.item())


def _scan_trips(outer: Trace, scan: Node, body: Graph) -> Iterator[Trace]:
    data, count = _operands(outer, scan), operand(scan, "num_scan_inputs")
    axes = operand(scan, "scan_input_axes") or [0] * count
    directions = operand(scan, "scan_input_directions") or [0] * count
    states = data[:-count]
    sequences = [
        np.moveaxis(each, axis, 0)[:: -1 if is_reversed else 1]
        for each, axis, is_reversed in zip(data[-count:], axes, directions, strict=True)
    ]
    for index in range(len(sequences[0])):
        formals = [*states, *(np.array(each[index], order="C") for each in sequences)]
        yield (trip := outer.given(dict(zip(body.inputs, formals, strict=True))))
        states = trip.data(body.outputs[: len(states)])


def _operands(outer: Trace, holder: Node) -> list[np.ndarray]:
    """The data of the node's inputs. What its body captures is computed with them, once for all trips."""
    outer.data([value for value in reads(holder) if not is_constant(value)])
    return [np.zeros(0) if value is None else outer.data([value])[0] for value in holder.inputs]
