"""The data of any value in a graph, for one feed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx_ir import Node, Value

from onnxopt.check.noise import perturbed
from onnxopt.graph.calls import draws_noise, runs_unknown_op
from onnxopt.graph.cut import Cutout, cut_out
from onnxopt.graph.edits import unhook
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import given_inputs, input_at, kind, operand, owner, upstream
from onnxopt.graph.values import (
    Dim,
    all_readers,
    constant,
    dims,
    graph_of,
    is_constant,
    is_float,
    name_of,
    readers,
    stored_bytes,
)
from onnxopt.inputs.generate import generate
from onnxopt.runtime.process import Feed, Runtime

_ANY_SIZE = 8
_BATCH_BYTES = 2**26


@dataclass
class Trace:
    """A node is run when its result is first asked for, be it in the graph or only in a patch.

    Data that cannot be computed, as after a custom op or at the start of a Loop's body, is made up.
    """

    runtime: Runtime
    model: Model
    feed: Feed
    _data: dict[Value, Any] = field(default_factory=dict)
    # The results of the nodes that have run. Only some have their data kept.
    _computed: set[Value] = field(default_factory=set)
    _sizes: dict[Dim, int] = field(default_factory=dict)

    def data(self, values: Sequence[Value]) -> list[Any]:
        """The data of these values. Raises RunFailed if the nodes on the way do not run."""
        wanted = set(values)
        for nodes in _batches(upstream(values, self._must_run)):
            self._computed.update(value for node in nodes for value in node.outputs)
            inside = set(nodes)
            kept = (node for node in nodes if self._is_worth_keeping(node, inside, wanted))
            results = [value for node in kept for value in node.outputs if value.name != ""]
            self._data.update(zip(results, self._run(nodes, results), strict=True))
        return [self._known(value) for value in values]

    def given(self, data: Mapping[Value, Any]) -> Trace:
        """A trace that knows what this one does, and this data for the inputs of a loop's body."""
        return replace(self, _data=self._data | dict(data), _computed=set(self._computed))

    def perturbed_data(self, values: Sequence[Value], rivals: Sequence[Value]) -> list[Any]:
        """The values, computed again from perturbed data at the point where they part from their rivals."""
        shared = set(upstream(rivals, lambda _: True))
        nodes = upstream(values, lambda node: node not in shared)
        cut = cut_out(self.model, nodes, values)
        starts = self.data(list(cut.inputs.values()))
        feed = {name: perturbed(data) for name, data in zip(cut.inputs, starts, strict=True)}
        _declare(cut, feed)
        return self.runtime.run_once(cut.proto, feed)

    def shapes(self, values: Sequence[Value]) -> list[tuple[int, ...]]:
        """The shapes of these tensors. Their data stays in the runtime."""
        probes = [Node("", "Shape", [value], version=self.model.opset) for value in values]
        try:
            return [tuple(shape.tolist()) for shape in self.data([node.outputs[0] for node in probes])]
        finally:
            for node in probes:
                unhook(node)

    def _is_worth_keeping(self, node: Node, batch: set[Node], wanted: set[Value]) -> bool:
        """Whether to fetch its results. Floats that only lead to others are cheaper to compute again."""
        return draws_noise(self.model, [node]) or any(
            value in wanted or not is_float(value) or not batch.issuperset(all_readers(value))
            for value in node.outputs
        )

    def _run(self, nodes: Sequence[Node], results: Sequence[Value]) -> list[Any]:
        cut = cut_out(self.model, nodes, results)
        feed = {name: self._known(value) for name, value in cut.inputs.items()}
        _declare(cut, feed)
        return self.runtime.run_once(cut.proto, feed)

    def are_identical(self, *values: Value) -> bool:
        """Whether both are known to hold the same bits."""
        a, b = (constant(value) if is_constant(value) else self._data.get(value) for value in values)
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
            return False
        return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()

    def forget_after(self, values: Iterable[Value]) -> None:
        """Drop what was computed from values that are about to be replaced, in the patch's own nodes too."""
        pending = [node for value in values for node in all_readers(value)]
        while pending:
            node = pending.pop()
            if node.graph is not None:
                pending += filter(None, [owner(graph_of(node))])
            for value in node.outputs:
                if value in self._computed or value in self._data:
                    self._computed.discard(value)
                    self._data.pop(value, None)
                    pending += all_readers(value)

    def _must_run(self, node: Node) -> bool:
        return not (any(value in self._data for value in node.outputs) or runs_unknown_op(self.model, [node]))

    def _known(self, value: Value) -> Any:
        name = name_of(value)
        if value.const_value is not None and (is_constant(value) or name not in self.feed):
            array = value.const_value.numpy()
            return array.astype(str).astype(object) if array.dtype.kind in "OS" else array
        if value not in self._data:
            self._data[value] = (
                self.feed[name] if name in self.feed else generate(value, {name: self._shape(value)}, 1)
            )
        return self._data[value]

    def _shape(self, value: Value) -> tuple[int, ...]:
        if (proven := dims(value)) is not None:
            return tuple(
                dim if isinstance(dim, int) else self._sizes.setdefault(dim, _ANY_SIZE if axis else 2)
                for axis, dim in enumerate(proven)
            )
        if value.shape is not None:
            return tuple(dim if isinstance(dim, int) and dim >= 0 else _ANY_SIZE for dim in value.shape)
        for node in readers(value):
            weight = [dim for dim in dims(input_at(node, 1)) or () if isinstance(dim, int)]
            if kind(node) == "Conv" and weight:
                return (2, weight[1] * operand(node, "group"), *[2 * _ANY_SIZE] * (len(weight) - 2))
            if kind(node) in ("Gemm", "MatMul") and len(weight) == 2:
                return (2, weight[operand(node, "transB", 0)])
        return (2, _ANY_SIZE)


def _batches(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Runs of nodes whose weights are few enough to be copied to the runtime at once."""
    batch: list[Node] = []
    held = 0
    for node in nodes:
        batch.append(node)
        held += sum(map(stored_bytes, given_inputs(node)))
        if held > _BATCH_BYTES or node is nodes[-1]:
            yield batch
            batch, held = [], 0


def _declare(cut: Cutout, feed: Feed) -> None:
    """Give each input the type of its data: that of a value after an unknown op is not known otherwise."""
    for info in cut.proto.graph.input:
        if isinstance(data := feed[info.name], np.ndarray):
            dtype = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, data.shape))
