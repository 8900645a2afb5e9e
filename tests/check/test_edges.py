"""The check on inputs at the edges, and on rounding that a region magnifies."""

import numpy as np
import onnx.reference
import pytest

import onnxopt
from onnxopt.runtime.process import RuntimeLost, Session
from tests.kit import model, weights

FRAMES = "(float[N,T,4] x) => (float[N,?,4] y)"


@pytest.mark.parametrize(("axis", "shape"), [(0, "[0, "), (1, ", 0, 4]")])
def test_a_result_must_take_the_empty_input_that_the_original_takes(axis, shape):
    a = model(f"{FRAMES} {{ y = Neg(x) }}")
    body = f"first = Gather<axis={axis}>(x, zero)  none = Sub(first, first)  y = Sub(none, x)"
    result = onnxopt.verify(a, model(f"{FRAMES} {{ {body} }}", zero=[0]))
    assert result.outcome == "different" and "an empty input" in result.problem and shape in result.problem
    assert onnxopt.verify(model(f"{FRAMES} {{ {body} }}", zero=[0]), a)


def test_an_original_that_crashes_on_an_empty_input_is_still_checked(monkeypatch):
    def crashing(session, feed, *limits, run=Session.run):
        if any(data.size == 0 for data in feed.values()):
            session.runtime.stop()
            raise RuntimeLost("ONNX Runtime crashed")
        return run(session, feed, *limits)

    monkeypatch.setattr(Session, "run", crashing)
    report = onnxopt.optimize(model(f"{FRAMES} {{ i = Identity(x)  y = Neg(i) }}"), tune=0).report
    assert (report.check.method, report.rollbacks) == ("end to end", [])
    assert all(0 not in each.shapes["x"] for each in report.check.inputs)


def test_an_input_that_sets_a_size_is_not_scaled():
    text = """(float[1,1,4] x, float[5] counts) => (float[1,1,?] y) {
        total = ReduceProd<keepdims=1>(counts)  size = Abs(total)  whole = Cast<to=7>(size)
        repeats = Concat<axis=0>(ones, whole)  y = Tile(x, repeats) }"""
    proto = model(text, ones=[1, 1])
    sample = {"x": weights(1, 1, 4), "counts": np.float32([1, 2, 1, 1, 1])}
    assert onnxopt.verify(proto, proto, samples=[sample])


GRAM = """(float[N,64,4] x) => (float[N,4,4] y) {
    t = Transpose<perm=[0,2,1]>(x)  g = MatMul(t, x)  y = Div(g, count) }"""


def test_fp16_stays_finite_on_pixels_unless_samples_tell_the_range():
    pixels = {"x": np.full((1, 64, 4), 200, np.float32)}

    def is_finite(**options):
        half = onnxopt.optimize(model(GRAM, count=64.0), precision="fp16", **options).model
        with np.errstate(over="ignore"):
            return np.isfinite(onnx.reference.ReferenceEvaluator(half).run(None, pixels)[0]).all()

    assert is_finite()
    assert not is_finite(samples=[{"x": weights(1, 64, 4)}])


def test_rounding_that_a_softmax_magnifies_is_no_fault():
    text = """(float[1,32,16] x) => (float[1,2,32,8] y) { dead = vendor.Unknown(x)
        q = MatMul(x, wq)  p = MatMul(x, wk)  k = Add(p, bias)
        qh = Reshape(q, heads)  kh = Reshape(k, heads)
        qt = Transpose<perm=[0,2,1,3]>(qh)  kt = Transpose<perm=[0,2,3,1]>(kh)
        s = MatMul(qt, kt)  a = Softmax(s)  y = MatMul(a, qt) }"""
    layers = {"wq": weights(16, 16), "wk": weights(16, 16, seed=1), "bias": weights(16, scale=5000)}
    proto = model(text, domains={"vendor": 1}, heads=[1, 32, 2, 8], **layers)
    report = onnxopt.optimize(proto, tune=0).report
    assert "drop_key_bias" in {rewrite.rule for rewrite in report.rewrites} and not report.rollbacks
    assert report.check.method == "by region" and report.check.largest_error > 1e-4
