"""Values inside If, Loop and Scan as values of the main graph, so that one session serves many feeds."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper


def expose(proto: onnx.ModelProto, names: Collection[str]) -> dict[str, str]:
    """Bring these float32 values up to the main graph, in place, and return the name that each has there.

    A value of a loop is that of its last trip. One whose graph did not run is empty. Names must be unique
    across subgraphs, as they are in any model that onnxopt has written. One that is not found is left out.
    """
    version = next((each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")), 0)
    fresh = (f"onnxopt exposed {number}" for number in itertools.count())
    return _Exposer(set(names), fresh, version).of_graph(proto.graph)


class _Exposer:
    def __init__(self, wanted: set[str], fresh_names: Iterator[str], opset: int) -> None:
        self._wanted, self._fresh_names, self._opset = wanted, fresh_names, opset

    def of_graph(self, graph: GraphProto) -> dict[str, str]:
        """The names in this graph of the wanted values that it, or a graph inside it, defines."""
        defined = [*(info.name for info in graph.input), *(n for node in graph.node for n in node.output)]
        found = {name: name for name in defined if name in self._wanted}
        for node in list(graph.node):
            bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            if node.op_type == "If":
                found |= self._of_if(node, bodies)
            elif node.op_type == "Loop":
                found |= self._of_loop(graph, node, bodies[0])
            elif node.op_type == "Scan" and self._opset > 8:
                found |= self._of_scan(graph, node, bodies[0])
        return found

    def _of_if(self, node: NodeProto, branches: list[GraphProto]) -> dict[str, str]:
        inner = [self.of_graph(branch) for branch in branches]
        found = {name: next(self._fresh_names) for names in inner for name in names}
        for name, outer_name in found.items():
            for branch, names in zip(branches, inner, strict=True):
                branch.output.append(self._result(branch, names.get(name) or self._empty(branch)))
            node.output.append(outer_name)
        return found

    def _of_loop(self, graph: GraphProto, node: NodeProto, body: GraphProto) -> dict[str, str]:
        """Each value becomes one more state, which may change its shape from trip to trip."""
        found = {}
        for name, inner_name in self.of_graph(body).items():
            states, found[name] = len(body.input) - 2, next(self._fresh_names)
            node.input.append(self._empty(graph))
            body.input.append(_float_info(next(self._fresh_names)))
            body.output.insert(1 + states, self._result(body, inner_name))
            node.output.insert(states, found[name])
        return found

    def _of_scan(self, graph: GraphProto, node: NodeProto, body: GraphProto) -> dict[str, str]:
        found = {}
        for name, inner_name in self.of_graph(body).items():
            stacked, found[name] = next(self._fresh_names), next(self._fresh_names)
            body.output.append(self._result(body, inner_name))
            node.output.append(stacked)
            for attribute in node.attribute:
                if attribute.name in ("scan_output_axes", "scan_output_directions"):
                    attribute.ints.append(0)
            last = self._constant(graph, np.array(-1, np.int64))
            graph.node.append(helper.make_node("Gather", [stacked, last], [found[name]]))
        return found

    def _result(self, body: GraphProto, name: str) -> onnx.ValueInfoProto:
        """An output of the body with a name of its own, as the value may be an output already."""
        body.node.append(helper.make_node("Identity", [name], [result := next(self._fresh_names)]))
        return _float_info(result)

    def _empty(self, graph: GraphProto) -> str:
        return self._constant(graph, np.zeros(0, np.float32))

    def _constant(self, graph: GraphProto, array: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(array, name := next(self._fresh_names)))
        return name


def _float_info(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
