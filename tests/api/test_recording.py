import json
import multiprocessing
import os
import random
import subprocess
import sys
import threading

import numpy as np
import onnxruntime as ort
import pytest

import onnxopt
from tests.commands import saved
from tests.kit import model, weights

LAYER = "(float[N,4] x) => (float[N,4] y) { i = Identity(x)  y = MatMul(i, w) }"


def layer(seed=0):
    return model(LAYER, w=weights(4, 4, seed=seed))


def session(proto, path=None, threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    if path is not None:
        path.parent.mkdir(exist_ok=True)
    return ort.InferenceSession(proto.SerializeToString() if path is None else saved(proto, path), options)


def samples(folder):
    return [dict(np.load(file)) for file in sorted(folder.glob("*.npz"))]


def workload(folder):
    return json.loads((folder / "workload.json").read_text())


def test_every_way_to_run_a_session_is_recorded(tmp_path):
    made_before, xs = session(layer(), tmp_path / "m.onnx"), [weights(2, 4, seed=seed) for seed in range(7)]
    original, done = ort.InferenceSession.run, threading.Event()
    with onnxopt.record(tmp_path / "r") as recording:
        (y,) = made_before.run(None, {"x": xs[0]})
        made_before.run(output_names=["y"], input_feed={"x": xs[1].tolist()})
        made_before.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(xs[2])})
        binding = made_before.io_binding()
        binding.bind_output("y")
        binding.bind_cpu_input("x", xs[3])
        made_before.run_with_iobinding(binding)
        binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(xs[4]))
        made_before.run_with_iobinding(binding)
        binding.bind_input("x", "cpu", 0, np.float32, (2, 4), xs[5].ctypes.data)
        made_before.run_with_iobinding(binding)
        threaded = session(layer(), threads=2)
        threaded.run_async(None, {"x": xs[6]}, lambda *_: done.set(), None)
        assert done.wait(60)
    made_before.run(None, {"x": 2 * xs[0]})
    np.testing.assert_allclose(y, xs[0] @ weights(4, 4), rtol=1e-5)
    np.testing.assert_array_equal([each["x"] for each in samples(tmp_path / "r" / "m")], xs)
    assert [(each.runs, each.threads) for each in recording.models] == [(7, 1)] and not recording.problems
    assert ort.InferenceSession.run is original and "ONNXOPT_RECORD" not in os.environ


def test_inputs_are_kept_as_they_were_before_the_run(tmp_path):
    state = np.ones((1, 4), np.float32)
    with onnxopt.record(tmp_path):
        running = session(model("(float[1,4] file) => (float[1,4] y) { y = Neg(file) }"))
        binding = running.io_binding()
        binding.bind_input("file", "cpu", 0, np.float32, (1, 4), state.ctypes.data)
        binding.bind_output("y", "cpu", 0, np.float32, (1, 4), state.ctypes.data)
        running.run_with_iobinding(binding)
    (folder,) = tmp_path.iterdir()
    assert (state == -1).all() and (samples(folder)[0]["file"] == 1).all()


def test_the_set_is_bounded_and_varied_and_the_sizes_are_counted(tmp_path):
    state = random.getstate()
    with onnxopt.record(tmp_path / "r", max_samples=6):
        running = session(layer(), tmp_path / "m.onnx")
        for index, rows in enumerate([1] * 200 + [50] + [1] * 200):
            running.run(None, {"x": np.full((rows, 4), index, np.float32)})
    kept = samples(tmp_path / "r" / "m")
    assert sorted(len(each["x"]) for each in kept) == [1, 1, 1, 1, 1, 50]
    assert max(each["x"].max() for each in kept if len(each["x"]) == 1) > 6
    sizes = workload(tmp_path / "r" / "m")["sizes"]
    assert [(s["shapes"]["x"], s["runs"], len(s["samples"])) for s in sizes] == [
        ([1, 4], 400, 5),
        ([50, 4], 1, 1),
    ]
    assert random.getstate() == state


def test_the_limit_on_bytes_holds_and_equal_inputs_are_kept_once(tmp_path):
    with onnxopt.record(tmp_path / "r", max_megabytes=0.005) as recording:
        running = session(layer(), tmp_path / "m.onnx")
        for _ in range(3):
            running.run(None, {"x": weights(100, 4)})
        assert len(samples(tmp_path / "r" / "m")) == 1
        for seed in range(9):
            running.run(None, {"x": weights(100, 4, seed=seed)})
        running.run(None, {"x": weights(1000, 4)})
    assert len(samples(tmp_path / "r" / "m")) == 3 and "limit on bytes" in recording.problems[0]


