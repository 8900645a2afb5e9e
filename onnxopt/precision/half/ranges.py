"""Making a model report the peak of each value. Only one number for each leaves the runtime."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
from onnx.helper import make_node, make_tensor_value_info


def peak_of(value: str) -> str:
    return f"{value} (peak)"


def size_of(value: str) -> str:
    return f"{value} (size)"


def report_peaks(proto: onnx.ModelProto, values: Collection[str]) -> list[str]:
    """Add an output `peak_of(name)` for each of these values that can be reached, and return their names.

    Those of the main graph also get an output `size_of(name)`.
    """
    peaks = _add_peaks(proto.graph, values, with_sizes=True)
    proto.graph.node.extend(make_node("Identity", [source], [peak_of(n)]) for n, source in peaks.items())
    proto.graph.output.extend(onnx.ValueInfoProto(name=peak_of(name)) for name in peaks)
    return list(peaks)


def _add_peaks(
    graph: onnx.GraphProto, values: Collection[str], *, with_sizes: bool = False
) -> dict[str, str]:
    """For each value here or below, the name of a scalar in this graph that holds its peak."""
    peaks: dict[str, str] = {}
    probes: list[onnx.NodeProto] = []

    def probe(name: str, source: str) -> None:
        peaks[name] = f"{source} (largest)"
        probes.append(make_node("ReduceMax", [f"{source} (abs)"], [peaks[name]], keepdims=0))
        probes.append(make_node("Abs", [source], [f"{source} (abs)"]))
        if with_sizes and name == source:
            probes.append(make_node("Size", [name], [size_of(name)]))
            graph.output.add(name=size_of(name))

    for name in (info.name for info in graph.input if info.name in values):
        probe(name, name)
    for node in graph.node:
        for name in (name for name in node.output if name in values):
            probe(name, name)
        for name, source in _pass_out(node, values).items():
            probe(name, source)
    # The runtime serves the last leaf first. In this order it can free each value soon after it is made.
    graph.node.extend(reversed(probes))
    return peaks


def _pass_out(node: onnx.NodeProto, values: Collection[str]) -> dict[str, str]:
    """Give a control-flow node one more output for each peak within it. A loop gives that of every trip."""
    bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    if node.domain or node.op_type not in ("If", "Loop", "Scan"):
        return {}
    if len(node.output) != len(bodies[0].output) - (node.op_type == "Loop"):
        return {}
    found = [_add_peaks(body, values) for body in bodies]
    results = {}
    for name in (name for peaks in found for name in peaks):
        results[name] = f"{name} (out of {node.name})"
        node.output.append(results[name])
        for body, peaks in zip(bodies, found, strict=True):
            source = peaks.get(name, f"{results[name]} (other branch)")
            if name not in peaks:
                zero = onnx.numpy_helper.from_array(np.zeros((), np.float32))
                body.node.append(make_node("Constant", [], [source], value=zero))
            body.output.append(make_tensor_value_info(source, onnx.TensorProto.FLOAT, ()))
        for attribute in node.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.append(0)
    return results
