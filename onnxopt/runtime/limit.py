"""How far a model is from what this CPU can do, as in a roofline analysis."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnxopt.graph.ops import BROADCASTING, COPYING, MEASURES, MOVES, RESIZES
from onnxopt.runtime.kernels import HEAVY, QUANTIZED
from onnxopt.runtime.process import Runnable
from onnxopt.runtime.profile import NodeTime, leaves
from onnxopt.runtime.timer import Entrant, Timer

Cost: TypeAlias = Literal["arithmetic", "slow kernels", "data movement"]

# Rows, summed axis and columns of a product that runs at the peak: large, but inside the cache.
_PEAK_SHAPE = 512, 384, 512
_PEAK_ROUNDS = 10, 30
_NEAR_PEAK = 0.5
# A kernel that uses each weight fewer times than this waits for memory, and a batch would share the wait.
_FEW_USES = 8
# A call that is shorter than this is mostly the call itself.
_CALL_MILLISECONDS = 0.003
# The ops that do next to nothing with what they read and write.
_MOVERS = MOVES | COPYING | MEASURES | RESIZES | (BROADCASTING - {"Mod", "Pow", "PRelu"})
_MOVERS |= {"Range", "Relu", "ReorderInput", "ReorderOutput", "ScatterElements", "ScatterND"}


@dataclass(frozen=True)
class Peak:
    """The rates of a large matrix product, in billions of operations a second."""

    fp32: float
    int8: float


@dataclass(frozen=True)
class Limit:
    """Where a model's time goes, and upper bounds on what could still be gained."""

    peak: Peak
    # Shares of the time: products at half of the peak or more, other kernels that compute, and the rest.
    arithmetic: float
    slow_kernels: float
    data_movement: float
    # The op that loses most time against the peak.
    largest_loss: str
    # Speed-ups: if nothing were left but the products, at the peak; if they ran in int8; and for each item,
    # if a batch shared the calls and the reading of weights. None where the model offers no such step.
    fp32_speedup: float | None
    int8_speedup: float | None
    batch_speedup: float | None


def measure_peak(timer: Timer) -> Peak:
    rows, depth, columns = _PEAK_SHAPE
    entrants = [_product("MatMul", np.float32, np.float32), _product("MatMulInteger", np.uint8, np.int8)]
    laps = zip(*timer.race(entrants, seconds=0.02, rounds=_PEAK_ROUNDS).rounds, strict=True)
    return Peak(*(2 * rows * depth * columns / min(seconds) / 1e9 for seconds in laps))


def _product(op: str, data_type: type[np.generic], weight_type: type[np.generic]) -> Entrant:
    rows, depth, columns = _PEAK_SHAPE
    x = np.ones((rows, depth), data_type)
    result_type = TensorProto.FLOAT if data_type is np.float32 else TensorProto.INT32
    graph = helper.make_graph(
        [helper.make_node(op, ["x", "w"], ["y"])],
        "peak",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_tensor_value_info("y", result_type, (rows, columns))],
        [numpy_helper.from_array(np.ones((depth, columns), weight_type), "w")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return Runnable(model.SerializeToString()), {"x": x}


def limit(profile: Sequence[NodeTime], peak: Peak) -> Limit | None:
    """The limit of a model with this profile. None if its nodes took no time."""
    nodes = leaves(profile)
    if not (total := sum(node.milliseconds for node in nodes)):
        return None
    shares: dict[Cost, float] = defaultdict(float)
    losses: dict[str, float] = defaultdict(float)
    for node in nodes:
        shares[cost_of(node, peak)] += node.milliseconds / total
        losses[node.op] += node.milliseconds - least_milliseconds(node, peak)

    least = sum(least_milliseconds(node, peak) for node in nodes)
    is_fp32 = not any(node.op in QUANTIZED for node in nodes)
    dense = sum(node.milliseconds for node in nodes if _is_dense_layer(node))
    shared = sum(node.milliseconds for node in nodes if _waits_for_weights(node) or _is_mere_call(node))
    # In a batch, the products of those layers still take their time at the peak.
    batched = total - shared + sum(_at_peak(node, peak) for node in nodes if _waits_for_weights(node))
    return Limit(
        peak,
        shares["arithmetic"],
        shares["slow kernels"],
        shares["data movement"],
        max(losses, key=losses.__getitem__),
        total / least if is_fp32 and least else None,
        total / (total - dense * (1 - peak.fp32 / peak.int8)) if is_fp32 and dense else None,
        total / batched if shared and batched > 0 else None,
    )


def cost_of(node: NodeTime, peak: Peak) -> Cost:
    """What a node's time is spent on."""
    if node.op not in HEAVY:
        return "data movement" if node.op in _MOVERS else "slow kernels"
    if _waits_for_weights(node):
        return "data movement"
    return (
        "arithmetic" if least_milliseconds(node, peak) >= _NEAR_PEAK * node.milliseconds else "slow kernels"
    )


def least_milliseconds(node: NodeTime, peak: Peak) -> float:
    """The part of a node's time that only fewer products or narrower numbers could remove.

    That is all of it where the products are not counted, so that no gain is promised without a reason.
    """
    if node.op not in HEAVY:
        return 0.0
    if node.multiply_adds is None or _waits_for_weights(node):
        return node.milliseconds
    return _at_peak(node, peak)


def _at_peak(node: NodeTime, peak: Peak) -> float:
    return min(node.milliseconds, 2 * (node.multiply_adds or 0) / peak.fp32 / 1e6)


def _waits_for_weights(node: NodeTime) -> bool:
    return node.weight_reuse is not None and node.weight_reuse < _FEW_USES


def _is_mere_call(node: NodeTime) -> bool:
    return node.milliseconds < _CALL_MILLISECONDS * node.calls


def _is_dense_layer(node: NodeTime) -> bool:
    """Whether int8 has a much faster kernel for the node. Attention and depthwise Convs have none."""
    if node.multiply_adds is None or "Attention" in node.op:
        return False
    return "Conv" not in node.op or node.input_shapes[1][1] > 1
