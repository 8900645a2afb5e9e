"""The sizes that stand for the samples."""

import numpy as np
import pytest

from onnxopt.inputs.feeds import Trial
from onnxopt.inputs.resizing import resized
from onnxopt.inputs.workload import Workload


def sizes(shares, label_of=lambda _: None, **settings):
    trials = [Trial({"x": np.zeros((1, n))}, {}, True, share=share) for n, share in shares.items()]
    workload = Workload.of(trials, lambda trial: trial.feed, label_of, **settings)
    return [(size.shapes["x"][1], pytest.approx(size.share), size.label) for size in workload.sizes]


def test_similar_sizes_are_one_and_the_first_sample_has_no_privilege():
    assert sizes({90: 0.2, 100: 0.5, 120: 0.3}) == [(100, 1, "")]


def test_distant_sizes_stand_apart_with_the_most_work_first():
    assert sizes({10: 0.5, 12: 0.3, 500: 0.2}) == [(500, 0.2, ""), (10, 0.8, "")]


def test_a_rare_size_counts_only_if_it_is_much_work():
    assert sizes({100: 0.98, 10: 0.02}) == [(100, 1, "")]
    assert sizes({100: 0.98, 2000: 0.02}) == [(100, 0.98, ""), (2000, 0.02, "")]


def test_no_more_than_three_sizes_unless_each_was_asked_for():
    shares = dict.fromkeys((4, 16, 64, 256, 1024), 0.2)
    assert len(sizes(shares)) == 3
    assert len(sizes(shares, keeps_every_size=True)) == 5


def test_a_decoders_phases_are_never_merged():
    found = sizes({2: 0.01, 1: 0.99}, lambda shapes: "prefill" if shapes["x"][1] > 1 else "decoding step")
    assert found == [(1, 0.99, "decoding step"), (2, 0.01, "prefill")]


def test_resizing_crops_and_repeats():
    feed = resized({"x": np.arange(6).reshape(2, 3), "past": np.ones((1, 0))}, {"x": (3, 2), "past": (1, 2)})
    assert feed["x"].tolist() == [[0, 1], [3, 4], [0, 1]]
    assert feed["past"].tolist() == [[0, 0]]
