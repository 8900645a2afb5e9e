"""What makes a model unusable, as far as protobuf shows it."""

from __future__ import annotations

import graphlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import onnx
import onnx_ir as ir

from onnxopt.errors import BadInput
from onnxopt.graph.protos import bodies

OLDEST_OPSET = 7
# Protobuf parses 100 levels of messages, and each subgraph takes three.
DEEPEST_SUBGRAPH = 30
DEEPEST_CALL = 64
MOST_INLINED_NODES = 2_000_000

_FunctionId: TypeAlias = tuple[str, str, str]


def require_sound(proto: onnx.ModelProto, label: str) -> None:
    if not (proto.graph.output and proto.opset_import):
        raise BadInput(
            f"{label} has no outputs or no opset: it is cut short, or no ONNX model. "
            "Export or download it again."
        )
    if proto.training_info:
        raise BadInput(f"{label} holds a training graph. Export it for inference.")
    _require_known_versions(proto, label)
    _require_bounded(proto, label)


def too_deep(label: str) -> BadInput:
    return BadInput(f"{label} nests subgraphs more than {DEEPEST_SUBGRAPH} deep. Flatten its control flow.")


def bytes_needed(tensor: onnx.TensorProto) -> int:
    bits = 0 if tensor.data_type == tensor.STRING else ir.DataType(tensor.data_type).bitwidth
    return (math.prod(tensor.dims) * bits + 7) // 8


def _require_known_versions(proto: onnx.ModelProto, label: str) -> None:
    newest = onnx.defs.onnx_opset_version()
    for opset in proto.opset_import:
        if opset.domain in ("", "ai.onnx") and not OLDEST_OPSET <= opset.version <= newest:
            way_out = ", or upgrade the onnx and onnxruntime packages" if opset.version > newest else ""
            raise BadInput(
                f"{label} uses opset {opset.version}, and onnxopt reads opsets {OLDEST_OPSET} to {newest}. "
                f"Export it with one of those{way_out}."
            )
    if not 3 <= proto.ir_version <= onnx.IR_VERSION:
        raise BadInput(
            f"{label} has IR version {proto.ir_version}, and onnxopt reads versions 3 to {onnx.IR_VERSION}. "
            "Export it with one of those, or upgrade the onnx and onnxruntime packages."
        )


def require_whole(tensor: onnx.TensorProto, label: str) -> None:
    is_typed = tensor.data_type and tensor.data_type in onnx.TensorProto.DataType.values()
    if not is_typed or min(tensor.dims, default=0) < 0:
        problem = "has an unknown type or a negative dim"
    elif not _holds_enough(tensor):
        problem = f"has not the amount of data that its dims {list(tensor.dims)} call for"
    else:
        return
    raise BadInput(f"The weight {tensor.name!r} in {label} {problem}. Export the model again.")


def _holds_enough(tensor: onnx.TensorProto) -> bool:
    if tensor.data_type == tensor.STRING:
        return len(tensor.string_data) == math.prod(tensor.dims) and tensor.data_location != tensor.EXTERNAL
    if tensor.data_location == tensor.EXTERNAL:
        return True
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data) == bytes_needed(tensor)
    entries = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
    if tensor.data_type in (tensor.COMPLEX64, tensor.COMPLEX128):
        return entries == 2 * math.prod(tensor.dims)
    # Some types of less than a byte are packed, and each entry is then a byte.
    return entries == (
        bytes_needed(tensor) if 8 % ir.DataType(tensor.data_type).bitwidth == 0 else math.prod(tensor.dims)
    )


class _Extent(NamedTuple):
    """What a body comes to, with every call inlined."""

    nodes: int
    subgraphs: int
    calls: int


def _require_bounded(proto: onnx.ModelProto, label: str) -> None:
    functions = {(f.domain, f.name, f.overload): _census(f.node, label) for f in proto.functions}
    callees = {name: [op for op, _ in ops if op in functions] for name, ops in functions.items()}
    extents: dict[_FunctionId, _Extent] = {}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            extents[name] = _extent(functions[name], extents)
    except graphlib.CycleError as cycle:
        raise BadInput(
            f"The function {cycle.args[1][0][1]!r} in {label} calls itself, which ONNX forbids. Use a Loop."
        ) from None
    whole = _extent(_census(proto.graph.node, label), extents)
    if whole.subgraphs > DEEPEST_SUBGRAPH:
        raise too_deep(label)
    if whole.calls > DEEPEST_CALL or (functions and whole.nodes > MOST_INLINED_NODES):
        raise BadInput(
            f"The functions of {label} call each other {whole.calls} deep, and expand to "
            f"{whole.nodes:,} nodes. The limits are {DEEPEST_CALL} and {MOST_INLINED_NODES:,}. "
            "Export it with a Loop for what repeats."
        )


def _census(nodes: Sequence[onnx.NodeProto], label: str) -> Counter[tuple[_FunctionId, int]]:
    """How often each op occurs at each depth of subgraphs."""
    found: Counter[tuple[_FunctionId, int]] = Counter()
    for depth in range(DEEPEST_SUBGRAPH + 1):
        found.update(((node.domain, node.op_type, node.overload), depth) for node in nodes)
        nodes = [inner for graph in bodies(nodes) for inner in graph.node]
    if nodes:
        raise too_deep(label)
    return found


def _extent(census: Counter[tuple[_FunctionId, int]], known: dict[_FunctionId, _Extent]) -> _Extent:
    nodes = subgraphs = calls = 0
    for (op, depth), count in census.items():
        inner = known.get(op, _Extent(1, 0, 0))
        nodes += count * inner.nodes
        subgraphs, calls = max(subgraphs, depth + inner.subgraphs), max(calls, inner.calls + (op in known))
    return _Extent(nodes, subgraphs, calls)
