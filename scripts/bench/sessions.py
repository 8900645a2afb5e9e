"""ONNX Runtime sessions, set up alike for every contender."""

from pathlib import Path

import onnxruntime

from scripts.feeds import Feed


def open_session(path: Path, threads: int, *, optimized: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors arrive as exceptions too
    # Threads spin between nodes as they do for users, but not once a run is over and it is another's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def fitted(session: onnxruntime.InferenceSession, feed: Feed) -> Feed:
    """The feed as the session takes it: an input that `--broadcast` has shrunk gets its first rows."""
    rows = {item.name: item.shape[0] for item in session.get_inputs() if item.shape}
    return {
        name: data[: rows[name]] if isinstance(rows.get(name), int) else data for name, data in feed.items()
    }
