"""The measure of error, as `verify` and the lossy searches apply it."""

import numpy as np
import pytest

import onnxopt
from onnxopt.check.parts import joined_parts, quiet_parts
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from tests.kit import model, weights

F = np.float32
LIMITS = pytest.mark.parametrize("limits", [{}, {"max_error": 0.01}], ids=["exact", "lossy"])


def chain(body, signature="(float[N,8] x) => (float[N,8] y)", **constants):
    return model(f"{signature} {{ {body} }}", **constants)


def outcome(a, b, **options):
    return onnxopt.verify(a, b, **options).outcome


def test_parts_are_followed_through_moves_and_nested_joins():
    text = """(float[N,4,3,3] a, float[N,1,3,3] b, float[N,6,3,3] c) => (float[N,18,11] y) {
        rest = Concat<axis=1>(b, c)  all = Concat<axis=-3>(a, rest)  flat = Reshape(all, rows)
        levels = Concat<axis=2>(flat, flat)  y = Transpose<perm=[0,2,1]>(levels) }"""
    parts = joined_parts(load(Source(model(text, rows=[0, 11, 9]))).graph.outputs[0])
    spans = {(part.axis, part.indices[0], part.indices[-1]) for part in parts}
    assert spans == {(1, 0, 8), (1, 9, 17), (2, 0, 3), (2, 4, 4), (2, 5, 10)}


def test_a_column_is_quiet_only_if_it_is_so_in_every_result():
    results = [F([[500, 1, 2, 1e-3]]), F([[400, 300, 1, 2e-3]])]
    assert [part.indices for part in quiet_parts(results, None)] == [(2,), (3,)]


@LIMITS
def test_scores_beside_boxes_are_judged_on_their_own(limits):
    def head(gain):
        body = (
            "b = Mul(x, side)  l = Add(x, prior)  s = Sigmoid(l)  g = Mul(s, gain)  y = Concat<axis=1>(b, g)"
        )
        return chain(body, "(float[N,8] x) => (float[N,16] y)", side=6400.0, prior=1.0, gain=gain)

    result = onnxopt.verify(head(1.0), head(0.9), **limits)
    assert result.outcome == "different" and "indices 8 to 15 of axis 1" in result.problem


@LIMITS
def test_tiny_scores_beside_boxes_are_judged_before_they_saturate(limits):
    def head(prior):
        body = "t = Tanh(x)  b = Mul(t, side)  l = Add(t, prior)  s = Sigmoid(l)  y = Concat<axis=1>(b, s)"
        return chain(body, "(float[N,8] x) => (float[N,16] y)", side=640.0, prior=prior)

    assert outcome(head(-20.0), head(-25.0), **limits) == "different"


@LIMITS
def test_columns_of_another_scale_are_found_in_the_data(limits):
    w = weights(8, 8) * F(np.logspace(3, -4, 8))
    other = w * F([1] * 7 + [1.1])
    assert (
        outcome(chain("y = MatMul(x, w)", w=w), chain("y = MatMul(x, w)", w=other), **limits) == "different"
    )


@LIMITS
def test_a_column_of_rounding_noise_is_no_part(limits):
    body = "a = Mul(x, k)  b = Div(a, k)  kept = Mul(x, keep)  y = Sub(b, kept)"
    a, b = (chain(body, k=k, keep=F([0] * 6 + [1, 1])) for k in (3.7, 1.3))
    assert outcome(a, b, **limits) == "same"


@LIMITS
@pytest.mark.parametrize("mask", [-1e4, -1e9, float(np.finfo(F).min)])
def test_a_mask_hides_no_error_wherever_it_falls(limits, mask):
    body = "hidden = Greater(x, one)  s = Mul(x, k)  y = Where(hidden, mask, s)"
    a, b = (chain(body, one=0.5, k=k, mask=mask) for k in (1.0, 1.1))
    assert outcome(a, b, **limits) != "same"


def test_a_budget_holds_for_each_row():
    x = np.tile(weights(1, 8), (400, 1))
    x[7] *= -1
    a, b = (
        chain("y = Mul(x, k)", k=1.0),
        chain("s = Mul(x, sign)  r = Relu(s)  d = Mul(r, k)  y = Add(x, d)", sign=-np.sign(x[0]), k=0.1),
    )
    assert outcome(a, b, samples=[{"x": x}], max_error=0.02) == "different"
    assert outcome(a, b, samples=[{"x": x}], max_error=0.11) == "same"


def test_a_quiet_row_is_judged_against_the_usual_one():
    x = weights(5, 8, scale=1) * F([1, 1, 1e-4, 1, 1])[:, None]
    a, b = (chain("y = Add(x, k)", k=k) for k in (0.0, 1e-3))
    assert outcome(a, b, samples=[{"x": x}], max_error=0.01) == "same"


