"""What inference finds out about a value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnxopt.graph.shapes.symbols import Dim

# Dims in which None stands for "not known".
Partial: TypeAlias = "Sequence[Dim | None] | None"
Inferred: TypeAlias = tuple[ir.TypeProtocol | None, Partial]

UNKNOWN: Inferred = (None, None)


class Misfit(Exception):
    """A node's operands do not fit its op, as may happen in a branch that never runs."""


def overlay(old: Partial, new: Partial) -> Partial:
    """The shape that combines two true accounts of it. A number beats a symbol, and `new` beats `old`."""
    if old is None or new is None or len(old) != len(new):
        return old if new is None else new
    return [a if b is None or isinstance(a, int) else b for a, b in zip(old, new, strict=True)]
