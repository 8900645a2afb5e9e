from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.emptiness import proven_nonzero
from onnxopt.analysis.reshapes import constant_view, reshape
from onnxopt.analysis.sizes import known_dims, measured_by
from onnxopt.analysis.views import axes_of, moves_data, view_by
from onnxopt.graph.nodes import DYNAMIC, first_input, kind, operand, perm_of
from onnxopt.graph.ops import REDUCTIONS, RESHAPING, UNARY, VIEWS
from onnxopt.graph.shapes.symbols import Dim, are_related, at_most, product, quotient
from onnxopt.graph.values import constant, dims, elements, only_reader, rank
from onnxopt.rewrite import Builder, Outcome, const, op, rule

_LONGEST_CHAIN = 8


def _keeps_order(node: Node | None) -> bool:
    """Whether the node only gives the elements other dims, as a Transpose of axes of size 1 does too."""
    if node is None or kind(node) != "Transpose":
        return kind(node) in RESHAPING
    return axes_of(node) is not None and not moves_data(view_by(node).axes)


@rule(op(VIEWS, op(VIEWS, shared=True), name="node"))
def merge_reshapes(g: Builder, node: Node) -> Outcome:
    """A chain of Reshape, Flatten, Squeeze and Unsqueeze is one of them, or none."""
    chain = [node]
    while len(chain) < _LONGEST_CHAIN and _keeps_order(link := first_input(chain[-1]).producer()):
        assert link is not None
        chain.append(link)
    if len(chain) == 1 or not _keeps_order(node):
        return None
    wanted, nonzero = dims(node.outputs[0]), proven_nonzero(node)
    for link in reversed(chain[1:]) if wanted is not None else ():
        proven = proven_nonzero(link) * nonzero
        if (result := constant_view(g, first_input(link), wanted or (), nonzero=proven)) is not None:
            return g.replace(result)
    x = first_input(chain[1])
    if kind(node) == "Reshape" and _copies_alike(node, x):
        return g.replace(g.op("Reshape", x, node.inputs[1], like=node))
    return None


def _copies_alike(node: Node, x: Value) -> bool:
    """Whether each entry of the Reshape's target that is 0, or could be, copies as good a dim from x."""
    target = elements(node.inputs[1])
    if operand(node, "allowzero") or target is None:
        return bool(operand(node, "allowzero"))
    before, after = dims(first_input(node)), dims(x)

    def is_safe(axis: int, entry: Dim | None) -> bool:
        if entry is not None and (entry == -1 or at_most(1, entry)):
            return True
        if before is None or after is None:
            return False
        old, new = before[axis : axis + 1], after[axis : axis + 1]
        # An entry that comes from elsewhere can be 0 while the tensor is full.
        if old == new or not entry or not are_related(entry, product(before)):
            return old == new
        # Where the entry is empty, the original copied a right dim only if that is a multiple of it.
        return new == (entry,) or not old or quotient(old[0], entry) is None

    return all(is_safe(axis, entry) for axis, entry in enumerate(target))


@rule(op(RESHAPING, op(UNARY - {"Cast", "Identity"}, op(RESHAPING, "x"), name="f"), name="node"))
def reshape_round_activation(g: Builder, node: Node, f: Node, x: Value) -> Outcome:
    """Reshape(f(Reshape(x))) = f(Reshape(x)), for an elementwise f."""
    wanted = dims(node.outputs[0])
    moved = None if wanted is None else constant_view(g, x, wanted, nonzero=proven_nonzero(node))
    return None if moved is None else g.replace(g.op(kind(f), moved, *f.inputs[1:], like=f))


@rule(op("Unsqueeze", op("Pad", "x", name="pad"), name="node"))
def unsqueeze_before_pad(g: Builder, node: Node, pad: Node, x: Value) -> Outcome:
    """Unsqueeze(Pad(x)) = Pad(Unsqueeze(x)), where the one then meets a Reshape or the other a Conv."""
    axes, pads, count = operand(node, "axes"), operand(pad, "pads"), rank(node.outputs[0])
    if DYNAMIC in (axes, pads) or count is None or operand(pad, "axes") is not None:
        return None
    if kind(x.producer()) not in RESHAPING and kind(only_reader(node.outputs[0])) != "Conv":
        return None
    wider = np.zeros((2, count), np.int64)
    wider[:, np.delete(np.arange(count), axes)] = np.reshape(pads, (2, -1))
    lifted = g.op("Unsqueeze", x, axes=axes)
    return g.replace(g.op("Pad", lifted, *pad.inputs[1:], like=pad, pads=wider.ravel().tolist()))


