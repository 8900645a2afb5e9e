"""Grouping calibrated layers into units, and giving each its forms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx_ir import Node, Value

from onnxopt.analysis.layer import Layer
from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.partition import Partition
from onnxopt.options import Options
from onnxopt.search.int8.calibration import ActivationStats, Calibration
from onnxopt.search.int8.conv import Conv
from onnxopt.search.int8.dense import Dense, Siblings
from onnxopt.search.int8.encodings import find_encodings
from onnxopt.search.int8.linear import Linear, as_linear
from onnxopt.search.int8.params import PER_CHANNEL_OPSET, Encoding
from onnxopt.search.int8.prequantized import Prequantized, computes_in_floats
from onnxopt.search.int8.recurrent import Lstm, is_lstm
from onnxopt.search.int8.regions import CONVS, RegionOp, Regions, active_ops
from onnxopt.search.int8.static import Kernel, StaticConv, StaticWeights
from onnxopt.search.int8.table import Table, find_tie
from onnxopt.search.int8.unit import INT4_BLOCKS, Form, Unit

_POINTWISE_FORMS = [Form.PER_TENSOR, Form.SMOOTHED, Form.PER_TOKEN, Form.ROTATED]
_DENSE_FORMS = [*_POINTWISE_FORMS, Form.ROTATED_PER_TOKEN, Form.BLOCKS, Form.ROTATED_BLOCKS]
# With fewer input channels than this, a 1x1 Conv has too little arithmetic to pay for a change of layout.
_LEAST_POINTWISE_CHANNELS = 32


@dataclass(frozen=True)
class StaticScheme:
    """The ops that can run on integers in one of the static forms, and how their values are held."""

    regions: Regions
    encodings: Mapping[Value, Encoding]


def watched_values(node: Node) -> list[Value]:
    """The values whose last axis calibration has to observe for this layer. The last shows whether it ran."""
    if kind(node) in CONVS:
        return []
    x, result = first_input(node), next(value for value in node.outputs if value.name)
    if kind(node) == "Gather":
        return [result]
    return [x, result] if computes_in_floats(node) or x.graph is not node.graph else [x]


class UnitMaker:
    """Groups calibrated layers into units, each with the forms that the options allow."""

    def __init__(self, options: Options, opset: int, calibration: Calibration, headroom: float) -> None:
        self._calibration, self._stats, self._headroom = calibration, calibration.activations, headroom
        self._kernels = {layer.node: Kernel(layer, own) for layer, own in calibration.patches.items()}
        self._is_native = options.target_spec.allows_runtime_ops
        self._per_channel = self._is_native or opset >= PER_CHANNEL_OPSET
        self._int4 = list(INT4_BLOCKS) if options.precision_spec.has_int4 else []

    def has_run(self, node: Node) -> bool:
        key = (RegionOp.at(node).result, 1) if kind(node) in CONVS else (watched_values(node)[-1], -1)
        return self._stats[key].count > 0

    def _input(self, node: Node) -> ActivationStats:
        """What calibration saw of a layer's input. A value from outside its branch is there in any run."""
        x, *made = (self._stats[value, -1] for value in watched_values(node))
        return x.only_with(made[0]) if made else x

    def schemes(self, ops: Mapping[Form, Sequence[RegionOp]]) -> dict[Form, StaticScheme]:
        """The static schemes. The second is left out where it has no more ops than the first."""
        found: dict[Form, StaticScheme] = {}
        for form, candidates in ops.items():
            usable = [each for each in candidates if all(self._stats[v, 1].is_usable for v in each.values)]
            active = active_ops(usable, {each.node for each in usable if each.is_conv})
            if all(len(active) > len(other.regions.ops) for other in found.values()):
                kernels = {each.node: self._kernels[each.node] for each in active if each.is_conv}
                encodings = find_encodings(active, kernels, self._calibration, self._headroom)
                found[form] = StaticScheme(Regions(active), encodings)
        return found

    def convs(self, schemes: Mapping[Form, StaticScheme]) -> Iterable[Unit]:
        """A unit for each Conv of the schemes. Those that read one weight round it together."""
        kernels = [self._kernels[each.node] for each in schemes[Form.STATIC].regions.ops if each.is_conv]
        sharing: dict[object, list[Kernel]] = {}
        for kernel in kernels:
            layer = kernel.layer
            sharing.setdefault((layer.weight, kind(layer.node), layer.groups, kernel.phases), []).append(
                kernel
            )
        units: dict[Kernel, Unit] = {}
        for group in sharing.values():
            static = {form: self._static(group, scheme) for form, scheme in schemes.items()}
            dense = self._pointwise([kernel.layer for kernel in group])
            for at, kernel in enumerate(group):
                own = {form: (convs[at], weights) for form, (convs, weights) in static.items()}
                units[kernel] = Conv(kernel.layer, self._calibration, own, dense.get(kernel.layer.node))
        return [units[kernel] for kernel in kernels]

    def _static(
        self, group: Sequence[Kernel], scheme: StaticScheme
    ) -> tuple[list[StaticConv], StaticWeights]:
        convs = [
            StaticConv(kernel, *(scheme.encodings[value] for value in RegionOp.at(kernel.layer.node).values))
            for kernel in group
        ]
        return convs, StaticWeights(convs, self._per_channel)

    def _pointwise(self, layers: Sequence[Layer]) -> dict[Node, Dense]:
        """The wide 1x1 Convs among those of one weight, as dense layers: one for each size of input."""
        by_size: dict[object, list[Siblings]] = {}
        for layer in layers:
            linear, seen = as_linear(layer.node), self._stats[layer.x, 1]
            if self._is_native and linear is not None and layer.in_channels >= _LEAST_POINTWISE_CHANNELS:
                by_size.setdefault(seen.timed_shape, []).append(Siblings([linear], seen))
        units = (Dense(siblings, _POINTWISE_FORMS, self._headroom, True) for siblings in by_size.values())
        return {node: unit for unit in units for node in unit.nodes}

    def dense_and_tables(self, nodes: Sequence[Node]) -> Iterable[Unit]:
        tables = self._tables(nodes)
        layers = [layer for node in nodes if kind(node) not in CONVS and (layer := as_linear(node))]
        # Beside 4-bit weights, the other 8-bit forms would add error for little gain.
        native = [Form.BLOCKS, *self._int4] if self._int4 else _DENSE_FORMS
        forms = native if self._is_native else [Form.STATIC]
        for siblings in self._sharing(layers):
            members = [layer for each in siblings for layer in each.layers]
            # Other runtimes would not see a quantized layer behind the Transpose that a tie needs.
            ties = (find_tie(table, members) for table in tables if self._is_native)
            if (tie := next(filter(None, ties), None)) is not None:
                tables.remove(tie.table)
            yield Dense(siblings, forms, self._headroom, self._per_channel, tie)
        yield from tables

    def _tables(self, nodes: Sequence[Node]) -> list[Table]:
        by_table: dict[Value, list[Node]] = {}
        for node in nodes:
            if kind(node) == "Gather" and self._is_fit(node.outputs[0]):
                by_table.setdefault(given_inputs(node)[0], []).append(node)
        tables = []
        for lookups in by_table.values():
            seen = [self._stats[node.outputs[0], -1] for node in lookups]
            if any(each.count for each in seen):
                tables.append(Table(lookups, seen, [Form.ROWS, *self._int4]))
        return tables

    def _sharing(self, layers: Sequence[Linear]) -> list[list[Siblings]]:
        """The layers in groups that are linked by inputs and by weights, if some of a group have run."""
        by_input: dict[object, list[Linear]] = {}
        sets = Partition[object]()
        for layer in (layer for layer in layers if self._is_fit(layer.x)):
            by_input.setdefault(key := (layer.x, layer.node.graph), []).append(layer)
            sets.join(key, layer.key)
        groups: dict[object, list[Siblings]] = {}
        for source, own in by_input.items():
            groups.setdefault(sets.leader(source), []).append(Siblings(own, self._input(own[0].node)))
        return [group for group in groups.values() if any(each.seen.count for each in group)]

    def _is_fit(self, value: Value) -> bool:
        """Whether calibration saw nothing in the value that speaks against quantizing it."""
        return self._stats[value, -1].is_usable or not self._stats[value, -1].count

    def others(self, nodes: Sequence[Node]) -> Iterable[Unit]:
        """The units of LSTM and MatMulNBits nodes."""
        for node in nodes:
            if is_lstm(node) and self._input(node).is_usable:
                yield Lstm(node, self._input(node))
            elif computes_in_floats(node) and self._input(node).is_usable:
                made = self._stats[node.outputs[0], -1]
                if made.is_usable:
                    yield Prequantized(node, self._input(node), made)
