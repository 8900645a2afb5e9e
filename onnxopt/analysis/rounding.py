"""Where the last bits of a value matter, because a later op magnifies them.

Regrouping arithmetic changes a result by a rounding error. That is harmless unless the result reaches a
sink: an op that is discontinuous, such as Floor, or ill-conditioned, such as Log near 0. This module follows
a value forward to its sinks, through all ops and subgraphs, as far as the next learned layer.

A rule that only adds up a layer's products in another order need not ask: runtimes do that too.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import Node, Value

from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand, owner, subgraphs
from onnxopt.graph.ops import (
    CONTRACTIONS,
    DEQUANTIZE,
    DISCONTINUOUS,
    GLOBAL_POOLS,
    MEASURES,
    NORMALIZATIONS,
    QUANTIZERS,
    RECURRENT,
    SELECTIONS,
)
from onnxopt.graph.values import Array, constant, graph_of, is_constant, is_tensor, is_unused, readers, scalar
from onnxopt.rewrite import Builder, Declined, Outcome, Patch


class Sink(enum.Flag):
    """The ways in which an op magnifies an error in its input."""

    # It jumps, and exact arithmetic often lands on the jump: Floor, Equal, a Cast to an integer.
    STEP = enum.auto()
    # It is steep without bound, or NaN beyond an edge: Log, Acos.
    POLE = enum.auto()
    # It divides by the value, or takes its root.
    DIVISOR = enum.auto()
    # It divides by the length of a vector, which magnifies only where the whole vector is near 0.
    NORM = enum.auto()
    # It ranks values, so it changes only where they tie: ArgMax, TopK.
    SELECTION = enum.auto()
    # It moves by one small step of a quantizer, or turns a large angle's error into its own.
    FINE = enum.auto()


# The sinks that stop any rule that rounds differently.
SEVERE = Sink.STEP | Sink.POLE | Sink.DIVISOR
# Those that stop a rule whose error comes from other elements, and so disturbs silence and breaks ties.
EXPOSE_LEAKS = SEVERE | Sink.NORM | Sink.SELECTION
# Those that stop a rule whose input may be exact, such as pixels or coordinates.
ANY_SINK = EXPOSE_LEAKS | Sink.FINE

# For each kind of sink that a value reaches, one such node.
_Reached: TypeAlias = dict[Sink, Node]
_RuleFunction: TypeAlias = Callable[..., Outcome]

_SINKS = {
    **dict.fromkeys(DISCONTINUOUS | {"OneHot", "Range", "Shrink", "ai.onnx.ml.Binarizer"}, Sink.STEP),
    **dict.fromkeys(("Acos", "Acosh", "Asin", "Atanh", "Log", "ReduceLogSum", "Tan"), Sink.POLE),
    **dict.fromkeys(("Reciprocal", "Sqrt"), Sink.DIVISOR),
    **dict.fromkeys(("LayerNormalization", "LpNormalization", "RMSNormalization"), Sink.NORM),
    **dict.fromkeys(SELECTIONS | {"Hardmax", "NonMaxSuppression"}, Sink.SELECTION),
    **dict.fromkeys(QUANTIZERS - DEQUANTIZE | {"Cos", "Sin"}, Sink.FINE),
}
# Their later inputs are sizes or coordinates, which they round to whole pixels.
_SAMPLERS = frozenset({"GridSample", "MaxRoiPool", "Resize", "RoiAlign", "Upsample"})
# The last bits of their inputs have no bearing on their results.
_INDIFFERENT = MEASURES | {"EyeLike", "IsInf", "IsNaN", "RandomNormalLike", "RandomUniformLike"}
# An absolute error before one of these is a relative error after it, which no pole at 0 magnifies.
_EXPONENTIALS = frozenset({"Exp", "Sigmoid", "Softmax", "Softplus"})
_ALWAYS_LEARNED = RECURRENT | NORMALIZATIONS | {"com.microsoft.Attention", "com.microsoft.MatMulNBits"}
_ORDERINGS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_IS_TRAINED = Mark[bool]("is trained")


def reorders(sinks: Sink = SEVERE) -> Callable[[_RuleFunction], _RuleFunction]:
    """Mark a rule's function as one that rounds differently: it declines where a result reaches `sinks`."""

    def decorate(function: _RuleFunction) -> _RuleFunction:
        @functools.wraps(function)
        def guarded(g: Builder, **captures: Any) -> Outcome:
            outcome = function(g, **captures)
            if isinstance(outcome, Patch):
                # A Shape that is read off another value gives the same sizes.
                computed = (old for old in outcome.replacements if kind(old.producer()) not in MEASURES)
                return magnified(g, computed, sinks) or outcome
            return outcome

        return guarded

    return decorate


