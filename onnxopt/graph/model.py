"""The thin, mutable wrapper round an onnx-ir model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.errors import unknown_name
from onnxopt.graph.nodes import nested, subgraphs
from onnxopt.graph.unsupported import UnsupportedProtoFields
from onnxopt.graph.values import Dim, dims, name_of


class Names:
    """Hands out each name once, so that a name means the same thing for a whole run."""

    def __init__(self) -> None:
        self._taken: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 1
        return name


@dataclass
class Model:
    """A model in memory.

    Nodes are in order, names are unique across subgraphs, and every constant is an initializer.
    """

    ir: ir.Model
    unsupported: UnsupportedProtoFields
    # Whether the weights go to a file of their own. None: only if they must.
    external_data: bool | None
    # The size of the files that it was loaded from.
    stored_bytes: int
    value_names: Names = field(default_factory=Names)
    node_names: Names = field(default_factory=Names)

    @property
    def graph(self) -> Graph:
        return self.ir.graph

    @property
    def opset(self) -> int:
        return self.ir.opset_imports.get("", 0)

    @property
    def required_inputs(self) -> list[Value]:
        defaults = {tensor.values.name for tensor in self.unsupported.sparse_defaults}
        return [v for v in self.graph.inputs if v.const_value is None and v.name not in defaults]

    @property
    def overridable(self) -> list[Value]:
        """The initializers that are also inputs."""
        return [value for value in self.graph.inputs if value.const_value is not None]

    def dim_names(self) -> dict[Dim, str]:
        """The inputs' names for their dims. A runtime takes dims of one name to be equal, so none repeats."""
        declared = [
            (dim, stated.value)
            for value in self.graph.inputs
            for dim, stated in zip(dims(value) or (), value.shape or (), strict=False)
            if isinstance(stated, ir.SymbolicDim) and stated.value
        ]
        uses = Counter(name for _, name in declared)
        return {dim: name for dim, name in declared if uses[name] == 1}

    def nodes(self) -> Iterator[Node]:
        return nested(self.graph)

    def graphs(self) -> list[Graph]:
        return [self.graph, *(graph for node in self.nodes() for graph in subgraphs(node))]

    def values(self) -> Iterator[Value]:
        for graph in self.graphs():
            yield from defined_in(graph)

    def value(self, name: str) -> Value:
        found = {name_of(value): value for value in self.values()}
        if name not in found:
            raise unknown_name("value", name, found)
        return found[name]


def defined_in(graph: Graph) -> list[Value]:
    outputs = (value for node in graph for value in node.outputs if value.name)
    return list(dict.fromkeys((*graph.inputs, *graph.initializers.values(), *outputs)))
