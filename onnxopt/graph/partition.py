"""Disjoint sets."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Partition(Generic[T]):
    """Each item is alone until it is joined to another."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def leader(self, item: T) -> T:
        parents = self._parents
        while (parent := parents.get(item, item)) != item:
            parents[item] = parents.get(parent, parent)
            item = parent
        return item

    def join(self, leading: T, other: T) -> None:
        self._parents[self.leader(other)] = self.leader(leading)
