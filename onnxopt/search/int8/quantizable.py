"""Finding the layers that could be quantized, and calibrating them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnx_ir import Node, Value

from onnxopt.analysis.layer import Layer, as_layer
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import input_at, kind, operand
from onnxopt.graph.values import FLOAT, dims, is_constant, name_of
from onnxopt.job import Job
from onnxopt.rewrite import ANY_OP, Builder, Outcome, Rule, Stage, op
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.journal import Journal
from onnxopt.search.int8.calibration import calibrate
from onnxopt.search.int8.conv import Conv, quantize_passthrough
from onnxopt.search.int8.dense import Dense
from onnxopt.search.int8.encodings import find_encodings
from onnxopt.search.int8.params import PER_CHANNEL_OPSET, Encoding
from onnxopt.search.int8.regions import Regions, active_ops, find_region_ops
from onnxopt.search.int8.split import SampleSplit
from onnxopt.search.int8.unit import Assignment, Form, Unit, forms_by_layer

_RULE = "quantize"
_DYNAMIC = [form for form in Form if form is not Form.STATIC]


@dataclass(frozen=True)
class Quantizable:
    """The layers of a model that can be quantized, calibrated and grouped into units."""

    # The copy of the model that they lie in.
    driver: Driver
    units: Sequence[Unit]
    regions: Regions
    encodings: Mapping[Value, Encoding]
    # The elements in each value of a region, at the size to time at.
    sizes: Mapping[Value, int]
    # The layers that are no part of a unit, by name, and why.
    excluded: Mapping[str, str]

    def assignment_of(self, forms: Mapping[str, str]) -> Assignment:
        """The assignment that a plan holds, without the layers and the forms that are not on offer."""
        return {
            unit: form
            for unit in self.units
            for form in unit.forms
            if forms_by_layer({unit: form}).items() <= forms.items()
        }

    def rule(self, assignment: Assignment, model: Model) -> Rule:
        """The rule that carries an assignment out, in any copy of the surveyed model."""
        nodes = {name_of(node): node for node in model.graph}
        units = {nodes[unit.name]: unit for unit in assignment}
        active = active_ops(self.regions.ops, {unit.layers[0].node for unit in assignment})
        passthrough_ops = {nodes[name_of(each.node)]: each for each in active if not each.is_conv}

        def quantize(g: Builder, node: Node) -> Outcome:
            if (passing := passthrough_ops.get(node)) is not None:
                *inputs, output = (self.encodings[value] for value in passing.values)
                return g.replace_values(quantize_passthrough(g, node, inputs, output))
            if (unit := units.get(node)) is None:
                return None
            layers = [found for own in unit.layers if (found := as_layer(nodes[name_of(own.node)]))]
            return g.replace_values(unit.build(g, layers, assignment[unit]), note=assignment[unit].value)

        equation = "layer(x, W) ≈ scale · layer(round(x), round(W))"
        return Rule(_RULE, "int8", equation, Stage.CONVERT, (op(ANY_OP, name="node"),), quantize)


def carried_out(assignment: Assignment, journal: Journal) -> Assignment:
    """The part of an assignment that its rule has applied. A rollback, for one, leaves a unit out."""
    replaced = {node.name for each in journal.rewrites if each.rule == _RULE for node in each.removed}
    return {unit: form for unit, form in assignment.items() if unit.name in replaced}


def find_quantizable(
    job: Job, driver: Driver, file: Source, split: SampleSplit, keep: Collection[str]
) -> Quantizable:
    """Calibrate the driver's model, which `file` holds. The nodes named in `keep` stay in fp32."""
    model = driver.model
    kept = {node for node in model.nodes() if node.name in keep}
    layers = [layer for node in model.nodes() if (layer := as_layer(node)) is not None]
    excluded = {
        name_of(layer.node): reason
        for layer in layers
        if (reason := "it is named by --keep-fp32" if layer.node in kept else _obstacle(layer, model))
    }
    convs: list[Layer] = []
    siblings: dict[Value, list[Layer]] = {}
    for layer in (layer for layer in layers if name_of(layer.node) not in excluded):
        (convs if kind(layer.node) == "Conv" else siblings.setdefault(layer.x, [])).append(layer)

    ops = find_region_ops(model.graph, {conv.node for conv in convs}, kept)
    watched = [(value, 1) for each in ops for value in each.values]
    feeds = [job.reference.feed_of(trial) for trial in split.calibration]
    calibration = calibrate(job, file, feeds, [*watched, *((x, -1) for x in siblings)], convs)
    seen = calibration.activations
    ops = [each for each in ops if all(seen[v, 1].is_usable for v in each.values)]
    usable = {each.node for each in ops if each.is_conv}
    ops = active_ops(ops, usable)

    encodings = find_encodings(ops, calibration, split.headroom)
    is_native = job.options.target_spec.allows_runtime_ops
    per_channel = is_native or model.opset >= PER_CHANNEL_OPSET
    units: list[Unit] = [
        Conv(conv, calibration, encodings, per_channel) for conv in convs if conv.node in usable
    ]
    units += [
        Dense(group, seen[x, -1], _DYNAMIC if is_native else [Form.STATIC], split.headroom, per_channel)
        for x, group in siblings.items()
        if seen[x, -1].is_usable
    ]
    covered = {layer.node for unit in units for layer in unit.layers}
    unfit = "on the samples its activations are empty, one-dimensional or not finite"
    unseen = {name_of(layer.node): unfit for layer in layers if layer.node not in covered}
    sizes = {value: math.prod(seen[value, 1].shapes[0]) for value in encodings}
    return Quantizable(driver, units, Regions(ops), encodings, sizes, unseen | excluded)


def _obstacle(layer: Layer, model: Model) -> str | None:
    """Why the layer cannot be quantized, if it cannot."""
    node = layer.node
    if node.graph is not model.graph:
        return "it is inside an If or a Loop, where it cannot be calibrated"
    if layer.weight.dtype != FLOAT:
        return "it is not float32"
    if kind(node) == "ConvTranspose":
        return "ConvTranspose has no int8 kernel"
    if is_constant(layer.x) or operand(node, "transA"):
        return "its input is constant or transposed"
    if any(size != 1 for size in (dims(input_at(node, 2)) or ())[:-1]):
        return "its bias differs from row to row"
    return None