def magnified(g: Builder, values: Iterable[Value], sinks: Sink = SEVERE) -> Declined | None:
    """The reason to leave these values exactly as they are, if one of them reaches such a sink."""
    known: dict[Value, _Reached] = g.memo.setdefault(magnified, {})
    for value in values:
        _explore(g, value, known)
        for sink, node in known[value].items():
            if sink in sinks:
                return Declined(f"it would round differently, which the {node.op_type} {node.name} magnifies")
    return None


def sinks_after(source: Node | None) -> Sink:
    """The sinks that forbid regrouping the constants next to this node, which is None for an input."""
    return SEVERE if source is not None and _is_learned(source) else ANY_SINK


def _is_learned(node: Node) -> bool:
    """Whether the node is a layer with trained weights, as opposed to a box filter, a Sobel or a mel bank.

    After a learned layer no value is exact, so none sits on a jump or a pole by design.
    """
    if kind(node) not in CONTRACTIONS:
        return kind(node) in _ALWAYS_LEARNED
    if "Conv" in node.op_type and constant(node.inputs[1]) is None:
        return True
    return any(map(_is_trained, given_inputs(node)[:2]))


def _is_trained(weight: Value) -> bool:
    if (node := weight.producer()) is not None:
        is_decoded = kind(node) in DEQUANTIZE or kind(node) == "Cast"
        return is_decoded and first_input(node).const_value is not None
    if weight.const_value is None:
        return False
    if _IS_TRAINED.get(weight) is None:
        numbers = weight.const_value.numpy().ravel()
        _IS_TRAINED.set(weight, _look_random(numbers[:256]) or _look_random(numbers))
    return bool(_IS_TRAINED.get(weight))


def _look_random(numbers: Array) -> bool:
    """Whether they have both signs, and are not all short binary fractions."""
    has_both_signs = numbers.min(initial=0) < 0 < numbers.max(initial=0)
    return bool(has_both_signs and np.fmod(numbers, 2.0**-8).any())


def _explore(g: Builder, start: Value, known: dict[Value, _Reached]) -> None:
    """Enter `start`, and all that it flows into, in `known`. A sweep visits each value once.

    `start` itself is always looked at again, as a rewrite may have given it more readers.
    """
    sources: dict[Value, list[tuple[Value, Node]]] = defaultdict(list)
    known[start], pending = {}, [start]
    while pending:
        value = pending.pop()
        for node in readers(value):
            if (sink := _sink_at(g, node, value)) is not None:
                known[value].setdefault(sink, node)
        for node, result in _flows(value):
            sources[result].append((value, node))
            if result not in known:
                known[result] = {}
                pending.append(result)
    # A Loop makes cycles, so the sinks are passed back until nothing changes.
    pending = [result for result in sources if known[result]]
    while pending:
        result = pending.pop()
        for value, node in sources.get(result, ()):
            for sink, culprit in list(known[result].items()):
                if (earlier := _before(node, sink)) is not None and earlier not in known[value]:
                    known[value][earlier] = culprit
                    pending.append(value)


def _sink_at(g: Builder, node: Node, value: Value) -> Sink | None:
    """How the node itself magnifies an error in this input."""
    op = kind(node)
    if op in _INDIFFERENT or subgraphs(node) or (op in _ORDERINGS and _picks_at_a_kink(node, value)):
        return None
    if op in _SINKS:
        return _SINKS[op]
    if op == "Div":
        return Sink.DIVISOR if value is node.inputs[1] else None
    if op == "Pow":
        exponent = scalar(node.inputs[1])
        is_smooth = exponent is not None and exponent >= 0 and exponent % 1 == 0
        return Sink.DIVISOR if value is node.inputs[0] and not is_smooth else None
    if op in _SAMPLERS and value is not node.inputs[0]:
        return Sink.STEP
    # A call may hold any sink. It is inlined before long, and the rule is then asked again.
    is_call = node.op_identifier() in g.model.ir.functions
    rounds = any(_is_discrete(result) and not is_unused(result) for result in node.outputs)
    return Sink.STEP if is_call or rounds else None


