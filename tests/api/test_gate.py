import numpy as np
import pytest

from onnxopt.api.gate import judge
from onnxopt.report.data import Timing
from onnxopt.runtime.timing import Race


def noisy_race(rng, speedup):
    """Each run is off by about 10%, and each pair of sessions by 1%."""
    bias = rng.normal(1, 0.01)
    return Race((rng.lognormal(0, 0.1, (30, 2)) * [speedup * bias, 1]).tolist(), [0.0, 0.0], [])


@pytest.mark.parametrize(
    ("speedup", "least", "passes"), [(1.2, 1.2, 100), (1.0, 1.0, 100), (1.5, 1.2, 100), (1.05, 1.2, 0)]
)
def test_noise_does_not_decide(speedup, least, passes):
    rng = np.random.default_rng(0)
    gates = [
        judge(least, Timing.of(noisy_race(rng, speedup), {}), lambda: noisy_race(rng, speedup))[0]
        for _ in range(100)
    ]
    assert sum(gate.passed for gate in gates) == passes


def test_one_bad_race_is_overruled_and_a_clear_one_is_not_repeated():
    rng = np.random.default_rng(0)
    gate, timing = judge(1.2, Timing.of(noisy_race(rng, 0.8), {}), lambda: noisy_race(rng, 1.5))
    assert gate.passed and timing.speedup.median > 1.4
    assert judge(1.2, timing, pytest.fail)[0].passed
