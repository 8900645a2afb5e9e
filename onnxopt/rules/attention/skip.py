from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import Biased, as_biased
from onnxopt.analysis.layer import as_layer
from onnxopt.analysis.moments import NORMS, ROOTS, norms_at, reduced_axes
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import given_inputs, kind
from onnxopt.graph.values import FLOAT, SMALL, dims, is_constant, is_pinned, only_reader, rank, readers, size
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule

_SUMS = frozenset({"Add", "Sum"})


@rule(op(ROOTS | NORMS, name="core"), stage=Stage.CHOICE)
@reorders()
def skip_norm(g: Builder, core: Node) -> Outcome:
    """norm(x + b + skip) = SkipLayerNormalization(x, skip, bias=b), and likewise for an RMS norm."""
    for norm in norms_at(core):
        add, count = norm.x.producer(), rank(norm.x)
        if add is None or kind(add) not in _SUMS or len(add.inputs) != 2:
            continue
        if norm.x.dtype != FLOAT or count not in (2, 3):
            continue
        if norm.axes != (count - 1,) or (parameters := norm.parameters(norm.axes)) is None:
            continue
        scale, shift = (array.astype(np.float32) for array in parameters)
        if norm.epsilon < 0 or (shift.any() and not norm.is_centred):
            continue
        x, skip, biased = _terms(add)
        if not dims(x) == dims(skip) == dims(norm.x):
            return Declined("one of the two may be broadcast, which the kernel gets wrong")
        if biased and (layer := as_layer(biased.x.producer())) and (size(layer.weight) or 0) >= SMALL:
            biased = None  # `tokens_as_matrix` gives that bias to a Gemm, which adds it for less.
        x, bias = (biased.x, biased.bias) if biased else (x, None)
        needs_sum = is_pinned(norm.x) or any(reader not in norm.nodes for reader in readers(norm.x))
        op_type = "SkipLayerNormalization" if norm.is_centred else "SkipSimplifiedLayerNormalization"
        vectors = (scale, shift) if norm.is_centred else (scale,)
        fused = g.node(
            f"com.microsoft.{op_type}",
            x,
            skip,
            *vectors,
            bias,
            outputs=4 if needs_sum else 1,
            epsilon=norm.epsilon,
        )
        for statistic in fused.outputs[1:3]:
            statistic.name = ""
        g.consume(add, *norm.nodes)
        sums = {norm.x: fused.outputs[3]} if needs_sum else {}
        return g.replace_values({norm.result: fused.outputs[0], **sums})
    return None


@rule(op(_SUMS, name="add"), stage=Stage.FUSE)
def unfused_skip(g: Builder, add: Node) -> Outcome:
    """(x + b) + skip = Sum(x, b, skip), before a LayerNormalization.

    Wherever ONNX Runtime can see that x and skip have equal dims, as it can once shape arithmetic is gone, it
    fuses an Add into SkipLayerNormalization at load. That kernel can be several times slower than the ops
    that it stands for. The runtime leaves a Sum alone, and `skip_norm` has fused what measured faster.
    """
    return _as_sum(g, add, takes_bias=True)


@rule(op("Add", name="add"), stage=Stage.RESTRUCTURE)
def skip_as_sum(g: Builder, add: Node) -> Outcome:
    """x + skip = Sum(x, skip), before a LayerNormalization in float32, as `unfused_skip` explains.

    It comes before the choices, so that they are timed against the form that will run. For the portable
    target, the Sum also takes in a bias.
    """
    is_exact = g.options.precision_spec.is_exact
    return _as_sum(g, add, takes_bias=not g.target.runs(Stage.FUSE)) if is_exact else None


def _as_sum(g: Builder, add: Node, *, takes_bias: bool) -> Outcome:
    result, terms = add.outputs[0], given_inputs(add)
    if g.opset < 8 or result.dtype != FLOAT or any(rank(term) != 3 or is_constant(term) for term in terms):
        return None
    if len(terms) != 2 or not any(map(_starts_layer_norm, readers(result))):
        return None
    _, skip, biased = _terms(add)
    if biased and takes_bias:
        return g.replace(g.op("Sum", *sorted(biased.add.inputs, key=is_constant), skip))
    return g.replace(g.op("Sum", *terms)) if kind(add) == "Add" else None


def _starts_layer_norm(node: Node) -> bool:
    if kind(node) == "ReduceMean":
        return reduced_axes(node) == (2,) and any(kind(each) == "Sub" for each in readers(node.outputs[0]))
    return kind(node) == "LayerNormalization"


def _terms(add: Node) -> tuple[Value, Value, Biased | None]:
    """The two terms, and the parts of the first if it ends in a bias that nothing else needs."""
    a, b = given_inputs(add)
    for x, skip in ((a, b), (b, a)):
        if x is not skip and only_reader(x) is add and (biased := as_biased(x)) is not None:
            return x, skip, biased
    return a, b, None