def _before(node: Node, sink: Sink) -> Sink | None:
    """What a sink behind the node's result is to its inputs."""
    if sink in Sink.POLE | Sink.DIVISOR | Sink.NORM and kind(node) in _EXPONENTIALS:
        return None
    # Pooling an image, or adding a residual, leaves no vector near 0 merely because this one is.
    is_residual = kind(node) in ("Add", "Sum") and not any(map(is_constant, node.inputs))
    if sink is Sink.NORM and (is_residual or kind(node) in GLOBAL_POOLS):
        return None
    return Sink.NORM if sink is Sink.DIVISOR and _squares(node) else sink


def _squares(node: Node) -> bool:
    if kind(node) == "Pow":
        return bool((scalar(node.inputs[1]) or 0) >= 2)
    if kind(node) == "Mul":
        return node.inputs[0] is node.inputs[1]
    return kind(node) in ("ReduceL2", "ReduceSumSquare")


def _flows(value: Value) -> Iterator[tuple[Node, Value]]:
    """The floats that inherit an error in the value, each with the node that hands it on."""
    for node in readers(value):
        if kind(node) in _INDIFFERENT or _is_learned(node):
            continue
        results = list(node.outputs)
        if kind(node) in ("Loop", "Scan", "SequenceMap"):
            pairs = list(zip(reversed(node.inputs), reversed(subgraphs(node)[0].inputs), strict=False))
            results += [inner for outer, inner in pairs if outer is value]
        yield from ((node, result) for result in results if not _is_discrete(result))
    if value.is_graph_output() and (holder := owner(graph_of(value))) is not None:
        yield from ((holder, result) for result in _beyond_subgraph(holder, value))


def _beyond_subgraph(holder: Node, value: Value) -> Iterator[Value]:
    """The holder's results that an output of its subgraph becomes, and the states of the next trip."""
    body = graph_of(value)
    # A Loop's body takes a counter and a condition first, and gives a condition first.
    inputs, outputs = list(body.inputs), list(body.outputs)
    if kind(holder) == "Loop":
        inputs, outputs = inputs[2:], outputs[1:]
    states = inputs[: len(inputs) - operand(holder, "num_scan_inputs", 0)]
    for successors in (holder.outputs, states):
        yield from (later for output, later in zip(outputs, successors, strict=False) if output is value)


def _is_discrete(value: Value) -> bool:
    return is_tensor(value) and value.dtype is not None and not value.dtype.is_floating_point()


def _picks_at_a_kink(comparison: Node, x: Value) -> bool:
    """Whether it only serves Where(x > 0, f(x), h(x)) with f(0) = h(0) = 0, as in a spelled-out Elu."""
    test = comparison.outputs[0]
    if test.is_graph_output() or not any(scalar(value) == 0 for value in comparison.inputs):
        return False
    return all(
        kind(node) == "Where" and all(_vanishes_with(branch, x) for branch in given_inputs(node)[1:])
        for node in readers(test)
    )


def _vanishes_with(value: Value, x: Value, depth: int = 4) -> bool:
    """Whether the value goes to 0 as x does."""
    node = value.producer()
    if value is x or node is None or not depth:
        return value is x or scalar(value) == 0
    if kind(node) == "Sub" and scalar(node.inputs[1]) == 1:
        power = first_input(node).producer()
        return power is not None and kind(power) == "Exp" and _vanishes_with(first_input(power), x, depth - 1)
    if kind(node) == "Mul" and all(constant(factor) is None for factor in node.inputs):
        return False  # The other factor may have a pole there.
    keeps_zero = kind(node) in ("Elu", "LeakyRelu", "Mul", "Neg", "Relu", "Tanh")
    return keeps_zero and any(_vanishes_with(source, x, depth - 1) for source in given_inputs(node))
