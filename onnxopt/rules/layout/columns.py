"""A Gather along the last axis, for which ONNX Runtime copies one number at a time."""

from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.analysis.reshapes import reshape
from onnxopt.analysis.sizes import known_dims
from onnxopt.graph.nodes import operand
from onnxopt.graph.shapes.symbols import product
from onnxopt.graph.values import FLOAT, is_constant, rank, size
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule

# With fewer rows, the blocks that are copied stay too short.
_LEAST_ROWS = 16
# Transposing x is worth it if at least this share of its columns is taken, and so many numbers.
_LEAST_SHARE, _LEAST_SIZE = 0.25, 4096


@rule(op("Gather", "x", "indices", name="node"), stage=Stage.FINISH)
def gather_columns_as_rows(g: Builder, node: Node, x: Value, indices: Value) -> Outcome:
    """Gather(x, i, axis=−1) = Transpose(Gather(Transpose(x), i, axis=−2)), as for an exported Unfold."""
    shape, picked = known_dims(x), known_dims(indices)
    if len(shape) < 3 or x.dtype != FLOAT or is_constant(x) or not rank(indices):
        return None
    axis = operand(node, "axis") % len(shape)
    rows, columns, count = product(shape[1:axis]), shape[axis], size(indices)
    if product(shape[axis + 1 :]) != 1 or not isinstance(rows, int) or rows < _LEAST_ROWS:
        return None
    if count is None:
        # Windows that slide along the axis take each column at least once.
        is_dense = len(picked) > 1 and not isinstance(columns, int)
    else:
        is_dense = isinstance(columns, int) and count >= max(_LEAST_SHARE * columns, _LEAST_SIZE / rows)
    if not is_dense:
        return None
    turned = g.op("Transpose", reshape(g, x, (shape[0], rows, columns)), perm=(0, 2, 1))
    taken = g.op("Gather", turned, indices, like=node, axis=1)
    back = g.op("Transpose", taken, perm=(0, len(picked) + 1, *range(1, len(picked) + 1)))
    return g.replace(reshape(g, back, known_dims(node.outputs[0])))
