"""Making a model report the peak of each value. Only one number for each leaves the runtime."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
from onnx.helper import make_node, make_tensor_value_info

# The runtime's load time is quadratic in the number of outputs, and in that of one node's inputs.
_PER_CONCAT = 128
RANGES = "(peaks and sizes)"


def report_peaks(proto: onnx.ModelProto, values: Collection[str]) -> list[str]:
    """Add the output RANGES, and return the values that it tells of, in its order.

    It holds two numbers for each: the largest magnitude, and the count of elements (main graph only).
    """
    graph = proto.graph
    probes, parts = [], []
    for name, source in (sources := _sources(graph, values)).items():
        peak, size = f"{name} (peak)", f"{name} (size)"
        probes += _peak(source, f"{peak}'")
        probes.append(make_node("Flatten", [f"{peak}'"], [peak], axis=0))
        probes.append(make_node("Size", [source], [f"{size}''"]))
        probes.append(make_node("Cast", [f"{size}''"], [f"{size}'"], to=onnx.TensorProto.FLOAT))
        probes.append(make_node("Flatten", [f"{size}'"], [size], axis=0))
        parts += [peak, size]
    groups = {f"{RANGES} {at}": parts[at : at + _PER_CONCAT] for at in range(0, len(parts), _PER_CONCAT)}
    probes += [make_node("Concat", group, [name], axis=0) for name, group in groups.items()]
    if groups:
        # The runtime serves the last node first. In this order it can free each value soon after it is made.
        graph.node.extend([*reversed(probes), make_node("Concat", list(groups), [RANGES], axis=0)])
        graph.output.add(name=RANGES)
    return list(sources)


def _sources(graph: onnx.GraphProto, values: Collection[str]) -> dict[str, str]:
    """For each value here or below, a tensor of this graph that has the same peak."""
    found = {info.name: info.name for info in graph.input if info.name in values}
    for node in graph.node:
        found.update({name: name for name in node.output if name in values})
        found.update(_pass_out(node, values))
    return found


def _peak(source: str, result: str) -> list[onnx.NodeProto]:
    magnitude = f"{result} (abs)"
    return [
        make_node("Abs", [source], [magnitude]),
        make_node("ReduceMax", [magnitude], [result], keepdims=0),
    ]


def _pass_out(node: onnx.NodeProto, values: Collection[str]) -> dict[str, str]:
    """Give a control-flow node one more output for each peak within it. A loop gives that of every trip."""
    bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    if node.domain or node.op_type not in ("If", "Loop", "Scan"):
        return {}
    conditions = 1 if node.op_type == "Loop" else 0
    if len(node.output) != len(bodies[0].output) - conditions:
        return {}
    found = [_sources(body, values) for body in bodies]
    zero, results = onnx.numpy_helper.from_array(np.zeros((), np.float32)), {}
    for name in (name for sources in found for name in sources):
        results[name] = f"{name} (out of {node.name})"
        node.output.append(results[name])
        for number, (body, sources) in enumerate(zip(bodies, found, strict=True)):
            peak = f"{results[name]} (in body {number})"
            is_here = name in sources
            body.node.extend(
                _peak(sources[name], peak) if is_here else [make_node("Constant", [], [peak], value=zero)]
            )
            body.output.append(make_tensor_value_info(peak, onnx.TensorProto.FLOAT, ()))
        for attribute in node.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.append(0)
    return results
