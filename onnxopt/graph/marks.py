"""Typed keys for what onnxopt notes on a value, node or graph. None of it is saved with the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from onnx_ir import Graph, Node, Value

T = TypeVar("T")
Marked: TypeAlias = Value | Node | Graph


@dataclass
class Mark(Generic[T]):
    """A typed key for a note on a value, a node or a graph.

    `meta` is a UserDict, whose own methods are slow, so these go to the dict inside it.
    """

    name: str

    def get(self, item: Marked) -> T | None:
        return item.meta.data.get(self.name)

    def set(self, item: Marked, content: T) -> T:
        item.meta.data[self.name] = content
        return content

    def pop(self, item: Marked) -> T | None:
        content: T | None = item.meta.data.pop(self.name, None)
        return content

    def move(self, old: Marked, new: Marked) -> None:
        if (content := self.pop(old)) is not None:
            self.set(new, content)


# A value that the user keeps under its name.
KEPT = Mark[bool]("kept")
# An output that was an inner value of the user's file.
EXPOSED = Mark[bool]("exposed")
# Of a subgraph: the node that holds it.
OWNER = Mark[Node]("owner")
# Of a node: what is proven about its inputs does not fit its op, so that ONNX rejects it.
MISFIT = Mark[bool]("misfit")
# Of a new node: the one that it takes its name from.
LIKE = Mark[Node]("like")
# Of a new constant: it goes into the main graph, so that patches in other branches can read it too.
SHARED = Mark[bool]("shared")
