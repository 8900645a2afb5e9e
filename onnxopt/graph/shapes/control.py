"""Types and dims into, and out of, the subgraphs of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnx_ir import Graph, Node, Value

from onnxopt.graph.marks import OWNER, Mark
from onnxopt.graph.nodes import given_inputs, input_at, kind, operand, opset_of, passed_on, subgraphs
from onnxopt.graph.shapes.facts import Inferred, Partial
from onnxopt.graph.shapes.symbols import Dim, new_symbol
from onnxopt.graph.values import dims, elements, is_tensor, scalar, set_dims

Pass: TypeAlias = Callable[[Graph], None]
# Of a loop's body: the dims that its states started with when it was last inferred.
_FIRST_DIMS = Mark[list[Partial]]("first dims")


def infer_control_flow(node: Node, infer_graph: Pass, forget: Pass) -> list[Inferred]:
    bodies = subgraphs(node)
    for body in bodies:
        OWNER.set(body, node)
    try:
        if kind(node) == "Loop":
            return _loop(node, bodies[0], infer_graph, forget)
        if kind(node) == "Scan" and opset_of(node) > 8:
            return _scan(node, bodies[0], infer_graph, forget)
    except Exception as error:
        # What was supposed about the body's inputs has not been proven.
        forget_supposed(bodies[0])
        forget(bodies[0])
        # These two mean that the body does not fit the node, which the runtime will judge.
        if not isinstance(error, IndexError | ValueError):
            raise
    for body in bodies:
        infer_graph(body)
    if kind(node) != "If":
        return []
    if (condition := elements(node.inputs[0])) in ([True], [False]):
        taken = operand(node, "then_branch" if condition == [True] else "else_branch")
        return [(value.type, dims(value)) for value in taken.outputs]
    return [_either(*results) for results in zip(*(body.outputs for body in bodies), strict=False)]


def forget_supposed(body: Graph) -> None:
    _FIRST_DIMS.pop(body)
    for formal in body.inputs:
        set_dims(formal, None)


def _either(a: Value, b: Value) -> Inferred:
    return a.type or b.type, _common(dims(a), dims(b)) if is_tensor(a) else None


def _common(a: Partial, b: Partial) -> Partial:
    if a is None or b is None or len(a) != len(b):
        return None
    return [x if x == y else None for x, y in zip(a, b, strict=True)]


def _loop(node: Node, body: Graph, infer_graph: Pass, forget: Pass) -> list[Inferred]:
    count = len(body.inputs) - 2
    states = list(zip(node.inputs[2:], body.inputs[2:], body.outputs[1 : 1 + count], strict=True))
    # The counter is a scalar or a vector of one, as the body declares it.
    if body.inputs[0].shape is not None:
        set_dims(body.inputs[0], [1] * len(body.inputs[0].shape))
    results = _loop_states(body, states, infer_graph, forget)
    limit, starts = scalar(node.inputs[0]), input_at(node, 1) is None or scalar(node.inputs[1])
    goes_on = passed_on(body.outputs[0]) is body.inputs[1] or elements(body.outputs[0]) == [True]
    # After no trips, a runtime can only guess the dims of a stacked output.
    runs = starts and (input_at(node, 0) is None or (limit or 0) > 0)
    trips = limit if goes_on else None
    for value in body.outputs[1 + count :]:
        results.append((value.type, _stacked(value, 0, trips) if runs else None))
    return results


def _scan(node: Node, body: Graph, infer_graph: Pass, forget: Pass) -> list[Inferred]:
    count = len(node.inputs) - operand(node, "num_scan_inputs")
    trips: Dim | None = None
    axes = operand(node, "scan_input_axes") or [0] * (len(node.inputs) - count)
    for actual, formal, axis in zip(given_inputs(node)[count:], body.inputs[count:], axes, strict=True):
        formal.type = formal.type or actual.type
        if (shape := dims(actual)) is not None:
            row = list(shape)
            trips = row.pop(axis)
            set_dims(formal, row)
    states = list(zip(node.inputs[:count], body.inputs[:count], body.outputs[:count], strict=True))
    results = _loop_states(body, states, infer_graph, forget)
    axes = operand(node, "scan_output_axes") or [0] * (len(body.outputs) - count)
    stacked = zip(body.outputs[count:], axes, strict=True)
    return results + [(value.type, _stacked(value, axis, trips)) for value, axis in stacked]


def _loop_states(
    body: Graph, states: Sequence[tuple[Value | None, Value, Value]], infer_graph: Pass, forget: Pass
) -> list[Inferred]:
    """The types and dims of a loop's states.

    By induction: suppose that each state keeps its first dims, and give up those that a trip changes.
    """
    for first, formal, _ in states:
        formal.type = formal.type or (None if first is None else first.type)
    supposed: list[Partial] = [dims(first) for first, _, _ in states]
    if _FIRST_DIMS.get(body) == supposed:
        infer_graph(body)
    else:
        _FIRST_DIMS.set(body, supposed)
        while True:
            forget(body)
            for (_, formal, _), shape in zip(states, supposed, strict=True):
                set_dims(formal, None if shape is None else [new_symbol() if d is None else d for d in shape])
            infer_graph(body)
            kept = [_common(shape, dims(last)) for (*_, last), shape in zip(states, supposed, strict=True)]
            if kept == supposed:
                break
            supposed = kept
    return [(last.type or formal.type, _common(dims(first), dims(formal))) for first, formal, last in states]


def _stacked(value: Value, axis: int, trips: Dim | None) -> Partial:
    """The body's symbols mean nothing outside it."""
    if (shape := dims(value)) is None:
        return None
    result: list[Dim | None] = [dim if isinstance(dim, int) else None for dim in shape]
    result.insert(axis % (len(shape) + 1), trips)
    return result
