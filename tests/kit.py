"""Tests show their graph in ONNX text. `check` rewrites it with the proof off, and judges the result."""

import atexit
import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from onnxopt.api.optimizing import prove
from onnxopt.engine.pipeline import Pipeline
from onnxopt.graph.io.serialize import serialize
from onnxopt.graph.io.source import Source
from onnxopt.graph.protos import graphs
from onnxopt.job import Job
from onnxopt.options import Options
from onnxopt.rewrite import Stage
from onnxopt.rewrite.journal import Journal
from onnxopt.rules import catalog, select
from onnxopt.runtime.process import Runtime
from onnxopt.runtime.profile import NodeTime
from onnxopt.runtime.timer import Timer
from onnxopt.runtime.timing import Race

RUNTIME = Runtime()
atexit.register(RUNTIME.stop)
# What `check` has passed in the running test, for conftest.py to make mutants of.
CHECKED = []
IS_OLDEST_RUNTIME = ort.__version__.startswith("1.23.")


def not_on_the_oldest_runtime(reason):
    return pytest.mark.skipif(IS_OLDEST_RUNTIME, reason=f"onnxruntime 1.23 {reason}")


def is_sound(feed):
    """On empty tensors, the oldest runtime's reductions give wrong dims, and its attention crashes."""
    return not IS_OLDEST_RUNTIME or all(getattr(data, "size", 1) for data in feed.values())


def weights(*shape, scale=0.4, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape) * scale, np.float32)


def batchnorm(channels):
    """The constants `gamma`, `beta`, `mean` and `var`."""
    gamma, beta, mean, spread = (weights(channels, scale=1, seed=seed) for seed in range(1, 5))
    return {"gamma": gamma, "beta": beta, "mean": mean, "var": 0.3 + spread**2}


def model(text, *, opset=17, ir=8, domains=None, **constants):
    """Parse `(inputs) => (outputs) { nodes }`. Each node is named after its first output.

    Among the constants, Python floats become float32 and ints int64.
    """
    imports = ", ".join(
        f'"{domain}": {version}' for domain, version in {"": opset, **(domains or {})}.items()
    )
    proto = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]> test {text}")
    for graph in graphs(proto.graph):
        for node in graph.node:
            node.name = node.output[0]
    for name, value in constants.items():
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic) and array.dtype.kind == "f":
            array = array.astype(np.float32)
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def run(proto, feed, *, optimized=False):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def feed_for(proto, sizes, seed=0):
    """Random inputs. `sizes` holds dims by name, and inputs that must not be random; other dims are 5."""
    rng, defaults, feed = np.random.default_rng(seed), {t.name for t in proto.graph.initializer}, {}
    for info in proto.graph.input:
        tensor = info.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        shape = [
            d.dim_value if d.HasField("dim_value") else sizes.get(d.dim_param, 5) for d in tensor.shape.dim
        ]
        if info.name in sizes:
            feed[info.name] = np.asarray(sizes[info.name], dtype)
        elif info.name not in defaults:
            data = rng.standard_normal(shape) * 2
            feed[info.name] = np.asarray(data > 0 if dtype.kind == "b" else data).astype(dtype)
    return feed


def assert_same(want, got, tolerance=2e-5, floor=0):
    """Equal to within a share of each output's largest value; exactly, where they are not floats."""
    for a, b in zip(want, got, strict=True):
        if not isinstance(a, np.ndarray):
            assert_same(a, b, tolerance, floor) if isinstance(a, list) else np.testing.assert_equal(b, a)
            continue
        assert (b.dtype, b.shape) == (a.dtype, a.shape)
        if a.dtype.kind != "f":
            np.testing.assert_array_equal(b, a)
            continue
        share = {2: 1e-2, 4: tolerance, 8: tolerance * 1e-6}[a.dtype.itemsize]
        np.testing.assert_allclose(
            b, a, rtol=share, atol=floor + share * float(np.abs(a[np.isfinite(a)]).max(initial=0))
        )


