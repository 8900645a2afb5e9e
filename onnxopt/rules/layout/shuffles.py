"""DepthToSpace and SpaceToDepth, which channels last are spelled Reshape, Transpose, Reshape."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.emptiness import reshape_to
from onnxopt.analysis.views import View, axes_of, build, inverse, to_channels_first, view_of
from onnxopt.graph.nodes import first_input, kind, operand
from onnxopt.graph.shapes.symbols import product
from onnxopt.graph.values import FLOAT, Dims, dims, only_reader, static_dim
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule

_FIRST = to_channels_first(4)


@dataclass(frozen=True)
class _Shuffle:
    """A letter for each axis of the split tensor: y and x span a block, and n, h, w and c are the rest."""

    op: str
    mode: str | None
    split: str
    shuffled: str
    # The letters that make up each axis of the result.
    merged: tuple[str, ...]

    @property
    def perm(self) -> list[int]:
        return [self.split.index(letter) for letter in self.shuffled]


_FORMS = (
    _Shuffle("DepthToSpace", "DCR", "nhwyxc", "nhywxc", ("n", "hy", "wx", "c")),
    _Shuffle("DepthToSpace", "CRD", "nhwcyx", "nhywxc", ("n", "hy", "wx", "c")),
    _Shuffle("SpaceToDepth", None, "nhywxc", "nhwyxc", ("n", "h", "w", "yxc")),
)


def channels_last_shuffle(g: Builder, node: Node, x: Value) -> Value:
    """What the node computes, from and to channels last."""
    block, channels = operand(node, "blocksize"), static_dim(first_input(node), 1) or 0
    form = next(f for f in _FORMS if f.op == kind(node) and f.mode in (None, operand(node, "mode", "DCR")))
    shape = g.op("Shape", x)
    if kind(node) == "DepthToSpace":
        depth = channels // block**2
        split = g.op(
            "Reshape", x, [0, 0, 0, *(depth if letter == "c" else block for letter in form.split[3:])]
        )
        target = g.op("Div", g.op("Mul", shape, [1, block, block, 1]), [1, 1, 1, block**2])
    else:
        outer = g.op("Div", shape, [1, block, block, 1])
        lengths = g.op("Concat", outer, np.array([block], np.int64), axis=0)
        split = reshape_to(g, x, g.op("Gather", lengths, np.array([0, 1, 4, 2, 4, 3], np.int64)))
        target = g.op("Mul", outer, [1, 1, 1, block**2])
    return reshape_to(g, g.op("Transpose", split, perm=form.perm), target)


@rule(
    op("Reshape", op("Transpose", op("Reshape", "x"), name="transpose"), name="last"), stage=Stage.RESTRUCTURE
)
def shuffle_channels_first(g: Builder, last: Node, transpose: Node, x: Value) -> Outcome:
    """Reshape(Transpose(Reshape(x))) = DepthToSpace(x), or SpaceToDepth(x), with x channels first.

    It applies where a Transpose from or to channels first stands next to it, and then cancels.
    """
    result, split = last.outputs[0], dims(first_input(transpose)) or ()
    if x.dtype != FLOAT or len(dims(x) or ()) != 4 or len(split) != 6:
        return None
    source, reader = view_of(x)[0].then(_FIRST), only_reader(result)
    is_read_so = reader is not None and axes_of(reader) == _FIRST
    if source != View.whole(source.source) and not is_read_so:
        return None
    for form in (form for form in _FORMS if form.perm == operand(transpose, "perm")):
        block = split[form.split.index("y")]
        opposite = next(other.merged for other in _FORMS if other.op != form.op)
        is_square = isinstance(block, int) and block == split[form.split.index("x")]
        if is_square and (dims(x), dims(result)) == (
            _merged(form, split, opposite),
            _merged(form, split, form.merged),
        ):
            mode = form.mode if form.mode == "CRD" else None
            shuffled = g.op(form.op, build(g, source), blocksize=block, mode=mode)
            if reader is None or not is_read_so:
                return g.replace(g.op("Transpose", shuffled, perm=inverse(_FIRST)))
            g.consume(last, reader)
            return g.replace_values({reader.outputs[0]: shuffled})
    return None


def _merged(form: _Shuffle, split: Dims, groups: tuple[str, ...]) -> Dims:
    return tuple(product([split[form.split.index(letter)] for letter in group]) for group in groups)
