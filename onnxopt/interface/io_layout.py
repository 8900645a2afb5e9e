"""`--io-layout nchw`: images go in and come out channels first."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.analysis.images import channels_of
from onnxopt.analysis.views import Perm, inverse, to_channels_first
from onnxopt.check.probes import before_saturation
from onnxopt.errors import BadInput
from onnxopt.graph.marks import KEPT
from onnxopt.graph.model import Model
from onnxopt.graph.shapes.inference import infer
from onnxopt.graph.values import Dims, dims, is_tensor, name_of, rank, set_dims
from onnxopt.interface.conversion import Conversion
from onnxopt.options import Options
from onnxopt.runtime.process import Feed

# Pictures and volumes.
_IMAGE_RANKS = (4, 5)


class IoLayout(Conversion):
    """Puts a Transpose at each channels-last image, which the layout rule then cancels."""

    name = "io_layout"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # With the dims that they have in the original.
        self._inputs: dict[str, Dims] = {}
        self._outputs: set[str] = set()

    def study(self, original: Model) -> None:
        images = [value for value, layout in _layouts(original).items() if layout == "last"]
        self._inputs = {name_of(value): dims(value) or () for value in images if value.is_graph_input()}
        names = [name_of(value) for value in images if value.is_graph_output()]
        self._outputs = {*names, *map(before_saturation, names)}

    def convert(self, model: Model) -> str:
        self.study(model)
        layouts = _layouts(model)
        if not any(layouts.values()):
            raise BadInput(
                "--io-layout nchw found no image: no input or output of rank 4 or 5 is connected to a Conv "
                "or a pool, which would show where its channels are. Leave the option out."
            )
        images = {value: name_of(value) for value, layout in layouts.items() if layout == "last"}
        for old in images:
            new = _convert_input(model, old) if old.is_graph_input() else _convert_output(model, old)
            model.graph.outputs[:] = [new if value is old else value for value in model.graph.outputs]
        return f"channels first: {', '.join(images.values())}" if images else ""

    def sample(self, arrays: Feed) -> Feed:
        def in_original_form(name: str, data: object) -> object:
            shape, array = self._inputs[name], np.asarray(data)
            if array.ndim != len(shape) or _fits(array.shape, shape):
                return data
            moved = np.moveaxis(array, 1, -1)
            return np.ascontiguousarray(moved) if _fits(moved.shape, shape) else data

        return {name: in_original_form(name, a) if name in self._inputs else a for name, a in arrays.items()}

    def feed(self, feed: Feed) -> Feed:
        return {name: _channels_first(a) if name in self._inputs else a for name, a in feed.items()}

    def outputs(self, outputs: Feed) -> Feed:
        return {name: _channels_first(a) if name in self._outputs else a for name, a in outputs.items()}


def _layouts(model: Model) -> dict[Value, str | None]:
    ends = (*model.required_inputs, *model.graph.outputs)
    return {value: channels_of(value) for value in ends if is_tensor(value) and rank(value) in _IMAGE_RANKS}


def _fits(shape: tuple[int, ...], proven: Dims) -> bool:
    return all(dim == length for dim, length in zip(proven, shape, strict=True) if isinstance(dim, int))


def _channels_first(array: np.typing.ArrayLike) -> object:
    return np.ascontiguousarray(np.moveaxis(np.asarray(array), -1, 1))


def _convert_input(model: Model, old: Value) -> Value:
    new = Value()
    _take_over(model, old, new)
    back = _transpose(model, new, inverse(to_channels_first(rank(old) or 0)), name_of(old))
    for reader, index in old.uses():
        reader.replace_input_with(index, back.outputs[0])
    model.graph.insert_before(model.graph[0], back)
    model.graph.inputs[:] = [new if value is old else value for value in model.graph.inputs]
    return new


def _convert_output(model: Model, old: Value) -> Value:
    node = _transpose(model, old, to_channels_first(rank(old) or 0), None)
    _take_over(model, old, node.outputs[0])
    model.graph.append(node)
    return node.outputs[0]


def _take_over(model: Model, old: Value, new: Value) -> None:
    """Give `new` the name and the declaration of `old`, channels first."""
    perm, proven, declared = to_channels_first(rank(old) or 0), dims(old) or (), old.shape
    new.name, old.name = old.name, model.value_names.claim(f"{old.name}:nhwc")
    new.type, new.doc_string = old.type, old.doc_string
    new.metadata_props.update(old.metadata_props)
    set_dims(new, [proven[axis] for axis in perm])
    if declared is not None and len(declared) == len(perm):
        new.shape = ir.Shape([declared[a] for a in perm], denotations=map(declared.get_denotation, perm))
    old.shape = None
    KEPT.move(old, new)


def _transpose(model: Model, x: Value, perm: Perm, result: str | None) -> Node:
    name = model.node_names.claim(f"{x.name}/Transpose")
    node = Node("", "Transpose", [x], [ir.AttrInt64s("perm", perm)], version=model.opset, name=name)
    node.outputs[0].name = result
    infer(node)
    return node
