"""A few elements of what each layer reads. They show a fault that these inputs hide from the outputs."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
from onnx.helper import make_node

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import first_input, kind
from onnxopt.graph.ops import LAYERS
from onnxopt.graph.values import FLOAT, Array, name_of
from onnxopt.runtime.loading import Probes

_MOST_VALUES = 256
# Enough to meet nearly every channel.
_ELEMENTS = 8192
_PLACES, _FLAT, _SPARE = "(places to sample)", "(flat)", "(spare element)"


def layer_inputs(model: Model) -> list[str]:
    """Names of the float inputs of Conv, Gemm and MatMul, at most 256.

    They mostly survive the rewrites, which hand a name on only to an equal value.
    """
    read = (first_input(node) for node in model.graph if kind(node) in LAYERS)
    names = list(dict.fromkeys(name_of(x) for x in read if x.dtype == FLOAT and x.producer() is not None))
    return names[:: len(names) // _MOST_VALUES + 1]


def sampled_value(output: str) -> str:
    """The name of the value that an activation sample is taken from."""
    return output.removesuffix(" (sample)")


def activation_samples(model: Model, names: Collection[str]) -> Probes:
    """Probes for the same few elements of each of these values, as far as the model has them."""
    results = (value for node in model.graph for value in node.outputs)
    present = [name_of(value) for value in results if value.name in names and value.dtype == FLOAT]
    if not present or model.opset < 10:  # Mod came with that.
        return Probes()
    places = np.random.default_rng(0).integers(0, 2**40, _ELEMENTS)
    constants: dict[str, Array] = {
        _PLACES: places,
        _FLAT: np.array([-1], np.int64),
        _SPARE: np.zeros(1, np.float32),
    }
    nodes = [
        make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(array))
        for name, array in constants.items()
    ]
    for name in present:
        flat, filled, count, indices = (f"{name} (sample, step {step})" for step in range(4))
        nodes += [
            make_node("Reshape", [name, _FLAT], [flat]),
            make_node("Concat", [flat, _SPARE], [filled], axis=0),  # The value may be empty.
            make_node("Size", [filled], [count]),
            make_node("Mod", [_PLACES, count], [indices]),
            make_node("Gather", [filled, indices], [f"{name} (sample)"]),
        ]
    return Probes(tuple(nodes), tuple(f"{name} (sample)" for name in present))
