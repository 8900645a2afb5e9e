"""One stored copy of each weight for both branches of a guard."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
from onnx_ir import Node, StringTensor, Value

from onnxopt.graph.edits import set_input
from onnxopt.graph.nodes import nested, subgraphs
from onnxopt.graph.values import FLOAT, SMALL, constant, dims, is_constant, name_of, set_dims, size
from onnxopt.rewrite import Builder

# Every order of the axes is tried, so their number is limited.
_MOST_AXES = 5


class SharedWeights:
    """The constants of a builder's main graph, to which those of another model can be added."""

    def __init__(self, g: Builder) -> None:
        self._g = g
        self._checksums: dict[Value, Hashable] = {}
        self._by_checksum: dict[Hashable, list[Value]] = defaultdict(list)
        for value in filter(is_constant, g.model.graph.initializers.values()):
            self._by_checksum[self._checksum(value)].append(value)

    def are_equal(self, one: Value, other: Value) -> bool:
        """Whether two constants have the same type, dims and bytes."""
        is_alike = dims(one) == dims(other) and self._checksum(one) == self._checksum(other)
        return is_alike and _bytes(one) == _bytes(other)

    def stored(self, value: Value) -> Value:
        """A constant of the main graph that equals this one. It is added if there is none."""
        if (found := self._equal_to(value)) is None:
            found = Value(type=value.type, const_value=value.const_value)
            set_dims(found, dims(value))
            self._by_checksum[self._checksum(value)].append(found)
        return found

    def stored_or_rearranged(self, value: Value) -> Value:
        """As `stored`, but a weight that is stored with its axes in another order is transposed at load."""
        array = constant(value) if value.dtype == FLOAT and (size(value) or 0) > SMALL else None
        if array is None or array.ndim > _MOST_AXES or self._equal_to(value) is not None:
            return self.stored(value)
        for other in self._by_checksum[self._checksum(value)]:
            wanted = np.ravel(constant(other))  # type: ignore[arg-type]
            for order in itertools.permutations(range(array.ndim)):
                moved = array.transpose(order)
                if np.array_equal(moved.flat[:SMALL], wanted[:SMALL]) and moved.tobytes() == _bytes(other):
                    shaped = self._g.op("Reshape", other, shape=list(moved.shape))
                    is_in_order = list(order) == sorted(order)
                    return shaped if is_in_order else self._g.op("Transpose", shaped, perm=np.argsort(order))
        return self.stored(value)

    def take_from_subgraphs(self, nodes: Iterable[Node]) -> None:
        """Move the weights that these new nodes hold in their own subgraphs to the main graph."""
        for body in [body for node in nested(nodes) for body in subgraphs(node)]:
            for value in list(filter(is_constant, body.initializers.values())):
                if (size(value) or 0) > SMALL and not value.is_graph_output():
                    shared = self.stored(value)
                    for reader, index in value.uses():
                        set_input(reader, index, shared)
                    body.initializers.pop(name_of(value))

    def _equal_to(self, value: Value) -> Value | None:
        lookalikes = self._by_checksum[self._checksum(value)]
        return next((other for other in lookalikes if self.are_equal(value, other)), None)

    def _checksum(self, value: Value) -> Hashable:
        """A key that does not depend on the order of the elements."""
        if value not in self._checksums:
            data = _bytes(value)
            words = np.frombuffer(data, np.uint32 if value.dtype == FLOAT else np.uint8)
            self._checksums[value] = value.dtype, len(data), int(words.sum(dtype=np.uint64))
        return self._checksums[value]


def _bytes(value: Value) -> bytes:
    tensor = value.const_value
    assert tensor is not None
    return repr(list(tensor.string_data())).encode() if isinstance(tensor, StringTensor) else tensor.tobytes()
