import numpy as np
import pytest

from onnxopt.check.compare import relative_l2
from onnxopt.search.int8.equalization import Equalization
from onnxopt.search.int8.params import search_params
from onnxopt.search.int8.rounding import PAIR_LIMIT, round_weights
from tests.kit import feed_for, model, rewrite, run, weights


def correlated_rows(count, width, seed):
    return (weights(count, 8, seed=seed) @ weights(8, width) + weights(count, width, scale=0.05, seed=seed))[
        None
    ]


@pytest.mark.parametrize("compensated", [False, True])
@pytest.mark.parametrize("width", [300, 301])
def test_no_pair_of_products_can_saturate(compensated, width):
    rows = correlated_rows(500, width, 1) if compensated else None
    integers = round_weights(weights(1, 40, width), rows).integers.astype(int)
    assert np.abs(integers[..., :300:2] + integers[..., 1::2]).max() <= PAIR_LIMIT
    assert (np.abs(integers).max() > 64) == (width % 2 == 0)


def test_error_feedback_helps_on_unseen_rows():
    w, unseen = weights(1, 40, 300), correlated_rows(200, 300, 2)[0]
    plain, compensated = (
        relative_l2(unseen @ w[0].T, unseen @ round_weights(w, rows).values[0].T)
        for rows in (None, correlated_rows(1000, 300, 1))
    )
    assert compensated < 0.5 * plain


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("(float[T,96] x) => (float[T,64] y) { y = MatMul(x, w) }", (96, 64)),
        ("(float[N,64,6,6] x) => (float[N,64,4,4] y) { y = Conv(x, w) }", (64, 64, 3, 3)),
        ("(float[N,34,6,6] x) => (float[N,60,4,4] y) { y = Conv(x, w) }", (60, 34, 3, 3)),
        ("(float[N,33,6,6] x) => (float[N,60,4,4] y) { y = Conv(x, w) }", (60, 33, 3, 3)),
    ],
)
@pytest.mark.parametrize("target", ["ort-cpu", "portable"])
def test_the_runtime_pairs_the_inputs_as_we_expect(text, shape, target):
    """Inputs near the top of their range, and weights of one sign that are large in every other channel."""
    w = np.abs(weights(*shape, scale=0.02))
    (w[::2] if len(shape) == 2 else w[:, ::2])[...] += 1
    before = model(text, w=w)
    feeds = [{"x": 10 + 0.1 * feed_for(before, {"N": 2, "T": 24}, seed)["x"]} for seed in range(7)]
    after = rewrite(before, precision="int8", samples=feeds[:6], target=target)
    assert "quantize" in after.rules
    assert relative_l2(run(before, feeds[6])[0], run(after.proto, feeds[6], optimized=True)[0]) < 0.01


def test_range_search_clips_a_stray_value_but_not_the_bulk():
    bulk = weights(20000, scale=1)
    params = search_params(bulk, np.array([bulk.min(), 12]), count=10**8, headroom=1)
    assert 3.5 < (255 - params.zero) * params.scale < 8


def test_channels_that_take_turns_at_being_loud_need_more_room():
    steady = np.tile([8.0, 1, 1, 1], (8, 1))
    fickle = np.repeat(1 + 7 * np.eye(4), 2, axis=0)
    assert Equalization(steady, np.ones(4), 1).overshoot == pytest.approx(1)
    assert Equalization(fickle, np.ones(4), 1).overshoot > 4