@LIMITS
def test_constant_outputs_prove_nothing(limits):
    body = "t = Tanh(x)  s = Sub(t, k)  r = Relu(s)  y = Gemm(r, w, bias)"
    a, b = (chain(body, k=2.0, w=weights(8, 8, seed=seed), bias=weights(8)) for seed in (0, 1))
    result = onnxopt.verify(a, b, **limits)
    assert result.outcome == "undecided" and "constant" in result.problem


def test_an_output_that_reads_no_data_may_be_constant():
    a = chain("s = Shape(x)  y = ConstantOfShape(s)")
    assert outcome(a, a) == "same"


@pytest.mark.parametrize(
    ("first", "second", "where"),
    [
        ("y = Relu(x)", "y = Clip(x, zero, six)", "pixels"),
        ("y = Neg(x)", "c = Max(x, low)  y = Neg(c)", "scale 30"),
        ("y = LayerNormalization<epsilon=1e-6>(x, g)", "y = LayerNormalization<epsilon=2e-6>(x, g)", "0.01"),
    ],
)
def test_other_scales_show_what_unit_noise_does_not(first, second, where):
    constants = {"zero": 0.0, "six": 6.0, "low": -6.0, "g": np.ones(8, F)}
    result = onnxopt.verify(chain(first, **constants), chain(second, **constants))
    assert result.outcome == "different" and where in result.problem


def test_the_order_of_outputs_counts():
    a, b = (
        chain("y = Relu(x)  z = Neg(x)", f"(float[8] x) => (float[8] {m}, float[8] {n})")
        for m, n in ("yz", "zy")
    )
    assert "order of outputs" in onnxopt.verify(a, b).problem


@LIMITS
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a = Mul(x, two)  y = HardSigmoid<alpha=0.25>(a)", "y = HardSigmoid<alpha=0.5>(x)"),
        ("a = Add(x, two)  y = HardSigmoid<alpha=0.125, beta=0.25>(a)", "y = HardSigmoid<alpha=0.125>(x)"),
        ("a = Min(x, half)  y = HardSigmoid<alpha=1.0>(a)", "y = HardSigmoid<alpha=1.0>(x)"),
        ("a = Add(x, mild)  y = Softmax(a)", "a = Add(x, harsh)  y = Softmax(a)"),
        ("y = Sigmoid(x)", "e = Exp(x)  s = Add(e, one)  y = Div(e, s)"),
    ],
    ids=["scale", "shift", "clip", "mask", "spelled out"],
)
def test_equal_models_may_differ_before_they_saturate(first, second, limits):
    last = F([0] * 7 + [1])
    constants = {"two": 2.0, "one": 1.0, "half": 0.5, "mild": -1e4 * last, "harsh": -1e9 * last}
    assert outcome(chain(second, **constants), chain(first, **constants), **limits) == "same"


def test_a_name_before_an_argmax_may_mean_another_value():
    signature = "(float[N,8] x) => (int64[N,1] y)"
    a, b = (chain("s = Mul(x, k)  y = ArgMax<axis=1>(s)", signature, k=k) for k in (1.0, 2.0))
    assert outcome(a, b) == "same"


def test_under_a_budget_only_a_near_tie_may_flip():
    signature, x = "(float[N,3] x) => (int64[N,1] y)", F([[1, 1.001, -2], [3, 0, 0]])
    a, near, far = (
        chain("s = Add(x, k)  y = ArgMax<axis=1>(s)", signature, k=F(k))
        for k in ([0] * 3, [0.002, 0, 0], [0, 0, 3.5])
    )
    assert outcome(a, near, samples=[{"x": x}], max_error=0.01) == "same"
    assert outcome(a, far, samples=[{"x": x}], max_error=0.01) == "different"


@pytest.mark.parametrize(("precision", "budget"), [("int8", 0.04), ("fp16", 0.001)])
def test_verify_accepts_what_a_search_accepted(precision, budget):
    text = """(float[N,64] x) => (float[N,72] y) {
        a = MatMul(x, u)  r = Relu(a)  b = MatMul(r, v)  boxes = Mul(b, side)
        l = MatMul(r, w)  scores = Sigmoid(l)  y = Concat<axis=1>(boxes, scores) }"""
    layers = {"u": weights(64, 256, scale=0.1), "v": weights(256, 8), "w": weights(256, 64, scale=0.1)}
    before = model(text, side=100.0, **layers)
    samples = [{"x": weights(16, 64, scale=1e-3 if seed == 3 else 1, seed=seed)} for seed in range(8)]
    after, report = onnxopt.optimize(before, precision=precision, max_error=budget, samples=samples, tune=0)
    assert report.check.largest_error > 1e-4
    assert outcome(before, after, samples=samples, max_error=budget) == "same"
    assert outcome(before, after, samples=samples, max_error=budget / 50) == "different"