@rule(op(RESHAPING, op(REDUCTIONS | {"ArgMax", "ArgMin"}, "x", name="reduction"), name="node"))
def reshape_into_reduction(g: Builder, node: Node, reduction: Node, x: Value) -> Outcome:
    """Unsqueeze(Reduce(x, axes, keepdims=0), axes) = Reduce(x, axes, keepdims=1), and Squeeze likewise."""
    axes = operand(reduction, "axes") if kind(reduction) in REDUCTIONS else [operand(reduction, "axis")]
    if (source := dims(x)) is None or not axes or axes is DYNAMIC:
        return None
    keeps, reduced = not operand(reduction, "keepdims"), {axis % len(source) for axis in axes}
    result = [
        1 if axis in reduced else dim for axis, dim in enumerate(source) if keeps or axis not in reduced
    ]
    if tuple(result) != dims(node.outputs[0]):
        return None
    return g.replace(g.op(kind(reduction), *reduction.inputs, like=reduction, keepdims=int(keeps)))


@rule(op(RESHAPING, op("Gather", "x", const("indices"), name="gather"), name="node"))
def reshape_into_gather(g: Builder, node: Node, gather: Node, x: Value, indices: Value) -> Outcome:
    """Reshape(Gather(x, i)) = Gather(x, Reshape(i)), where only the axes of i change."""
    source, wanted, array = dims(x), dims(node.outputs[0]), constant(indices)
    if not source or wanted is None or array is None:
        return None
    axis = operand(gather, "axis") % len(source)
    middle = wanted[axis : max(axis, axis + len(wanted) - len(source) + 1)]
    numbers = [dim for dim in middle if isinstance(dim, int)]
    if (*source[:axis], *numbers, *source[axis + 1 :]) != wanted or np.prod(numbers) != array.size:
        return None
    return g.replace(g.op("Gather", x, array.reshape(numbers), like=gather))


@rule(op("Reshape", op("Transpose", op("Reshape", "x", name="join"), name="turn"), name="split"))
def transpose_between_reshapes(g: Builder, split: Node, turn: Node, join: Node, x: Value) -> Outcome:
    """Reshape(Transpose(Reshape(x))) = Transpose(Reshape(x)), if the last Reshape keeps the axes that move.

    torch.export transposes the keys of an attention in this way, and often no Reshape is left.
    """
    result, perm = known_dims(split.outputs[0]), perm_of(turn)
    fixed = next((axis for axis, origin in enumerate(perm) if axis != origin), 0)
    moved = known_dims(turn.outputs[0])[fixed:]
    if not moved or result[-len(moved) :] != moved:
        return None
    leading = len(result) - len(moved)
    wanted = (*result[:leading], *known_dims(join.outputs[0])[fixed:])
    # Elsewhere, other rules choose the dims in which a Transpose runs.
    if known_dims(x) != wanted and kind(only_reader(split.outputs[0])) != "MatMul":
        return None
    order = [*range(leading), *(axis - fixed + leading for axis in perm[fixed:])]
    rows = reshape(g, x, wanted, at_hand=measured_by([join, split]))
    return g.replace(g.op("Transpose", rows, perm=order, like=turn))


@rule(op("Transpose", op("Transpose", "x", name="inner", shared=True), name="outer"))
def merge_transposes(g: Builder, outer: Node, inner: Node, x: Value) -> Outcome:
    """Transpose(Transpose(x, p), q) = Transpose(x, p∘q)"""
    p, q = operand(inner, "perm"), operand(outer, "perm")
    backwards = list(reversed(range(len(p or q or ()) or rank(x) or 0)))
    perm = [(p or backwards)[axis] for axis in q or backwards]
    return g.replace(x if perm == sorted(perm) else g.op("Transpose", x, perm=perm))
