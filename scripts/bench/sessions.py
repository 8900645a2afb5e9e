"""Models loaded in ONNX Runtime or in OpenVINO, set up alike for every contender."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
import onnxruntime

from scripts.feeds import Feed

RuntimeName = Literal["onnxruntime", "openvino", "openvino, static shapes"]
# Runs a loaded model, and returns its outputs in order.
Run = Callable[[Feed], list[np.ndarray]]


def load(path: Path, runtime: RuntimeName, threads: int) -> Run:
    if runtime == "onnxruntime":
        return runner(open_session(path, threads))
    if runtime == "openvino":
        return _in_openvino(path, threads)
    compiled_for = cache(partial(_in_openvino, path, threads))
    return lambda feed: compiled_for(tuple((name, data.shape) for name, data in feed.items()))(feed)


def open_session(path: Path, threads: int, *, optimized: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors arrive as exceptions too
    # Threads spin between nodes as they do for users, but not once a run is over and it is another's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def runner(session: onnxruntime.InferenceSession) -> Run:
    """An input that `--broadcast` has shrunk gets the first rows of its data."""
    rows = {item.name: item.shape[0] for item in session.get_inputs() if item.shape}
    fixed = {name: count for name, count in rows.items() if isinstance(count, int)}
    return lambda feed: session.run(None, feed | {name: feed[name][:count] for name, count in fixed.items()})


def _in_openvino(path: Path, threads: int, shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()) -> Run:
    """The model as it is, or compiled for the inputs' `shapes` alone."""
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # By default it would compute in bf16 where the CPU can, and keep a decoder's cache in int8.
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that ONNX Runtime's sessions run on too
    }
    core = openvino.Core()
    model = core.read_model(path)
    if shapes:
        model.reshape({name: openvino.PartialShape(list(shape)) for name, shape in shapes})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    # As with ONNX Runtime, nothing is copied. The outputs hold until the next run.
    return lambda feed: list(request.infer(feed, share_inputs=True, share_outputs=True).values())
