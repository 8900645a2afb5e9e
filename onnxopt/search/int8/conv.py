"""The unit of a Conv or a ConvTranspose, with its static forms and its dense ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.layer import Layer
from onnxopt.graph.partition import Partition
from onnxopt.graph.window import window
from onnxopt.rewrite import Builder
from onnxopt.search.int8.calibration import Calibration
from onnxopt.search.int8.channels_last import sinks, sources
from onnxopt.search.int8.coherence import COHERENT_WEIGHT
from onnxopt.search.int8.dense import Dense
from onnxopt.search.int8.regions import RegionOp
from onnxopt.search.int8.static import StaticConv, StaticWeights, output_noise
from onnxopt.search.int8.unit import Form, Inlet, ModelCopy, Unit, mean_square

_LEAST_OPEN_SHARE = 0.05
# The amplitude of a Conv's coherent error, as a share of its white noise.
_COHERENT = 0.5


class Conv(Unit):
    """One Conv. It has the static forms, and a wide 1x1 Conv also has those of a `dense` layer."""

    def __init__(
        self,
        layer: Layer,
        calibration: Calibration,
        static: Mapping[Form, tuple[StaticConv, StaticWeights]],
        dense: Dense | None,
    ) -> None:
        super().__init__([[layer.node]])
        self._static, self._dense = static, dense
        self.forms = [*static, *(dense.forms if dense else ())]
        seen, made = (calibration.activations[value, 1] for value in RegionOp.at(layer.node).values)
        # The share of the results that a Relu lets through. Noise goes in before that.
        self._open_share = max(np.count_nonzero(rows := made.rows) / rows.size, _LEAST_OPEN_SHARE)
        self._made, self._static_noise = made, functools.cache(self._estimate)
        self.power = mean_square(rows) / self._open_share
        # An error in the input reaches each output channel in proportion to its weights.
        self._gains = next(iter(static.values()))[0].kernel.gains
        felt = 1 + _COHERENT**2 * (COHERENT_WEIGHT if math.prod(made.timed_shape[2:]) > 1 else 1)
        self.inlets = [Inlet(layer.node, made.shapes, layer.out_axis, self._gains / felt, coherent=_COHERENT)]
        self.shapes = {
            layer.x: seen.timed_shape,
            layer.weight: layer.stored_shape,
            layer.node.outputs[0]: made.timed_shape,
        }
        self.input_size, self.result_size = math.prod(seen.timed_shape), math.prod(made.timed_shape)
        # The runtime has no direct kernel for groups of several channels, and gathers each tap of each group.
        is_grouped = 1 < layer.groups < max(layer.in_channels, layer.out_channels)
        pixels = self.result_size // layer.out_channels
        self.gathered_taps = is_grouped * pixels * layer.groups * math.prod(layer.stored_shape[2:])
        self.weights_before = self.weights_after = math.prod(layer.stored_shape)
        self.sources, self.sinks = (
            (sources(layer.node), sinks(layer.node)) if dense else (frozenset(), frozenset())
        )

    @property
    def timing_key(self) -> Hashable:
        return super().timing_key, self.nodes[0].op_type, window(self.nodes[0])

    def noise(self, form: Form) -> float:
        return self._static_noise(form) if form.is_static or self._dense is None else self._dense.noise(form)

    def _estimate(self, form: Form) -> float:
        conv, _ = self._static[form]
        own = output_noise(self._made, conv.after, self._gains) / self._open_share
        return conv.kernel.input_noise(conv.before) + own

    def build(self, g: Builder, copy: ModelCopy, group: int, form: Form) -> dict[Value, Value]:
        if form.is_static or self._dense is None:
            conv, weights = self._static[form]
            return weights.build(g, copy, conv)
        return self._dense.build(g, copy, self._dense.groups.index(self.nodes), form)

    def build_for_timing(self, g: Builder, copy: ModelCopy, form: Form) -> dict[Value, Value]:
        if form.is_static or self._dense is None:
            return self.build(g, copy, 0, form)
        return self._dense.build_for_timing(g, copy, form)


def dense_regions(convs: Sequence[Conv]) -> Iterator[tuple[list[Conv], int]]:
    """These Convs, run as dense layers, in groups that stay channels-last; and the elements at the edges."""
    nodes, sets = {conv.nodes[0] for conv in convs}, Partition[Node | None]()
    for conv in convs:
        for source in conv.sources & nodes:
            sets.join(source, conv.nodes[0])
    groups: dict[Node | None, list[Conv]] = {}
    for conv in convs:
        groups.setdefault(sets.leader(conv.nodes[0]), []).append(conv)
    for group in groups.values():
        entering = sum(conv.input_size for conv in group if not conv.sources <= nodes)
        yield group, entering + sum(conv.result_size for conv in group if not conv.sinks <= nodes)
