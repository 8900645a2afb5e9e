"""`--precision int8` from end to end. With `tune=0` no clock takes part in a choice."""

import re

import numpy as np
import onnx
import pytest

from onnxopt.check.compare import relative_l2
from onnxopt.errors import BadInput
from onnxopt.runtime.timer import Timer
from onnxopt.search.choices.search import ChoiceSearch
from onnxopt.search.deadline import Deadline
from onnxopt.search.int8 import search
from onnxopt.search.int8.unit import Form
from tests import kit
from tests.kit import FakeTimer, feed_for, model, rewrite, run, weights
from tests.search.networks import long_kernels, mlp, residual, samples

INT8_OPS = (b"MatMulIntegerToFloat", b"MatMulNBits", b"QLinearConv", b"DequantizeLinear")
DENSE_FORMS = [
    Form.PER_TENSOR,
    Form.SMOOTHED,
    Form.PER_TOKEN,
    Form.ROTATED,
    Form.ROTATED_PER_TOKEN,
    Form.BLOCKS,
]


def timer(share=0.5):
    """Any model with int8 in it takes this share of the time of one without."""
    return FakeTimer(lambda content, *_: 0.01 * (share if any(op in content for op in INT8_OPS) else 1))


def quantize(proto, **options):
    after = rewrite(proto, **{"precision": "int8", "samples": samples(proto), "timer": timer(), **options})
    onnx.checker.check_model(after.proto, full_check=True)
    return after


def optimize(proto, **options):
    return kit.optimize(
        proto, **{"precision": "int8", "samples": samples(proto), "timer": timer(), **options}
    )


def unseen_error(before, after, gain=1):
    feed = samples(before, 1, start=100, gain=gain)[0]
    pairs = zip(run(before, feed), run(after, feed, optimized=True), strict=True)
    return max(relative_l2(*pair) for pair in pairs)


def said(after, topic):
    return {subject: finding for (kind, subject), finding in after.journal.findings.items() if kind == topic}


def forms(after):
    return {name: finding.data["form"] for name, finding in said(after, "int8 layer").items()}


@pytest.mark.parametrize("form", DENSE_FORMS)
@pytest.mark.parametrize("opset", [11, 18])
def test_each_dynamic_form(only, form, opset):
    only(form)
    after = quantize(before := mlp(opset))
    assert forms(after) == {"a": form.name.lower(), "y": form.name.lower()}
    assert after.ops.count("MatMul") == 2 * form.rotates
    assert 0 < unseen_error(before, after.proto) < 0.03
    assert run(after.proto, {"x": np.zeros((1, 0, 96), np.float32)})[0].shape == (1, 0, 96)
    assert np.isfinite(run(after.proto, {"x": np.zeros((1, 3, 96), np.float32)})[0]).all()


def test_rotation_spreads_peaks_that_wander_between_channels(only):
    before = model(
        "(float[N,T,96] x) => (float[N,T,96] y) { p = Exp(x) y = MatMul(p, w) }", w=weights(96, 96)
    )
    errors = []
    for form in Form.SMOOTHED, Form.ROTATED:
        only(form)
        errors.append(unseen_error(before, quantize(before, max_error=1).proto))
    assert 0 < errors[1] < 0.7 * errors[0]


def test_a_sample_that_gives_next_to_nothing_does_not_veto():
    before = model("(float[N,T,96] x) => (float[N,T,96] y) { a = Add(x, c) r = Relu(a) m = MatMul(r, w) y = Sub(m, d) }",
                   c=1.0, w=(w := weights(96, 96)), d=w.sum(0))  # fmt: skip
    feeds = [*samples(before, 7), *samples(before, 1, gain=1e-3)]
    assert "quantize" in quantize(before, samples=feeds).rules


def test_gemm_keeps_its_settings():
    before = model(
        "(float[T,96] x) => (float[T,80] y) { y = Gemm<transB=1, alpha=0.5, beta=3.0>(x, w, c) }",
        w=weights(80, 96), c=weights(1, 80, scale=3),
    )  # fmt: skip
    assert 0 < unseen_error(before, quantize(before).proto) < 0.02


def test_smoothing_rescues_a_loud_channel():
    gain, w = np.where(np.arange(96) == 5, 200, 1), weights(96, 96)
    before = model(
        "(float[N,T,96] x) => (float[N,T,96] y) { y = MatMul(x, w) }",
        w=(w / gain[:, None]).astype(np.float32),
    )
    after = quantize(before, samples=samples(before, gain=gain), max_error=0.1)
    assert forms(after)["y"] in ("smoothed", "per_token")
    assert unseen_error(before, after.proto, gain) < 0.1


