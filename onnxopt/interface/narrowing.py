"""Conversions that keep a part of what the model does: one size of an input, or some of its values."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import Value

from onnxopt.errors import BadInput, unknown_name
from onnxopt.graph.edits import remove
from onnxopt.graph.marks import EXPOSED, KEPT
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import upstream
from onnxopt.graph.shapes.inference import forget, infer_graph
from onnxopt.graph.values import dims, is_tensor, name_of, set_dims
from onnxopt.inputs.samples import check_shape
from onnxopt.interface.conversion import Conversion


class FixShapes(Conversion):
    """Makes inputs static, and with them each dim of an output that follows from theirs."""

    name = "fix_shape"
    narrows = True

    def convert(self, model: Model) -> str:
        inputs = {name_of(value): value for value in model.graph.inputs}
        for name, shape in self.options.fix_shapes.items():
            if name not in inputs:
                raise unknown_name("input", name, inputs)
            _fix(inputs[name], shape)
        forget(model.graph)
        infer_graph(model.graph)
        for value in model.graph.outputs:
            if (proven := dims(value)) is not None and is_tensor(value):
                stated = (
                    value.shape if value.shape and len(value.shape) == len(proven) else [None] * len(proven)
                )
                value.shape = ir.Shape(
                    a if isinstance(a, int) else b for a, b in zip(proven, stated, strict=True)
                )
        return ", ".join(f"{name} is {list(shape)}" for name, shape in self.options.fix_shapes.items())


def _fix(value: Value, shape: Sequence[int]) -> None:
    if not is_tensor(value):
        raise BadInput(f"--fix-shape takes a tensor, and {value.name!r} is none. Name another input.")
    if any(size < 0 for size in shape):
        raise BadInput(f"--fix-shape gives {value.name!r} a negative size. Give a number for every dim.")
    check_shape(value, shape, "--fix-shape")
    if value.const_value is not None and value.const_value.shape != list(shape):
        raise BadInput(
            f"The default of {value.name!r} has the shape {list(value.const_value.shape)}. "
            "Give --fix-shape that one."
        )
    value.shape = ir.Shape(map(int, shape))
    set_dims(value, value.shape.numpy())


class CutAtOutputs(Conversion):
    """The named values become the outputs, and what they do not need goes. The inputs all stay."""

    name = "select_outputs"
    narrows = True

    def convert(self, model: Model) -> str:
        graph = model.graph
        wanted = [model.value(name) for name in dict.fromkeys(self.options.outputs)]
        for value in wanted:
            if value.graph is not graph:
                raise BadInput(
                    f"{value.name!r} is inside a subgraph. Give --outputs a value of the main graph."
                )
            if not value.is_graph_output() and not value.is_graph_input():
                _expose(model, value)
        for value in graph.outputs:
            if value not in wanted and not value.is_graph_input():
                value.shape = None
        graph.outputs[:] = wanted
        kept = [value for node in graph for value in node.outputs if KEPT.get(value)]
        needed = set(upstream([*wanted, *kept], lambda node: node.graph is graph))
        for node in [node for node in reversed(graph) if node not in needed]:
            remove(node)
        return f"the outputs are {', '.join(map(name_of, wanted))}"


def _expose(model: Model, value: Value) -> None:
    if value.type is None:
        raise BadInput(
            f"The type of {value.name!r} is not known, as it comes from an op without a schema, and an "
            "output must have one. Give --outputs another value."
        )
    EXPOSED.set(value, True)
    names = model.dim_names()
    if (proven := dims(value)) is not None:
        value.shape = ir.Shape(dim if isinstance(dim, int) else names.get(dim) for dim in proven)
