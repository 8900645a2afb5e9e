"""A model as the runtime loads it: with extra outputs where they are asked for, and with seeded noise."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from onnxopt.graph.io.formats import file_format
from onnxopt.graph.io.source import Source
from onnxopt.graph.ops import RANDOM
from onnxopt.graph.protos import all_nodes
from onnxopt.runtime.process import Runnable


@dataclass(frozen=True)
class Probes:
    """Nodes to append to a model. The result of each that is in `outputs` becomes an output."""

    nodes: tuple[onnx.NodeProto, ...] = ()
    outputs: tuple[str, ...] = ()
    is_random: bool = False

    def __add__(self, other: Probes) -> Probes:
        return Probes(
            self.nodes + other.nodes, self.outputs + other.outputs, self.is_random or other.is_random
        )


def runnable(source: Source, probes: Probes | None = None) -> Runnable:
    """The model as the runtime can load it: the very file, unless something has to be added."""
    probes = probes or Probes()
    is_plain_file = not isinstance(source.given, onnx.ModelProto) and file_format(source.given) == "protobuf"
    if is_plain_file and not (probes.outputs or probes.is_random):
        assert not isinstance(source.given, onnx.ModelProto)
        return Runnable(source.given)
    return Runnable(probed(source, probes).SerializeToString(), source.folder)


def probed(source: Source, probes: Probes) -> onnx.ModelProto:
    proto = source.read()
    proto.graph.node.extend(probes.nodes)
    present = {info.name for info in proto.graph.output}
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in probes.outputs if name not in present
    )
    if probes.is_random:
        _seed(proto)
    return proto


def _seed(proto: onnx.ModelProto) -> None:
    """Give the k-th random op the same noise in every model."""
    drawing = (
        node
        for node in all_nodes(proto)
        if node.op_type in RANDOM or (node.op_type == "Dropout" and len(node.input) > 2)
    )
    for index, node in enumerate(drawing, start=1):
        if all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(
                onnx.helper.make_attribute("seed", index if node.op_type == "Dropout" else float(index))
            )
