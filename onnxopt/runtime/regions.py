"""Checking each patch on its own inputs, for when a check from end to end cannot decide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx_ir import Node, Value

from onnxopt.graph.cut import cut_out
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import input_at, kind, upstream
from onnxopt.graph.ops import is_foreign
from onnxopt.graph.values import Dim, dims, is_constant, name_of, readers
from onnxopt.rewrite.patch import Patch
from onnxopt.runtime.compare import Tolerance, worst
from onnxopt.runtime.generate import generate
from onnxopt.runtime.process import Feed, RunFailed, Runtime

_DATA = "data"
_ANY_SIZE = 8


@dataclass
class RegionCheck:
    """Each value's data is computed once, from the feed, and kept on the value.

    Where the data cannot be computed, as after a custom op or in a Loop's body, it is made up.
    """

    runtime: Runtime
    feed: Feed
    checked: int = 0
    unchecked: int = 0
    error: float = 0.0
    _sizes: dict[Dim, int] = field(default_factory=dict)

    def problem(self, model: Model, patch: Patch) -> str | None:
        """What is wrong with the patch, if anything."""
        olds, news = list(patch.replacements), list(patch.replacements.values())
        try:
            wanted = self._data(model, olds)
        except RunFailed:
            self.unchecked += 1
            return None
        try:
            got = self._data(model, news)
        except RunFailed as failure:
            return f"it does not run: {failure}"
        differences = [Tolerance().compare(a, b) for a, b in zip(wanted, got, strict=True)]
        for old, difference in zip(olds, differences, strict=True):
            if difference.problem is not None:
                return f"{old.name} {difference.problem}"
        self.checked += 1
        self.error = max(self.error, worst(differences).error)
        return None

    def _data(self, model: Model, values: Sequence[Value]) -> list[Any]:
        nodes = upstream(
            values, lambda node: _DATA not in node.outputs[0].meta and not self._is_opaque(model, node)
        )
        results = [value for node in nodes for value in node.outputs if value.name != ""]
        if results:
            cut = cut_out(model, nodes, results)
            feed = {name: self._known(value) for name, value in cut.inputs.items()}
            for info in cut.proto.graph.input:
                if isinstance(data := feed[info.name], np.ndarray):
                    dtype = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
                    info.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, data.shape))
            for value, data in zip(results, self.runtime.run_once(cut.proto, feed), strict=True):
                value.meta[_DATA] = data
        return [self._known(value) for value in values]

    @staticmethod
    def _is_opaque(model: Model, node: Node) -> bool:
        return is_foreign(node) and node.op_identifier() not in model.ir.functions

    def _known(self, value: Value) -> Any:
        if _DATA in value.meta:
            return value.meta[_DATA]
        name = name_of(value)
        if value.const_value is not None and (is_constant(value) or name not in self.feed):
            array = value.const_value.numpy()
            return array.astype(str).astype(object) if array.dtype.kind in "OS" else array
        value.meta[_DATA] = (
            self.feed[name] if name in self.feed else generate(value, {name: self._shape(value)}, 1)
        )
        return value.meta[_DATA]

    def _shape(self, value: Value) -> tuple[int, ...]:
        if (proven := dims(value)) is not None:
            return tuple(
                d if isinstance(d, int) else self._sizes.setdefault(d, 2 if axis == 0 else _ANY_SIZE)
                for axis, d in enumerate(proven)
            )
        if value.shape is not None:
            return tuple(dim if isinstance(dim, int) and dim >= 0 else _ANY_SIZE for dim in value.shape)
        for node in readers(value):
            weight = [dim for dim in dims(input_at(node, 1)) or () if isinstance(dim, int)]
            if kind(node) == "Conv" and weight:
                return (
                    2,
                    weight[1] * (node.attributes.get_int("group") or 1),
                    *[2 * _ANY_SIZE] * (len(weight) - 2),
                )
            if kind(node) in ("Gemm", "MatMul") and len(weight) == 2:
                return (2, weight[node.attributes.get_int("transB") or 0])
        return (2, _ANY_SIZE)
