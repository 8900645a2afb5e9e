"""LSTM in int8, as ONNX Runtime's DynamicQuantizeLSTM."""

from __future__ import annotations

import functools

import numpy as np
from onnx_ir import Node, Value

from onnxopt.graph.nodes import first_input, given_inputs, input_at, kind, operand
from onnxopt.graph.values import Array, constant, is_constant, size
from onnxopt.rewrite import Builder
from onnxopt.search.int8.calibration import ActivationStats
from onnxopt.search.int8.params import QuantParams
from onnxopt.search.int8.rounding import round_weights
from onnxopt.search.int8.unit import Form, Inlet, ModelCopy, Unit, mean_square, some

# X, W, R, B, sequence_lens, initial_h, initial_c and P. The scales and zero points follow them.
_LSTM_INPUTS = 8


def is_lstm(node: Node) -> bool:
    """Whether the node is an LSTM with constant weights."""
    return kind(node) == "LSTM" and all(is_constant(w) and size(w) for w in given_inputs(node)[1:3])


class Lstm(Unit):
    """One LSTM. Its input and its hidden state get their scales at run time."""

    forms = (Form.PER_TENSOR,)

    def __init__(self, node: Node, seen: ActivationStats) -> None:
        super().__init__([[node]])
        x, w, r = given_inputs(node)[:3]
        # Each is [direction, gate and unit, input].
        self._w, self._r, self._seen = np.asarray(constant(w)), np.asarray(constant(r)), seen
        self.weights_before = self.weights_after = self._w.size + self._r.size
        self.inlets = [Inlet(node, seen.shapes, is_input=True)]
        self.power = mean_square(seen.rows)
        steps, batch, _ = seen.timed_shape
        state = (len(self._r), batch, self._r.shape[2])
        self.shapes = {x: seen.timed_shape, w: self._w.shape}
        self.shapes |= dict(zip(node.outputs, [(steps, *state), state, state], strict=False))
        rest = [(len(self._r), 8 * state[2]), (batch,), state, state, (len(self._r), 3 * state[2])]
        given = zip(node.inputs[3:], rest, strict=False)
        self.shapes |= {value: shape for value, shape in given if value is not None}

    def noise(self, form: Form) -> float:
        """The noise in the input that would disturb the gates as much as all the rounding does."""
        rows, peaks = some(self._seen.rows), self._seen.peaks
        of_input = mean_square(QuantParams.spanning(peaks.min(), peaks.max()).snap(rows) - rows)
        parts = (some(weights, 1) for weights in (self._w, self._r))
        shares = (mean_square(round_weights(w).values - w) / (mean_square(w) or 1) for w in parts)
        return of_input + self.power * sum(shares)

    def data_for_timing(self, value: Value) -> Array:
        steps, batch, _ = self.input_shape
        is_lengths = value is input_at(self.nodes[0], 4)
        return np.full(batch, steps, np.int32) if is_lengths else super().data_for_timing(value)

    @functools.cached_property
    def _numbers(self) -> list[tuple[Array, Array]]:
        """For W and for R: the integers as [direction, input, gate and unit], and their scales."""
        rows = np.stack([self._seen.rows] * len(self._w))
        rounded = round_weights(self._w, rows), round_weights(self._r)
        return [(each.integers.swapaxes(1, 2), each.scale[..., 0]) for each in rounded]

    def build(self, g: Builder, copy: ModelCopy, group: int, form: Form) -> dict[Value, Value]:
        node = copy.node(self.nodes[0])
        (w, w_scale), (r, r_scale) = self._numbers
        rest = [*node.inputs[3:], *[None] * (_LSTM_INPUTS - len(node.inputs))]
        zeros = np.zeros(w_scale.shape, np.int8)
        new = g.node(
            "com.microsoft.DynamicQuantizeLSTM",
            *(first_input(node), w, r, *rest, w_scale, zeros, r_scale, zeros),
            like=node,
            layout=None,
            hidden_size=operand(node, "hidden_size") or self._r.shape[2],
        )
        return {old: result for old, result in zip(node.outputs, new.outputs, strict=True) if old.name}
