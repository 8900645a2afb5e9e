import numpy as np
import onnx
import pytest

from onnxopt.errors import BadInput
from tests.kit import check, model, not_on_the_oldest_runtime, rewrite, weights

CONSTANTS = {
    "up": [1.0, 1.0, 1.5, 2.0],
    "down": [1.0, 1.0, 0.6, 0.5],
    "mixed": [1.0, 1.0, 0.5, 2.0],
    "one": [1],
    "two": [2],
    "last": [-1],
    "low": 0.5,
    "lows": [0.5],
    "pads": [0] * 7 + [2],
    "dims": [-1, 4, 4, 9],
    "g2": weights(2),
    "g4": weights(4),
    "g6": weights(6),
    "boxes": [[0.0, 1.0, 4.0, 5.0]],
    "first": [0],
    "grid": weights(1, 2, 2, 2),
    "places": np.zeros((1, 1, 1, 1), np.int64),
    "update": weights(1, 1, 1, 1),
}
BRANCH = "then_branch = a () => (float[] p) { p = ReduceMax<axes=[1]>(x) }, else_branch = b () => (float[] q) { q = Neg(x) }"


def graph(nodes, opset, functions=""):
    text = f"(float[N,4,6,6] x) => (float[?,?,?,?] y) {{ {nodes} }} {functions}"
    return model(text, opset=opset, domains={"com.microsoft": 1, "local": 1}, **CONSTANTS)


@pytest.mark.parametrize(
    ("nodes", "old", "new"),
    [
        ("y = Softmax(x)", 11, 13),
        ("y = Softmax<axis=1>(x)", 13, 11),
        ("y = LogSoftmax(x)", 13, 9),
        ("y = Upsample<scales=[1.0,1.0,2.0,2.0]>(x)", 7, 18),
        ('y = Upsample<mode="linear">(x, up)', 9, 11),
        ("y = Resize(x, down)", 10, 13),
        ('y = Resize(x, "", up)', 18, 11),
        ('y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", up)', 13, 9),
        ("y = ReduceMean<axes=[1]>(x)", 11, 18),
        ("y = ReduceMean<noop_with_empty_axes=1>(x, last)", 18, 9),
        ("y, z = Split<axis=1>(x)", 11, 18),
        ("p = Pad(x, pads)  a, b, y = Split<axis=3, num_outputs=3>(p)", 18, 13),
        ("s = Shape<start=-2>(x)  f = Cast<to=1>(s)  m = ReduceMax(f)  y = Div(x, m)", 17, 13),
        ("y = Reshape<allowzero=1>(x, dims)", 18, 13),
        ("y = Clip<min=0.5>(x)", 9, 13),
        ('y = Clip(x, "", low)', 13, 9),
        ("y = Clip(x, lows)", 13, 9),
        ("y = Pad<pads=[0,0,0,0,0,0,0,2], value=3.0>(x)", 9, 19),
        ("y = Pad(x, pads, low)", 18, 10),
        ("y = Slice(x, one, last, last, one)", 13, 9),
        ("y, i = TopK<k=2>(x)", 9, 11),
        ("y, i = TopK(x, two)", 11, 9),
        ("y = Dropout(x, low)", 13, 10),
        ("y = Scatter(x, places, update)", 9, 13),
        ("y = RoiAlign(x, boxes, first)", 13, 16),
        ('y = GridSample<mode="bicubic">(x, grid)', 16, 20),
        ("q = QuantizeLinear(x, low)  y = DequantizeLinear(q, low)", 19, 11),
        ("y = LayerNormalization(x, g6)", 17, 11),
        pytest.param(
            "y = LayerNormalization<axis=2>(x, g6, g6)",
            17,
            13,
            marks=not_on_the_oldest_runtime("fails on the original"),
        ),
        pytest.param(
            "n, m, i = LayerNormalization<axis=-2>(x, g6)  p = Mul(n, i)  y = Add(p, m)",
            17,
            9,
            marks=not_on_the_oldest_runtime("fails on the original"),
        ),
        ("y = Gelu(x)", 20, 13),
        ("y = HardSwish(x)", 14, 11),
        ("y = GroupNormalization<num_groups=2>(x, g2, g2)", 18, 21),
        ("y = GroupNormalization<num_groups=2>(x, g4, g4)", 21, 17),
        ("a = Relu(x)  y = com.microsoft.Gelu(a)", 13, 21),
        (f"m = ReduceMax<keepdims=0>(x)  c = Greater(m, low)  y = If(c) <{BRANCH}>", 13, 21),
    ],
)
def test_the_meaning_is_kept(nodes, old, new):
    before = graph(nodes, old)
    after = check(before, options={"opset": new, "only": ["cleanup"]}, sizes=[{"N": 1}]).proto
    assert after.opset_import[0].version == new
    assert after.ir_version >= onnx.helper.find_min_ir_version_for(after.opset_import[:1])


def test_functions_are_converted_too():
    body = '<domain: "local", opset_import: ["": 11]> F (v) => (r) { r = Softmax(v) }'
    assert not check(graph("y = local.F(x)", 11, body), options={"opset": 18}).proto.functions


@pytest.mark.parametrize(
    ("nodes", "old", "new", "message"),
    [
        ("y = Sin(x)", 13, 99, "takes a number from 7"),
        ("y = Trilu(x)", 14, 13, "Trilu node 'y' .* does not exist there"),
        ("y = Slice(x, first, last, last, two)", 13, 9, "cannot have steps"),
        ("m = ReduceMax<keepdims=0>(x)  y = Clip(x, m)", 13, 9, "min must be constant"),
        ('y = Pad<mode="wrap">(x, pads)', 19, 18, "mode=wrap"),
        ('y = Resize(x, "", up)', 13, 10, "samples in a way"),
        ("y = Resize(x, mixed)", 10, 11, "nearest_mode"),
        ("i = Cast<to=6>(x)  r = Relu(i)  y = Cast<to=1>(r)", 14, 13, "does not take"),
        ("y = Max(x, low)", 13, 7, "does not broadcast"),
    ],
)
def test_what_cannot_be_written_is_named(nodes, old, new, message):
    with pytest.raises(BadInput, match=message):
        rewrite(graph(nodes, old), opset=new)


def test_a_lone_axis_becomes_a_list():
    text = "(float[N,4] x) => (float[N,1,4] y) { y = Unsqueeze(x, axis) }"
    assert check(text, axis=1, options={"opset": 11}).attribute("Unsqueeze", "axes") == [1]


@pytest.mark.parametrize(
    ("node", "old", "new"),
    [
        ("Softmax<axis=1>(x)", 11, 13),
        ("LogSoftmax<axis=2>(x)", 11, 14),
        ("Softmax<axis=1>(x)", 13, 11),
        ("LayerNormalization(x, g6)", 17, 13),
    ],
)
def test_empty_inputs_stay_possible(node, old, new):
    text = f"(float[N,S,T,6] x) => (float[N,S,T,6] y) {{ y = {node} }}"
    sizes = [{}, {"N": 0}, {"S": 0}, {"T": 0}]
    check(text, opset=old, g6=weights(6), options={"opset": new}, sizes=sizes)
