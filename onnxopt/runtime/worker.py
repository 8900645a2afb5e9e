"""The child process that holds ONNX Runtime, so that a crash or a hang there cannot take onnxopt down.

It is run as a script, and imports nothing of onnxopt: that keeps its start short.
"""

from __future__ import annotations

import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

_sessions: dict[int, ort.InferenceSession] = {}


def load(
    key: int,
    model: str | bytes,
    folder: str | None,
    optimized: bool,
    threads: int | None,
    libraries: Sequence[str],
    profile: str | None,
) -> float:
    """Open a session, and return the seconds that took."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or 0
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if folder is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    for library in libraries:
        options.register_custom_ops_library(library)
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, profile
    # An idle session's threads would otherwise spin on the cores that the next one is timed on.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    start = time.perf_counter()
    _sessions[key] = ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
    return time.perf_counter() - start


def unload(key: int) -> None:
    _sessions.pop(key, None)


def run(key: int, feed: dict[str, Any]) -> dict[str, Any]:
    session = _sessions[key]
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def profile(key: int, feed: dict[str, Any], runs: int) -> str:
    """Run a session that was loaded for profiling, and return the file of its events."""
    for _ in range(runs):
        _sessions[key].run(None, feed)
    return str(_sessions[key].end_profiling())


def race(
    keys: Sequence[int],
    feeds: Sequence[dict[str, Any]],
    seconds: float,
    least_rounds: int,
    most_rounds: int,
    keep_outputs: bool,
) -> tuple[list[list[float]], list[dict[str, Any]]]:
    """Seconds per run, as one row for each round and one column for each session, and the outputs."""

    def lap(index: int, runs: int) -> float:
        session, feed = _sessions[keys[index]], feeds[index]
        start = time.perf_counter()
        for _ in range(runs):
            session.run(None, feed)
        return (time.perf_counter() - start) / runs

    # The first run sizes the memory arena, and the second lays out the plan that later runs reuse.
    outputs = [
        result for key, feed in zip(keys, feeds, strict=True) if (result := run(key, feed)) and keep_outputs
    ]
    warm = [lap(index, 1) for index in range(len(keys))]
    runs = max(1, round(0.002 / max(warm)))
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < least_rounds or (len(rounds) < most_rounds and time.perf_counter() < deadline):
        order = [(index + len(rounds)) % len(keys) for index in range(len(keys))]
        laps = {index: lap(index, runs) for index in order}
        rounds.append([laps[index] for index in range(len(keys))])
    return rounds, outputs


def peak_bytes() -> int:
    """The most memory that this process has held."""
    if sys.platform == "linux":  # getrusage would count the parent's peak too, which exec does not reset.
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return 0
    import resource

    return int(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _listen(requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]]) -> None:
    """The pipe closes when the parent ends, however it ends. Then so does this process, even in mid-run."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        name, arguments = requests.get()
        try:
            reply = (True, globals()[name](*arguments))
        except Exception as error:
            reply = (False, str(error))
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        del arguments, reply


if __name__ == "__main__":
    main()
