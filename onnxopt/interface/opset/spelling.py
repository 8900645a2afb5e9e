"""The same op at another opset, where its attributes have become inputs, or come and gone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import AttributeType, Node, Value

from onnxopt.graph.marks import LIKE
from onnxopt.graph.nodes import DYNAMIC, Signature, input_at, operand, signature, signature_of
from onnxopt.graph.values import decided, is_tensor, rank
from onnxopt.rewrite import Builder, Declined, Outcome

# The opset in which an attribute gained a value.
_YOUNG_VALUES = {("mode", "wrap"): 19, ("reduction", "max"): 18, ("reduction", "min"): 18}
_NEGATIVE_AXES = 11


def known_operand(node: Node, name: str) -> Any:
    """As `operand`, for an input that is not constant yet, but will fold."""
    found, known = operand(node, name), signature_of(node)
    if found is not DYNAMIC or known is None:
        return found
    held = decided(node.inputs[known.inputs.index(name)])
    return DYNAMIC if held is None else held.tolist()


def respelled(
    g: Builder, node: Node, op_type: str = "", inputs: Sequence[Value | None] | None = None, **changes: Any
) -> Outcome:
    """The patch that writes the node at the model's new opset.

    `changes` are operands of the new node, and None drops one of the old.
    """
    op_type = op_type or node.op_type
    old, new = signature_of(node), signature("", op_type, g.opset)
    if old is None or new is None:
        return Declined("the op does not exist there")
    if inputs is None:
        inputs = node.inputs if new.schema.max_input > len(new.inputs) else node.inputs[: len(new.inputs)]
    operands = {**_kept_operands(node, old, new), **changes}
    for name, setting in operands.items():
        if isinstance(setting, list) and _is_number(new, name):
            operands[name] = setting[0]
        if setting is DYNAMIC:
            return Declined(f"its {name} must be constant there")
        is_young = isinstance(setting, str) and g.opset < _YOUNG_VALUES.get((name, setting), 0)
        if is_young or (setting is not None and name not in new.inputs and not new.attribute_name(name)):
            return Declined(f"it cannot have {name}={setting} there")
    if g.opset < _NEGATIVE_AXES and not _count_axes_from_front(node, operands):
        return Declined("a negative axis needs a known rank there")
    if len(node.outputs) > new.schema.max_output:
        return Declined("it has fewer outputs there")
    result = g.node(op_type, *inputs, outputs=len(node.outputs), **operands)
    LIKE.set(result, node)
    pairs = list(zip(node.outputs, result.outputs, strict=True))
    for before, after in pairs:
        after.name, after.type = (None if before.name else ""), after.type or before.type
    return type_objection(result, new) or g.replace(
        *(after if before.name else None for before, after in pairs)
    )


def _is_number(known: Signature, name: str) -> bool:
    return known.attribute_types.get(known.attribute_name(name) or "") in (
        AttributeType.FLOAT,
        AttributeType.INT,
    )


def _kept_operands(node: Node, old: Signature, new: Signature) -> dict[str, Any]:
    operands = {name: known_operand(node, name) for name in old.inputs[len(new.inputs) :]}
    for name in old.attribute_types:
        setting, is_default = operand(node, name), operand(node, name) == old.defaults.get(name)
        becomes = next((given for given in new.inputs if old.attribute_name(given) == name), None)
        if becomes is not None and name not in new.attribute_types:
            operands[becomes] = setting if name in node.attributes else None
        elif not is_default or (name in new.attribute_types and setting != new.defaults.get(name)):
            operands[name] = setting
    return operands


def _count_axes_from_front(node: Node, operands: dict[str, Any]) -> bool:
    count = rank(node.outputs[0] if node.op_type in ("Unsqueeze", "OneHot") else input_at(node, 0))
    for name in ("axis", "axes"):
        if operands.get(name) is not None and np.any((axes := np.array(operands[name])) < 0):
            if count is None:
                return False
            operands[name] = np.where(axes < 0, axes + count, axes).tolist()
    return True


def type_objection(node: Node, known: Signature) -> Declined | None:
    for values, formal in ((node.inputs, known.input_type), (node.outputs, known.output_type)):
        for index, value in enumerate(values):
            if value is None or value.dtype is None:
                continue
            choices = known.constraints.get(formal(index), [formal(index)])
            alike = (text for text in choices if text.startswith("tensor") == is_tensor(value))
            if not any(f"tensor({value.dtype.name.lower()})" in text for text in alike):
                return Declined(f"it does not take {value.type} there")
    return None
