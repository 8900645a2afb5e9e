"""PyTorch exports an EmbeddingBag as a Loop over the bags, which hides the batch."""

from __future__ import annotations

import numpy as np
from onnx_ir import Graph, Node, Value

from onnxopt.graph.nodes import first_input, given_inputs, kind, operand, subgraphs
from onnxopt.graph.ops import RESHAPES
from onnxopt.graph.slicing import Cut, slices
from onnxopt.graph.symbols import quotient
from onnxopt.graph.values import Dim, constant, dims, elements, rank, scalar
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rewrite.pattern import matches
from onnxopt.rules.batch.tiles import batch_of
from onnxopt.rules.stripe import known_dims, reshape

_START = op(RESHAPES, op("Gather", "starts", "trip"))
_END = op(RESHAPES, op("Gather", "ends", "trip"))
_ROWS = op("Gather", "table", op("Slice", "ids", _START, _END, name="bag"), name="lookup")
_WEIGHTS = op(RESHAPES, op("Slice", "weights", _START, _END, name="bag_weights"), name="column")
_BODIES = [
    op({"ReduceMax", "ReduceMean", "ReduceSum"}, rows, name="pool")
    for rows in (_ROWS, op("Mul", _ROWS, _WEIGHTS))
]


@rule(op("Loop", "trips", "goes_on", name="loop"), stage=Stage.RESTRUCTURE)
def bags_as_rows(g: Builder, loop: Node, trips: Value, goes_on: Value) -> Outcome:
    """Loop(Reduce(table[ids[i·n : i·n + n]])) = Reduce(table[Reshape(ids, [-1, n])]), with `--broadcast`."""
    body = subgraphs(loop)[0]
    last = body.outputs[-1].producer()
    if batch_of(g) is None or last is None or len(loop.inputs) != 2 or len(loop.outputs) != 1:
        return None
    found = next((match.captures for pattern in _BODIES for match in matches(pattern, last)), {})
    values = {name: item for name, item in found.items() if isinstance(item, Value)}
    nodes = {name: item for name, item in found.items() if isinstance(item, Node)}
    if not found or values.pop("trip") is not body.inputs[0] or not (scalar(goes_on) and _never_breaks(body)):
        return None
    if any(value.graph is body for value in values.values()) or not _pools_rows(values, nodes):
        return None
    ids, ends = values["ids"], values["ends"]
    length = _common_length(values["starts"], ends, known_dims(ids)[0])
    count = None if length is None else quotient(known_dims(ids)[0], length)
    if length is None or count is None or elements(trips) not in ([count], list(known_dims(ends))):
        return Declined("the bags are not proven to be of one length")
    rows = g.op("Gather", values["table"], reshape(g, ids, (count, length)))
    if "weights" in values:
        rows = g.op("Mul", rows, reshape(g, values["weights"], (count, length, 1)))
    return g.replace(g.op(kind(last), rows, axes=[1], keepdims=0))


def _never_breaks(body: Graph) -> bool:
    again = body.outputs[0]
    if (node := again.producer()) is not None and kind(node) == "Identity":
        again = first_input(node)
    return again is body.inputs[1] or bool(scalar(again))


def _pools_rows(values: dict[str, Value], nodes: dict[str, Node]) -> bool:
    """Whether every op of the body acts on the first axis."""
    bags = [nodes[name] for name in ("bag", "bag_weights") if name in nodes]
    return (
        rank(values["ids"]) == 1
        and rank(values["table"]) == 2
        and all(dims(first_input(bag)) == dims(values["ids"]) for bag in bags)
        and all(operand(bag, "steps") in (None, [1]) for bag in bags)
        and ("column" not in nodes or known_dims(nodes["column"].outputs[0])[1:] == (1,))
        and operand(nodes["lookup"], "axis") == 0
        and operand(nodes["pool"], "axes") == [0]
        and not operand(nodes["pool"], "keepdims")
    )


def _common_length(starts: Value, ends: Value, total: Dim) -> Dim | None:
    """n, if `starts` is 0, n, 2n, ..., total, and `ends` is the same without the 0."""
    first, second = constant(starts), constant(ends)
    if first is not None and second is not None and second.ndim == 1 and second.size and second[0] > 0:
        length = int(second[0])
        offsets = np.arange(second.size + 1) * length
        is_even = np.array_equal(first, offsets) and np.array_equal(second, offsets[1:])
        return length if is_even and length * second.size == total else None
    tail, joined = ends.producer(), starts.producer()
    if tail is None or joined is None or (kind(tail), kind(joined)) != ("Slice", "Concat"):
        return None
    if tail.inputs[0] is not starts or slices(tail) != {0: Cut(1, np.iinfo(np.int64).max, 1)}:
        return None
    ramp, rest = first_input(joined).producer(), given_inputs(joined)[1:]
    if ramp is None or kind(ramp) != "Range" or list(map(elements, rest)) != [[total]]:
        return None
    start, limit, step = ((elements(value) or [None])[0] for value in ramp.inputs)
    return step if (start, limit) == (0, total) else None
