"""What the user could ask for next."""

from __future__ import annotations

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import MICROSOFT
from onnxopt.graph.values import is_unused
from onnxopt.options import Options
from onnxopt.report.data import Timing

_NO_SPEED = {
    "fp16": "fp16 brings size but no speed on this CPU. It pays on GPUs and ARM; "
    "for this CPU, use --precision fp16-weights.",
    "fp16-weights": "fp16 weights bring size but no speed on this CPU: the runtime widens them at load.",
}


def hints(model: Model, options: Options, timing: Timing | None) -> list[str]:
    found = []
    # Widened weights give the fp32 arithmetic, so any gain with them is that of the other rewrites.
    is_no_gain = timing is not None and (timing.outcome != "faster" or options.precision == "fp16-weights")
    if options.precision in _NO_SPEED and is_no_gain:
        found.append(_NO_SPEED[options.precision])
    if count := sum(not is_unused(value) for value in model.overridable):
        found.append(
            f"{count} of the weights are also listed as inputs, so a caller may override them and "
            "no rule may touch them. If none does, pass --freeze-initializers."
        )
    if options.for_onnxruntime and any(node.domain == MICROSOFT for node in model.nodes()):
        found.append("The optimized model needs ONNX Runtime. For other runtimes, pass --target portable.")
    return found
