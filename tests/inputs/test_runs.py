"""Whole runs on models whose inputs are hard to come by."""

import numpy as np

import onnxopt
from tests.kit import model, weights

SCALED = "(float[N,2] x) => (float[N,2] y) { a = Mul(x, k)  y = Mul(a, k) }"


def checked(proto, **options):
    return onnxopt.optimize(proto, tune=0, threads=1, **options).report.check


def test_extra_keys_are_left_out_with_a_note_and_few_samples_are_run():
    samples = [{"x": weights(rows, 2), "token_type_ids": np.zeros(3)} for rows in range(1, 33)]
    check = checked(model(SCALED, k=3.0), samples=samples)
    assert any("token_type_ids" in note for note in check.notes)
    rows = [each.shapes["x"][0] for each in check.inputs if not each.generated]
    assert len(rows) == 6 and min(rows) == 1


def test_bfloat16_inputs_and_outputs_are_checked():
    text = """(bfloat16[N,2] x) => (bfloat16[N,2] y) {
        f = Cast<to=1>(x)  a = Mul(f, k)  y = Cast<to=16>(a) }"""
    outcomes = [onnxopt.verify(model(text, k=2.0), model(text, k=k)).outcome for k in (2.0, 2.001, 2.5)]
    assert outcomes[:2] == ["same", "same"] and outcomes[2] != "same"


def test_a_detector_is_given_an_input_in_which_it_finds_something():
    text = """(float[1,20,4] x) => (int64[K,3] y) {
        top = ReduceMin<axes=[2], keepdims=0>(x)  scores = Unsqueeze(top, first)
        y = NonMaxSuppression(x, scores, most, overlap, least) }"""
    detector = model(text, first=[0], most=[5], overlap=[0.5], least=[250.0])
    assert onnxopt.verify(detector, detector).outcome == "same"


def test_where_no_input_is_found_the_note_says_how_to_give_one():
    text = "(int64[N,S] x) => (float[N,S] y) { n = Neg(x)  i = Sub(n, far)  y = Gather(table, i) }"
    [note] = checked(model(text, far=50, table=weights(3))).notes
    assert all(word in note for word in ("--shape", "--sample", "onnxopt record"))


def test_a_softmax_may_show_the_rounding_of_large_logits():
    text, w = (
        "(float[256,8] x) => (float[256,8] y) { a = MatMul(x, w)  y = Softmax(a) }",
        weights(8, 8, scale=20),
    )

    def compared(error):
        return onnxopt.verify(model(text, w=w), model(text, w=w + weights(8, 8, scale=error, seed=1)))

    assert compared(2e-4).check.largest_error > 1e-4
    assert compared(2e-2).outcome == "different"


def test_a_weight_inside_a_function_fixes_a_dim():
    text = """(float[N,C,T] x) => (float[] y) { y = local.Layer(x, w) }
        <domain: "local", opset_import: ["": 17]> Layer(a, k) => (b) { b = Conv(a, k) }"""
    proto = model(text, domains={"local": 1}, w=weights(2, 6, 3))
    assert onnxopt.verify(proto, proto).check.inputs[0].shapes == {"x": (1, 6, 128)}
