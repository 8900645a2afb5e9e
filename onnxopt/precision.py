"""The values of `--precision`, and what each means for a run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    # The default of --max-error.
    error_budget: float = 0.0
    # The default of --tune.
    tune_seconds: float = 30.0
    stores_fp16: bool = False
    # No x86 CPU has kernels for this, so such a model is bound for GPUs and ARM.
    computes_fp16: bool = False
    # Whether it is calibrated on samples, and can be judged by the user's metric.
    is_quantized: bool = False

    @property
    def is_exact(self) -> bool:
        return not (self.stores_fp16 or self.is_quantized)


PRECISIONS = {
    "fp32": Precision(),
    "fp16": Precision(0.01, stores_fp16=True, computes_fp16=True),
    "fp16-weights": Precision(0.01, stores_fp16=True),
    "int8": Precision(0.05, tune_seconds=120.0, is_quantized=True),
}
# The built-in values of --metric, each with its default of --max-error.
METRIC_BUDGETS = {"top1": 0.03, "cosine": 0.001, "kl": 0.01, "iou": 0.05}
