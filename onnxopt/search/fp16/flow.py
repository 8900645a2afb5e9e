"""How numbers flow from value to value, into subgraphs and round loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from onnx_ir import Node, Value

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind, operand, opset_of, subgraphs
from onnxopt.graph.ops import MEASURES, PICKING
from onnxopt.graph.values import FLOAT, is_tensor

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
# Their results hold only numbers that they were given.
MOVES = PICKING | {"Compress", "Concat", "ConstantOfShape", "DepthToSpace", "GatherElements", "GatherND"}
MOVES |= {"Pad", "SpaceToDepth", "Trilu", "Where"}
# The inputs that set the size of a result, or the number of trips.
SIZE_INPUTS: dict[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (3,),
    "Tile": (1,),
    "TopK": (1,),
}

# Values, each with the reason why it is there.
Marks: TypeAlias = dict[Value, str]


def is_single(value: Value | None) -> bool:
    """Whether it is a tensor of float32."""
    return value is not None and is_tensor(value) and value.dtype == FLOAT


@dataclass(frozen=True, eq=False)
class FlowStep:
    """The contents of `inputs` go into `outputs`. Control flow has a step for each value that it passes."""

    node: Node
    inputs: list[Value]
    outputs: list[Value]

    @property
    def kind(self) -> str:
        return kind(self.node)

    @property
    def floats(self) -> list[Value]:
        return [value for value in self.inputs if is_single(value)]


def is_control_flow(node: Node) -> bool:
    # The first Scan had a batch axis, and inputs in another order.
    return kind(node) in CONTROL_FLOW and (kind(node) != "Scan" or opset_of(node) >= 9)


def steps(node: Node) -> list[FlowStep]:
    def step(inputs: Iterable[Value | None], outputs: Iterable[Value]) -> FlowStep:
        return FlowStep(node, [value for value in inputs if value is not None], list(outputs))

    op, bodies = kind(node), subgraphs(node)
    if not is_control_flow(node):
        skipped = (0,) if op in MEASURES else () if op == "Range" else SIZE_INPUTS.get(op, ())
        contents = (value for index, value in enumerate(node.inputs) if index not in skipped)
        return [step(contents, (value for value in node.outputs if value.name))]
    if op == "If":
        return [step((b.outputs[i] for b in bodies), [value]) for i, value in enumerate(node.outputs)]
    start = 2 if op == "Loop" else 0
    entering = list(zip(node.inputs[start:], bodies[0].inputs[start:], strict=False))
    results = list(bodies[0].outputs[1:] if op == "Loop" else bodies[0].outputs)
    carried = entering[: len(entering) - operand(node, "num_scan_inputs", 0)]
    return [
        *(step([actual], [formal]) for actual, formal in entering),
        *(step([result], [formal]) for result, (_, formal) in zip(results, carried, strict=False)),
        *(step([result], [value]) for result, value in zip(results, node.outputs, strict=False)),
    ]


class Flow:
    """The steps of a model, indexed by the values that they read and make."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.steps = [step for node in model.nodes() for step in steps(node)]
        self.readers: dict[Value, list[FlowStep]] = defaultdict(list)
        self.makers: dict[Value, list[FlowStep]] = defaultdict(list)
        for step in self.steps:
            for value in dict.fromkeys(step.inputs):
                self.readers[value].append(step)
            for value in step.outputs:
                self.makers[value].append(step)

    def forward(self, seeds: Marks, passes: Callable[[FlowStep, Marks], bool]) -> Marks:
        """The seeds, and what is made of them by control flow and by the steps that `passes` accepts."""
        return _spread(seeds, self.readers, passes, lambda step: step.outputs)

    def backward(self, seeds: Marks, passes: Callable[[FlowStep], bool]) -> Marks:
        """The seeds, and what they are made of by control flow and by the steps that `passes` accepts."""
        return _spread(seeds, self.makers, lambda step, _: passes(step), lambda step: step.inputs)


def _spread(
    seeds: Marks,
    neighbours: Mapping[Value, list[FlowStep]],
    passes: Callable[[FlowStep, Marks], bool],
    beyond: Callable[[FlowStep], list[Value]],
) -> Marks:
    reached, pending, crossed = dict(seeds), list(seeds), set()
    while pending:
        value = pending.pop()
        for step in neighbours.get(value, ()):
            if step not in crossed and (is_control_flow(step.node) or passes(step, reached)):
                crossed.add(step)
                fresh = [other for other in beyond(step) if other not in reached]
                reached.update(dict.fromkeys(fresh, reached[value]))
                pending += fresh
    return reached
