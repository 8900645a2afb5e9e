"""What a user can ask of an optimization. The command's flags and the API's keywords are these fields."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from onnxopt.errors import BadInput, unknown_name
from onnxopt.precision import METRIC_BUDGETS, PRECISIONS, Precision
from onnxopt.target import CPU_PROVIDER, PORTABLE, TARGETS, Stage, Target

StrPath: TypeAlias = str | os.PathLike[str]
# By input: one shape, or several for a workload of several sizes.
GivenShapes: TypeAlias = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
TargetName: TypeAlias = Literal["ort-cpu", "portable"]
PrecisionName: TypeAlias = Literal["fp32", "fp16", "fp16-weights", "int8", "int4"]
IoPrecision: TypeAlias = Literal["keep", "fp16"]
IoLayout: TypeAlias = Literal["keep", "nchw"]


@dataclass(frozen=True, kw_only=True)
class Options:
    target: TargetName = "ort-cpu"
    samples: Sequence[StrPath | Mapping[str, Any]] = ()
    shapes: GivenShapes = field(default_factory=dict)
    threads: int | None = None
    provider: str = CPU_PROVIDER
    tune: float | None = None
    plan: StrPath | None = None
    low_memory: bool = False
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    keep: Sequence[str] = ()
    freeze_initializers: bool = False
    verify: bool = True
    external_data: bool | None = None
    # The interface.
    fix_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    opset: int | None = None
    io_layout: IoLayout = "keep"
    io_precision: IoPrecision = "keep"
    broadcast: Sequence[str] = ()
    batch_size: int | None = None
    broadcast_fp16: bool = False
    zero_padding: str | None = None
    last_position: Sequence[str] = ()
    # Narrower numbers.
    precision: PrecisionName = "fp32"
    max_error: float | None = None
    keep_fp32: Sequence[str] = ()
    require_fp16: bool = False
    metric: str | Callable[..., float] | None = None

    def __post_init__(self) -> None:
        for name in ("samples", "only", "skip", "keep", "outputs", "broadcast", "last_position", "keep_fp32"):
            # One item where a list is expected would otherwise be read letter by letter.
            if isinstance(given := getattr(self, name), str | os.PathLike | Mapping):
                object.__setattr__(self, name, (given,))
        choices = {
            "target": TargetName,
            "precision": PrecisionName,
            "io_precision": IoPrecision,
            "io_layout": IoLayout,
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in get_args(allowed):
                raise unknown_name(name, getattr(self, name), get_args(allowed))
        if self.threads is not None and self.threads < 1:
            raise BadInput(f"--threads must be at least 1, not {self.threads}.")
        if not self.tune_seconds >= 0:
            raise BadInput(f"--tune takes a number of seconds, 0 or more, not {self.tune}.")

        precision = self.precision_spec
        for flag, is_given, needed, is_met in (
            ("--batch-size", self.batch_size is not None, "--broadcast NAME", self.broadcast),
            ("--broadcast-fp16", self.broadcast_fp16, "--broadcast NAME", self.broadcast),
            ("--max-error", self.max_error is not None, "a --precision below fp32", not precision.is_exact),
            ("--keep-fp32", self.keep_fp32, "a --precision below fp32", not precision.is_exact),
            ("--require-fp16", self.require_fp16, "--precision fp16", precision.stores_fp16),
            ("--precision int4", precision.has_int4, "--target ort-cpu", self.target_spec.allows_runtime_ops),
            ("--metric", self.metric is not None, "--precision int8 or int4", precision.is_quantized),
            (
                "--provider",
                self.provider != CPU_PROVIDER,
                "--target portable or --precision fp16",
                not self.target_spec.runs(Stage.RUNTIME),
            ),
            ("--provider", self.provider != CPU_PROVIDER, "the check that --no-verify skips", self.verify),
            (
                "--plan",
                self.plan is not None,
                "--target ort-cpu or a --precision below fp32",
                self.target_spec.runs(Stage.CHOICE) or not precision.is_exact,
            ),
        ):
            if is_given and not is_met:
                raise BadInput(f"{flag} has no meaning without {needed}.")
        if self.provider != CPU_PROVIDER and self.metric is not None:
            raise BadInput("--provider judges by the relative error, and not by --metric. Leave one out.")
        if self.max_error is not None and not self.max_error > 0:
            raise BadInput(f"--max-error must be above 0, not {self.max_error}.")

    @property
    def sizes(self) -> list[dict[str, tuple[int, ...]]]:
        """The given shapes at each size. Those of several inputs pair up in order, and one serves for all."""
        lists = {name: _as_shapes(given) for name, given in self.shapes.items()}
        count = max(map(len, lists.values()), default=1)
        if uneven := [name for name, shapes in lists.items() if len(shapes) not in (1, count)]:
            raise BadInput(
                f"--shape gives {len(lists[uneven[0]])} shapes for {uneven[0]!r} and {count} for another "
                "input. Give each input one shape, or one for each size."
            )
        return [{name: shapes[at % len(shapes)] for name, shapes in lists.items()} for at in range(count)]

    @property
    def tune_seconds(self) -> float:
        return self.precision_spec.tune_seconds if self.tune is None else self.tune

    @property
    def error_budget(self) -> float:
        """The error allowed once the numbers are narrowed: by the metric, or else relative L2."""
        if self.max_error is not None:
            return self.max_error
        return METRIC_BUDGETS.get(str(self.metric), self.precision_spec.error_budget)

    @property
    def precision_spec(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def target_spec(self) -> Target:
        return PORTABLE if self.precision_spec.computes_fp16 else TARGETS[self.target]

    @property
    def timing_decides(self) -> bool:
        """Whether a measurement may change the output. If not, every run writes the same bytes."""
        return self.target_spec.runs(Stage.CHOICE) and self.tune_seconds > 0 and self.plan is None

    @property
    def rolls_back_slowdowns(self) -> bool:
        """Whether a rewrite that slows the model is taken out. It is, if the target itself is timed."""
        return self.timing_decides or (self.provider != CPU_PROVIDER and self.tune_seconds > 0)


def _as_shapes(given: Sequence[Any]) -> list[tuple[int, ...]]:
    is_several = len(given) > 0 and isinstance(given[0], Iterable)
    return [tuple(shape) for shape in (given if is_several else [given])]
