"""A model seen from outside, as `inspect` shows it and `diff` compares it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx
from onnx_ir import Value

from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.graph.values import stored_bytes
from onnxopt.report.compatibility import oldest_runtime
from onnxopt.report.data import Summary


@dataclass(frozen=True)
class Outline:
    file: str
    producer: str
    ir_version: int
    opsets: dict[str, int]
    oldest_onnxruntime: str | None
    metadata: dict[str, str]
    # Types as ONNX's text format writes them, by name. Inputs that have a default are not among them.
    inputs: dict[str, str]
    outputs: dict[str, str]
    overridable: int
    parameters: int
    weight_bytes: int
    graph: Summary

    @classmethod
    def of(cls, source: Source, model: Model) -> Outline:
        # The file has the types as they were declared, and those that onnx-ir cannot hold.
        declared, required = source.read().graph, {value.name for value in model.required_inputs}
        tensors = weights(model)
        return cls(
            source.label,
            f"{model.ir.producer_name or ''} {model.ir.producer_version or ''}".strip(),
            model.ir.ir_version,
            {domain or "ai.onnx": version for domain, version in model.ir.opset_imports.items()},
            oldest_runtime(model),
            dict(model.ir.metadata_props),
            {info.name: _type(info.type) for info in declared.input if info.name in required},
            {info.name: _type(info.type) for info in declared.output},
            len(model.overridable),
            sum(value.const_value.size for value in tensors if value.const_value is not None),
            sum(map(stored_bytes, tensors)),
            Summary.of(model, model.stored_bytes),
        )


def weights(model: Model) -> list[Value]:
    return [value for value in model.values() if value.const_value is not None]


def _type(declared: onnx.TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as field:
            tensor = getattr(declared, field)
            dims = (d.dim_value if d.HasField("dim_value") else d.dim_param or "?" for d in tensor.shape.dim)
            shape = ",".join(map(str, dims)) if tensor.HasField("shape") else "..."
            return f"{_element(tensor.elem_type)}[{shape}]"
        case "sequence_type":
            return f"seq({_type(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type(declared.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(declared.map_type.key_type)}, {_type(declared.map_type.value_type)})"
    return "unknown"


def _element(code: int) -> str:
    return str(onnx.TensorProto.DataType.Name(code)).lower()
