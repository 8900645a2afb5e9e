"""What a user can ask of an optimization. The command's flags and the API's keywords are these fields."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from onnxopt.errors import BadInput, unknown_name

StrPath: TypeAlias = str | os.PathLike[str]
Target: TypeAlias = Literal["ort-cpu", "portable"]


@dataclass(frozen=True, kw_only=True)
class Options:
    target: Target = "ort-cpu"
    samples: Sequence[StrPath | Mapping[str, Any]] = ()
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    threads: int | None = None
    tune: float = 30.0
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    keep: Sequence[str] = ()
    freeze_initializers: bool = False
    verify: bool = True

    def __post_init__(self) -> None:
        for name in ("samples", "only", "skip", "keep"):
            # One item where a list is expected would otherwise be read letter by letter.
            if isinstance(given := getattr(self, name), str | os.PathLike | Mapping):
                object.__setattr__(self, name, (given,))
        if self.target not in get_args(Target):
            raise unknown_name("target", self.target, get_args(Target))
        if self.threads is not None and self.threads < 1:
            raise BadInput(f"--threads must be at least 1, not {self.threads}.")
        if not self.tune >= 0:
            raise BadInput(f"--tune takes a number of seconds, 0 or more, not {self.tune}.")

    @property
    def for_onnxruntime(self) -> bool:
        """Whether the output may be shaped for ONNX Runtime's CPU provider, and use its own ops."""
        return self.target == "ort-cpu"

    @property
    def timing_decides(self) -> bool:
        """Whether a measurement may change the output. If not, every run writes the same bytes."""
        return self.for_onnxruntime and self.tune > 0
