"""What is compared with what. A new comparison is an entry in SUITES; a new peer, a function in peers.py."""

import sys
from dataclasses import dataclass
from pathlib import Path

from scripts.bench.errors import Metric, largest_difference, relative_l2
from scripts.environments import module_command
from scripts.feeds import load_feed
from scripts.manifest import Model


@dataclass(frozen=True)
class Settings:
    """What the command line chose."""

    threads: int
    flags: list[str]
    seconds: float
    redo: bool
    time_other_size: bool


@dataclass(frozen=True)
class Onnxopt:
    flags: str = ""
    calibrated: bool = False
    name: str = "onnxopt"

    def command(self, model: Model, output: Path, settings: Settings) -> list[str]:
        words = [Path(sys.executable).with_name("onnxopt"), "optimize", model.path, output]
        words += ["--threads", settings.threads]
        for name, array in load_feed(model.sample).items():
            if array.ndim:
                words += ["--shape", f"{name}:{','.join(map(str, array.shape))}"]
        if self.calibrated:
            words += ["--sample", model.calibration]
        return [*map(str, words), *self.flags.split(), *settings.flags]


@dataclass(frozen=True)
class Peer:
    name: str
    """A function in peers.py."""
    environment: str = "peers"

    def command(self, model: Model, output: Path, _settings: Settings) -> list[str]:
        return module_command(self.environment, "scripts.bench.peers", self.name, model.name, output)


Contender = Onnxopt | Peer


@dataclass(frozen=True)
class Suite:
    contenders: tuple[Contender, ...]
    models: str = "core"
    """What is run when no model is named."""
    metric: Metric = largest_difference
    heldout: bool = False
    """Whether the error is taken over the held-out set instead of the one timed input."""


SIMPLIFIERS = Peer("onnxslim"), Peer("onnxsim"), Peer("onnxscript")
USER_INPUTS = " ".join(f"--broadcast user_{name}" for name in ("id", "categories", "history", "dense"))

SUITES = {
    "default": Suite((Onnxopt(), *SIMPLIFIERS)),
    "portable": Suite((Onnxopt("--target portable --no-verify"), *SIMPLIFIERS)),
    "fp16": Suite((Onnxopt("--precision fp16"), Peer("onnxconverter_common")), metric=relative_l2),
    "transformers": Suite((Onnxopt(), Peer("ort_transformers", environment="torch")), models="transformer"),
    "broadcast": Suite((Onnxopt(USER_INPUTS), *SIMPLIFIERS), models="ranker"),
    "int8": Suite(
        (Onnxopt("--precision int8", calibrated=True), Peer("quantize_dynamic"), Peer("quantize_static")),
        metric=relative_l2,
        heldout=True,
    ),
}
