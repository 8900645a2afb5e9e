import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnxopt
from onnxopt.errors import BadInput
from tests.kit import assert_same, model, rewrite, run, weights

HALF = TensorProto.FLOAT16
TEXT = "(float[N,4] x) => (float[N,4] a, float[N,4] y) { a = MatMul(x, w)  y = Softmax(a) }"


def types(infos):
    return {info.name: info.type.tensor_type.elem_type for info in infos}


@pytest.mark.parametrize(("precision", "casts"), [("fp16", 0), ("fp32", 3)])
def test_callers_pass_and_get_half(precision, casts):
    before, x = model(TEXT, w=weights(4, 4)), weights(3, 4).astype(np.float16)
    after, report = onnxopt.optimize(before, precision=precision, io_precision="fp16", target="portable")
    onnx.checker.check_model(after, full_check=True)
    assert (types(after.graph.input), types(after.graph.output)) == ({"x": HALF}, {"a": HALF, "y": HALF})
    assert after.graph.output[0].type.tensor_type.shape == before.graph.output[0].type.tensor_type.shape
    assert [node.op_type for node in after.graph.node].count("Cast") == casts
    assert (report.check.method, report.rollbacks) == ("end to end", [])
    wanted = [result.astype(np.float16) for result in run(before, {"x": x.astype(np.float32)})]
    assert_same(wanted, run(after, {"x": x}))


def test_resize_scales_and_integers_keep_their_types():
    text = """(float[1,1,2,2] x, float[4] scales, int64[1] i) => (float[A,B,C,D] y, int64[1] j) {
        y = Resize(x, "", scales)  j = Neg(i)
    }"""
    sample = {"x": weights(1, 1, 2, 2), "scales": np.float32([1, 1, 2, 2]), "i": [1]}
    after = rewrite(model(text), precision="fp16", io_precision="fp16", samples=[sample])
    assert types(after.proto.graph.input) == {"x": HALF, "scales": TensorProto.FLOAT, "i": TensorProto.INT64}
    assert sorted(after.ops) == ["Neg", "Resize"]


@pytest.mark.parametrize(
    ("value", "message"), [(1e6, "input 'x' reaches 1e"), (1e3, "output 'y' reaches 1e")]
)
def test_interface_that_does_not_fit_half_is_refused(value, message):
    before = model("(float[2] x) => (float[2] y) { y = Mul(x, x) }")
    with pytest.raises(BadInput, match=message):
        onnxopt.optimize(before, io_precision="fp16", samples=[{"x": np.float32([1, value])}])


def test_the_original_is_judged_on_the_rounded_inputs():
    text = "(float[N,8] x) => (float[N,8] y) { s = Sin(x)  y = MatMul(s, w) }"
    check = onnxopt.optimize(model(text, w=weights(8, 8)), io_precision="fp16", tune=0).report.check
    assert (check.method, check.notes) == ("end to end", [])
