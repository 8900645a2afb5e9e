"""Proving what stays the same when the last tokens of the inputs are cut off.

A value is stable if the shorter run gives the first lanes of it, along each axis that runs over tokens. A
value without such an axis is then the same in both runs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from onnx_ir import Node, Value

from onnxopt.analysis.axis_flow import AxisFlow, Axisless, largest_index
from onnxopt.analysis.lanes import lanes
from onnxopt.analysis.sizes import known_dims
from onnxopt.analysis.subaxis import SubAxis
from onnxopt.graph.nodes import DYNAMIC, given_inputs, kind, operand
from onnxopt.graph.ops import RESHAPES
from onnxopt.graph.shapes.symbols import Dim, at_most, broadcast
from onnxopt.graph.slicing import slices
from onnxopt.graph.values import elements, rank, size, static_dim

# Where a stable value has tokens.
Tokens: TypeAlias = tuple[SubAxis, ...]
Fact: TypeAlias = Tokens | Axisless
# An input of a node, by its index, and an axis of that.
_Place: TypeAlias = tuple[int, int]


@dataclass
class TokenFlow(AxisFlow[Tokens]):
    """Finds the stable values, and the conditions on the cut under which they are."""

    # Each Softmax, MatMul or ReduceSum to which the caller can ensure that the tokens cut off add nothing.
    masked: Collection[Node] = ()
    # Those of them that the proof relies on.
    relied_on: dict[Node, None] = field(default_factory=dict)
    # How many tokens must be left, as a Gather picks one of them.
    least: int = 1

    @classmethod
    def of_inputs(
        cls, axes: Mapping[Value, Sequence[int]], length: Dim, masked: Collection[Node]
    ) -> TokenFlow:
        facts: dict[Value, Fact] = {v: tuple(SubAxis(axis, length) for axis in at) for v, at in axes.items()}
        return cls(length, facts, masked)

    def visit(self, node: Node, output: int) -> Fact | None:
        if self._looks_up_by_flat_index(node) or self._looks_up_by_coordinates(node):
            return self._whole_axes(node.outputs[0])
        return super().visit(node, output)

    def follow(self, node: Node, output: int) -> Fact | None:
        result = node.outputs[output]
        if rank(result) is None:
            return None
        axes = self.varying_axes(result)
        given = self.input_facts(node, axes)
        if kind(node) == "Range":
            return self._whole_axes(result) if given[::2] == [Axisless.SHARED] * 2 else None
        if kind(node) == "Slice" and self._takes_first_tokens(node, given):
            return self._whole_axes(result)
        if Axisless.SIZES in given:
            return None
        unused = {(i, t.axis): t for i, fact in enumerate(given) if isinstance(fact, tuple) for t in fact}
        if kind(node) in RESHAPES:
            return self._reshaped(node, axes, unused)
        found = []
        for axis in axes:
            if (places := self._sources(node, axis, output)) is None or not unused.keys() >= set(places):
                return None
            sources = [unused.pop(place) for place in places]
            if (tokens := self._joined(sources, axis, known_dims(result)[axis])) is None:
                return None
            found.append(tokens)
        if unused and not self._absorbs(node, unused):
            return None
        return tuple(found) or Axisless.SHARED

    def _counts_tokens(self, dim: Dim) -> bool:
        """Whether it is the number of tokens, or that number capped, as in a table of positions."""
        return self.varies(dim) and broadcast([dim, self.length]) == self.length

    def _whole_axes(self, value: Value) -> Tokens | None:
        found = tuple(SubAxis(axis, known_dims(value)[axis]) for axis in self.varying_axes(value))
        return found if found and all(self._counts_tokens(each.count) for each in found) else None

    def _joined(self, sources: Sequence[SubAxis], axis: int, dim: Dim) -> SubAxis | None:
        """The tokens of a result's axis that runs along these. With none, it repeats something shared."""
        if all(each.is_whole_axis for each in sources):
            return SubAxis(axis, dim) if self._counts_tokens(dim) else None
        first, *others = {replace(each, axis=axis) for each in sources}
        return first if not others and first.length == dim else None

    def _reshaped(self, node: Node, axes: Sequence[int], given: Mapping[_Place, SubAxis]) -> Tokens | None:
        if not axes or len(given) != len(axes) or any(index for index, _ in given):
            return None
        before, after, found = known_dims(node.inputs[0]), known_dims(node.outputs[0]), []
        for (_, tokens), axis in zip(sorted(given.items()), axes, strict=True):
            moved = next(tokens.placements(before, after, [axis]), None)
            if moved is None or self.varies(moved.outer * moved.inner):
                return None
            found.append(moved)
        return tuple(found)

    def _takes_first_tokens(self, node: Node, given: Sequence[Fact]) -> bool:
        """Whether the Slice is table[:n] along each axis that it cuts, of a shared or a stable value."""
        data, cuts = given[0], slices(node)
        if cuts is None or data is Axisless.SIZES or not all(isinstance(f, Axisless) for f in given[1:]):
            return False
        is_plain = data is Axisless.SHARED or data == self._whole_axes(given_inputs(node)[0])
        return is_plain and all(cut == (0, self.length, 1) for cut in cuts.values())

    def _sources(self, node: Node, axis: int, output: int) -> list[_Place] | None:
        """The axes of the inputs of which the first lanes decide the first lanes of this one."""
        if (axes := lanes(node, axis, output)) is not None:
            return [(index, at) for index, at in enumerate(axes) if at is not None]
        if self.of(node.inputs[0]) != self._whole_axes(node.outputs[output]):
            return None
        if node in self.masked and kind(node) == "Softmax":
            self.relied_on[node] = None
            return [(0, axis)]
        is_causal = kind(node) == "CumSum" and not operand(node, "reverse")
        return [(0, axis)] if kind(node) == "Trilu" or is_causal else None

    def _absorbs(self, node: Node, dropped: Mapping[_Place, SubAxis]) -> bool:
        """Whether the node, which drops these axes of tokens, needs none of those that are cut off."""
        if any(each != SubAxis(each.axis, self.length) for each in dropped.values()):
            return False
        if kind(node) == "Gather":
            along = operand(node, "axis") % len(known_dims(node.inputs[0]))
            last = largest_index(given_inputs(node)[1])
            if set(dropped) != {(0, along)} or not isinstance(last, int):
                return False
            self.least = max(self.least, last + 1)
            return True
        if node not in self.masked or set(dropped) != set(summed_axes(node)):
            return False
        self.relied_on[node] = None
        return True

    def _is_token_index(self, value: Value) -> bool:
        """Whether it is stable, and in either run points at a token of that run."""
        last = largest_index(value)
        is_stable = self.of(value) == self._whole_axes(value)
        return is_stable and last is not None and at_most(last + 1, self.length)

    def _looks_up_by_flat_index(self, node: Node) -> bool:
        """Whether the node is x[i, j] as Gather(Flatten(x), i · length + j), where j points at tokens."""
        if kind(node) != "Gather" or operand(node, "axis") != 0:
            return False
        data, indices = given_inputs(node)
        fact, add = self.of(data), indices.producer()
        if not isinstance(fact, tuple) or add is None or kind(add) != "Add":
            return False
        if [(each.axis, each.count, each.inner) for each in fact] != [(0, self.length, 1)]:
            return False
        terms = given_inputs(add)
        return any(self._is_row_start(a) and self._is_token_index(b) for a, b in (terms, terms[::-1]))

    def _is_row_start(self, value: Value) -> bool:
        if (mul := value.producer()) is None or kind(mul) != "Mul":
            return False
        factors = given_inputs(mul)
        return any(
            self.of(a) is Axisless.SHARED and size(b) == 1 and elements(b) == [self.length]
            for a, b in (factors, factors[::-1])
        )

    def _looks_up_by_coordinates(self, node: Node) -> bool:
        """Whether the node is x[i, j] as GatherND(x, Concat(i, j)), where j points at tokens."""
        if kind(node) != "GatherND" or operand(node, "batch_dims"):
            return False
        data, indices = given_inputs(node)
        concat = indices.producer()
        if concat is None or kind(concat) != "Concat" or self.of(indices) != self._whole_axes(indices):
            return False
        parts = given_inputs(concat)
        if static_dim(indices, -1) != len(parts) or any(static_dim(part, -1) != 1 for part in parts):
            return False
        is_last_axis = self.of(data) == (SubAxis(len(parts) - 1, self.length),)
        return is_last_axis and self._is_token_index(parts[-1])


def summed_axes(node: Node) -> list[_Place]:
    """What a MatMul of matrices, or a ReduceSum along one axis, sums over. It is empty for other nodes."""
    ranks = [rank(value) or 0 for value in given_inputs(node)]
    if kind(node) == "MatMul" and min(ranks) >= 2:
        return [(0, ranks[0] - 1), (1, ranks[1] - 2)]
    axes = operand(node, "axes") if kind(node) == "ReduceSum" and ranks[0] else None
    return [(0, axes[0] % ranks[0])] if axes and axes is not DYNAMIC and len(axes) == 1 else []
