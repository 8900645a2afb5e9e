"""The edges at which a candidate meets ONNX Runtime's blocked layout, and a stand-in for that in a cut-out.

Cut out, a Conv pays for reorders at both its ends that it does not pay in the model, and a form that leaves
the layout does not pay for those that it forces on its neighbours.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from onnx import helper, numpy_helper
from onnx_ir import Value

from onnxopt.analysis.blocked import CHANNEL_ALIGNMENT, channels, comes_from_conv, leads_to_conv
from onnxopt.graph.cut import Cutout
from onnxopt.graph.protos import all_nodes


def blocked_edges(inputs: Sequence[Value], results: Sequence[Value]) -> list[Value]:
    """The inputs that come from a 2-D Conv, and the results that go to one."""
    edges = (*filter(comes_from_conv, inputs), *filter(leads_to_conv, results))
    return [value for value in dict.fromkeys(edges) if (channels(value) or 1) % CHANNEL_ALIGNMENT == 0]


def add_neighbours(cut: Cutout, results: Sequence[Value], edges: Collection[Value]) -> None:
    """Put a Conv that changes nothing on each of these edges. The cut's outputs stand for `results`."""
    graph = cut.proto.graph

    def unit_conv(source: str, result: str, count: int) -> None:
        weight = numpy_helper.from_array(np.ones((count, 1, 1, 1), np.float32), f"{source} unit")
        graph.initializer.append(weight)
        # The runtime puts the nodes in order itself.
        graph.node.append(helper.make_node("Conv", [source, weight.name], [result], group=count))

    entering = {name: channels(value) or 0 for name, value in cut.inputs.items() if value in edges}
    for node in all_nodes(cut.proto):
        node.input[:] = [f"{name} blocked" if name in entering else name for name in node.input]
    for name, count in entering.items():
        unit_conv(name, f"{name} blocked", count)
    for output, value in zip(graph.output, results, strict=True):
        if value in edges:
            unit_conv(output.name, f"{output.name} blocked", channels(value) or 0)
            output.name = f"{output.name} blocked"
