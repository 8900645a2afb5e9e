"""What can be said of one result without timing it: its size and its errors."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from scripts.bench.errors import worst_output
from scripts.bench.sessions import fitted, open_session
from scripts.bench.suites import Suite
from scripts.feeds import Feed, load_feed, load_feeds
from scripts.manifest import Model


@dataclass(frozen=True)
class Findings:
    nodes: int
    file_bytes: int
    error: float
    other_error: float


def examine(path: Path, model: Model, suite: Suite, threads: int) -> Findings:
    reference = open_session(model.path, threads, optimized=False)
    session = open_session(path, threads)
    names = [output.name for output in reference.get_outputs()]

    def error(feeds: list[Feed]) -> float:
        expected, actual = (
            [each.run(names, fitted(each, feed)) for feed in feeds] for each in (reference, session)
        )
        return worst_output(suite.metric, expected, actual)

    main_error = error(load_feeds(model.heldout) if suite.heldout else [load_feed(model.sample)])
    try:
        other_error = error([load_feed(model.other_sample)])
    except Exception:  # ONNX Runtime's exceptions share no narrower base
        other_error = np.inf

    proto = onnx.load(path, load_external_data=False)
    nodes = sum(map(_count_nodes, (proto.graph, *proto.functions)))
    file_bytes = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))  # with external data
    return Findings(nodes, file_bytes, main_error, other_error)


def _count_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> int:
    subgraphs = (item.g for node in graph.node for item in node.attribute if item.HasField("g"))
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(_count_nodes, subgraphs))
