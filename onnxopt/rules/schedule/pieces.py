from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from onnx_ir import DataType, Graph, Node, Value

from onnxopt.analysis.batch import Batch, extended, holds_layers, prove_batch
from onnxopt.analysis.equal_axes import are_equal
from onnxopt.analysis.nesting import for_each, frontier, if_else, obstacle_to_nesting, recomputed
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import reads, subgraphs, upstream
from onnxopt.graph.slicing import TO_THE_END
from onnxopt.graph.values import is_constant, name_of, rank, readers
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Declined, Outcome, Stage, rule
from onnxopt.rules.schedule.region import body_nodes, joined, moved, obstacle_to_cutting, repeats_layers
from onnxopt.text import counted

# Of a main graph: a proof that was made before rewrites hid the structure that it rests on.
BATCH = Mark[Batch]("batch")
# For each input that has rows, some of them.
_Parts: TypeAlias = dict[Value, Value]


class Piece(NamedTuple):
    rows: int
    # Whether rows of about the same number of real tokens go together.
    is_by_length: bool = False
    # Whether the first layers, in which an image is still large, take the piece row by row.
    starts_by_row: bool = False

    @property
    def variant(self) -> str:
        manner = " by length" if self.is_by_length else ", early layers by row" if self.starts_by_row else ""
        return counted(self.rows, "row") + manner


def _pieces(*sizes: int) -> list[Piece]:
    return [Piece(rows, is_by_length) for rows in sizes for is_by_length in (False, True)]


# By variant, in the order of the memory that they take.
PIECES = {
    piece.variant: piece
    for piece in (Piece(1), *_pieces(2), Piece(8, starts_by_row=True), *_pieces(4, 8, 16, 32, 64, 128, 256))
}


@rule(WHOLE_GRAPH, stage=Stage.SCHEDULE, variants=tuple(PIECES))
def batch_in_pieces(g: Builder, graph: Graph, variant: str) -> Outcome:
    """f(x) = Concat(f(x[0:n]), f(x[n:2n]), …), where the rows of the batch are proven to be independent.

    The model becomes the body of a Loop. The layers at its end that see one vector for each row stay outside,
    and so does whatever mixes rows. Texts can be sorted by length first, so that `trim_padding` leaves little
    padding in any piece. The early layers of an image network can take each piece row by row, in a Loop of
    their own. Any batch works: a small one, or inputs that disagree in their sizes, take one trip.
    """
    if graph is not g.model.graph or g.opset < 11:
        return None
    if (batch := extended(g, earlier) if (earlier := BATCH.get(graph)) else prove_batch(g)) is None:
        return None
    piece, results = PIECES[variant], _results(graph, batch)
    inputs = {value: batch.inputs[name_of(value)] for value in graph.inputs if value.name in batch.inputs}
    nodes = body_nodes(graph, inputs, results)
    if not holds_layers(nodes) or (piece.is_by_length and batch.mask is None):
        return None
    early = frontier(graph, lambda node: not _all_in(node, batch.early)) if piece.starts_by_row else []
    early_nodes = body_nodes(graph, inputs, early)
    is_cut_short = any(subgraphs(node) for value in early for node in readers(value))
    if piece.starts_by_row and (
        is_cut_short or not holds_layers(early_nodes) or repeats_layers(graph, early)
    ):
        return Declined("its early layers cannot be told from the late ones")
    if repeats_layers(graph, results):
        return Declined("some layers would run both inside the Loop and after it")
    if obstacle := obstacle_to_nesting(nodes, results) or obstacle_to_cutting([*inputs, *early, *results]):
        return obstacle
    if any(not rank(value) for value in (*early, *results)):
        return Declined("the rank of a result is not known")
    # These may include nodes on constants and sizes that the early layers need too.
    late_nodes = upstream(results, (set(nodes) - {value.producer() for value in early}).__contains__)

    def compute(parts: _Parts) -> list[Value]:
        if early:
            by_row = _looped(
                g, batch, Piece(1), parts, early, lambda row: recomputed(g, early_nodes, early, row)
            )
            parts = parts | dict(zip(early, by_row, strict=True))
        return recomputed(g, late_nodes, results, parts)

    whole = _looped(g, batch, piece, {value: value for value in inputs}, results, compute)
    return g.replace_values(dict(zip(results, whole, strict=True)), note=f"pieces of {variant}")


def _looped(
    g: Builder,
    batch: Batch,
    piece: Piece,
    given: _Parts,
    results: Sequence[Value],
    compute: Callable[[_Parts], Sequence[Value]],
) -> list[Value]:
    """The results for the given rows of the inputs, from a Loop that runs `compute` on each piece."""
    inputs = {rows: batch.inputs[name_of(value)] for value, rows in given.items()}
    trips, axes = _Trips.of(g, batch, inputs, piece), [batch.values[name_of(value)] for value in results]

    def body(index: Value) -> list[Value]:
        parts = compute(dict(zip(given, trips.inputs_at(index, inputs), strict=True)))
        return [trips.filled(moved(g, part, axis, 0)) for part, axis in zip(parts, axes, strict=True)]

    stacks = for_each(g, trips.count, "piece", body)
    rows = [joined(g, stack, rank(value) or 0) for stack, value in zip(stacks, results, strict=True)]
    return [moved(g, value, 0, axis) for value, axis in zip(trips.restored(rows), axes, strict=True)]


