import time

import numpy as np
import pytest

from onnxopt.report.data import Timing
from onnxopt.runtime import worker
from onnxopt.runtime.process import Runnable
from onnxopt.runtime.timing import Race, outcome, race
from tests.kit import RUNTIME, model


def steady(speedup):
    return Race([[speedup * 1e-3, 1e-3]] * 50, [0.0, 0.0], [])


def test_the_interval_covers_the_spread_between_sessions():
    assert outcome(steady(1.1).speedup(1)) == "faster"
    pooled = Race.pooled([steady(each) for each in (1.1, 1.1, 0.97, 1.1, 1.08, 1.1)]).speedup(1)
    assert (pooled.low, outcome(pooled)) == (pytest.approx(0.97), "no change")


def test_one_pair_of_sessions_is_never_exact():
    speedup = steady(2).speedup(1)
    assert (speedup.low, speedup.high) == pytest.approx((2 / 1.02, 2 * 1.02))


def test_the_latencies_agree_with_the_speedup():
    """The machine speeds up in the middle round, between the two models' turns."""
    timing = Timing.of(Race([[9e-3, 9e-3]] * 4 + [[9e-3, 7e-3]] + [[7e-3, 7e-3]] * 4, [0, 0], []), {})
    assert (timing.before_ms.median, timing.after_ms.median, timing.speedup.median) == pytest.approx(
        (9, 9, 1)
    )


def test_each_model_gets_several_sessions():
    entrant = Runnable(model("(float[1] x) => (float[1] y) { y = Neg(x) }").SerializeToString())
    feed = {"x": np.ones(1, np.float32)}
    times = race(RUNTIME, [(entrant, feed)], 1, seconds=1000, rounds=(3, 3), sessions=4)
    assert list(times.starts) == [0, 3, 6, 9] and not RUNTIME.loaded


class BusyCore:
    """Clocks for a core on which another program gets 12 ms after each `period` of ours."""

    def __init__(self, monkeypatch, period, threads):
        self.period, self.ran, self.waited = period, 0.0, 0.0
        monkeypatch.setattr(time, "thread_time", lambda: self.ran)
        monkeypatch.setattr(time, "perf_counter", lambda: self.ran + self.waited)
        monkeypatch.setattr(worker, "_seconds_waited", lambda: self.waited)
        monkeypatch.setattr(worker, "_has_fine_thread_clock", lambda: True)
        monkeypatch.setattr(worker, "_is_serial", lambda _: threads == 1)
        monkeypatch.setattr(worker, "_sessions", {0: self.session(0.004), 1: self.session(0.001)})

    def session(core, seconds):
        class Session:
            get_inputs = get_outputs = tuple

            def run(self, *_):
                core.ran += seconds
                core.waited = 0.012 * (core.ran // core.period)
                return []

        return Session()


@pytest.mark.parametrize("period", [0.0031, 0.0073, 0.05])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_busy_core_does_not_change_the_speedup(monkeypatch, period, threads):
    BusyCore(monkeypatch, period, threads)
    rounds, _, is_disturbed = worker.race([0, 1], [{}, {}], 2.0, 7, 200, False)
    assert Race(rounds, [0, 0], []).speedup(1).median == pytest.approx(4, rel=0.1)
    assert is_disturbed == (threads == 2 and period < 0.005)
