"""Where the optimized model is to run, and what follows from that for the rewrites."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Stage(enum.Enum):
    """When a rule runs. engine/pipeline.py has the order."""

    SIMPLIFY = enum.auto()
    # Rewrites of whole regions, which want a graph that is already simple.
    RESTRUCTURE = enum.auto()
    # Forms that suit ONNX Runtime's CPU provider on any machine.
    RUNTIME = enum.auto()
    # Equivalent forms, applied only where the tuner measures a gain.
    CHOICE = enum.auto()
    # Narrower numbers, on request.
    CONVERT = enum.auto()
    # ONNX Runtime's fused ops, which no other rule can see into.
    FUSE = enum.auto()
    # Loops over parts of the input, applied only where the whole model measures a gain.
    SCHEDULE = enum.auto()
    # Forms that ONNX Runtime needs and that other rules would undo. No rule runs after these.
    FINISH = enum.auto()

    @property
    def is_measured(self) -> bool:
        """Whether its rules apply only where a search chooses them."""
        return self in (Stage.CHOICE, Stage.SCHEDULE)


CPU_PROVIDER = "CPUExecutionProvider"


@dataclass(frozen=True)
class Target:
    stages: frozenset[Stage]
    # Whether ONNX Runtime's own ops, those of com.microsoft, may be written.
    allows_runtime_ops: bool
    # Standard ops that run badly there, and so are never introduced.
    avoided_ops: frozenset[str]
    # The channels that a Conv computes at once. It is 1 where that is not known.
    channel_block: int

    def runs(self, stage: Stage) -> bool:
        return stage in self.stages

    def allows(self, kind: str) -> bool:
        """Whether a rewrite may introduce an op, given as `Conv` or `com.microsoft.FusedConv`."""
        return self.allows_runtime_ops if kind.startswith("com.microsoft.") else kind not in self.avoided_ops


ORT_CPU = Target(
    frozenset(Stage),
    allows_runtime_ops=True,
    # The runtime has no kernel for these, and expands them.
    avoided_ops=frozenset({"GroupNormalization", "HardSwish"}),
    # That of AVX-512. AVX2 has 8, so whole blocks of 16 are whole there too.
    channel_block=16,
)
PORTABLE = Target(
    frozenset({Stage.SIMPLIFY, Stage.RESTRUCTURE, Stage.CONVERT}),
    allows_runtime_ops=False,
    # Other runtimes expect a Conv between DequantizeLinear and QuantizeLinear.
    avoided_ops=frozenset({"QLinearConv"}),
    channel_block=1,
)
TARGETS = {"ort-cpu": ORT_CPU, "portable": PORTABLE}
