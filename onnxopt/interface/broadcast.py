"""`--broadcast`: an input that repeats across the batch is passed once, and a Tile restores it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from onnxopt.analysis.sizes import known_dims
from onnxopt.analysis.subaxis import SubAxis
from onnxopt.errors import BadInput, unknown_name
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import upstream
from onnxopt.graph.shapes.inference import forget, infer_graph
from onnxopt.graph.values import FLOAT, Array, Dim, is_tensor, name_of, rank, set_dims, static_dim
from onnxopt.interface.conversion import Conversion
from onnxopt.options import Options
from onnxopt.rewrite.builder import Builder, Context
from onnxopt.rules.batch.tiles import BATCH, Repeated, restored
from onnxopt.runtime.process import Feed

# The number of rows in the batch, or the axes of inputs that hold it. It is read from the first of them.
_Batch: TypeAlias = int | list[tuple[str, int]]


@dataclass(frozen=True)
class _Batching:
    """Where the batch is, and what becomes of each input."""

    batch: _Batch
    # The rows that each broadcast input keeps.
    rows: dict[str, int]
    # The other inputs whose first dim is dynamic.
    dynamic: list[str]

    def batch_in(self, feed: Feed) -> int:
        """The size of the batch, or 0 if the feed does not show it."""
        if isinstance(self.batch, int):
            return self.batch
        name, axis = self.batch[0]
        return next(iter(np.shape(feed.get(name, 0))[axis:]), 0)


class Broadcast(Conversion):
    """Shrinks the inputs that repeat, and puts a Tile behind each, which the batch rules then sink."""

    name = "broadcast_inputs"
    _batching = _Batching(0, {}, [])

    def study(self, original: Model) -> None:
        # `convert` has the last word, as `--fix-shape` may yet supply what is missing.
        with contextlib.suppress(BadInput):
            self._batching = _batching(original, self.options)

    def convert(self, model: Model) -> str:
        batching = self._batching = _batching(model, self.options)
        inputs = {name_of(value): value for value in model.graph.inputs}
        batch: Dim
        if isinstance(batching.batch, int):
            batch = batching.batch
        else:
            # The user has declared a batch, so for once the dims that bear its name are taken to be equal.
            batch = known_dims(inputs[batching.batch[0][0]])[batching.batch[0][1]]
            for name, axis in batching.batch:
                set_dims(inputs[name], SubAxis(axis, 1).within(known_dims(inputs[name]), batch))
        BATCH.set(model.graph, batch)
        for name, rows in batching.rows.items():
            self._shrink(model, inputs[name], SubAxis(0, batch, inner=rows))
        forget(model.graph)
        infer_graph(model.graph)
        return f"passed once: {', '.join(batching.rows)}"

    def _shrink(self, model: Model, value: Value, sub_axis: SubAxis) -> None:
        assert value.shape is not None
        value.shape = ir.Shape([int(sub_axis.inner), *value.shape.dims[1:]])
        set_dims(value, sub_axis.within(known_dims(value), 1))
        g = Builder(Context(model, self.options, lambda _: None), model.graph, None)
        once, uses = value, value.uses()
        if self.options.broadcast_fp16 and value.dtype == FLOAT:
            once = g.op("Cast", g.op("Cast", value, to=ir.DataType.FLOAT16), to=FLOAT)
        whole = restored(g, Repeated(once, sub_axis))
        for reader, index in uses:
            reader.replace_input_with(index, whole)
        _prepend(model, whole, name_of(value))

    def sample(self, arrays: Feed) -> Feed:
        batch = self._batching.batch_in(arrays) or 1
        once = [
            name for name, rows in self._batching.rows.items() if np.shape(arrays.get(name, 0))[:1] == (rows,)
        ]
        return arrays | {name: _tiled(np.asarray(arrays[name]), batch) for name in once}

    def constrain(self, feed: Feed) -> Feed:
        batching, once = self._batching, self.feed(feed)
        batch = batching.batch_in(feed)
        if isinstance(batching.batch, int):
            tried = {len(feed[name]) for name in batching.rows}
            resized = (name for name in batching.dynamic if len(feed[name]) in tried)
            feed = feed | {name: np.resize(feed[name], (batch, *feed[name].shape[1:])) for name in resized}
        return feed | {name: _tiled(self._as_received(once[name]), batch) for name in batching.rows}

    def feed(self, feed: Feed) -> Feed:
        return feed | {name: feed[name][:rows] for name, rows in self._batching.rows.items()}

    def _as_received(self, data: Array) -> Array:
        if not self.options.broadcast_fp16 or data.dtype != np.float32:
            return data
        with np.errstate(over="ignore"):
            return data.astype(np.float16).astype(np.float32)


def _batching(model: Model, options: Options) -> _Batching:
    shared = [_repeating_input(model, name) for name in options.broadcast]
    others = [value for value in model.required_inputs if value not in shared and rank(value)]
    if options.broadcast_fp16 and all(value.dtype != FLOAT for value in shared):
        raise BadInput("--broadcast-fp16 narrows float32 inputs, and --broadcast names none. Leave it out.")
    batch = _batch(shared, others, options.batch_size)
    return _Batching(
        batch,
        {name_of(value): _rows_once(value, batch) for value in shared},
        [name_of(value) for value in others if static_dim(value, 0) is None],
    )


def _batch(shared: Sequence[Value], others: Sequence[Value], given: int | None) -> _Batch:
    if given is not None and given < 1:
        raise BadInput(f"--batch-size must be at least 1, not {given}.")
    lengths = {static_dim(value, 0) for value in shared} - {None}
    if not lengths:
        labels = {_label(value, 0) for value in shared} - {None}
        places = [(name_of(v), at) for v in others for at in range(rank(v) or 0) if _label(v, at) in labels]
        if not places and given is None:
            places = [(name_of(value), 0) for value in others if static_dim(value, 0) is None][:1]
        if places:
            return places
    # Beside a dynamic batch, an input of one row may well be a setting.
    sizes = {static_dim(value, 0) for value in others} - (set() if lengths else {1})
    if given is None and len(likely := sizes & lengths or sizes) == 1:
        given = likely.pop()
    if not given:
        raise BadInput(
            f"No other input shows the size of the batch across which {shared[0].name!r} repeats. "
            "Give it with --batch-size N."
        )
    return given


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


def _rows_once(value: Value, batch: _Batch) -> int:
    if (length := static_dim(value, 0)) is None or not isinstance(batch, int):
        return 1
    if not length or length % batch:
        raise BadInput(
            f"The first dim of {value.name!r} is {length}, which a batch size of {batch} does not divide. "
            "Give the right one with --batch-size N."
        )
    return length // batch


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