@dataclass
class Rewritten:
    proto: onnx.ModelProto
    journal: Journal

    @property
    def ops(self):
        return [node.op_type for node in self.proto.graph.node]

    @property
    def rules(self):
        return [rewrite.rule for rewrite in self.journal.rewrites]

    @property
    def fired(self):
        """The rules that changed the graph, and the one that only reports."""
        has_counted = any(topic == "zero weights" for topic, _ in self.journal.findings)
        return {*self.rules, *["count_zero_weights"] * has_counted}

    @property
    def reasons(self):
        return " | ".join(refusal.reason for refusal in self.journal.refusals.values())

    def node(self, op_type):
        return next(node for node in self.proto.graph.node if node.op_type == op_type)

    def attribute(self, op_type, name):
        return helper.get_node_attr_value(self.node(op_type), name)


class FakeTimer(Timer):
    """Makes each time up with `seconds_of(the model's bytes, its input, whether it is a cut-out region)`.

    Its clock moves by the time that each race was given, and by nothing else.
    """

    def __init__(self, seconds_of=lambda *_: 1e-3, megabytes_of=lambda _: 10):
        super().__init__(RUNTIME, threads=1)
        self.seconds_of, self.megabytes_of = seconds_of, megabytes_of
        self.clock, self.regions_timed = 0.0, 0

    def now(self):
        return self.clock

    def race(self, entrants, *, seconds=0, outputs=False, **_):
        self.clock += seconds
        self.regions_timed += outputs
        results = super().race(entrants, seconds=0, rounds=(1, 1), outputs=True).outputs if outputs else []
        times = [self.seconds_of(bytes_of(runnable), feed, outputs) for runnable, feed in entrants]
        return Race([times] * 7, [0] * len(entrants), results)

    def profile(self, entrant, runs=3):
        runnable, feed = entrant
        return [NodeTime("all", "Conv", 1000 * self.seconds_of(bytes_of(runnable), feed, True), [])]

    def peak_megabytes(self, entrant):
        return self.megabytes_of(bytes_of(entrant[0]))


def bytes_of(runnable):
    return runnable.model.read_bytes() if isinstance(runnable.model, Path) else runnable.model


@contextlib.contextmanager
def _job(proto, rules, timer, options):
    settings = Options(**{"tune": 0, **options})
    rules = select(rules, settings.only, settings.skip)
    with tempfile.TemporaryDirectory() as scratch:
        yield Job(
            Source(proto), settings, rules, RUNTIME, Path(scratch), make_timer=lambda *_: timer or FakeTimer()
        )


def optimize(proto, *, rules=None, timer=None, **options):
    """The model and the report of a whole run, with its proof, on made-up times."""
    with _job(proto, catalog() if rules is None else rules, timer, options) as job:
        result, report = prove(job)
        return serialize(result.model), report


def rewrite(proto, *, choose=None, timer=None, **options):
    """Run the pipeline, with no tuning and no proof. `choose` forces choices: {rule: variant, or ""}."""
    with _job(proto, catalog(), timer, options) as job:
        job.rules = [rule for rule in job.rules if not (choose and rule.stage in (Stage.FUSE, Stage.FINISH))]
        driver = Pipeline(job).run(job.converted(job.load()))
        if choose:
            driver.run(Stage.CHOICE, Stage.SCHEDULE, choose=lambda site: choose.get(site.rule.name))
    assert not driver.journal.faults
    return Rewritten(serialize(driver.model), driver.journal)


def check(
    text,
    *,
    becomes=None,
    declines=None,
    options=None,
    choose=None,
    sizes=({"N": 1}, {"N": 3}),
    tolerance=2e-5,
    **parts,
):
    """Rewrite a model, for the portable target unless `options` or `choose` says otherwise.

    The result must be valid, keep its interface, and give the same outputs at each of `sizes`. Its ops must
    be `becomes`, and some rule's reason for declining must contain `declines`.
    """
    before = text if isinstance(text, onnx.ModelProto) else model(text, **parts)
    settings = {"target": "ort-cpu" if choose else "portable", **(options or {})}
    after = rewrite(before, choose=choose, **settings)
    onnx.checker.check_model(after.proto, full_check=True)
    assert list(after.proto.graph.output) == list(before.graph.output)
    assert before.ir_version < 4 or list(after.proto.graph.input) == list(before.graph.input)
    for seed, size in enumerate(sizes):
        if is_sound(feed := feed_for(before, size, seed)):
            assert_same(run(before, feed), run(after.proto, feed), tolerance)
    assert becomes is None or after.ops == becomes
    assert declines is None or declines in after.reasons
    CHECKED.append((before, after.fired, {"sizes": sizes, "choose": choose, **settings}))
    return after
