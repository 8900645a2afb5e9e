"""The values that half precision cannot hold, as the graph's structure shows them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.graph.nodes import first_input, input_at, kind, operand
from onnxopt.graph.ops import CONVOLUTIONS, ELEMENTWISE, GLOBAL_POOLS, MEASURES, REDUCTIONS
from onnxopt.graph.values import Array, is_constant, is_float, name_of, scalar, static_dim
from onnxopt.search.fp16.flow import MOVES, SIZE_INPUTS, Flow, FlowStep, Marks, is_single

LARGEST = float(np.finfo(np.float16).max)
# Below this, half loses digits, and some hardware flushes to zero.
SMALLEST = float(np.finfo(np.float16).smallest_normal)

_SUMS = REDUCTIONS | GLOBAL_POOLS | {"AveragePool", "CumSum"}
_ARITHMETIC = MOVES | {"Abs", "Add", "Cast", "Clip", "Max", "Mean", "Min", "Mul", "Neg", "Sub", "Sum"}
# One extreme input gives an extreme result. Softmax, a comparison or a MatMul ends a mask's way.
_CARRY_MASKS = _ARITHMETIC | {"ReduceMax", "ReduceMin"}
_CARRY_SCALES = _ARITHMETIC | _SUMS | {"Ceil", "Div", "Floor", "Pow", "Range", "Reciprocal", "Round", "Sqrt"}
_FILTERS = frozenset({"Conv", "DFT", "Einsum", "Gemm", "MatMul", "STFT"})
# The input at which a zero does harm.
_SINGULAR = {"Div": 1, "Log": 0, "Mod": 1, "Pow": 0, "Reciprocal": 0, "ReduceLogSum": 0, "Sqrt": 0}
# Inputs that are positions, though they are floats.
_COORDINATES = {
    "DeformConv": slice(2, 3),
    "GridSample": slice(1, 2),
    "MaxRoiPool": slice(1, 2),
    "OneHot": slice(0, 2),
    "Range": slice(0, 3),
    "Resize": slice(1, 3),
    "RoiAlign": slice(1, 2),
    "Upsample": slice(1, 2),
}
# Where a constant is an attribute at some opsets.
_FILLS = {"Clip": "min", "ConstantOfShape": "value", "Pad": "value"}
_WIDE_INTEGERS = {ir.DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (16, 32, 64)}


def finite_peak(array: Array) -> float:
    """The largest magnitude. Half has infinities and NaN of its own, so those do not count."""
    peak = max(-array.min(initial=0), array.max(initial=0))
    return float(peak if np.isfinite(peak) else np.abs(array[np.isfinite(array)]).max(initial=0))


class Hazards:
    """Finds each kind of value that half cannot hold. `measured` has the peaks of a run, if any, by name."""

    def __init__(self, flow: Flow, measured: Mapping[str, float]) -> None:
        self.flow, self._measured = flow, measured
        # The peak of each float that is a constant, or a constant spread out.
        self.fixed: dict[Value, float] = {}
        for value in flow.readers:
            if is_single(value) and value.const_value is not None:
                self.fixed[value] = finite_peak(value.const_value.numpy())
        for step in flow.steps:
            if step.kind in MOVES - {"Gather"} and all(value in self.fixed for value in step.floats):
                peak = max([_fill(step.node), *(self.fixed[value] for value in step.floats)])
                self.fixed.update(dict.fromkeys(filter(is_single, step.outputs), peak))
        self._singular = self._leading_to(
            input_at(step.node, _SINGULAR[step.kind])
            for step in flow.steps
            if step.kind in _SINGULAR and not _is_square(step.node)
        )

    def huge_constant(self, step: FlowStep) -> str | None:
        """Why a constant of the step overflows, if one does."""
        # A bound that no half can reach is no bound.
        values = step.floats[:1] if step.kind == "Clip" else step.floats
        peaks = [self.fixed.get(value, 0) for value in values]
        peaks.append(0 if step.kind == "Clip" else _fill(step.node))
        return f"the constant {max(peaks):.3g} overflows" if max(peaks) > LARGEST else None

    def tiny_constant(self, step: FlowStep) -> str | None:
        """Why a constant of the step underflows, if one does. An addend must ward off a zero to count."""
        counted = step.floats
        if not any(value in self._singular for value in step.outputs):
            is_layer = step.kind in CONVOLUTIONS or step.kind.endswith(("Gemm", "Transpose", "Normalization"))
            counted = [] if step.kind in ("Add", "Sub", "Sum") else counted[:2] if is_layer else counted
        peaks = [_fill(step.node), *(self.fixed.get(value, 0) for value in counted)]
        return next((f"the constant {peak:.3g} underflows" for peak in peaks if 0 < peak < SMALLEST), None)

    def masks(self) -> Marks:
        """The values that a huge constant has gone into."""
        seeds = {
            value: reason
            for step in self.flow.steps
            if step.kind in _CARRY_MASKS and (reason := self.huge_constant(step))
            for value in step.outputs
        }
        return self.flow.forward(seeds, lambda step, _: step.kind in _CARRY_MASKS)

    def scales(self) -> Marks:
        """Sums of squares, epsilons and counts, up to where they are applied to ordinary data."""

        def passes(step: FlowStep, reached: Marks) -> bool:
            # Rotary embeddings multiply positions by frequencies.
            is_outer = step.kind == "Einsum" or (
                step.kind == "MatMul" and static_dim(step.inputs[0], -1) == 1
            )
            is_pure = all(value in reached or value in self.fixed for value in step.floats)
            return (step.kind in _CARRY_SCALES or is_outer) and is_pure and all(map(is_single, step.outputs))

        return self.flow.forward(dict((*self._epsilons(), *self._squares(), *self._counts())), passes)

    def _epsilons(self) -> Iterator[tuple[Value, str]]:
        for step in self.flow.steps:
            if step.kind in _ARITHMETIC and (reason := self.tiny_constant(step)):
                yield from ((value, reason) for value in step.outputs if value in self._singular)

    def _squares(self) -> Iterator[tuple[Value, str]]:
        summed = self._leading_to(step.inputs[0] for step in self.flow.steps if step.kind in _SUMS)
        for step in self.flow.steps:
            is_norm = _is_square(step.node) and (
                step.outputs[0] in summed or step.outputs[0] in self._singular
            )
            if is_norm or step.kind in ("ReduceL2", "ReduceSumSquare"):
                yield step.outputs[0], "the squares in a norm can overflow"

    def _counts(self) -> Iterator[tuple[Value, str]]:
        dims = {step.outputs[0]: "" for step in self.flow.steps if step.kind in MEASURES}
        dims = self.flow.forward(dims, lambda step, _: all(v.dtype in _WIDE_INTEGERS for v in step.outputs))
        for step in self.flow.steps:
            if step.kind in ("Cast", "CastLike") and is_single(result := step.outputs[0]):
                is_flag = self._measured.get(name_of(result), np.inf) <= 1
                if step.inputs[0] in dims:
                    yield result, "a float comes from a Shape, and half counts exactly only to 2048"
                elif step.inputs[0].dtype in _WIDE_INTEGERS and not is_flag:
                    yield result, "a float comes from an integer, and half counts exactly only to 2048"

    def spectra(self) -> Marks:
        """The filters and squares before a Log, which magnifies what rounding leaks into quiet bands.

        Noise has no quiet bands, so generated inputs do not show this.
        """
        flow, passing = self.flow, _CARRY_SCALES | _FILTERS
        logs = {step.inputs[0]: "" for step in flow.steps if step.kind == "Log"}
        powers = flow.backward(logs, lambda step: step.kind in passing and not _makes_power(step.node))
        reason = "the Log of a spectrum magnifies rounding"
        squares = {v: reason for v in powers if (node := v.producer()) is not None and _makes_power(node)}
        after = flow.forward(squares, lambda step, _: any(value in powers for value in step.outputs))
        linear = MOVES | _FILTERS | {"Add", "Mul", "Neg", "Sub"}
        return after | flow.backward(squares, lambda step: step.kind in linear or step.outputs[0] in squares)

    def indices(self) -> Marks:
        """The floats that become positions, back to the layer that made them.

        A size is followed all the way back: an error there would change the shape of a result.
        """
        flow, seeds = self.flow, {}
        given = (input_at(n, i) for n in flow.model.nodes() for i in SIZE_INPUTS.get(kind(n), ()))
        sizes = flow.backward(
            {value: "" for value in given if value is not None}, lambda step: not step.floats
        )
        deciding = {}
        for step in flow.steps:
            positions = step.node.inputs[_COORDINATES[step.kind]] if step.kind in _COORDINATES else ()
            if step.kind in ("Cast", "CastLike") and _is_integer(step.outputs[0]):
                positions = step.inputs[:1]
            for value in positions:
                if value is not None and is_single(value):
                    seeds[value] = "a float feeds an index"
                    if step.kind == "Range" or any(result in sizes for result in step.outputs):
                        deciding[value] = "a float decides a size"
        local = ELEMENTWISE | MOVES | _SUMS
        near = flow.backward(seeds, lambda step: step.kind in local and all(map(is_float, step.outputs)))
        return near | flow.backward(deciding, lambda _: True)

    def _leading_to(self, values: Iterator[Value | None]) -> Marks:
        seeds = {value: "" for value in values if value is not None and not is_constant(value)}
        passing = _ARITHMETIC | _SUMS
        return self.flow.backward(seeds, lambda step: step.kind in passing and not _is_square(step.node))


def _is_square(node: Node) -> bool:
    if kind(node) == "Mul":
        return first_input(node) is node.inputs[1]
    return kind(node) == "Pow" and (scalar(node.inputs[1]) or 0) >= 2


def _makes_power(node: Node) -> bool:
    """Whether the node squares a signal. The square of a magnitude only restores an earlier power."""
    source = first_input(node).producer() if _is_square(node) else None
    while source is not None and kind(source) in MOVES:
        source = first_input(source).producer()
    return _is_square(node) and kind(source) != "Sqrt"


def _is_integer(value: Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()


def _fill(node: Node) -> float:
    """The peak of the constant that the node holds as an attribute, or 0."""
    name = _FILLS.get(kind(node))
    if name is None or name not in node.attributes:
        return 0.0
    held = operand(node, name)
    return finite_peak(np.asarray(held if isinstance(held, float) else held.numpy(), np.float64))
