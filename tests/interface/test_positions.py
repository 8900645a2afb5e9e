import onnx
import pytest

from onnxopt.errors import BadInput, CheckFailed
from onnxopt.interface.positions import ZeroPadding
from tests.kit import assert_same, feed_for, model, optimize, rewrite, run, weights
from tests.rules.test_trimming import SIZES, encoder

EVERY_TOKEN = encoder("y = Identity(h)", "N,S,64")


def test_zeros_at_padded_tokens_let_the_padding_be_cut():
    after, report = optimize(EVERY_TOKEN, zero_padding="keep")
    assert {"zero_padding", "trim_padding"} <= {
        each.rule for each in report.rewrites
    } and not report.rollbacks
    assert any(each.is_headline and "0 wherever keep" in each.text for each in report.findings)
    assert list(after.graph.output) == list(EVERY_TOKEN.graph.output)
    for sizes in SIZES:
        feed = feed_for(EVERY_TOKEN, sizes)
        assert_same(
            [run(EVERY_TOKEN, feed)[0] * (feed["keep"] != 0)[..., None].astype("f")], run(after, feed)
        )


def test_the_check_expects_the_zeros(monkeypatch):
    monkeypatch.setattr(ZeroPadding, "expected", lambda self, feed, outputs: outputs)
    with pytest.raises(CheckFailed):
        optimize(
            EVERY_TOKEN, zero_padding="keep", samples=[feed_for(EVERY_TOKEN, SIZES[0])], only=["cleanup"]
        )


HEAD = "(float[N,S,4] x) => (float[N,S,9] logits, float[N,S,4] t) { t = Tanh(x)  m = MatMul(t, w)  logits = Softmax(m) }"
MERGED = """(float[N,S,4] x, bool c) => (float[N,S,9] logits) {
    logits = If(c) <then_branch = a () => (float[N,S,9] p) { p = MatMul(x, w) },
                    else_branch = b () => (float[N,S,9] q) { t = Tanh(x)  q = MatMul(t, w) }> }"""


@pytest.mark.parametrize("text", [HEAD, MERGED])
def test_only_the_last_position_is_computed(text):
    before = model(text, w=weights(4, 9))
    after, report = optimize(before, last_position="logits")
    onnx.checker.check_model(after, full_check=True)
    assert not report.rollbacks and after.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    for condition in (True, False):
        feed = feed_for(before, {"N": 2, "c": condition})
        logits, *others = run(before, feed)
        assert_same([logits[:, -1:], *others], run(after, feed))
    graph = after.graph if text is HEAD else after.graph.node[-1].attribute[0].g
    ops = [node.op_type for node in graph.node]
    assert ops.index("Slice") < ops.index("MatMul")


@pytest.mark.parametrize(
    ("proto", "options", "message"),
    [
        (EVERY_TOKEN, {"zero_padding": "kep"}, "keep"),
        (EVERY_TOKEN, {"zero_padding": "x"}, "takes a mask"),
        (encoder(), {"zero_padding": "keep"}, "finds no float output"),
        (
            model("(float[N,S] x) => (float[N,S] y) { y = Tanh(x) }", opset=9),
            {"zero_padding": "x"},
            "--opset 11",
        ),
        (EVERY_TOKEN, {"last_position": "z"}, "output"),
        (model("(float[N] x) => (float[N] y) { y = Tanh(x) }"), {"last_position": "y"}, "computed output"),
    ],
)
def test_what_does_not_fit_is_refused(proto, options, message):
    with pytest.raises(BadInput, match=message):
        rewrite(proto, **options)


@pytest.mark.parametrize(
    ("length", "other", "node"),
    [("4", "N,4", "ReduceMean<axes=[1], keepdims=0>(h)"), ("S", "1,S,4", "ReduceMean<axes=[0]>(h)")],
    ids=["as wide as the text is long", "one row for the batch"],
)
def test_an_output_that_only_looks_like_tokens_is_not_zeroed(length, other, node):
    text = f"""(float[N,{length},4] x, int64[N,{length}] keep) => (float[N,{length},4] h, float[{other}] z) {{
        h = MatMul(x, w)  z = {node} }}"""
    before = model(text, w=weights(4, 4))
    feed = feed_for(before, {"N": 2, "S": 4, "keep": [[1, 1, 0, 0], [1, 0, 0, 0]]})
    h, z = run(rewrite(before, zero_padding="keep").proto, feed)
    assert not h[:, 2:].any()
    assert_same(run(before, feed)[1:], [z])


def test_a_branch_that_returns_one_value_twice_keeps_the_other_whole():
    text = """(float[N,S,4] x, bool c) => (float[N,S,9] logits, float[N,S,9] whole) {
        logits, whole = If(c) <
            then_branch = a () => (float[N,S,9] p, float[N,S,9] p) { p = MatMul(x, w) },
            else_branch = b () => (float[N,S,9] q, float[N,S,9] r) { q = MatMul(x, w)  r = Tanh(q) }> }"""
    before = model(text, w=weights(4, 9))
    after, _ = optimize(before, last_position="logits", verify=False)
    feed = feed_for(before, {"N": 2, "c": True})
    product = feed["x"] @ weights(4, 9)
    assert_same([product[:, -1:], product], run(after, feed))
