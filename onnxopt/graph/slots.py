"""Where an op's schema allows float16."""

from __future__ import annotations

from onnx_ir import DataType, Node

from onnxopt.graph.nodes import signature_of


def takes_half(node: Node, index: int) -> bool:
    known = signature_of(node)
    return known is not None and known.admits(known.input_type(index), DataType.FLOAT16)


def passes_half(node: Node, index: int) -> bool:
    """Whether an output turns float16 when the inputs do."""
    known = signature_of(node)
    if known is None:
        return False
    variable = known.output_type(index)
    return variable in known.input_types and known.admits(variable, DataType.FLOAT16)
