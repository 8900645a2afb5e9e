"""Tokens as the rows of one matrix, on which a linear layer is a Gemm that adds its own bias."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import numpy as np
from onnx_ir import Graph, Node, Value

from onnxopt.analysis.reshapes import constant_view
from onnxopt.analysis.sizes import Origin, SizeUnavailable, SizeWriter, known_dims, origins_in
from onnxopt.graph.nodes import first_input, given_inputs, kind, operand, upstream
from onnxopt.graph.ops import ELEMENTWISE, RESHAPING
from onnxopt.graph.shapes.symbols import Dim, Symbolic, product, quotient
from onnxopt.graph.values import (
    FLOAT,
    SMALL,
    Array,
    constant,
    is_constant,
    is_pinned,
    only_reader,
    rank,
    readers,
    size,
    static_dim,
)
from onnxopt.rewrite import WHOLE_GRAPH, Builder, Outcome, Stage, rule
from onnxopt.rules.matmul.region import as_linear
from onnxopt.text import counted

_LARGEST_RESULT = 2**20
# They work along the axis that their operand `axis` names.
_ALONG_AN_AXIS = frozenset({"LayerNormalization", "RMSNormalization", "Split"})


@rule(WHOLE_GRAPH, stage=Stage.FINISH)
def tokens_as_matrix(g: Builder, graph: Graph) -> Outcome:
    """MatMul(x, W) + b = Reshape(Gemm(Flatten(x), W, b)), which saves the pass that adds b row by row.

    The norms, activations and residual Adds that follow stay flat, so few Reshapes are needed.
    """
    writer = _MatrixWriter(g)
    for node in graph:
        writer.visit(node)
    if not writer.biases:
        return None
    g.consume(*writer.rewritten)
    return g.replace_values(writer.exits(), note=counted(len(writer.biases), "layer"))


class _MatrixWriter:
    """Writes each layer with a bias as a Gemm, and what follows from it row by row on its matrix."""

    def __init__(self, g: Builder) -> None:
        self._g, self._sizes = g, SizeWriter(g)
        # An ordered set, producers first.
        self.rewritten: dict[Node, None] = {}
        # For an Add or a Sum, the term that a Gemm has taken over.
        self.biases: dict[Node, Value] = {}
        # The results of the rewritten nodes, and the values from outside that they read, as matrices.
        self._flat: dict[Value, Value] = {}
        self._entered: dict[Value, Value] = {}
        # The results of Reshapes that split or join rows, made straight from the matrix.
        self._reshaped: dict[Value, Value] = {}
        # Each size is read off the first value that has it, so that no Reshape waits for its own readers.
        self._origins = origins_in(g.graph.inputs)
        # Those that were known when each node was rewritten. Later ones may be computed from its result.
        self._origins_at: dict[Node | None, dict[Dim, Origin]] = {}
        # A Reshape to an output would be a copy, and one inside the last norm would keep it from being fused.
        ends = [node for node in g.graph if any(map(is_pinned, node.outputs))]
        self._last = {*ends, *upstream((node.outputs[0] for node in ends), _is_in_formula)}

    def visit(self, node: Node) -> None:
        if node in self._last:
            return
        if found := _bias_after(node):
            # On a matrix, the runtime would make a Gemm of it anyway, so any other layer stays as it is.
            if found[0] not in self._last and self._can_restore(node.outputs[0]) and self._stays_cached(node):
                self._write_gemm(node, *found)
        elif not any(value in self._flat for value in node.inputs):
            return
        elif kind(node) in RESHAPING:
            self._write_reshape(node)
        elif _works_row_by_row(node):
            self._write_row_wise(node)

    def exits(self) -> dict[Value, Value]:
        """The values that other nodes read, with the dims that they had."""
        found = {old: new for old, new in self._reshaped.items() if old not in self._entered}
        inside = {*self.rewritten, *(old.producer() for old in found)}
        needed = (old for old in self._flat if not inside.issuperset(readers(old)))
        return {old: self._restored(self._flat[old], old) for old in needed} | found

    def _write_gemm(self, matmul: Node, add: Node, bias: Value) -> None:
        x, weight = given_inputs(matmul)
        self._record(matmul, [self._g.op("Gemm", self._matrix(x), weight, _as_vector(bias), like=matmul)])
        self.biases[add] = bias

    def _write_reshape(self, node: Node) -> None:
        source, result = first_input(node), node.outputs[0]
        if source not in self._flat or not self._can_restore(result):
            return
        with contextlib.suppress(SizeUnavailable):
            reshaped = self._restored(self._flat[source], result)
            if static_dim(result, -1) == static_dim(source, -1):
                self._record(node, [self._flat[source]])
            else:
                self._reshaped[result] = reshaped

    def _write_row_wise(self, node: Node) -> None:
        g, op = self._g, kind(node)
        if op not in ELEMENTWISE:
            axis = {"axes": [-1]} if op == "ReduceMean" else {"axis": -1} if op in _ALONG_AN_AXIS else {}
            x = self._flat[first_input(node)]
            self._record(node, g.node(op, x, *node.inputs[1:], like=node, **axis).outputs)
        elif node in self.biases and len(node.inputs) == 2:
            self._record(node, [self._flat[value] for value in node.inputs if value in self._flat])
        else:
            inputs = list(node.inputs)
            if node in self.biases:
                inputs.remove(self.biases[node])
            operands = (value and self._operand(value, node.outputs[0]) for value in inputs)
            self._record(node, [g.op(op, *operands, like=node)])

    def _record(self, node: Node, matrices: Sequence[Value]) -> None:
        self.rewritten[node], self._origins_at[node] = None, self._origins
        self._flat.update(zip(node.outputs, matrices, strict=True))

    def _operand(self, value: Value, result: Value) -> Value | Array:
        if _is_row(value, result):
            return _as_vector(value)
        return self._matrix(value) if rank(value) else value

    def _matrix(self, value: Value) -> Value:
        if value not in self._flat and value not in self._entered:
            self._origins = origins_in([value]) | self._origins
            source = self._before_reshape(value)
            self._entered[value] = self._g.op("Reshape", source, shape=[-1, static_dim(value, -1)])
        return self._flat.get(value) or self._entered[value]

    def _before_reshape(self, value: Value) -> Value:
        """What the value is a Reshape of, if that stays as it is, or else the value."""
        node = value.producer()
        source = first_input(node) if node is not None and kind(node) in RESHAPING else value
        return value if source in self._flat or source in self._reshaped else source

    def _stays_cached(self, matmul: Node) -> bool:
        """Whether one item's result is small, or else, if its size is open, no wider than the layer's input.

        A Gemm writes its bias first and reads that back, which is slow once the result has left the cache.
        """
        depth, shape = static_dim(matmul.inputs[0], -1) or 0, known_dims(matmul.outputs[0])
        batches = (dim for value in self._g.model.required_inputs for dim in known_dims(value)[:1])
        counts = (quotient(product(shape), batch) for batch in (*batches, 1))
        count = next((each for each in counts if isinstance(each, int)), None)
        return int(shape[-1]) <= depth if count is None else count <= _LARGEST_RESULT

    def _can_restore(self, value: Value) -> bool:
        """Whether one Reshape gives a matrix these dims. Before opset 14, a 0 in its target copies a dim."""
        dynamic = sum(isinstance(dim, Symbolic) for dim in known_dims(value))
        return bool(rank(value)) and 0 not in known_dims(value) and (dynamic < 2 or self._g.opset >= 14)

    def _restored(self, matrix: Value, old: Value) -> Value:
        g, shape = self._g, known_dims(old)
        if (view := constant_view(g, matrix, shape)) is not None:
            return view
        origins = self._origins_at.get(old.producer(), self._origins)
        return g.op("Reshape", matrix, self._sizes.tensor(shape, origins), allowzero=1)


def _bias_after(matmul: Node) -> tuple[Node, Value] | None:
    """The Add or Sum that alone reads a linear layer on tokens, and its term that is the layer's bias."""
    layer = as_linear(matmul) if kind(matmul) == "MatMul" else None
    if layer is None or (rank(layer.x) or 0) < 3:
        return None
    rows = matmul.outputs[0]
    # A tiny layer takes less time than calling the Reshapes does.
    if max(size(layer.weight) or 0, math.prod(d for d in known_dims(rows) if isinstance(d, int))) < SMALL:
        return None
    add = only_reader(rows)
    if add is None or kind(add) not in ("Add", "Sum") or not (_has_width(layer.x) and _works_row_by_row(add)):
        return None
    variables = [term for term in given_inputs(add) if not is_constant(term)]
    # Only one of several layers may take the bias, and each must take it once.
    if next(term for term in variables if kind(term.producer()) == "MatMul") is not rows:
        return None
    if known_dims(add.outputs[0]) != known_dims(rows):
        return None
    bias = next((term for term in given_inputs(add) if _is_row(term, rows)), None)
    return (add, bias) if bias is not None and variables.count(rows) == 1 else None