@pytest.mark.parametrize(("result", "is_free"), [("Add(q, k)", True), ("Sum(q, k, n)", False)])
def test_siblings_share_a_smoothing_that_the_norm_takes_in(only, result, is_free):
    only(Form.SMOOTHED)
    before = model(
        f"(float[N,T,96] x) => (float[N,T,96] y) {{ n = LayerNormalization(x, g, b) q = MatMul(n, w) k = MatMul(n, v) y = {result} }}",
        g=weights(96, scale=2), b=weights(96, seed=1), w=weights(96, 96), v=weights(96, 96, seed=1),
    )  # fmt: skip
    after = quantize(before, only=["cleanup"])
    assert after.ops.count("DynamicQuantizeLinear") == 1
    assert ("Mul" not in after.ops) == is_free
    assert 0 < unseen_error(before, after.proto) < 0.03


def test_a_region_hands_integers_on():
    after = quantize(before := residual(), max_error=0.08)
    assert after.ops.count("QLinearConv") == 3 and "Relu" not in after.ops
    assert 0 < unseen_error(before, after.proto) < 0.08


@pytest.mark.parametrize(
    "between",
    [
        "p = Relu(a)",
        "r = Relu(a) p = MaxPool<kernel_shape=[3], pads=[1,1]>(r)",
        "r = Conv(x, u) p = Add(r, a)",
    ],
)
def test_channels_are_equalized_between_convs_for_nothing(between):
    loud = np.where(np.arange(64) % 16, 1, 12).astype(np.float32)
    before = model(
        f"(float[N,64,12] x) => (float[N,64,8] y) {{ a = Conv(x, w) {between} y = Conv(p, v) }}",
        u=weights(64, 64, 3, seed=2) * loud[:, None, None],
        w=weights(64, 64, 3) * loud[:, None, None], v=weights(64, 64, 3, seed=1) / loud[:, None],
    )  # fmt: skip
    after = quantize(before)
    assert set(forms(after).values()) == {"static"} and "Mul" not in after.ops
    assert unseen_error(before, after.proto) < 0.04


