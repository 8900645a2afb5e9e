"""Chains of Reshapes and Transposes, in the form that moves the data fastest."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx_ir import Node, Value

from onnxopt.analysis.blocked import comes_from_conv
from onnxopt.analysis.rearrangement import Rearrangement, as_rearrangement, moves_one_axis
from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.sizes import known_dims, measured_by
from onnxopt.analysis.subaxis import axis_after_reshape
from onnxopt.analysis.views import inverse, to_channels_first
from onnxopt.graph.nodes import first_input, kind, perm_of
from onnxopt.graph.ops import RESHAPING, VIEWS
from onnxopt.graph.shapes.symbols import product
from onnxopt.graph.values import FLOAT, Dims, only_reader, rank, readers, size
from onnxopt.rewrite import Builder, Declined, Outcome, Patch, Stage, op, rule

_LONGEST_CHAIN = 12
# Many runtimes transpose no more axes than this.
_MOST_AXES = 6
# Unless only one axis moves, ONNX Runtime copies run by run, which is slow for runs shorter than this.
_SHORTEST_RUN = 8
# Below this many elements, another node costs more than a slow copy.
_LEAST_ELEMENTS = 4096


@rule(op(VIEWS, op(VIEWS), name="last"), stage=Stage.RESTRUCTURE)
def merge_rearrangements(g: Builder, last: Node) -> Outcome:
    """Transpose(Reshape(Transpose(x))) = Reshape(Transpose(Reshape(x))), over the factors of the axes.

    One copy then does the work of several, as where windows or patches are folded and unfolded.
    """
    if kind(only_reader(last.outputs[0])) in VIEWS:
        return None
    whole = _chain_to(last)
    for chain in (whole[start:] for start in range(len(whole))):
        transposes = [node for node in chain if kind(node) == "Transpose"]
        if len(transposes) < 2 or (found := as_rearrangement(chain)) is None:
            continue
        was_slow = any(_is_slow(known_dims(node.inputs[0]), perm_of(node)) for node in transposes)
        if len(found.perm) > _MOST_AXES or (_is_slow(found.sizes, found.perm) and not was_slow):
            return None
        steps = _Steps(g, chain)
        patch = steps.finish(steps.transposed(found.source, found.sizes, found.perm))
        return patch if len(patch.nodes) <= len(chain) else Declined("its dims would take more nodes")
    return None


@rule(op("Transpose", "x", name="node"), stage=Stage.RUNTIME)
def split_slow_transpose(g: Builder, node: Node, x: Value) -> Outcome:
    """A Transpose that copies element by element = one that moves one axis, and one that copies long runs.

    ONNX Runtime has a vectorized kernel only for the Transpose that moves a single axis.
    """
    if x.dtype != FLOAT or not rank(x) or not _is_slow(known_dims(x), perm_of(node)):
        return None
    chain = _with_reshapes(node)
    if (size(x) or math.inf) < _LEAST_ELEMENTS or (found := as_rearrangement(chain)) is None:
        return None
    steps, count = _Steps(g, chain), len(found.perm)
    if not _is_slow(found.sizes, found.perm):
        return steps.finish(steps.transposed(found.source, found.sizes, found.perm))
    source_run, result_run = _length(found.sizes[-1:]), _length(found.permuted_sizes[-1:])
    if max(source_run, result_run) < _SHORTEST_RUN or found.perm[-1] == count - 1:
        return Declined("no order of the copies gives long runs")
    return steps.finish(
        _last_axis_first(steps, found) if result_run >= source_run else _runs_first(steps, found)
    )


def _last_axis_first(steps: _Steps, found: Rearrangement) -> Value:
    """Move the result's last factor to the end, and then copy runs of it."""
    last = found.perm[-1]
    order = [*(axis for axis in range(len(found.perm)) if axis != last), last]
    # On the source's own axes, the runtime does this as it leaves a Conv's layout.
    view, axis = _view_with(last, found.sizes, known_dims(found.source))
    moved = steps.transposed(found.source, view, _to_the_end(axis, len(view)))
    return steps.transposed(moved, tuple(found.sizes[a] for a in order), [order.index(a) for a in found.perm])


