"""`--broadcast`: an input that repeats across the batch is passed once, and a Tile restores it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from onnxopt.errors import BadInput, unknown_name
from onnxopt.graph.inference import forget, infer_graph
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import upstream
from onnxopt.graph.values import FLOAT, Array, Dim, is_tensor, name_of, rank, set_dims, static_dim
from onnxopt.interface.conversion import Conversion
from onnxopt.rewrite.builder import Builder, Context
from onnxopt.rules.batch.tiles import BATCH, Repeated, restored
from onnxopt.rules.stripe import Stripe, known_dims
from onnxopt.runtime.process import Feed


class Broadcast(Conversion):
    # What `apply` finds out: the rows that each broadcast input keeps, and the batch. That is a number, or
    # the input and the axis from which it is read.
    _rows: dict[str, int]
    _batch: int | tuple[str, int]
    # The other inputs whose first dim is dynamic.
    _dynamic: list[str]

    def apply(self, model: Model) -> Model:
        shared = [_repeating_input(model, name) for name in dict.fromkeys(self.options.broadcast)]
        others = [value for value in model.required_inputs if value not in shared and rank(value)]
        if self.options.broadcast_fp16 and all(value.dtype != FLOAT for value in shared):
            raise BadInput(
                "--broadcast-fp16 narrows float32 inputs, and --broadcast names none. Leave it out."
            )
        batch = self._find_batch(shared, others)
        self._dynamic = [name_of(value) for value in others if static_dim(value, 0) is None]
        self._rows = {name_of(value): _rows_once(value, batch) for value in shared}
        model.graph.meta[BATCH] = batch
        for value in shared:
            self._shrink(model, value, batch)
        forget(model.graph)
        infer_graph(model.graph)
        return model

    def _find_batch(self, shared: Sequence[Value], others: Sequence[Value]) -> Dim:
        given, lengths = self.options.batch_size, [static_dim(value, 0) for value in shared]
        if given is not None and given < 1:
            raise BadInput(f"--batch-size must be at least 1, not {given}.")
        if not any(lengths):
            labels = {_label(value, 0) for value in shared} - {None}
            places = [(v, at) for v in others for at in range(rank(v) or 0) if _label(v, at) in labels]
            if not places and given is None:
                places = [(value, 0) for value in others if static_dim(value, 0) is None][:1]
            if places:
                return self._read_from(places)
        sizes = {static_dim(value, 0) for value in others}
        if given is None and len(sizes := sizes & (set(lengths) - {None}) or sizes) == 1:
            given = sizes.pop()
        if not given:
            raise BadInput(
                f"No other input shows the size of the batch across which {shared[0].name!r} repeats. "
                "Give it with --batch-size N."
            )
        self._batch = given
        return given

    def _read_from(self, places: Sequence[tuple[Value, int]]) -> Dim:
        """The user has declared a batch, so for once the dims that bear its name are taken to be equal."""
        first, axis = places[0]
        self._batch, batch = (name_of(first), axis), known_dims(first)[axis]
        for value, axis in places:
            set_dims(value, Stripe(axis, 1).within(known_dims(value), batch))
        return batch

    def _shrink(self, model: Model, value: Value, batch: Dim) -> None:
        rows, uses = self._rows[name_of(value)], value.uses()
        assert value.shape is not None
        value.shape = ir.Shape([rows, *value.shape.dims[1:]])
        set_dims(value, (rows, *known_dims(value)[1:]))
        g, once = Builder(Context(model, self.options, lambda _: None), model.graph, None), value
        if self.options.broadcast_fp16 and value.dtype == FLOAT:
            once = g.op("Cast", g.op("Cast", value, to=ir.DataType.FLOAT16), to=FLOAT)
        whole = restored(g, Repeated(once, Stripe(0, batch, inner=rows)))
        for reader, index in uses:
            reader.replace_input_with(index, whole)
        _prepend(model, whole, name_of(value))

    def sample(self, arrays: Feed) -> Feed:
        """An array whose rows the batch does not divide holds them once."""
        names = [name for name in self.options.broadcast if np.ndim(arrays.get(name, 0))]
        lengths = [len(data) for name, data in arrays.items() if name not in names and np.ndim(data)]
        batch = self.options.batch_size or max(statistics.multimode(lengths), default=0)
        short = [name for name in names if batch and len(arrays[name]) % batch]
        return arrays | {name: _tiled(np.asarray(arrays[name]), batch) for name in short}

    def constrain(self, feed: Feed) -> Feed:
        if isinstance(self._batch, int):
            batch, tried = self._batch, {len(feed[name]) for name in self._rows}
            resized = (name for name in self._dynamic if len(feed[name]) in tried)
            feed = feed | {name: np.resize(feed[name], (batch, *feed[name].shape[1:])) for name in resized}
        else:
            batch = feed[self._batch[0]].shape[self._batch[1]]
        once = self.feed(feed)
        return feed | {name: _tiled(self._as_received(once[name]), batch) for name in self._rows}

    def feed(self, feed: Feed) -> Feed:
        return feed | {name: feed[name][:rows] for name, rows in self._rows.items()}

    def _as_received(self, data: Array) -> Array:
        if not self.options.broadcast_fp16 or data.dtype != np.float32:
            return data
        with np.errstate(over="ignore"):
            return data.astype(np.float16).astype(np.float32)


def _repeating_input(model: Model, name: str) -> Value:
    inputs = {name_of(value): value for value in model.required_inputs}
    if name not in inputs:
        raise unknown_name("required input", name, inputs)
    value = inputs[name]
    if not is_tensor(value) or rank(value) == 0:
        what = "a scalar" if is_tensor(value) else "no tensor"
        raise BadInput(
            f"{name!r} is {what}, so it has no batch to repeat across. Leave it out of --broadcast."
        )
    if rank(value) is None:
        raise BadInput(
            f"The rank of {name!r} is unknown, and so is its batch. Give its dims with --fix-shape."
        )
    if value.is_graph_output():
        raise BadInput(f"{name!r} is an output too, so it cannot shrink. Leave it out of --broadcast.")
    return value


def _label(value: Value, axis: int) -> str | None:
    """The name of a dynamic dim."""
    dim = value.shape[axis] if value.shape is not None and static_dim(value, axis) is None else None
    return dim.value if isinstance(dim, ir.SymbolicDim) and dim.value not in ("", "?") else None


def _rows_once(value: Value, batch: Dim) -> int:
    if (length := static_dim(value, 0)) is None:
        return 1
    if not length or length % int(batch):
        raise BadInput(
            f"The first dim of {value.name!r} is {length}, which a batch size of {batch} does not divide. "
            "Give the right one with --batch-size N."
        )
    return length // int(batch)


def _tiled(data: Array, batch: int) -> Array:
    return np.tile(data, (batch, *[1] * (data.ndim - 1)))


def _prepend(model: Model, result: Value, stem: str) -> None:
    """Put the new nodes that compute `result` at the head of the graph, named after an input."""
    graph, nodes = model.graph, upstream([result], lambda node: node.graph is None)
    for node in nodes:
        node.name = model.node_names.claim(f"{stem}/{node.op_type}")
        node.outputs[0].name = model.value_names.claim(f"{node.name}:out")
        for index, value in enumerate(node.inputs):
            if value is not None and value.name is None:
                value.name = model.value_names.claim(f"{node.name}:{index}")
                graph.register_initializer(value)
    if len(graph):
        graph.insert_before(graph[0], nodes)
    else:
        graph.extend(nodes)
