"""The command itself, under a cap on memory and time, and when it is stopped."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

from tests.graph.files import listing, store
from tests.kit import model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and a cap on memory")

ENDLESS = """Loop("", yes, one) <body = b (int64 i, bool c, float v) => (bool d, float w) { d = Identity(c)  w = Sin(v) }>"""


def start(source, output, *flags):
    def cap():
        # A shell ignores these for a job in the background, and so does nohup.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    command = [sys.executable, "-m", "onnxopt", "optimize", source, output, "--threads", "1", *flags]
    return subprocess.Popen(
        command,
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "TMPDIR": str(source.parent)},
        preexec_fn=cap,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_an_endless_loop_and_huge_constants_are_left_in_the_graph(tmp_path):
    proto = model(
        f"""(float x) => (float a, float[?,?] b, float[?] c, float[?,?] d) {{
            a = {ENDLESS}  filled = ConstantOfShape(huge)  b = Mul(x, filled)  c = Range(one, far, one)  d = Expand(one, huge) }}""",
        yes=True,
        one=1.0,
        far=1e10,
        huge=[100_000, 100_000],
    )
    process = start(store(proto, tmp_path / "in.onnx"), tmp_path / "out.onnx", "--no-verify", "--tune", "0")
    assert (process.communicate()[1], process.returncode) == ("", 0)
    ops = [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node]
    assert {"Loop", "Range"} <= set(ops) and (tmp_path / "out.onnx").stat().st_size < 2000


def status(pid):
    """The state of a process, and the seconds that it has computed."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return "Z", 0
    return fields[0], int(fields[11]) / os.sysconf("SC_CLK_TCK")


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_stopping_it_in_mid_run_leaves_no_child_and_the_earlier_output(tmp_path, stop):
    proto = model(f"(float x) => (float y) {{ a = {ENDLESS}  y = Add(a, x) }}", yes=True, one=1.0)
    (output := store(proto, tmp_path / "out" / "m.onnx")).write_text("earlier")
    process = start(store(proto, tmp_path / "in" / "m.onnx"), output)
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    try:
        (worker,) = wait_for(lambda: [pid for pid in children.read_text().split() if status(pid)[1] > 0.8])
    finally:
        process.send_signal(stop)
    assert "Traceback" not in process.communicate()[1] and process.returncode != 0
    wait_for(lambda: status(worker)[0] == "Z")
    assert listing(output.parent) == ["m.onnx"] and output.read_text() == "earlier"
    assert stop == signal.SIGKILL or not list((tmp_path / "in").glob("onnxopt-*"))