@dataclass(frozen=True)
class _Trips:
    """The values that tell the Loop which rows each trip takes. Those that are numbers are scalars."""

    g: Builder
    piece: Piece
    batch: Value
    # If it is false, a single trip takes the inputs as they are.
    is_split: Value
    count: Value
    # For each input, the indices of its rows in the order in which they are taken.
    orders: Sequence[Value]

    @classmethod
    def of(cls, g: Builder, batch: Batch, inputs: dict[Value, int], piece: Piece) -> _Trips:
        lengths = [g.op("Gather", g.op("Shape", value), axis) for value, axis in inputs.items()]
        is_split = g.op("Greater", lengths[0], piece.rows)
        if (fits := are_equal(g, batch.equal_axes)) is not None:
            is_split = g.op("And", is_split, fits)
        count = g.op("Where", is_split, g.op("Div", g.op("Add", lengths[0], piece.rows - 1), piece.rows), 1)

        def as_given() -> list[Value]:
            return [g.op("Range", 0, length, 1) for length in lengths]

        def by_length() -> list[Value]:
            return [_argsort(g, _text_lengths(g, g.model.value(batch.mask or "")))] * len(inputs)

        orders = if_else(g, is_split, by_length, as_given) if piece.is_by_length else as_given()
        return cls(g, piece, lengths[0], is_split, count, orders)

    def inputs_at(self, index: Value, inputs: dict[Value, int]) -> list[Value]:
        """The rows for one trip. After a Gather, unlike a Slice, the runtime knows their other dims."""
        g = self.g
        step = g.op("Where", self.is_split, [self.piece.rows], [TO_THE_END])
        start = g.op("Mul", index, step)
        end = g.op("Add", start, step)
        pairs = zip(inputs.items(), self.orders, strict=True)
        return [g.op("Gather", x, g.op("Slice", order, start, end), axis=axis) for (x, axis), order in pairs]

    def filled(self, part: Value) -> Value:
        """A trip's result. A Loop stacks only equal shapes, so a remainder repeats its first row."""
        if self.piece.rows == 1:
            return part
        g = self.g
        rows = g.op("Gather", g.op("Shape", part), 0)
        wanted = g.op("Range", 0, g.op("Where", self.is_split, self.piece.rows, rows), 1)
        return g.op("Gather", part, g.op("Where", g.op("Less", wanted, rows), wanted, 0))

    def restored(self, results: list[Value]) -> list[Value]:
        """The results without the repeated rows, and in the caller's order."""
        g = self.g
        if self.piece.rows == 1:
            return results
        if not self.piece.is_by_length:
            end = g.op("Where", self.is_split, self.batch, [TO_THE_END])
            return [g.op("Slice", value, [0], end) for value in results]

        def unsorted() -> list[Value]:
            places = _argsort(g, self.orders[0])
            return [g.op("Gather", value, places) for value in results]

        return if_else(g, self.is_split, unsorted, lambda: results)


def _text_lengths(g: Builder, mask: Value) -> Value:
    """Where the real tokens of each row end. It only orders the rows, so no result depends on it."""
    is_real = g.op("Cast", g.op("Cast", mask, to=DataType.BOOL), to=DataType.INT32)
    length = g.op("Cast", g.op("Gather", g.op("Shape", mask), 1), to=DataType.INT32)
    ends = g.op("Mul", is_real, g.op("Range", 0, length, 1))
    # Not every runtime reduces an empty axis.
    padded = g.op("Pad", g.op("Cast", ends, to=DataType.FLOAT), pads=[0, 0, 0, 1])
    return g.op("ReduceMax", padded, axes=[1], keepdims=0)


def _argsort(g: Builder, keys: Value) -> Value:
    return g.node("TopK", keys, g.op("Shape", keys), outputs=2, largest=0).outputs[1]


def _all_in(node: Node, names: Collection[str]) -> bool:
    return all(value.name in names for value in node.outputs if value.name)


def _results(graph: Graph, batch: Batch) -> list[Value]:
    """The last values that are worth computing in pieces."""

    def is_vector(value: Value) -> bool:
        shape, axis = known_dims(value), batch.values.get(name_of(value))
        return axis is not None and sum(dim != 1 for at, dim in enumerate(shape) if at != axis) <= 1

    def is_unproven(node: Node) -> bool:
        return not _all_in(node, batch.values)

    def is_in_tail(node: Node) -> bool:
        """On vectors, a layer reads all its weights for little arithmetic, and so gains from many rows."""
        return is_unproven(node) or all(is_constant(v) or is_vector(v) for v in (*reads(node), *node.outputs))

    for stays_outside in (is_in_tail, is_unproven):
        results = frontier(graph, stays_outside)
        if holds_layers(upstream(results, lambda _: True)):
            return results
    return []
