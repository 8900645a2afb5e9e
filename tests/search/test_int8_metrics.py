"""The built-in metrics, and the margin for unseen inputs."""

import math

import numpy as np
import pytest

from onnxopt.errors import BadInput
from onnxopt.search.int8.margin import input_bound, mean_bound, rate_bound, stratified_bound
from onnxopt.search.int8.metrics import fitting_metric, load_metric
from tests.kit import feed_for, weights
from tests.search.networks import mlp
from tests.search.test_int8 import optimize, quantize, said, timer

MASK = np.array([0.9, 0.9, 0.1, 0.1]).reshape(1, 1, 2, 2)


@pytest.mark.parametrize(
    ("name", "want", "got", "error"),
    [
        ("top1", [[1.0, 2], [4, 3]], [[1.0, 9], [3, 4]], 0.5),
        ("top1", [[0.6], [0.2]], [[0.4], [0.3]], 0.5),
        ("top1", [[2.0], [-1.0]], [[0.3], [-3.0]], 0),
        ("top1", [3, 4, 5, 6], [3, 4, 5, 7], 0.25),
        ("cosine", [[1.0, 0], [0, 0]], [[5.0, 5], [0, 0]], (1 - math.sqrt(0.5)) / 2),
        ("kl", [[0.5, 0.5]], [[0.25, 0.75]], 0.5 * math.log(4 / 3)),
        ("kl", [[7.0, 7]], [[0, math.log(3)]], 0.5 * math.log(4 / 3)),
        ("kl", [[0.5]], [[0.25]], 0.5 * math.log(4 / 3)),
        ("kl", [[0, -np.inf]], [[1, -np.inf]], 0),
        ("iou", MASK, MASK.swapaxes(2, 3), 2 / 3),
        ("iou", 0 * MASK, 0.1 * MASK, 0),
        ("iou", [0, 1, 2, 2], [0, 1, 1, 2], 1 / 3),
        ("top1", [[1.0, 2]], [[np.nan, 2]], math.inf),
        ("cosine", [[1.0, 2]], [[1.0, 2, 3]], math.inf),
        ("kl", np.zeros((0, 3)), np.zeros((0, 3)), 0),
    ],
)
def test_built_in_metrics(name, want, got, error):
    assert load_metric(name).error({"y": np.array(want)}, {"y": np.array(got)}) == pytest.approx(error)


@pytest.mark.parametrize(
    ("output", "data", "name"),
    [
        ("y", np.full((2, 4), 0.25), "top1"),
        ("logits", weights(2, 4), "top1"),
        ("logits", weights(1, 2, 4), "kl"),
        ("y", MASK, "iou"),
        ("y", weights(1, 2, 4), "cosine"),
    ],
)
def test_the_metric_that_fits(output, data, name):
    assert fitting_metric({output: data}).name == name


def test_a_metric_that_cannot_use_the_output_says_so():
    with pytest.raises(BadInput, match="first output"):
        load_metric("kl").error({"y": np.arange(3)}, {"y": np.arange(3)})


@pytest.mark.parametrize("spread", [0.05, 0.3, 0.8])
@pytest.mark.parametrize("count", [4, 30])
def test_the_bound_covers_unseen_inputs(spread, count):
    draws = np.exp(spread * np.random.default_rng(0).standard_normal((300, 2 * count + 40)))
    bounds = np.array([input_bound(list(row[:count]), list(row[count : 2 * count])) for row in draws])
    assert (draws[:, 2 * count :] <= bounds[:, None]).mean() >= 0.95
    assert np.median(bounds) < math.exp(3 * spread + 0.2)


def test_a_gap_between_prefills_and_steps_is_no_spread():
    errors, kinds = [0.1, 0.3] * 8, ["step", "prefill"] * 8
    assert 0.3 < stratified_bound(errors, kinds, 8) < 0.4 < stratified_bound(errors, [None] * 16, 8)


def test_bounds_at_the_extremes():
    assert input_bound([0, 0], [0]) == 0 and input_bound([1], [math.inf]) == math.inf
    assert input_bound([0, 1, 1, 1], [0, 0]) < 4
    assert mean_bound([1, 1, 1, 1]) < mean_bound([0, 0, 0, 4])
    assert rate_bound(0, 4) == 0.2 and 0.1 < rate_bound(0.1, 10_000) < 0.105


def test_the_summary_gives_both_measures():
    plain, by_cosine = (said(quantize(mlp(), metric=name), "int8") for name in (None, "cosine"))
    assert "by cosine" in plain["measures"].text and "by relative L2" in by_cosine["measures"].text
    assert "budget of 0.001" in by_cosine["result"].text
    measures = by_cosine["measures"].data
    assert measures["cosine"] == pytest.approx(measures["relative L2"] ** 2 / 2, rel=0.3)


def test_a_few_decisions_show_no_rate():
    feeds = [feed_for(mlp(), {"N": 1, "T": 2}, seed) for seed in range(8)]
    after = quantize(mlp(), samples=feeds, metric="top1")
    assert "quantize" not in after.rules and "hold 8 decisions" in said(after, "int8")["evidence"].text


@pytest.mark.parametrize(("share", "converted"), [(0.95, 0), (0.8, 2)])
def test_a_small_gain_is_not_worth_an_error(share, converted):
    assert optimize(mlp(), tune=5, timer=timer(share), verify=False)[1].tuning.converted == converted
