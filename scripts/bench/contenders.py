"""The tools that enter a benchmark: how each makes its model, and which runtime runs that."""

import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from scripts.bench.sessions import RuntimeName
from scripts.environments import module_command, requirements
from scripts.files import ROOT, digest, sha256
from scripts.manifest import Model
from scripts.sizes import resized


@dataclass(frozen=True)
class Task:
    """What a tool is asked to optimize a model for."""

    model: Model
    threads: int = 1
    size: str = "own"
    flags: tuple[str, ...] = ()
    """More flags for onnxopt, from the command line."""


@dataclass(frozen=True)
class Onnxopt:
    flags: str = ""
    name: str = "onnxopt"
    runtime: RuntimeName = "onnxruntime"
    file = "model.onnx"
    is_peer = False

    def folder_name(self, task: Task) -> str:
        """Equal for equal commands, so that suites share a result."""
        return f"onnxopt-{task.size}-{digest(task.threads, self._flags(task))}"

    def version(self) -> str:
        return _source_digest()

    def command(self, task: Task, output: Path) -> list[str]:
        samples = resized(task.model, task.size).calibration
        words = [task.model.path, output, "--threads", task.threads, "--sample", samples, *self._flags(task)]
        return module_command(None, "scripts.bench.optimize", *words)

    def _flags(self, task: Task) -> list[str]:
        return [*shlex.split(self.flags), *task.flags]


@cache
def _source_digest() -> str:
    return digest(*map(sha256, sorted((ROOT / "onnxopt").rglob("*.py"))))


@dataclass(frozen=True)
class Peer:
    name: str
    """A function in `module`, which takes a model of the manifest and the path to write."""
    environment: str = "peers"
    module: str = "peers"
    """A module of this package, which is run as `MODULE NAME MODEL PATH`."""
    runtime: RuntimeName = "onnxruntime"
    file: str = "model.onnx"
    is_peer = True

    def folder_name(self, _task: Task) -> str:
        return self.name

    def version(self) -> str:
        sources = requirements(self.environment), Path(__file__).with_name(f"{self.module}.py")
        return digest(*map(sha256, sources))

    def command(self, task: Task, output: Path) -> list[str]:
        module = f"{__package__}.{self.module}"
        return module_command(self.environment, module, self.name, task.model.name, output)


@dataclass(frozen=True)
class Unchanged:
    """The original file, in a runtime."""

    name: str
    runtime: RuntimeName
    is_peer = False


Tool = Onnxopt | Peer
Contender = Tool | Unchanged

ORIGINAL = Unchanged("original", "onnxruntime")
OPENVINO = Unchanged("OpenVINO fp32", "openvino")
STATIC_OPENVINO = Unchanged("OpenVINO fp32, fixed size", "openvino, static shapes")
