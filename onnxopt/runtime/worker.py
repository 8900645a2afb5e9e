"""The child process that holds ONNX Runtime, so that a crash or a hang there cannot take onnxopt down.

It is run as a script, and imports nothing of onnxopt: that keeps its start short.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pickle
import queue
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

_CPU = "CPUExecutionProvider"
_BFLOAT16, _BFLOAT16_CODE = "tensor(bfloat16)", 16
_LAP_SECONDS = 0.002
# Several of the scheduler's time slices.
_BUSY_LAP_SECONDS = 0.04
# A round in which threads waited for a core for more than this share of its time was preempted.
_MOST_WAITING = 0.1

_sessions: dict[int, ort.InferenceSession] = {}


def load(
    key: int,
    model: str | bytes,
    folder: str | None,
    optimized: bool,
    threads: int | None,
    libraries: Sequence[str],
    profile: str | None,
    provider: str,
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
    session = ort.InferenceSession(model, options, [provider], enable_fallback=0)
    # A provider whose libraries do not load is dropped with no more than a line in the log.
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start. A library or a device that it needs may be missing")
    _sessions[key] = session
    return time.perf_counter() - start


def version() -> str:
    return str(ort.__version__)


def providers() -> list[str]:
    return list(ort.get_available_providers())


def unload(key: int) -> None:
    _sessions.pop(key, None)


def run(key: int, feed: dict[str, Any]) -> dict[str, Any]:
    session = _sessions[key]
    return dict(zip((output.name for output in session.get_outputs()), _call(session, feed)(), strict=True))


def _call(session: ort.InferenceSession, feed: dict[str, Any]) -> Callable[[], Sequence[Any]]:
    """A function that runs the session on the feed. `run` takes no bfloat16, which goes as OrtValues."""
    if all(each.type != _BFLOAT16 for each in (*session.get_inputs(), *session.get_outputs())):
        return functools.partial(session.run, None, feed)
    values = {name: _ort_value(array) for name, array in feed.items()}
    return lambda: [_array(value) for value in session.run_with_ort_values(None, values)]


def _ort_value(array: Any) -> ort.OrtValue:
    if array.dtype.name != "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy(array)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16_CODE)


def _array(value: ort.OrtValue) -> Any:
    if value.data_type() != _BFLOAT16:
        return value.numpy().copy()
    import ml_dtypes

    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return np.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())


def profile(key: int, feed: dict[str, Any], runs: int) -> str:
    """Run a session that was loaded for profiling, and return the file of its events."""
    for _ in range(runs):
        _call(_sessions[key], feed)()
    return str(_sessions[key].end_profiling())


def race(
    keys: Sequence[int],
    feeds: Sequence[dict[str, Any]],
    seconds: float,
    least_rounds: int,
    most_rounds: int,
    keep_outputs: bool,
) -> tuple[list[list[float]], list[dict[str, Any]], bool]:
    """Seconds per run, as one row for each round and one column for each session; the outputs; and whether
    other programs took the cores from the sessions' threads in nearly every round.
    """
    sessions = [_sessions[key] for key in keys]
    calls = [_call(session, feed) for session, feed in zip(sessions, feeds, strict=True)]
    # On one thread of the CPU, a clock can leave out the time for which other programs had the core.
    # With more, it would still count the time that one thread spins for another that has lost its own.
    is_serial = all(map(_is_serial, sessions)) and _has_fine_thread_clock()
    clock = time.thread_time if is_serial else time.perf_counter
    waited: Callable[[], float] = (lambda: 0.0) if is_serial else _seconds_waited

    def lap(index: int, runs: int) -> float:
        call = calls[index]
        start = clock()
        for _ in range(runs):
            call()
        return (clock() - start) / runs

    def take_turns(runs: Sequence[int]) -> Iterator[tuple[list[float], bool]]:
        """Each round's times, and whether it was preempted."""
        deadline = time.perf_counter() + seconds
        for count in range(most_rounds):
            if count >= least_rounds and time.perf_counter() > deadline:
                return
            order = [(index + count) % len(keys) for index in range(len(keys))]
            start, before = time.perf_counter(), waited()
            laps = {index: lap(index, runs[index]) for index in order}
            is_preempted = waited() - before > _MOST_WAITING * (time.perf_counter() - start)
            yield [laps[index] for index in range(len(keys))], is_preempted

    # The first run sizes the memory arena, and the second lays out the plan that later runs reuse.
    outputs = [
        result for key, feed in zip(keys, feeds, strict=True) if (result := run(key, feed)) and keep_outputs
    ]
    slowest = max(lap(index, 1) for index in range(len(keys)))
    rounds = list(take_turns([max(1, round(_LAP_SECONDS / slowest))] * len(keys)))
    calm = [times for times, is_preempted in rounds if not is_preempted]
    if 2 * len(calm) >= least_rounds:
        return calm, outputs, False
    # A short lap can slip between preemptions that a long one suffers. Long, equal laps suffer alike.
    usual = [statistics.fmean(column) for column in zip(*(times for times, _ in rounds), strict=True)]
    length = max(_BUSY_LAP_SECONDS, *usual)
    return [times for times, _ in take_turns([round(length / each) for each in usual])], outputs, True


def _is_serial(session: ort.InferenceSession) -> bool:
    return bool(session.get_providers() == [_CPU] and session.get_session_options().intra_op_num_threads == 1)


@functools.cache
def _has_fine_thread_clock() -> bool:
    """Whether a thread's CPU time is exact. On Windows and in some sandboxes it moves in ticks of 10 ms."""
    return len({time.thread_time() for _ in range(100)}) > 10


def _seconds_waited() -> float:
    """How long this process's threads have waited for a core, in all. Only Linux tells; elsewhere it is 0."""
    nanoseconds = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread may have ended.
            nanoseconds += int(file.read_bytes().split()[1])
    return nanoseconds / 1e9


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
