import numpy as np
import onnx
import pytest

from onnxopt.check.probes import before_saturation
from onnxopt.errors import BadInput
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.interface.io_layout import IoLayout
from onnxopt.options import Options
from tests.kit import assert_same, feed_for, model, rewrite, run, weights

NHWC = model(
    """(float[N,H,W,3] x, float[N,2] side) => (float[N,H,W,4] y, float[N,4] mean, float[N,2] echo) {
        s = Mul(x, half)  a = Transpose<perm=[0,3,1,2]>(s)  b = Conv(a, w)  c = Transpose<perm=[0,2,3,1]>(b)
        y = Sigmoid(c)  mean = ReduceMean<axes=[1,2], keepdims=0>(y)  echo = Neg(side) }""",
    w=weights(4, 3, 1, 1),
    half=0.5,
)


def declared(infos):
    return {i.name: [d.dim_param or d.dim_value for d in i.type.tensor_type.shape.dim] for i in infos}


def converted(proto):
    return rewrite(proto, target="portable", io_layout="nchw")


def test_images_become_channels_first_and_no_transpose_is_left():
    after = converted(NHWC)
    onnx.checker.check_model(after.proto, full_check=True)
    assert after.ops == ["Conv", "Sigmoid", "ReduceMean", "Neg"]
    assert declared(after.proto.graph.input) == {"x": ["N", 3, "H", "W"], "side": ["N", 2]}
    assert declared(after.proto.graph.output) == {"y": ["N", 4, "H", "W"], "mean": ["N", 4], "echo": ["N", 2]}
    feed = feed_for(NHWC, {"N": 2, "H": 6})
    y, *rest = run(NHWC, feed)
    got = run(after.proto, {**feed, "x": feed["x"].transpose(0, 3, 1, 2).copy()})
    assert_same([y.transpose(0, 3, 1, 2), *rest], got)


def test_model_that_is_channels_first_stays_so():
    once = converted(NHWC).proto
    assert converted(once).proto.graph == once.graph


def test_single_channel_behind_a_reshape():
    text = "(float[2,5,6,1] x) => (float[2,4,5,6] y) { a = Reshape(x, s)  y = Conv(a, w) }"
    after = converted(model(text, s=[2, 1, 5, 6], w=weights(4, 1, 1, 1)))
    assert declared([*after.proto.graph.input, *after.proto.graph.output]) == {
        "x": [2, 1, 5, 6],
        "y": [2, 4, 5, 6],
    }


def test_model_without_an_image_is_refused():
    with pytest.raises(BadInput, match="found no image"):
        converted(model("(float[N,2,3,4] x) => (float[N,2,3,4] y) { y = Relu(x) }"))


def test_check_sees_both_sides_and_samples_come_in_either_layout():
    conversion = IoLayout(Options(io_layout="nchw"))
    conversion.apply(load(Source(NHWC)))
    last = weights(1, 5, 6, 3)
    first = last.transpose(0, 3, 1, 2)
    for given in (first, last):
        np.testing.assert_array_equal(conversion.sample({"x": given})["x"], last)
    np.testing.assert_array_equal(conversion.feed({"x": last})["x"], first)
    outputs = conversion.outputs({"y": last, before_saturation("y"): last, "mean": last})
    assert [array.shape for array in outputs.values()] == [first.shape, first.shape, last.shape]
