"""A model's arithmetic: two FLOPs for each multiply-add of its convolutions and matrix products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
from onnx_ir import Value

from onnxopt.analysis.work import SampleShapes, Shape, counted_values, is_heavy, multiply_adds
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import name_of
from onnxopt.runtime.loading import Probes, runnable
from onnxopt.runtime.process import Feed, Runtime


@dataclass(frozen=True)
class Flops:
    total: int
    by_op: dict[str, int]
    # Heavy nodes that the total leaves out: those in subgraphs, and those that have no formula.
    uncounted: int


def count_flops(runtime: Runtime, source: Source, model: Model, feed: Feed) -> Flops:
    """The FLOPs of one run on `feed`. Raises RunFailed if the model does not run."""

    def measure(values: Sequence[Value]) -> list[Shape]:
        probes = {f"{name_of(value)} (its shape)": name_of(value) for value in values}
        nodes = tuple(onnx.helper.make_node("Shape", [name], [probe]) for probe, name in probes.items())
        with runtime.session(runnable(source, Probes(nodes, tuple(probes))), optimized=False) as session:
            results = session.run(feed)
        return [tuple(results[probe].tolist()) for probe in probes]

    counted = [node for node in model.graph if counted_values(node)]
    shapes = SampleShapes(measure)
    shapes.learn(value for node in counted for value in counted_values(node))
    by_op: Counter[str] = Counter()
    for node in counted:
        by_op[kind(node)] += 2 * multiply_adds(node, shapes.of)
    return Flops(by_op.total(), dict(by_op.most_common()), sum(map(is_heavy, model.nodes())) - len(counted))