def test_models_of_one_name_each_get_their_own_samples(tmp_path):
    paths = tmp_path / "a" / "model.onnx", tmp_path / "b" / "model.onnx", None
    with onnxopt.record(tmp_path / "r") as recording:
        for seed, path in enumerate(paths):
            session(layer(seed), path).run(None, {"x": weights(10 + seed, 4)})
    assert [each.folder.name[:6] for each in recording.models] == ["model", "model-", "model-"]
    for seed, path in enumerate(paths):
        found = onnxopt.inspect(path or layer(seed), samples=tmp_path / "r")
        assert found.shapes == {"x": (10 + seed, 4)}
    with pytest.raises(onnxopt.BadInput, match="several models named model"):
        onnxopt.inspect(saved(layer(9), paths[0]), samples=tmp_path / "r")
    with pytest.raises(onnxopt.BadInput, match=r"no samples for .*other"):
        onnxopt.inspect(saved(layer(9), tmp_path / "other.onnx"), samples=tmp_path / "r")


def test_a_model_that_was_exported_again_gets_the_samples_and_threads_of_its_name(tmp_path):
    with onnxopt.record(tmp_path / "r"):
        for seed, name in enumerate(("m.onnx", "n.onnx")):
            session(layer(seed), tmp_path / name, threads=2).run(None, {"x": weights(7 + seed, 4)})
    found = onnxopt.bench(saved(layer(5), tmp_path / "m.onnx"), samples=tmp_path / "r", seconds=0.01)
    assert (found.models[0].shapes, found.environment.threads) == ({"x": (7, 4)}, 2)


def test_strings_and_sequences_are_read_back(tmp_path):
    proto = model(
        "(string[N] s, seq(float[2]) q) => (string[N] t, float[?] y) { t = Identity(s)  y = ConcatFromSequence<axis=0>(q) }"
    )
    with onnxopt.record(tmp_path / "r"):
        feed = {"s": np.array(["é", "bc"], object), "q": [weights(2), weights(2, seed=1)]}
        session(proto, tmp_path / "m.onnx").run(None, feed)
    (kept,) = samples(tmp_path / "r" / "m")
    assert (sorted(kept), kept["s"].tolist()) == (["q[0]", "q[1]", "s"], ["é", "bc"])


def test_a_failure_to_record_leaves_the_program_alone(tmp_path):
    with onnxopt.record(tmp_path / "r") as recording:
        (tmp_path / "r").rmdir()
        running = session(layer())
        assert running.run(None, {"x": weights(1, 4)})[0].shape == (1, 4)
    assert str(recording).startswith("Nothing was recorded.\nA model: ")


def test_inputs_that_the_model_rejects_are_not_kept(tmp_path):
    with onnxopt.record(tmp_path) as recording, pytest.raises(Exception, match="invalid dimensions"):
        session(layer()).run(None, {"x": weights(1, 5)})
    assert recording.problems == ["Every run of a model failed."] and not list(tmp_path.glob("*/*.npz"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_share_one_bounded_set(tmp_path):
    def work(seed):
        for index in range(3):
            running.run(None, {"x": weights(2, 4, seed=10 * seed + index)})

    with onnxopt.record(tmp_path / "r", max_samples=4):
        running = session(layer(), tmp_path / "m.onnx")
        children = [multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in range(3)]
        for step in ("start", "join"):
            for child in children:
                getattr(child, step)()
    assert len(samples(tmp_path / "r" / "m")) == 4 and workload(tmp_path / "r" / "m")["runs"] == 9


def record_command(folder, *command, **settings):
    words = [sys.executable, "-m", "onnxopt", "record", folder, "--", *command]
    return subprocess.run(words, capture_output=True, text=True, **settings)


def test_the_command_leaves_output_exit_code_and_customization_alone(tmp_path):
    saved(layer(), tmp_path / "m.onnx")
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    child = f"""
import sys, numpy, onnxruntime
onnxruntime.InferenceSession({str(tmp_path / "m.onnx")!r}).run(None, {{"x": numpy.ones((3, 4), "f")}})
assert "onnxopt" not in sys.modules"""
    program = f"""
import subprocess, sys, sitecustomize
subprocess.run([sys.executable, "-c", {child!r}], check=True)
print(sitecustomize.MINE, input(), "numpy" in sys.modules)
sys.exit(7)"""
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = record_command(
        tmp_path / "r", sys.executable, "-c", program, input="hi", env=os.environ | {"PYTHONPATH": paths}
    )
    assert (done.returncode, done.stdout) == (7, "True hi False\n")
    assert f"{tmp_path / 'r' / 'm'}: 1 sample from 1 run" in done.stderr and "program's data" in done.stderr


@pytest.mark.parametrize(
    ("command", "status", "why"),
    [
        ([sys.executable, "-I", "-c", ""], 0, "No Python process"),
        ([sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"], 137, "did not import onnxruntime"),
        ([sys.executable, "-c", "import onnxruntime"], 0, "ran no model"),
        (["no-such-program"], 2, "Cannot run no-such-program"),
    ],
)
def test_the_command_says_why_nothing_was_recorded(tmp_path, command, status, why):
    done = record_command(tmp_path, *command)
    assert done.returncode == status and why in done.stderr
