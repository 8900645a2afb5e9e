import numpy as np
import pytest

from onnxopt.check.compare import Budget, Tolerance
from onnxopt.runtime.timing import Estimate, outcome

F = np.float32


@pytest.mark.parametrize(
    ("want", "got", "is_equal"),
    [
        (F([1000, 0]), F([1000.01, 0.01]), True),
        (F([1e-6, 0]), F([1e-6, 1e-8]), False),
        (F([-1e30, 1]), F([-1e30, 1.01]), False),
        (F([np.nan, np.inf, 1]), F([np.nan, np.inf, 1]), True),
        (F([np.nan, 1]), F([1, 1]), False),
        (F([np.inf]), F([-np.inf]), False),
        (np.float64([1]), np.float64([1 + 1e-6]), False),
        (np.float16([1]), np.float16([1.001]), True),
        (F([1]), F([[1]]), False),
        (F([1]), np.float64([1]), False),
        (np.int64([2**60]), np.int64([2**60 + 1]), False),
        (F([]), F([]), True),
        ([F([1])], [F([1]), F([1])], False),
        ([{"cat": 0.5}], [{"cat": 0.5000001}], True),
        ([{"cat": 0.5}], [{"dog": 0.5}], False),
        (None, F([1]), False),
    ],
)
def test_tolerance_follows_type_and_scale(want, got, is_equal):
    assert (Tolerance().compare(want, got).problem is None) == is_equal


def test_budget_is_a_relative_l2_error():
    want, got = F([3, 4]), F([3, 4.5])
    assert Budget(0.2).compare(want, got).error == pytest.approx(0.1)
    assert (Budget(0.2).compare(want, got).problem, bool(Budget(0.05).compare(want, got).problem)) == (
        None,
        True,
    )


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([1.2] * 20 + [0.3], "faster"),
        ([0.8] * 9, "slower"),
        ([1.01] * 30, "no change"),
        ([0.9, 1.3, 1.1, 0.95, 1.2, 1.15, 0.8], "no change"),
    ],
)
def test_difference_inside_the_noise_is_no_change(ratios, expected):
    assert outcome(Estimate.of(ratios)) == expected
