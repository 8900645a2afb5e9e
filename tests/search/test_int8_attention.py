"""int8 for the two products of a long attention."""

import numpy as np
import pytest

from onnxopt.runtime.timer import Timer
from onnxopt.search.int8 import search
from onnxopt.search.int8.unit import Form
from tests.kit import RUNTIME, is_sound, model, run
from tests.search.test_int8 import forms, quantize, relative_l2, said

INPUTS = "float[N,2,T,24] q, float[N,2,24,S] k, float[N,2,S,8] v"


def attention(scores="s = Mul(a, c)", inputs=INPUTS, outputs="", opset=17):
    return model(
        f"""({inputs}) => (float[N,H,T,8] y {outputs}) {{
            a = MatMul(q, k) {scores} p = Softmax<axis=3>(s) y = MatMul(p, v) }}""",
        opset=opset, c=np.float32(0.3), mask=np.float32([0, -9] * 128),
    )  # fmt: skip


def feed(seed, batch=1, queries=256, keys=256, heads=2):
    """The keys and the values have a large part in common, as real ones do."""
    rng = np.random.default_rng(seed)
    shapes = {"q": (batch, 2, queries, 24), "k": (batch, heads, 24, keys), "v": (batch, heads, keys, 8)}
    offsets = {"q": 0, "k": 20, "v": 1}
    return {name: rng.standard_normal(shape, np.float32) + offsets[name] for name, shape in shapes.items()}


def quantized(proto, options=None, **sizes):
    return quantize(proto, samples=[feed(seed, **sizes) for seed in range(4)], **(options or {}))


@pytest.mark.parametrize("form", [Form.ATTENTION, Form.SCORES])
@pytest.mark.parametrize("opset", [11, 18])
def test_each_form_at_any_size(only, form, opset):
    only(form)
    after = quantized(before := attention(opset=opset))
    assert forms(after) == {"a": form.key, "y": form.key}
    assert after.ops.count("MatMulIntegerToFloat") == (4 if form is Form.ATTENTION else 2)
    sizes = (1, 256, 256), (3, 5, 301), (2, 1, 1), (0, 4, 4), (1, 0, 0), (2, 3, 0)
    broadcast = [feed(9, 3, 5, 7) | {name: feed(8, 1, 5, 7)[name]} for name in "qkv"]
    for inputs in filter(is_sound, [*(feed(9, *each) for each in sizes), *broadcast]):
        (want,), (got,) = run(before, inputs), run(after.proto, inputs, optimized=True)
        assert got.shape == want.shape and np.linalg.norm(got - want) <= 0.015 * np.linalg.norm(want)


def test_the_queries_go_in_pieces_that_fit_any_length(only, monkeypatch):
    only(Form.ATTENTION)
    monkeypatch.setattr("onnxopt.search.int8.attention._CACHED_SCORES", 100 * 256)
    after = quantized(before := attention())
    assert after.ops.count("Softmax") == 2 * 3
    for inputs in feed(9, 2, 1, 40), feed(9, 1, 100, 40), feed(9, 1, 700, 40):
        assert relative_l2(run(before, inputs)[0], run(after.proto, inputs, optimized=True)[0]) < 0.01


@pytest.mark.parametrize("form", [Form.ATTENTION, Form.SCORES])
def test_the_estimate_is_the_error_that_the_runtime_makes(only, form):
    only(form)
    after, inputs = quantized(before := attention()), feed(9)
    error = relative_l2(run(before, inputs)[0], run(after.proto, inputs, optimized=True)[0])
    assert said(after, "int8 layer")["y"].data["error"] == pytest.approx(error, rel=0.2)


@pytest.mark.parametrize(
    ("proto", "options", "sizes"),
    [
        (attention("s = Add(a, mask)"), {}, {}),
        (attention(outputs=", float[N,2,T,S] s"), {}, {}),
        (attention(inputs="float[N,2,T,24] q, float[N,1,24,S] k, float[N,1,S,8] v"), {}, {"heads": 1}),
        (attention(inputs=INPUTS.replace(",2,", ",H,")), {}, {}),
        (attention(), {}, {"queries": 16}),
        (attention(), {}, {"keys": 16}),
        (attention(), {"keep_fp32": ["Softmax"]}, {}),
        (attention(), {"target": "portable"}, {}),
    ],
    ids=["mask", "scores read", "shared keys", "open heads", "few queries", "few keys", "kept", "portable"],
)
def test_attentions_that_stay_in_fp32(proto, options, sizes):
    assert not forms(quantized(proto, options, **sizes))


def test_the_real_timer_times_both_forms(monkeypatch):
    found = []
    monkeypatch.setattr(search.Int8Search, "best", lambda self: found.extend(self.costs.gains.values()))
    quantized(attention(), {"tune": 1, "timer": Timer(RUNTIME, 1), "skip": ["attention"]})
    assert [set(gains) for gains in found] == [{Form.ATTENTION, Form.SCORES}]