def _works_row_by_row(node: Node) -> bool:
    """Whether it maps each row by itself."""
    result, op = node.outputs[0], kind(node)
    if not all(value.dtype == FLOAT and _has_width(value) for value in node.outputs):
        return False
    if op in ELEMENTWISE:
        leading = known_dims(result)[:-1]
        return all(
            _is_row(value, result)
            or rank(value) == 0
            or (known_dims(value)[:-1] == leading and _has_width(value))
            for value in given_inputs(node)
        )
    last = (-1, (rank(result) or 0) - 1)
    if op == "ReduceMean":
        return bool(operand(node, "keepdims")) and operand(node, "axes") in ([axis] for axis in last)
    if op in _ALONG_AN_AXIS:
        has_vectors = all(rank(value) == 1 and is_constant(value) for value in given_inputs(node)[1:])
        return operand(node, "axis") in last and has_vectors and (op == "Split" or len(node.outputs) == 1)
    return op == "MatMul" and as_linear(node) is not None


def _is_in_formula(node: Node) -> bool:
    """Whether it may be a step of a spelled-out norm or activation, as a residual Add is not."""
    is_residual = kind(node) in ("Add", "Sum") and sum(not is_constant(term) for term in node.inputs) > 1
    return (kind(node) in ELEMENTWISE or kind(node) == "ReduceMean") and not is_residual


def _has_width(value: Value) -> bool:
    return bool(static_dim(value, -1))


def _is_row(value: Value, rows: Value) -> bool:
    """Whether it is a constant that is the same for all the rows, and adds no axis to them."""
    is_flat = size(value) == static_dim(value, -1) and (rank(value) or 0) <= (rank(rows) or 0)
    return is_constant(value) and is_flat and size(value) in (1, static_dim(rows, -1))


def _as_vector(value: Value) -> Value | Array:
    return value if rank(value) == 1 else np.ravel(np.asarray(constant(value)))
