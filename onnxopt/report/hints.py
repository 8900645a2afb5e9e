"""What the user could ask for next."""

from __future__ import annotations

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import MICROSOFT
from onnxopt.graph.values import is_unused
from onnxopt.options import Options


def hints(model: Model, options: Options) -> list[str]:
    found = []
    if count := sum(not is_unused(value) for value in model.overridable):
        found.append(
            f"{count} of the weights are also listed as inputs, so a caller may override them and "
            "no rule may touch them. If none does, pass --freeze-initializers."
        )
    if options.for_onnxruntime and any(node.domain == MICROSOFT for node in model.nodes()):
        found.append("The output needs ONNX Runtime. For other runtimes, pass --target portable.")
    return found