def _runs_first(steps: _Steps, found: Rearrangement) -> Value:
    """Copy runs of the source's last factor, and then move that to its place."""
    last = len(found.perm) - 1
    runs = steps.transposed(found.source, found.sizes, [*(axis for axis in found.perm if axis != last), last])
    view, axis = _view_with(found.perm.index(last), found.permuted_sizes, steps.result_dims)
    order = _to_the_end(axis, len(view))
    return steps.transposed(runs, tuple(view[each] for each in order), inverse(order))


def _view_with(factor: int, sizes: Dims, preferred: Dims) -> tuple[Dims, int]:
    """Dims in which the factor is an axis, and that axis. They are the preferred ones if those will do.

    They never have each factor as an axis, as two Transposes with no Reshape between them would be merged.
    """
    axis = axis_after_reshape(factor, sizes, preferred)
    if axis is not None and tuple(dim for dim in preferred if dim != 1) != sizes:
        return preferred, axis
    return (product(sizes[:factor]), sizes[factor], product(sizes[factor + 1 :])), 1


def _to_the_end(axis: int, count: int) -> list[int]:
    return [*(other for other in range(count) if other != axis), axis]


@rule(
    op("Reshape", op("Transpose", name="first"), name="second"),
    op("Transpose", op(RESHAPING, name="first"), name="second"),
    stage=Stage.RUNTIME,
)
def transpose_beside_conv(g: Builder, first: Node, second: Node) -> Outcome:
    """Conv(Reshape(Transpose(tokens))) = Conv(Transpose(Reshape(tokens))), and likewise after a Conv.

    Between [N, H·W, C] and [N, C, H, W], the Transpose is then one from or to channels last. ONNX Runtime
    does that for nothing as it enters or leaves the Conv's blocked layout.
    """
    source, result, is_entry = first_input(first), second.outputs[0], kind(first) == "Transpose"
    image, tokens = (result, source) if is_entry else (source, result)
    if rank(image) != 4 or rank(tokens) != 3 or image.dtype != FLOAT:
        return None
    batch, channels, height, width = known_dims(image)
    if perm_of(first if is_entry else second) != (0, 2, 1) or 1 in (channels, height, width):
        return None
    if known_dims(tokens) != (batch, height * width, channels):
        return None
    steps, to_image = _Steps(g, [first, second]), to_channels_first(4)
    if is_entry and readers(image) and all(kind(reader) == "Conv" for reader in readers(image)):
        return steps.finish(steps.transposed(source, (batch, height, width, channels), to_image))
    if not is_entry and comes_from_conv(image):
        return steps.finish(steps.transposed(source, known_dims(image), inverse(to_image)))
    return None


class _Steps:
    """Writes the views that replace a chain."""

    def __init__(self, g: Builder, chain: Sequence[Node]) -> None:
        self._g, self._chain = g, chain
        self._at_hand = [*measured_by(chain), first_input(chain[0])]
        self.result_dims = known_dims(chain[-1].outputs[0])

    def transposed(self, x: Value, shape: Dims, perm: Sequence[int]) -> Value:
        if list(perm) == sorted(perm):
            return x
        return self._g.op("Transpose", reshape(self._g, x, shape, at_hand=self._at_hand), perm=perm)

    def finish(self, moved: Value) -> Patch:
        self._g.consume(*self._chain)
        result = reshape(self._g, moved, self.result_dims, at_hand=self._at_hand)
        return self._g.replace_values({self._chain[-1].outputs[0]: result})


def _chain_to(last: Node, kinds: frozenset[str] = VIEWS) -> list[Node]:
    """The node, after the views of these kinds that serve only it."""
    chain = [last]
    while len(chain) < _LONGEST_CHAIN and only_reader(x := first_input(chain[0])) is chain[0]:
        if (node := x.producer()) is None or kind(node) not in kinds:
            break
        chain.insert(0, node)
    return chain


def _with_reshapes(transpose: Node) -> list[Node]:
    """The Transpose, with the Reshapes before and after it."""
    after = only_reader(transpose.outputs[0])
    return _chain_to(transpose, RESHAPING) + ([after] if after and kind(after) in RESHAPING else [])


def _is_slow(shape: Dims, perm: Sequence[int]) -> bool:
    last_moved = max((axis for axis, source in enumerate(perm) if axis != source), default=-1)
    return len(perm) > 1 and not moves_one_axis(perm) and _length(shape[last_moved + 1 :]) < _SHORTEST_RUN


def _length(shape: Dims) -> float:
    """The number of elements. A dynamic dim is presumed to be long."""
    count = product(shape)
    return count if isinstance(count, int) else math.inf