@pytest.mark.parametrize(
    ("channels", "group", "settings"),
    [(6, 2, "strides=[2,1], dilations=[1,2]"), (8, 8, 'auto_pad="SAME_UPPER"')],
)
def test_grouped_convs(only, channels, group, settings):
    only(Form.STATIC)
    before = model(
        f"(float[N,{channels},9,9] x) => (float[N,8,H,W] y) {{ a = Conv<group={group}, {settings}>(x, w, b) y = Clip(a, low, high) }}",
        w=weights(8, channels // group, 3, 3), b=weights(8), low=0.0, high=6.0,
    )  # fmt: skip
    after = quantize(before)
    assert after.ops == ["QuantizeLinear", "QLinearConv", "DequantizeLinear"]
    assert unseen_error(before, after.proto) < 0.04


def test_a_region_whose_edges_cost_more_stays_in_fp32():
    before = model("(float[N,32,8,8] x) => (float[N,32,8,8] y) { y = Conv(x, w) }", w=weights(32, 32, 1, 1))
    after = quantize(before)
    assert after.ops == ["Conv"]
    assert "does not make it faster" in said(after, "int8")["result"].text


@pytest.mark.parametrize("make", [mlp, residual])
@pytest.mark.parametrize("opset", [11, 17])
def test_portable_is_plain_qdq(make, opset):
    after = quantize(before := make(opset), target="portable", max_error=0.1)
    assert set(after.ops) <= {
        "QuantizeLinear",
        "DequantizeLinear",
        *(n.op_type for n in before.graph.node),
        "Mul",
    }
    assert set(forms(after).values()) == {"static"}
    assert ("opset" in said(after, "int8")) == (opset < 13)
    assert 0 < unseen_error(before, after.proto) < 0.1


def test_the_budget_goes_to_the_layer_that_the_output_barely_feels():
    before = model(
        "(float[N,T,96] x, float[N,T,96] z) => (float[N,T,96] y) { loud = MatMul(x, w) a = MatMul(z, v) t = Relu(a) s = Mul(t, k) y = Add(loud, s) }",
        w=weights(96, 96), v=weights(96, 96, seed=1), k=0.05,
    )  # fmt: skip
    after = quantize(before, max_error=0.003, only=["cleanup"])
    assert forms(after)["loud"] == "fp32" != forms(after)["a"]
    assert 0 < unseen_error(before, after.proto) < 0.003
    curve = said(after, "int8 curve")["model"].data
    assert [point["layers"] for point in curve["points"] if point["chosen"]] == [1]
    assert curve["points"][-1]["layers"] == 2 and curve["points"][-1]["error"] > curve["budget"]


def test_a_budget_that_allows_nothing_is_told():
    after = quantize(mlp(), max_error=1e-5)
    assert set(forms(after).values()) == {"fp32"}
    assert "allows nothing" in said(after, "int8")["result"].text


@pytest.mark.parametrize("is_faster_alone", [False, True])
def test_nothing_slower_than_fp32_is_returned(is_faster_alone):
    fast, slow = timer(), timer(1.1)
    mixed = FakeTimer(lambda *seen: (fast if is_faster_alone and seen[2] else slow).seconds_of(*seen))
    _, report = optimize(mlp(), tune=5, timer=mixed, verify=False)
    assert report.tuning.converted == 0 and "MatMul" in report.after.ops
    assert any("int8 does not make it faster" in finding.text for finding in report.findings)


@pytest.mark.parametrize(("make", "layers"), [(mlp, {"a", "y"}), (residual, {"a", "c", "y"})])
def test_a_timed_search_quantizes_inside_the_budget(make, layers):
    result, report = optimize(before := make(), tune=60, max_error=0.08, timer=(counting := timer()))
    assert set(report.tuning.int8) == layers and report.tuning.converted == len(layers)
    assert not {"MatMul", "Conv", "com.microsoft.FusedConv"} & set(report.after.ops)
    assert not report.rollbacks and not report.faults and counting.now() > 0
    assert 1e-3 < unseen_error(before, result) < 0.08


def test_the_real_timer_gives_a_gain_for_each_form(monkeypatch):
    found = []
    monkeypatch.setattr(search.Int8Search, "best", lambda self: found.extend(self.costs.gains.items()))
    for make in mlp, residual:
        quantize(make(), tune=1, timer=Timer(kit.RUNTIME, 1), skip=["conv"])
    assert len(found) == 5 and all(list(gains) == list(unit.forms) for unit, gains in found)


def test_the_choices_that_int8_was_timed_with_are_kept_and_made_once():
    raced = []

    def seconds_of(content, feed, is_region):
        is_fast, is_int8 = b"GatherElements" in content, b"QLinearConv" in content
        raced.extend([] if is_region else [(is_fast, is_int8)])
        return 0.01 * (0.5 if is_fast else 1) * (0.1 if is_int8 else 1)

    options = {"tune": 60, "keep_fp32": ["a"], "max_error": 0.08, "verify": False}
    _, report = optimize(long_kernels(), timer=FakeTimer(seconds_of), **options)
    fast = {each.node: each for each in report.tuning.decisions if each.rule == "fast_convolution"}
    assert report.tuning.int8 == {"y": "static"} and fast["a"].chosen and not fast["y"].chosen
    assert {"GatherElements", "QLinearConv"} <= set(report.after.ops)
    # Once int8 has been tried, no model runs without the choice.
    assert all(is_fast for is_fast, _ in raced[raced.index((True, True)) :])


@pytest.mark.parametrize("make", [mlp, residual])
def test_the_searches_share_the_time_for_tuning(monkeypatch, make):
    spans = []
    for searcher in ChoiceSearch, search.Int8Search:

        def spend_it_all(self, *arguments, start=searcher.__init__):
            start(self, *arguments)
            deadline = next(each for each in arguments if isinstance(each, Deadline))
            clock.clock += max(0, deadline.seconds_left)
            spans.append(deadline.start + deadline.seconds)

        monkeypatch.setattr(searcher, "__init__", spend_it_all)
    optimize(make(), tune=1000, timer=(clock := timer()), max_error=0.08, keep_fp32=["y"], verify=False)
    assert len(spans) == 2 and 1000 <= max(spans) < 1010


def suggested(after):
    return float(re.search(r"--max-error (\S+) would allow", said(after, "int8")["result"].text)[1])


@pytest.mark.parametrize("make", [mlp, residual])
@pytest.mark.parametrize("tune", [0, 60])
def test_a_suggested_budget_delivers(make, tune):
    budget = suggested(quantize(make(), max_error=1e-5, tune=tune))
    assert "quantize" in quantize(make(), max_error=budget, tune=tune).rules
    assert "quantize" not in quantize(make(), max_error=budget / 4, tune=0).rules


def test_a_suggested_budget_delivers_though_the_layers_time_otherwise():
    budget = suggested(quantize(mlp(), max_error=1e-5, tune=60))
    fast, slow = timer(), timer(1.1)
    misleading = FakeTimer(lambda *seen: (slow if seen[2] else fast).seconds_of(*seen))
    assert "quantize" in quantize(mlp(), max_error=budget, tune=60, timer=misleading).rules


def test_a_suggested_budget_covers_the_samples_that_calibrate():
    before = mlp()
    feeds = samples(before)
    feeds[0]["x"][0, 0, 0] = 150  # It coarsens the scale of its own tensor only.
    budget = suggested(quantize(before, samples=feeds, max_error=1e-5))
    assert "quantize" in quantize(before, samples=feeds, max_error=budget).rules


def test_no_budget_is_suggested_for_a_gain_that_may_not_come_again():
    after = quantize(mlp(), max_error=1e-5, tune=60, timer=timer(0.97))
    assert "--max-error" not in said(after, "int8")["result"].text


def test_the_check_rests_on_samples_that_did_not_calibrate():
    before = mlp()
    feeds = [feed_for(before, {"N": 1, "T": 20 + seed}, seed) for seed in range(6)]
    check = optimize(before, samples=feeds)[1].check
    assert [each.shapes["x"][1] for each in check.inputs] == [21, 23, 25]
    assert 0 < check.largest_error < 0.05


def test_a_result_that_stays_in_fp32_gets_the_exact_check():
    assert any(each.generated for each in optimize(mlp(), max_error=1e-5)[1].check.inputs)


def test_a_result_over_the_budget_is_rolled_back(monkeypatch):
    monkeypatch.setattr(search.Int8Search, "_is_acceptable", lambda *_: True)
    result, report = optimize(before := mlp(), max_error=1e-4)
    assert report.rollbacks and unseen_error(before, result) < 1e-4
    assert report.tuning.converted == 0
    assert any("had to stay in fp32" in finding.text for finding in report.findings)


@pytest.mark.parametrize(
    ("batch", "words"), [(4, "1 to calibrate on and 1 to judge by"), (1, "both to calibrate and to judge")]
)
def test_one_sample_is_thin_evidence(batch, words):
    after = quantize(before := mlp(), samples=[feed_for(before, {"N": batch, "T": 24})])
    assert words in said(after, "int8")["evidence"].text
    assert unseen_error(before, after.proto) < 0.05


def test_a_metric_replaces_the_relative_error(tmp_path, monkeypatch):
    (tmp_path / "strict_metric.py").write_text(
        "def differs(want, got):\n    return float(abs(want['y'] - got['y']).max() > 0.01)\n"
    )
    monkeypatch.chdir(tmp_path)
    assert set(forms(quantize(mlp(), metric="strict_metric:differs")).values()) == {"fp32"}
    assert "fp32" not in forms(quantize(mlp(), metric=lambda want, got: 0.0, max_error=1e-9)).values()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"samples": []}, "numpy.savez"),
        ({"metric": "no_such_module:f"}, "Cannot load the metric"),
        ({"metric": "math:pi"}, "is no function"),
        ({"metric": lambda want: 0}, "two dicts"),
        ({"keep_fp32": ["aa"]}, "Did you mean 'a'"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(BadInput, match=words):
        quantize(mlp(), **options)


def test_an_old_opset_names_the_way_out():
    with pytest.raises(BadInput, match="--opset 13"):
        quantize(mlp(9))


@pytest.mark.parametrize(
    ("text", "constants", "options", "words"),
    [
        ("(float[T,96] x) => (float[T,96] y) { y = MatMul(x, w) }", {}, {"keep_fp32": ["MatMul"]}, "--keep-fp32"),
        ("(double[T,96] x) => (double[T,96] y) { y = MatMul(x, w) }", {"w": np.eye(96)[::-1] + 1}, {}, "not float32"),
        ("(float[96,T] x) => (float[T,96] y) { y = Gemm<transA=1>(x, w) }", {}, {}, "transposed"),
        ("(float[4,96] x) => (float[4,96] y) { y = Gemm(x, w, c) }", {"c": weights(4, 96)}, {}, "row to row"),
        ("(float[T,96] x) => (float[T,96] y) { l = Log(x) y = MatMul(l, w) }", {}, {}, "not finite"),
        ("(float[N,8,T] x) => (float[N,8,U] y) { y = ConvTranspose<group=2>(x, w) }", {"w": weights(8, 4, 3)}, {}, "no int8 kernel"),
    ],
)  # fmt: skip
def test_layers_that_stay_in_fp32_say_why(text, constants, options, words):
    after = quantize(model(text, **{"w": weights(96, 96), **constants}), **options)
    (finding,) = said(after, "int8 layer").values()
    assert words in finding.text and "quantize" not in after.rules


@pytest.mark.parametrize("make", [mlp, residual])
@pytest.mark.parametrize("target", ["ort-cpu", "portable"])
def test_a_second_run_changes_nothing(make, target):
    once = quantize(make(), target=target, max_error=0.1)
    assert quantize(once.proto, target=target, max_error=0.1).ops == once.ops
