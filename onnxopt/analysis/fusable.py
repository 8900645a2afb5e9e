"""The activations that ONNX Runtime's FusedConv and FusedGemm can apply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onnx_ir import Node

from onnxopt.analysis.clamp import CLAMPS, as_clamp
from onnxopt.graph.nodes import kind, operand

_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Sigmoid": (), "Tanh": ()}
ACTIVATIONS = CLAMPS | set(_PARAMETERS)


@dataclass(frozen=True)
class Activation:
    """An activation, by the name and the parameters that ONNX Runtime's fused ops use."""

    name: str
    parameters: tuple[float, ...] = ()

    def settings(self, layer: str) -> dict[str, Any]:
        if layer == "Conv":
            return {"activation": self.name, "activation_params": self.parameters or None}
        names = ("activation_alpha", "activation_beta")
        return {"activation": self.name, **dict(zip(names, self.parameters, strict=False))}


def as_activation(node: Node) -> Activation | None:
    if kind(node) in _PARAMETERS:
        return Activation(kind(node), tuple(operand(node, name) for name in _PARAMETERS[kind(node)]))
    if (clamp := as_clamp(node)) is None:
        return None
    return Activation("Relu") if clamp.is_relu else Activation("Clip", (float(clamp.low), float(clamp.high)))
