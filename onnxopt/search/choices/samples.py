"""What arrives in each graph of a model, at each size of the workload."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_ir import Graph, Value

from onnxopt.analysis.work import SampleShapes, Shape, work
from onnxopt.check.trace import Trace
from onnxopt.check.visits import visits
from onnxopt.graph.model import Model
from onnxopt.graph.shapes.evaluation import DimEvaluator
from onnxopt.graph.values import dims, is_tensor, name_of
from onnxopt.inputs.resizing import shapes_of
from onnxopt.runtime.process import Feed, Runtime

# A loop is followed for this many trips at most, as each is a run of its own.
_MOST_TRIPS = 4


@dataclass
class GraphSample:
    """The values in one graph, on one input."""

    graph: Graph
    trace: Trace
    # How often the graph runs like this in an average run of the model. A long loop counts for less.
    weight: float

    @functools.cached_property
    def _traced_shapes(self) -> SampleShapes:
        return SampleShapes(self.trace.shapes)

    @functools.cached_property
    def _evaluator(self) -> DimEvaluator:
        shapes = shapes_of(self.trace.feed)
        inputs = [value for value in self.trace.model.graph.inputs if value.name in shapes]
        pairs = (pair for v in inputs for pair in zip(dims(v) or (), shapes[name_of(v)], strict=False))
        return DimEvaluator({dim: size for dim, size in pairs if not isinstance(dim, int)})

    def shape(self, value: Value) -> Shape:
        """The value's shape, which is empty if it is no tensor. The model is run only if need be."""
        if (inferred := self._inferred_shape(value)) is not None:
            return inferred
        if not is_tensor(value):
            return ()
        if not self._traced_shapes.knows(value):  # One run for all is far quicker than one for each.
            results = (each for node in self.graph for each in node.outputs if each.name and is_tensor(each))
            self._traced_shapes.learn([*(v for v in results if self._inferred_shape(v) is None), value])
        return self._traced_shapes.of(value)

    def _inferred_shape(self, value: Value) -> Shape | None:
        if (proven := dims(value)) is None:
            return None
        sizes = [size for dim in proven if (size := self._evaluator(dim)) is not None]
        return tuple(sizes) if len(sizes) == len(proven) else None

    @functools.cached_property
    def work(self) -> float:
        """The graph's part in the work of an average run, as the graph was when this was first asked."""
        return self.weight * work(self.graph, self.shape)


class GraphSamples:
    """Traces a model on the workload's inputs, which come with their shares of the runs."""

    def __init__(self, runtime: Runtime, model: Model, feeds: Sequence[tuple[Feed, float]]) -> None:
        self._traces = [(Trace(runtime, model, feed), share) for feed, share in feeds]
        self._samples: dict[Graph, list[GraphSample]] = {}

    def of(self, graph: Graph) -> list[GraphSample]:
        """A sample for each input that reaches the graph, in the order of the inputs."""
        if graph not in self._samples:
            reached = ((list(itertools.islice(visits(t, graph), _MOST_TRIPS)), s) for t, s in self._traces)
            # A loop's last traced trip is more typical than its first, where states are often zeros.
            self._samples[graph] = [
                GraphSample(graph, trips[-1], share * len(trips)) for trips, share in reached if trips
            ]
        return self._samples[graph]
