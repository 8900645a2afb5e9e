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
    # Whether 4-bit weights are among the forms.
    has_int4: bool = False
    # What a smaller file is worth to a search: taking all of it away would count as this share of the time.
    worth_of_size: float = 0.0

    @property
    def is_exact(self) -> bool:
        return not (self.stores_fp16 or self.is_quantized)


PRECISIONS = {
    "fp32": Precision(),
    "fp16": Precision(0.01, stores_fp16=True, computes_fp16=True),
    "fp16-weights": Precision(0.01, stores_fp16=True),
    "int8": Precision(0.05, tune_seconds=120.0, is_quantized=True, worth_of_size=0.5),
    "int4": Precision(0.4, tune_seconds=120.0, is_quantized=True, has_int4=True, worth_of_size=10.0),
}
# The built-in values of --metric, each with its default of --max-error.
METRIC_BUDGETS = {"top1": 0.03, "cosine": 0.001, "kl": 0.01, "iou": 0.05}
