"""Build models/demo.onnx: a small MobileNet-like classifier with seeded weights, spelled as exporters do."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Network:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def add(self, op_type: str, *inputs: str | float | np.ndarray, **attributes: object) -> str:
        name = f"{op_type.lower()}{sum(node.op_type == op_type for node in self.nodes) + 1}"
        names = [item if isinstance(item, str) else f"{name}.{index}" for index, item in enumerate(inputs)]
        for item, label in zip(inputs, names, strict=True):
            if not isinstance(item, str):
                array = np.asarray(item)
                self.weights.append(
                    numpy_helper.from_array(array.astype("f") if array.dtype.kind == "f" else array, label)
                )
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def conv(self, x: str, inputs: int, outputs: int, kernel: int, stride: int = 1, group: int = 1) -> str:
        if kernel > 1:
            x = self.add("Pad", x, np.array([0, 0, 1, 1] * 2) * (kernel // 2))
        shape = (outputs, inputs // group, kernel, kernel)
        weight = self.rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        x = self.add("Conv", x, weight, strides=[stride] * 2, group=group)
        gamma, variance = self.rng.uniform(0.7, 1.3, (2, outputs))
        beta, mean = self.rng.normal(0, 0.2, (2, outputs))
        return self.add("BatchNormalization", x, gamma, beta, mean, variance)

    def hard_swish(self, x: str) -> str:
        return self.add("Div", self.add("Mul", x, self.add("Clip", self.add("Add", x, 3.0), 0.0, 6.0)), 6.0)


def build() -> onnx.ModelProto:
    net = Network()
    x = net.hard_swish(net.conv("image", 3, 16, 3, stride=2))
    for inputs, outputs, stride in ((16, 32, 1), (32, 48, 2), (48, 64, 2), (64, 64, 1)):
        x = net.add("Relu", net.conv(x, inputs, inputs, 3, stride, group=inputs))
        x = net.hard_swish(net.conv(x, inputs, outputs, 1))
    x = net.add("ReduceMean", x, axes=[2, 3], keepdims=0)
    net.add("Softmax", net.add("Gemm", x, net.rng.normal(0, 0.2, (64, 10)), np.zeros(10)))
    net.nodes[-1].output[0] = "probabilities"
    graph = helper.make_graph(
        net.nodes,
        "demo",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, "height", "width"])],
        [helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["batch", 10])],
        net.weights,
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])


if __name__ == "__main__":
    onnx.save(build(), Path(__file__).parent.parent / "models" / "demo.onnx")
