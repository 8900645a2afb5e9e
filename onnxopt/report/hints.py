"""What the user could ask for next."""

from __future__ import annotations

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import MICROSOFT
from onnxopt.graph.values import is_unused
from onnxopt.options import Options
from onnxopt.report.data import Timing
from onnxopt.target import CPU_PROVIDER

_NO_SPEED_IN_FP16 = (
    "fp16 brings size but no speed on this CPU. It pays on GPUs and ARM; "
    "for this CPU, use --precision fp16-weights."
)
_NO_SPEED_FROM_WEIGHTS = "fp16 weights bring size but no speed on this CPU: the runtime widens them at load."


def hints(model: Model, options: Options, timing: Timing | None) -> list[str]:
    found, precision = [], options.precision_spec
    if timing is not None and precision.stores_fp16:
        if not precision.computes_fp16:  # The arithmetic is that of fp32, so any gain is the other rewrites'.
            found.append(_NO_SPEED_FROM_WEIGHTS)
        elif timing.outcome != "faster" and options.provider == CPU_PROVIDER:
            found.append(_NO_SPEED_IN_FP16)
    if count := sum(not is_unused(value) for value in model.overridable):
        found.append(
            f"{count} of the weights are also listed as inputs, so a caller may override them and "
            "no rule may touch them. If none does, pass --freeze-initializers."
        )
    if options.target_spec.allows_runtime_ops and any(node.domain == MICROSOFT for node in model.nodes()):
        found.append("The optimized model needs ONNX Runtime. For other runtimes, pass --target portable.")
    return found
