"""Where two models part: the first value of one name that differs, on the way to an output that does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir import Node

from onnxopt.check.compare import Tolerance
from onnxopt.graph.calls import draws_noise
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind, upstream
from onnxopt.graph.values import name_of
from onnxopt.runtime.loading import Probes, runnable
from onnxopt.runtime.process import Feed, RunFailed, Runtime


@dataclass(frozen=True)
class Divergence:
    value: str
    problem: str
    # The node of the first model that makes it.
    node: str
    op: str


def first_divergence(
    runtime: Runtime,
    a: tuple[Source, Model],
    b: tuple[Source, Model],
    feeds: Sequence[Feed],
    tolerance: Tolerance,
) -> Divergence | None:
    """The first value that differs with the runtime's optimizations off, or None if none does or runs."""
    in_b = set(_inner_names(b[1]))
    shared = tuple(name for name in _inner_names(a[1]) if name in in_b)
    one, other = (
        runnable(source, Probes(outputs=shared, is_random=draws_noise(model, model.graph)))
        for source, model in (a, b)
    )
    try:
        with (
            runtime.session(one, optimized=False) as first,
            runtime.session(other, optimized=False) as second,
        ):
            for feed in feeds:
                want, got = first.run(feed), second.run(feed)
                problems = {n: tolerance.compare(want[n], got[n]).problem for n in want if n in got}
                if (found := _first(a[1], problems)) is not None:
                    return found
    except RunFailed:
        pass
    return None


def _inner_names(model: Model) -> list[str]:
    """The names of the inner values that the runtime can return, which are those of numpy's types."""
    values = (value for node in model.graph for value in node.outputs if value.name)
    return [
        name_of(v) for v in values if v.dtype in (None, ir.DataType.STRING) or v.dtype.numpy().isbuiltin == 1
    ]


def _first(model: Model, problems: dict[str, str | None]) -> Divergence | None:
    # A tool may give an old name to a new value, as when it folds a scale into the Conv before it. The values
    # after such a one agree again, so the search goes back from the outputs only as far as they disagree.
    def is_suspect(node: Node) -> bool:
        compared = [problems[name] for value in node.outputs if (name := name_of(value)) in problems]
        return not compared or any(compared)

    for node in upstream(model.graph.outputs, is_suspect):
        for value in node.outputs:
            if (problem := problems.get(name_of(value))) is not None:
                return Divergence(name_of(value), problem, name_of(node), kind(node))
    return None
