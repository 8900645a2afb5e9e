"""The nodes that must stay in fp32 whatever the error budget is, and why."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from onnx_ir import Node, Value

from onnxopt.graph.nodes import given_inputs, kind, operand, signature_of, subgraphs
from onnxopt.graph.ops import QUANTIZERS, RANDOM, is_foreign
from onnxopt.graph.slots import passes_half, takes_half
from onnxopt.graph.values import is_tensor, name_of
from onnxopt.search.fp16.flow import Flow, Marks, is_control_flow, is_single
from onnxopt.search.fp16.hazards import LARGEST, SMALLEST, Hazards

# Other inputs will reach further than those that were measured.
_HEADROOM = 2
# They square their input, and leave it to the runtime in which precision.
_NORMS = frozenset(
    {"GlobalLpPool", "GroupNormalization", "InstanceNormalization", "LRN", "LayerNormalization"}
    | {"LpNormalization", "LpPool", "MeanVarianceNormalization", "RMSNormalization"}
)
# Their positions have the type of their data, or runtimes have no kernel in which the two differ.
_POSITIONAL = frozenset(
    {"AffineGrid", "DeformConv", "GridSample", "MaxRoiPool", "OneHot", "Range", "RoiAlign"}
)
_QUANTIZED = QUANTIZERS | {"QLinearConv", "QLinearMatMul"}


@dataclass
class Guards:
    """The nodes that must stay in fp32, each with its reason."""

    kept: dict[Node, str] = field(default_factory=dict)
    # Constants that must not even be stored in half.
    exact: set[Value] = field(default_factory=set)

    def keep(self, node: Node, reason: str, *, exactly: bool = False) -> None:
        """Keep the node, and if `exactly` its constants too. The first reason stands."""
        self.kept.setdefault(node, reason)
        self.exact.update(given_inputs(node) if exactly else ())


def find_guards(flow: Flow, measured: Mapping[str, float], requested: Collection[str]) -> Guards:
    """The guards of a model, from its structure, the `measured` peaks and the nodes that are `requested`."""
    guards, hazards = Guards(), Hazards(flow, measured)
    guards.exact.update(v for v, peak in hazards.fixed.items() if peak > LARGEST or 0 < peak < SMALLEST)

    def keep_all_that_touch(values: Marks) -> None:
        for value, reason in values.items():
            for step in (*flow.makers.get(value, ()), *flow.readers.get(value, ())):
                guards.keep(step.node, reason)

    def keep_makers(values: Marks) -> None:
        guards.exact.update(values)
        for value, reason in values.items():
            for step in flow.makers.get(value, ()):
                guards.keep(step.node, reason, exactly=True)

    for node in flow.model.nodes():
        if node.name in requested:
            guards.keep(node, "--keep-fp32 asks for it", exactly=True)
        if (reason := _unconvertible(node)) is not None:
            is_custom = is_foreign(node) and node.op_identifier() not in flow.model.ir.functions
            guards.keep(node, reason, exactly=is_custom or kind(node) in _QUANTIZED)
    keep_makers(hazards.indices())
    keep_all_that_touch(scales := hazards.scales())
    keep_all_that_touch(hazards.masks())
    for step in flow.steps:
        if reason := hazards.huge_constant(step) or hazards.tiny_constant(step):
            guards.keep(step.node, reason)
        # A mean that is spelled out: the sum grows with the count.
        if (
            step.kind == "Div"
            and step.inputs[1] in scales
            and kind(total := step.inputs[0].producer()) == "ReduceSum"
        ):
            assert total is not None
            guards.keep(total, scales[step.inputs[1]])
    keep_makers(hazards.spectra())
    values = dict.fromkeys((*flow.makers, *flow.readers))
    keep_all_that_touch({v: reason for v in values if (reason := _out_of_range(v, measured))})
    return guards


def overflowing(peaks: Mapping[str, float]) -> dict[str, float]:
    """Those of the peaks that are too close to the end of half."""
    return {name: peak for name, peak in peaks.items() if peak * _HEADROOM > LARGEST}


def _unconvertible(node: Node) -> str | None:
    """Why the node has no form in half, if it has none."""
    op, given = kind(node), [(i, value) for i, value in enumerate(node.inputs) if value is not None]
    results = [(i, value) for i, value in enumerate(node.outputs) if value.name]
    if node.domain or signature_of(node) is None:
        return f"{op} is no standard op"
    if any(value.type is None for _, value in (*given, *results)):
        return "a type is not known"
    if is_control_flow(node):
        return None
    if op in _QUANTIZED:
        return "quantization scales must be exact"
    if op in _POSITIONAL:
        return "a float feeds an index"
    if op in _NORMS and not _stashes_in_fp32(node):
        return "the squares in a norm can overflow"
    if subgraphs(node) or not all(is_tensor(value) for _, value in (*given, *results)):
        return "sequences and optionals keep their type"
    floats = [index for index, value in given if is_single(value)]
    takes = not floats or takes_half(node, floats[0])
    gives = op == "ConstantOfShape" or all(passes_half(node, i) for i, value in results if is_single(value))
    return None if takes and gives and op not in RANDOM | {"BitCast"} else f"{op} has no portable fp16 form"


def _stashes_in_fp32(node: Node) -> bool:
    return bool(operand(node, "stash_type") == 1)


def _out_of_range(value: Value, measured: Mapping[str, float]) -> str | None:
    peak = measured.get(name_of(value), 0)
    if peak * _HEADROOM > LARGEST:
        return f"{value.name} reaches {peak:.3g}, and half ends at {LARGEST:.0f}"
    return f"{value.name} reaches only {peak:.3g}, and underflows" if 0 < peak < SMALLEST else None
