"""`--io-precision fp16`: callers pass and get float16."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.check.probes import before_saturation
from onnxopt.errors import BadInput
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind
from onnxopt.graph.slots import takes_half
from onnxopt.graph.values import FLOAT, dims, is_tensor, name_of, set_dims
from onnxopt.interface.conversion import Conversion, substitute_output
from onnxopt.options import Options
from onnxopt.runtime.process import Feed

_HALF = ir.DataType.FLOAT16


class IoPrecision(Conversion):
    """Puts a Cast inside each float32 input and output. Converting the ops as well then cancels those."""

    name = "io_precision"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._inputs: set[str] = set()
        self._outputs: set[str] = set()

    def convert(self, model: Model) -> str:
        graph = model.graph
        inputs = [value for value in model.required_inputs if _is_float32(value) and not _is_scales(value)]
        # An output that is an input follows that input.
        outputs = [v for v in dict.fromkeys(graph.outputs) if _is_float32(v) and not v.is_graph_input()]
        self._inputs = set(map(name_of, inputs))
        self._outputs = {name_of(v) for v in graph.outputs if v.name in self._inputs}
        self._outputs.update(map(name_of, outputs))
        if (inputs or outputs) and not model.opset:
            raise BadInput("--io-precision needs a Cast, and the model has no standard opset. Leave it out.")
        for value in inputs:
            uses = value.uses()
            value.type = ir.TensorType(_HALF)
            wide = _add_cast(model, value, FLOAT, model.value_names.claim(f"{value.name}_fp32"))
            for reader, index in uses:
                reader.replace_input_with(index, wide)
        for value in outputs:
            name = name_of(value)
            half = _add_cast(model, value, _HALF, name)
            substitute_output(graph, value, half, model.value_names.claim(f"{name}_fp32"))
        graph.sort()
        names = sorted(self._inputs | self._outputs)
        return f"float16: {', '.join(names)}" if names else ""

    def constrain(self, feed: Feed) -> Feed:
        rounded = _halved(feed, self._inputs, "input")
        return feed | {name: rounded[name].astype(np.float32) for name in feed if name in self._inputs}

    def feed(self, feed: Feed) -> Feed:
        return _halved(feed, self._inputs, "input")

    def outputs(self, outputs: Feed) -> Feed:
        probes = [name for name in map(before_saturation, self._outputs) if name in outputs]
        with np.errstate(over="ignore"):
            rounded = {name: outputs[name].astype(np.float16) for name in probes}
        return _halved(outputs, self._outputs, "output") | rounded


def _is_float32(value: Value) -> bool:
    return is_tensor(value) and value.dtype == FLOAT


def _is_scales(value: Value) -> bool:
    """Whether a Resize reads the value as its scales, which would give another size if rounded."""
    return any(kind(n) in ("Resize", "Upsample") and not takes_half(n, index) for n, index in value.uses())


def _add_cast(model: Model, source: Value, to: ir.DataType, name: str) -> Value:
    result = Value(name=name, type=ir.TensorType(to))
    set_dims(result, dims(source))
    attributes, label = [ir.AttrInt64("to", to)], model.node_names.claim(f"{name}/Cast")
    model.graph.append(
        Node("", "Cast", [source], attributes, outputs=[result], version=model.opset, name=label)
    )
    return result


def _halved(arrays: Feed, names: Collection[str], side: str) -> Feed:
    result = dict(arrays)
    for name in (name for name in arrays if name in names):
        wide = np.asarray(arrays[name])
        with np.errstate(over="ignore"):
            result[name] = wide.astype(np.float16)
        if (lost := wide[np.isfinite(wide) & np.isinf(result[name])]).size:
            raise BadInput(
                f"The {side} {name!r} reaches {np.abs(lost).max():.3g}, and fp16 ends at 65504. "
                "Leave out --io-precision fp16."
            )
    return result
