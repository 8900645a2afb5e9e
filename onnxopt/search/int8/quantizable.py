"""Finding the layers that could be quantized, and calibrating them."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnx_ir import Node, Value

from onnxopt.analysis.layer import as_layer
from onnxopt.analysis.phases import as_phases
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import first_input, input_at, kind, operand
from onnxopt.graph.ops import RECURRENT
from onnxopt.graph.values import FLOAT, dims, is_constant, is_pinned, name_of, stored_bytes
from onnxopt.job import Job
from onnxopt.options import Options
from onnxopt.rewrite import ANY_OP, Builder, Outcome, Rule, Stage, op
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.journal import Journal
from onnxopt.rules.attention.structure import Attention
from onnxopt.search.int8.attention import LongAttention, factors, is_long, quantizable_attention, watched_in
from onnxopt.search.int8.calibration import calibrate
from onnxopt.search.int8.grouping import StaticScheme, UnitMaker, watched_values
from onnxopt.search.int8.linear import as_linear
from onnxopt.search.int8.params import Encoding
from onnxopt.search.int8.passthrough import quantize_passthrough
from onnxopt.search.int8.prequantized import computes_in_floats
from onnxopt.search.int8.recurrent import is_lstm
from onnxopt.search.int8.regions import CONVS, RegionOp, active_ops, find_region_ops
from onnxopt.search.int8.split import SampleSplit
from onnxopt.search.int8.table import is_lookup
from onnxopt.search.int8.unit import Assignment, Form, ModelCopy, Unit, forms_by_layer, holders

_UNREACHED = "no sample makes it run"
_RULE = "quantize"


@dataclass(frozen=True)
class Quantizable:
    """The layers of a model that can be quantized, calibrated and grouped into units."""

    # The copy of the model that they lie in.
    driver: Driver
    units: Sequence[Unit]
    schemes: Mapping[Form, StaticScheme]
    # The elements in each value of a region, at the size to time at.
    sizes: Mapping[Value, int]
    # The layers that are no part of a unit, by name, and why.
    excluded: Mapping[str, str]
    # The layers that did not run on any sample. One that shares its weight with another may be in a unit.
    unreached: Sequence[Node]

    @functools.cached_property
    def stored_bytes(self) -> int:
        """The size of all the model's constants."""
        return max(1, sum(map(stored_bytes, self.driver.model.values())))

    def assignment_of(self, forms: Mapping[str, str]) -> Assignment:
        """The assignment that a plan holds, without the layers and the forms that are not on offer."""
        return {
            unit: form
            for unit in self.units
            for form in unit.forms
            if {forms[name] for name in map(name_of, unit.nodes) if name in forms} == {form.key}
        }

    def rule(self, assignment: Assignment, model: Model) -> Rule:
        """The rule that carries an assignment out, in any copy of the calibrated model."""
        copy = ModelCopy(model)
        groups = {copy.node(own[0]): (unit, at) for unit in assignment for at, own in enumerate(unit.groups)}
        passthrough_ops: dict[Node, tuple[RegionOp, Mapping[Value, Encoding]]] = {}
        for form, scheme in self.schemes.items():
            convs = {unit.nodes[0] for unit, chosen in assignment.items() if chosen is form}
            active = (each for each in active_ops(scheme.regions.ops, convs) if not each.is_conv)
            passthrough_ops |= {copy.node(each.node): (each, scheme.encodings) for each in active}

        def quantize(g: Builder, node: Node) -> Outcome:
            if node in passthrough_ops:
                passing, encodings = passthrough_ops[node]
                *inputs, output = (encodings[value] for value in passing.values)
                return g.replace_values(quantize_passthrough(g, copy, node, inputs, output))
            if node not in groups:
                return None
            unit, group = groups[node]
            return g.replace_values(unit.build(g, copy, group, assignment[unit]), note=assignment[unit].value)

        equation = "layer(x, W) ≈ scale · layer(round(x), round(W))"
        # A shared weight goes only with its last reader, so the patches before that grow the file.
        patterns = (op(ANY_OP, name="node"),)
        return Rule(_RULE, "int8", equation, Stage.CONVERT, patterns, quantize, may_grow=True)


def carried_out(assignment: Assignment, journal: Journal) -> dict[str, str]:
    """The forms, by layer, that an assignment's rule has applied. A rollback, for one, leaves a layer out."""
    replaced = {node.name for each in journal.rewrites if each.rule == _RULE for node in each.removed}
    return {name: form for name, form in forms_by_layer(assignment).items() if name in replaced}


