"""A change of opset, node by node.

ONNX's version converter is not used: it lacks most ways down, needs the weights in memory, and silently
changes the results of Softmax, Resize and GroupNormalization.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx_ir import Node

from onnxopt.analysis.copies import Copier
from onnxopt.errors import BadInput
from onnxopt.graph.io.validity import OLDEST_OPSET
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import Signature, is_same_op, signature, signature_of, subgraphs
from onnxopt.graph.shapes.inference import type_proto
from onnxopt.graph.values import dims
from onnxopt.interface.conversion import Conversion
from onnxopt.interface.opset.meanings import BY_KIND
from onnxopt.interface.opset.spelling import respelled, type_objection
from onnxopt.rewrite import ANY_OP, Builder, Declined, Outcome, op, rule
from onnxopt.rewrite.builder import Context
from onnxopt.rewrite.driver import Driver
from onnxopt.rules.control.inlining import inline_function


class ChangeOpset(Conversion):
    """Rewrites each node whose op differs at the new opset."""

    name = "change_opset"

    def convert(self, model: Model) -> str:
        target, newest = self.options.opset, onnx.defs.onnx_opset_version()
        if target is None or not OLDEST_OPSET <= target <= newest:
            raise BadInput(f"--opset takes a number from {OLDEST_OPSET} to {newest}, not {target}.")
        if target == (source := model.opset):
            return ""
        driver = Driver(Context(model, self.options, lambda _: None), [])
        driver.run_rules([inline_function])
        model.ir.opset_imports[""] = target
        needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", target)])
        model.ir.ir_version = max(model.ir.ir_version, needed)
        _keep_unchanged(model)
        driver.run_rules([change_opset])
        _keep_unchanged(model)
        for node in model.nodes():
            if (not node.domain and node.version != target) or node.op_identifier() in model.ir.functions:
                refusals = (*driver.journal.refusals.values(), *driver.journal.faults.values())
                reason = next((r.reason for r in refusals if r.node == node.name), "it has no such form")
                raise BadInput(
                    f"The {node.op_type} node {node.name!r} cannot be written at opset {target}: {reason}. "
                    "Choose an opset nearer to the model's own."
                )
        return f"from {source} to {target}"


def _keep_unchanged(model: Model) -> None:
    for node in model.nodes():
        if not node.domain and _reads_alike(node, signature("", node.op_type, model.opset), model.opset):
            node.version = model.opset


def _reads_alike(node: Node, new: Signature | None, target: int) -> bool:
    old = signature_of(node)
    if old is None or new is None:
        return old is new  # An op of the runtime's own.
    # Since Scan lost its batch axis, the ops with subgraphs have only gained types.
    if subgraphs(node) and old.inputs == new.inputs:
        return type_objection(node, new) is None
    return is_same_op(node, target)


@rule(op(ANY_OP, name="node"), may_grow=True)
def change_opset(g: Builder, node: Node) -> Outcome:
    """A node of another opset becomes one, or a few, of the model's."""
    old, new = signature_of(node), signature("", node.op_type, g.opset)
    if node.domain or node.version == g.opset or old is None or subgraphs(node):
        return None
    # GroupNormalization's scales are for each group in one version, and for each channel in the next.
    is_gone = new is None or new.schema.deprecated or node.op_type == "GroupNormalization"
    if node.op_type in BY_KIND:
        return BY_KIND[node.op_type](g, node)
    return _spelled_out(g, node, old) if is_gone else respelled(g, node)


def _spelled_out(g: Builder, node: Node, known: Signature) -> Outcome:
    """The patch that puts the standard's own definition of the op, in simpler ones, in its place."""
    if (definition := _definition(node, known)) is None:
        return Declined("the op does not exist there")
    # It lists every optional output, but defines only those that the node has.
    made = {name for inner in definition.node for name in inner.output}
    places = [index for index, name in enumerate(definition.output) if name in made]
    definition.output[:] = [definition.output[index] for index in places]
    function = ir.serde.deserialize_function(definition)
    for inner in function:
        inner.version = function.opset_imports.get(inner.domain)
    arguments = dict.fromkeys(function.inputs) | dict(zip(function.inputs, node.inputs, strict=False))
    defaults = {
        name: ir.Attr(name, known.attribute_types[name], held) for name, held in known.defaults.items()
    }
    results = Copier(g, arguments, {**defaults, **node.attributes}, keeps_versions=True).spliced(
        function.graph
    )
    by_place = dict(zip(places, results, strict=True))
    return g.replace(*(by_place.get(index) if old.name else None for index, old in enumerate(node.outputs)))


def _definition(node: Node, known: Signature) -> onnx.FunctionProto | None:
    schema = known.schema
    if versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(min(versions)))  # type: ignore[attr-defined]
    versions = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not versions or any(value is not None and value.type is None for value in node.inputs):
        return None
    types = [type_proto(v.type, dims(v)) if v and v.type else onnx.TypeProto() for v in node.inputs]
    found = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
        min(versions),
        ir.serde.serialize_node(node).SerializeToString(),
        [t.SerializeToString() for t in types],
    )
    return onnx.FunctionProto.FromString(found) if found else None
