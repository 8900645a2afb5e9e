"""ONNX Runtime, at arm's length: the parent's side of worker.py."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from onnxopt.recorder.settings import VARIABLE as RECORDING
from onnxopt.target import CPU_PROVIDER

if TYPE_CHECKING:
    import onnx

# Inputs or outputs by name: arrays, or lists and dicts of them.
Feed: TypeAlias = dict[str, Any]

LOAD_SECONDS = 600.0
RUN_SECONDS = 120.0
_FOLD_SECONDS = 20.0
_CACHED_FOLD_BYTES = 16 * 1024


class RunFailed(Exception):
    """The runtime refused the model or the input, crashed, or took too long."""


class RuntimeLost(RunFailed):
    """The runtime crashed or hung."""


@dataclass(frozen=True)
class Runnable:
    model: Path | bytes
    # Where the external data of a model in bytes is.
    folder: Path | None = None


_started_early: list[subprocess.Popen[bytes]] = []


@contextlib.contextmanager
def starting_early() -> Iterator[None]:
    """Start the first Runtime's process now, so that its imports run beside ours."""
    _started_early.append(_new_process())
    try:
        yield
    finally:
        while _started_early:
            _end(_started_early.pop())


def _new_process() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
    # onnxopt itself needs no network, and its user did not ask for the runtime's telemetry.
    settings = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
    settings.pop(RECORDING, None)  # Our runs are not those of the user's program.
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=settings)


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


class Runtime:
    """Starts its process on first use, and again after a crash."""

    def __init__(self, custom_op_libraries: Sequence[str] = (), provider: str = CPU_PROVIDER) -> None:
        self.libraries, self.provider = list(custom_op_libraries), provider
        self._process: subprocess.Popen[bytes] | None = None
        self._keys = itertools.count()
        self.loaded: set[int] = set()
        self._folds: dict[bytes, list[Any] | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            self._process = _started_early.pop() if _started_early else _new_process()
        return self._process

    def stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            self.loaded.clear()
            _end(process)

    def call(self, function: str, *arguments: object, timeout: float = RUN_SECONDS) -> Any:
        """Call a function of worker.py."""
        process = self.start()
        assert process.stdin is not None and process.stdout is not None
        watchdog = threading.Timer(timeout, process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            pickle.dump((function, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            succeeded, reply = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            timed_out = watchdog.finished.wait(0.1)
            self.stop()
            raise RuntimeLost(
                f"ONNX Runtime {f'hung for {timeout:.0f} s' if timed_out else 'crashed'}"
            ) from None
        finally:
            watchdog.cancel()
        if not succeeded:
            raise RunFailed(_brief(reply))
        return reply

    @contextlib.contextmanager
    def session(
        self, model: Runnable, *, optimized: bool, threads: int | None = None, profile: Path | None = None
    ) -> Iterator[Session]:
        session = Session(self, next(self._keys), model, optimized, threads, profile)
        session.load()
        try:
            yield session
        finally:
            if session.key in self.loaded:
                self.loaded.remove(session.key)
                if isinstance(sys.exception(), KeyboardInterrupt):
                    self.stop()  # It may be in mid-run, with a reply that nobody will read.
                else:
                    self.call("unload", session.key)

    def failure(self, model: Runnable, feeds: Sequence[Feed], *, optimized: bool) -> RunFailed | None:
        """Why the model does not load, or does not run on these inputs."""
        try:
            with self.session(model, optimized=optimized) as session:
                for feed in feeds:
                    session.run(feed)
        except RunFailed as failure:
            return failure
        return None

    def run_once(self, model: onnx.ModelProto, feed: Feed, timeout: float = RUN_SECONDS) -> list[Any]:
        """The outputs of a small model, with the runtime's optimizations off."""
        with self.session(Runnable(model.SerializeToString()), optimized=False, threads=1) as session:
            return list(session.run(feed, timeout).values())

    def evaluate(self, model: onnx.ModelProto) -> list[Any] | None:
        """The evaluator that rules are handed. Exporters repeat the same small sums, so those are kept."""
        key = model.SerializeToString() if model.ByteSize() <= _CACHED_FOLD_BYTES else None
        if key is not None and key in self._folds:
            return self._folds[key]
        try:
            results = self.run_once(model, {}, _FOLD_SECONDS)
        except RunFailed:
            results = None
        if key is not None and len(pickle.dumps(results)) <= _CACHED_FOLD_BYTES:
            self._folds[key] = results
        return results


@dataclass
class Session:
    runtime: Runtime
    key: int
    source: Runnable
    optimized: bool
    threads: int | None
    # The start of the name of the file that the runtime's profiler writes, if it is to be on.
    profile: Path | None
    load_seconds: float = 0.0

    def load(self) -> None:
        """Does nothing, unless the session is new or went down with its process."""
        if self.key not in self.runtime.loaded:
            model, folder = self.source.model, self.source.folder
            where = (model if isinstance(model, bytes) else str(model), folder and str(folder))
            settings = (
                self.optimized,
                self.threads,
                self.runtime.libraries,
                self.profile and str(self.profile),
                self.runtime.provider,
            )
            self.load_seconds = self.runtime.call("load", self.key, *where, *settings, timeout=LOAD_SECONDS)
            self.runtime.loaded.add(self.key)

    def run(self, feed: Feed, timeout: float = RUN_SECONDS) -> Feed:
        self.load()
        outputs: Feed = self.runtime.call("run", self.key, feed, timeout=timeout)
        return outputs


def _brief(message: str) -> str:
    """The runtime's message, without its status codes and its C++ signatures."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", message)
    text = re.sub(r"\S*/onnxruntime/\S+:\d+ .*?\)( const)?( \[with .*?\])? ", "", text)
    return " ".join(text.split())[:400]
