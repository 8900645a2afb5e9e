"""What can be said of a model's file without running it."""

from pathlib import Path

import onnx


def count_nodes(path: Path) -> int:
    """The nodes of an ONNX model, without Constants, but with those of subgraphs and local functions."""
    proto = onnx.load(path, load_external_data=False)
    return sum(map(_count_nodes, (proto.graph, *proto.functions)))


def _count_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> int:
    subgraphs = (item.g for node in graph.node for item in node.attribute if item.HasField("g"))
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(_count_nodes, subgraphs))


def file_bytes(path: Path) -> int:
    """The size of a model with its weights: ONNX's external data, or the .bin of OpenVINO's .xml."""
    files = {*path.parent.glob(f"{path.name}*"), *path.parent.glob(f"{path.stem}.bin")}
    return sum(file.stat().st_size for file in files)