def find_quantizable(
    job: Job, driver: Driver, file: Source, split: SampleSplit, keep: Collection[str]
) -> Quantizable:
    """Calibrate the driver's model, which `file` holds. The nodes named in `keep` stay in fp32."""
    model, options = driver.model, job.options
    layers = [node for node in model.nodes() if _is_layer(node)]
    excluded = {
        name_of(node): reason
        for node in layers
        if (reason := "it is named by --keep-fp32" if node.name in keep else _obstacle(node, options))
    }
    candidates = [node for node in layers if node.name not in excluded]
    convs = [layer for node in candidates if kind(node) in CONVS and (layer := as_layer(node))]
    region_nodes = [node for node in model.nodes() if node.name not in keep]
    ops = {
        form: find_region_ops(region_nodes, {conv.node for conv in convs}, form)
        for form in (Form.STATIC, Form.STATIC_THROUGHOUT)
    }
    watched = [(value, 1) for each in ops[Form.STATIC_THROUGHOUT] for value in each.values]
    watched += [(value, -1) for node in candidates for value in watched_values(node)]
    attentions = _attentions(model, options, keep)
    watched += [key for attention in attentions for key in watched_in(attention)]
    feeds = [job.reference.feed_of(trial) for trial in split.calibration]
    calibration = calibrate(job, file, feeds, watched, convs, list(map(factors, attentions)))

    maker = UnitMaker(options, model.opset, calibration, split.headroom)
    schemes = maker.schemes(ops)
    units = [*maker.convs(schemes), *maker.dense_and_tables(candidates), *maker.others(candidates)]
    units += [LongAttention(each, calibration) for each in attentions if is_long(each, calibration)]
    covered = {node for unit in units for node in unit.nodes}
    unreached = [node for node in candidates if node.graph is not model.graph and not maker.has_run(node)]
    unfit = "on the samples its activations are empty, one-dimensional or not finite"
    excluded |= {name_of(n): _UNREACHED if n in unreached else unfit for n in candidates if n not in covered}
    stats = calibration.activations
    sizes = {v: math.prod(stats[v, 1].timed_shape) for scheme in schemes.values() for v in scheme.encodings}
    return Quantizable(driver, units, schemes, sizes, excluded, unreached)


def _attentions(model: Model, options: Options, keep: Collection[str]) -> list[Attention]:
    """The attentions of the main graph that may get an int8 form. That needs the runtime's own ops."""
    if not options.target_spec.allows_runtime_ops or options.precision_spec.has_int4:
        return []
    found = filter(None, map(quantizable_attention, model.graph))
    return [each for each in found if all(node.name not in keep for node in each.nodes)]


def _is_layer(node: Node) -> bool:
    """Whether the node has weights that a user would expect to be quantized."""
    if kind(node) in RECURRENT:
        return is_constant(node.inputs[1])
    return bool(as_layer(node) or as_linear(node)) or is_lookup(node) or computes_in_floats(node)


def _obstacle(node: Node, options: Options) -> str | None:
    """Why the layer cannot be quantized, if it cannot."""
    if others := [kind(holder) for holder in holders(node) if kind(holder) not in ("If", "Loop", "Scan")]:
        return f"it is inside a {others[0]}, where it cannot be calibrated"
    if first_input(node).dtype not in (FLOAT, None) or (
        (layer := as_layer(node)) and layer.weight.dtype != FLOAT
    ):
        return "it is not float32"
    if kind(node) == "Gather":
        return "the table is an output, or kept" if is_pinned(first_input(node)) else None
    if kind(node) == "ConvTranspose" and not options.target_spec.allows_runtime_ops:
        return "ConvTranspose has no portable int8 form"
    if kind(node) == "ConvTranspose" and as_phases(node) is None:
        return "ConvTranspose has no int8 kernel with groups, dilations, three axes or implicit padding"
    if kind(node) in ("GRU", "RNN"):
        return f"{kind(node)} has no int8 kernel"
    if kind(node) == "LSTM":
        if not options.target_spec.allows_runtime_ops:
            return "LSTM has no portable int8 form"
        return (
            None
            if is_lstm(node) and not operand(node, "layout")
            else "its R is computed, or its batch is first"
        )
    if is_constant(first_input(node)) or operand(node, "transA"):
        return "its input is constant or transposed"
    if kind(node) == "Gemm" and any(size != 1 for size in (dims(input_at(node, 2)) or ())[:-1]):
        return "its bias differs from row to row"
    return None
