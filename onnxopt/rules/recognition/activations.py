from __future__ import annotations

from dataclasses import replace

from onnx_ir import Node, Value

from onnxopt.analysis.activations import GATES, Gated, agree, as_gated, spelled_out
from onnxopt.analysis.affine import as_biased
from onnxopt.analysis.algebra import ALGEBRAIC
from onnxopt.analysis.layer import as_layer
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import given_inputs, kind, operand
from onnxopt.graph.ops import COMMUTATIVE
from onnxopt.graph.values import FLOAT, is_constant, rank, scalar
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule

_NODES_IN_TORCH = {"Erf": 5, "Tanh": 8}
# With a slope further from 1, α·x could overflow or vanish where the result does not.
_STEEPEST = 16


@rule(op({"Erf", "Tanh"}, op(ALGEBRAIC, shared=True), name="core"))
@reorders()
def gelu(g: Builder, core: Node) -> Outcome:
    """x/2 · (1 + erf(x/√2)) = Gelu(x), in any grouping, and likewise its approximation by tanh.

    Below opset 20, a longer spelling becomes PyTorch's, which is the one that runtimes fuse.
    """
    if (found := as_gated(core)) is None:
        return None
    if g.has("Gelu") and found.x.dtype == FLOAT:
        return _replace(g, found, g.op("Gelu", found.x, approximate="tanh" if kind(core) == "Tanh" else None))
    is_short = len(found.nodes) <= _NODES_IN_TORCH[kind(core)] + (0 if found.factor == 1 else 1)
    if is_short or not found.can_be_fused:
        return None
    return _replace(g, found, spelled_out(g, found.x, kind(core), found.slope))


@rule(op("Div", "x", op("Add", op("Exp", op("Neg", "x")), "one")))
@reorders()
def silu_as_quotient(g: Builder, x: Value, one: Value) -> Outcome:
    """x / (1 + exp(−x)) = x · Sigmoid(x)"""
    if scalar(one) != 1 or (rank(one) or 0) > (rank(x) or 0):
        return None
    return g.replace(g.op("Mul", x, g.op("Sigmoid", x)))


@rule(op("Mul", "x", op("HardSigmoid", "x", name="gate")))
@reorders()
def hard_swish_op(g: Builder, x: Value, gate: Node) -> Outcome:
    """x · HardSigmoid(x, alpha=1/6, beta=1/2) = HardSwish(x), from opset 14 and for the portable target."""
    if not g.has("HardSwish") or x.dtype != FLOAT:
        return None
    if not (agree(operand(gate, "alpha"), 1 / 6, x) and operand(gate, "beta") == 0.5):
        return None
    return g.replace(g.op("HardSwish", x))


@rule(op("Sigmoid", op(ALGEBRAIC, shared=True), name="core"), stage=Stage.RUNTIME)
@reorders()
def quick_gelu_as_silu(g: Builder, core: Node) -> Outcome:
    """x · Sigmoid(α·x) = SiLU(α·x) / α, whose kernel takes half the time, after a layer that takes α in."""
    found = as_gated(core)
    if found is None or found.x.dtype != FLOAT or found.slope == 1:
        return None
    biased = as_biased(found.x)
    layer = as_layer((biased.x if biased else found.x).producer())
    if layer is None or not 1 / _STEEPEST <= found.slope <= _STEEPEST:
        return None
    silu = spelled_out(g, g.op("Mul", found.x, found.slope), "Sigmoid", 1)
    return _replace(g, replace(found, factor=found.factor / found.slope), silu)


@rule(op(GATES, name="core"), stage=Stage.FUSE)
@reorders()
def runtime_gelu(g: Builder, core: Node) -> Outcome:
    """Gelu, its tanh form and x · Sigmoid(α·x) get the spelling that ONNX Runtime fuses when it loads them.

    It then runs its Gelu, FastGelu or QuickGelu kernel, and the file needs no op outside the standard.
    """
    if (found := as_gated(core)) is None or found.x.dtype != FLOAT or not found.can_be_fused:
        return None
    spelled = spelled_out(g, found.x, kind(core), found.slope)
    return None if _is_same(found.result, spelled) else _replace(g, found, spelled)


def _replace(g: Builder, found: Gated, activation: Value) -> Outcome:
    g.consume(*found.nodes)
    scaled = activation if found.factor == 1 else g.op("Mul", activation, found.factor)
    return g.replace_values({found.result: scaled})


def _is_same(old: Value, new: Value) -> bool:
    """Whether a proposed value is computed by the same ops and constants as one in the graph."""
    if old is new:
        return True
    ours, theirs = new.producer(), old.producer()
    if is_constant(old) and is_constant(new):
        return old.dtype == new.dtype and rank(old) == 0 and scalar(old) == scalar(new)
    if ours is None or theirs is None or ours.graph is not None or kind(ours) != kind(theirs):
        return False
    inputs = given_inputs(theirs)
    orders = (inputs, inputs[::-1]) if kind(ours) in COMMUTATIVE else (inputs,)
    return any(all(map(_is_same, order, given_inputs(ours))) for order in orders)
