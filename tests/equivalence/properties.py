"""What must hold of every rewrite of every model that the runtime accepts."""

import os

import numpy as np
import onnx

from onnxopt.rewrite import Stage
from onnxopt.rules import catalog
from onnxopt.runtime.process import RunFailed, Runnable
from tests import kit

# `make test-long` raises this: it multiplies the number of random graphs, and runs all of ONNX's cases.
EFFORT = int(os.environ.get("ONNXOPT_TEST_EFFORT", "1"))
LONG_EFFORT = 10
# The rules that have fired under `assert_equivalent` in this process.
FIRED = set()
FINISHING = {rule.name for rule in catalog() if rule.stage is Stage.FINISH}


def outputs_of(proto, feed):
    """In the child process: a random graph may crash the runtime."""
    with kit.RUNTIME.session(Runnable(proto.SerializeToString()), optimized=False, threads=1) as session:
        results = session.run(feed, timeout=10)
    return [results[info.name] for info in proto.graph.output]


def is_valid(proto):
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError):
        return False
    return True


def accepted(proto, feeds, *, finite_only=True):
    """The feeds that the original runs on, with its results."""
    found = []
    for feed in filter(kit.is_sound, feeds):
        try:
            results = outputs_of(proto, feed)
        except (RunFailed, KeyError):
            continue
        floats = [each for each in results if isinstance(each, np.ndarray) and each.dtype.kind == "f"]
        if not finite_only or all(np.isfinite(each).all() for each in floats):
            found.append((feed, results))
    return found


def assert_equivalent(before, trials, *, tolerance=2e-4, choose=None, **options):
    """Same results with the check off, a valid model, the same interface, and nothing left for a second run."""
    after = kit.rewrite(before, choose=choose, **options)
    FIRED.update(after.fired)
    try:
        if is_valid(before):
            onnx.checker.check_model(after.proto, full_check=True)
        assert list(after.proto.graph.output) == list(before.graph.output)
        shared = options.get("broadcast", ())
        rows = {
            i.name: i.type.tensor_type.shape.dim[0].dim_value
            for i in after.proto.graph.input
            if i.name in shared
        }
        assert shared or before.ir_version < 4 or list(after.proto.graph.input) == list(before.graph.input)
        for feed, results in trials:
            given = feed | {name: feed[name][:count] for name, count in rows.items()}
            kit.assert_same(results, outputs_of(after.proto, given), tolerance, floor=1e-5)
        # A second run undoes the forms of the last stage to see through them, and puts them back.
        is_final = not (choose or shared) and FINISHING.isdisjoint(after.rules)
        assert not is_final or kit.rewrite(after.proto, **options).rules == []
    except Exception as error:
        error.add_note(f"RULES {after.rules} {options}\n{onnx.printer.to_text(_outline(before))}")
        raise
    return after


def _outline(proto):
    """Without the weights, which would bury the graph."""
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    for tensor in copy.graph.initializer:
        if np.prod(tensor.dims) > 12:
            tensor.ClearField("raw_data")
    return copy
