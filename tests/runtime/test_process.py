import numpy as np
import pytest

from onnxopt.runtime.process import RunFailed, Runnable, Runtime, RuntimeLost
from tests.kit import model

NEGATE = Runnable(model("(float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString())
ENDLESS = model(
    """(float x) => (float y) {
    y = Loop("", yes, x) <body = step (int64 i, bool go, float a) => (bool more, float b) { more = Identity(go)  b = Sin(a) }>
}""",
    yes=True,
)
FEED = {"x": np.float32([1, 2])}


@pytest.fixture
def runtime():
    with Runtime() as started:
        yield started


def test_session_comes_back_after_a_crash(runtime):
    with runtime.session(NEGATE, optimized=False) as session:
        runtime.start().kill()
        with pytest.raises(RuntimeLost, match="crashed"):
            session.run(FEED)
        assert session.run(FEED)["y"].tolist() == [-1, -2]


def test_hang_is_cut_short(runtime):
    with pytest.raises(RuntimeLost, match="hung"):
        runtime.run_once(ENDLESS, {"x": np.zeros((), np.float32)}, timeout=0.3)


def test_refusal_carries_the_runtimes_reason(runtime):
    with (
        runtime.session(NEGATE, optimized=False) as session,
        pytest.raises(RunFailed, match="invalid dimensions"),
    ):
        session.run({"x": np.float32([1, 2, 3])})
