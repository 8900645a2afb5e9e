"""Where an op's schema allows float16."""

from __future__ import annotations

from onnx_ir import Node

from onnxopt.graph.nodes import Signature, signature_of


def takes_half(node: Node, index: int) -> bool:
    known = signature_of(node)
    return known is not None and _allows_half(known, _at(known.input_types, index))


def passes_half(node: Node, index: int) -> bool:
    """Whether an output turns float16 when the inputs do."""
    known = signature_of(node)
    if known is None:
        return False
    variable = _at(tuple(formal.type_str for formal in known.schema.outputs), index)
    return variable in known.input_types and _allows_half(known, variable)


def _at(variables: tuple[str, ...], index: int) -> str:
    """The last one stands for any number more."""
    return variables[min(index, len(variables) - 1)] if variables else ""


def _allows_half(known: Signature, variable: str) -> bool:
    constraints = known.schema.type_constraints
    return any(c.type_param_str == variable and "tensor(float16)" in c.allowed_type_strs for c in constraints)
