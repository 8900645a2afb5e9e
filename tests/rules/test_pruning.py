import numpy as np
import pytest

from tests.kit import batchnorm, check, weights

ALONE = {"only": ["pruning"]}


def pruned(*shape, rows=(), columns=(), seed=0):
    array = weights(*shape, seed=seed)
    array[list(rows)] = 0
    array[:, list(columns)] = 0
    return array


def widths(result):
    """The first two dims of each layer's weights."""
    stored = {tensor.name: tuple(tensor.dims[:2]) for tensor in result.proto.graph.initializer}
    layers = ("Conv", "ConvTranspose", "Gemm", "MatMul")
    return [stored[node.input[1]] for node in result.proto.graph.node if node.op_type in layers]


def chain(body, last="Conv", **parts):
    """Two of six filters are zero. `body` computes m from a."""
    text = f"(float[N,3,H,W] x) => (float[N,2,?,?] y) {{ a = Conv(x, w, b)  {body}  y = {last}(m, v) }}"
    defaults = {"w": pruned(6, 3, 1, 1, rows=[1, 4]), "b": weights(6) + 1, "v": weights(2, 6, 3, 3)}
    return check(text, **{"options": ALONE, **defaults, **parts})


@pytest.mark.parametrize(
    ("body", "parts"),
    [
        ("m = Sigmoid(a)", {}),
        ("m = Clip(a, low, high)", {"low": 0.0, "high": 0.5}),
        ("m = PRelu(a, c)", {"c": weights(6, 1, 1), "b": -np.ones(6, np.float32)}),
        ("m = BatchNormalization(a, gamma, beta, mean, var)", batchnorm(6)),
        ("h = HardSigmoid(a)  m = Mul(a, h)", {}),
        ("m = MaxPool<kernel_shape=[2,2], pads=[1,1,0,0]>(a)", {}),
        ("m = AveragePool<kernel_shape=[2,2], pads=[1,1,0,0]>(a)", {}),
        ("m = Conv<group=6>(a, d, b)", {"d": weights(6, 1, 2, 2)}),
        ('m = Resize(a, "", c)', {"c": [1.0, 1.0, 2.0, 2.0]}),
        ("t = Transpose<perm=[0,2,3,1]>(a)  s = Add(t, b)  m = Transpose<perm=[0,3,1,2]>(s)", {}),
    ],
)
def test_constant_channels_go_into_the_next_bias(body, parts):
    found = widths(chain(body, **parts))
    assert (found[0], found[-1]) == ((4, 3), (2, 4))


@pytest.mark.parametrize(
    ("body", "last"),
    [
        ("m = Relu(a)", "Conv<pads=[1,1,1,1]>"),
        ("m = Pad(a, ring)", "Conv"),
        ("m = Conv<group=6, pads=[1,1,1,1]>(a, d)", "Conv"),
        ("m = AveragePool<kernel_shape=[2,2], pads=[1,1,0,0], count_include_pad=1>(a)", "Conv"),
    ],
)
def test_only_zeros_are_constant_under_padding(body, last):
    parts = {"b": [1.0, 0.0, 1.0, 1.0, 2.0, 1.0], "ring": [0, 0, 1, 1] * 2, "d": weights(6, 1, 3, 3)}
    assert widths(chain(body, last, **parts))[0] == (5, 3)


def test_only_zeros_are_constant_where_an_average_may_overhang_a_thin_image():
    body = "m = AveragePool<kernel_shape=[2,2], strides=[2,2], count_include_pad=1>(a)"
    parts = {"b": [1.0, 0.0, 1.0, 1.0, 2.0, 1.0], "v": weights(2, 6, 1, 1)}
    assert widths(chain(body, sizes=[{"H": 1}], **parts))[0] == (5, 3)


def test_unread_channels_go_with_their_filters():
    result = chain(
        "m = InstanceNormalization(a, b, b)", w=weights(6, 3, 1, 1), v=pruned(2, 6, 3, 3, columns=[0])
    )
    assert widths(result) == [(5, 3), (2, 5)]


def test_conv_transpose_reads_a_cluster():
    result = chain("m = Relu(a)", "ConvTranspose", v=weights(6, 2, 2, 2), b=[1.0, -1.0, 1.0, 1.0, 2.0, 1.0])
    assert widths(result) == [(5, 3), (5, 2)]


def test_residual_channel_must_be_dead_on_both_branches():
    body = "r = Conv(a, u)  m = Add(a, r)"
    assert widths(chain(body, u=pruned(6, 6, 1, 1, rows=[1, 2]))) == [(5, 3), (5, 5), (2, 5)]


def test_squeeze_and_excite():
    body = "p = GlobalAveragePool(a)  s = Conv(p, down)  e = Conv(s, up)  h = Sigmoid(e)  m = Mul(a, h)"
    result = chain(body, down=weights(3, 6, 1, 1), up=weights(6, 3, 1, 1), b=[1.0, 0.0, 1.0, 1.0, 2.0, 1.0])
    assert widths(result) == [(5, 3), (3, 5), (5, 3), (2, 5)]


def test_concat_keeps_the_channels_of_an_input():
    result = chain("m = Concat<axis=1>(x, a, a)", v=pruned(2, 15, 1, 1, columns=[0]))
    assert widths(result) == [(4, 3), (2, 11)]


@pytest.mark.parametrize("flatten", ["f = Flatten(a)", "t = Transpose<perm=[0,2,3,1]>(a)  f = Reshape(t, s)"])
def test_flatten_into_a_gemm(flatten):
    text = f"(float[N,3,2,2] x) => (float[N,5] y) {{ a = Conv(x, w, b)  {flatten}  y = Gemm<transB=1, alpha=0.5>(f, v) }}"
    parts = {"w": pruned(6, 3, 1, 1, rows=[1, 4]), "b": weights(6), "v": weights(5, 24), "s": [-1, 24]}
    assert widths(check(text, options=ALONE, **parts)) == [(4, 3), (5, 16)]


def test_feed_forward_block():
    text = "(float[N,S,4] x) => (float[N,S,4] y) { a = MatMul(x, w)  s = Add(a, b)  t = Tanh(s)  y = MatMul(t, v) }"
    result = check(text, w=pruned(4, 8, columns=[0, 1]), b=weights(8), v=pruned(8, 4, rows=[7]))
    assert widths(result) == [(4, 5), (5, 4)]


def test_one_channel_always_stays():
    assert widths(chain("m = Relu(a)", w=np.zeros((6, 3, 1, 1), np.float32))) == [(1, 3), (2, 1)]


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        ("m = Relu(a)", {"keep": ["m"]}, "m is kept"),
        (
            "s = Softmax<axis=1>(a)  r = Conv(s, u)  m = Conv(a, u)  z = Add(r, m)",
            {"keep": ["z"]},
            "s (Softmax)",
        ),
        ("m = Relu(a)", {"target": "ort-cpu"}, "whole blocks"),
    ],
)
def test_cut_declines(body, options, reason):
    result = chain(body, u=weights(6, 6, 1, 1), options={**ALONE, **options}, declines=reason)
    assert widths(result)[0] == (6, 3)


def test_grouped_conv_keeps_its_channels():
    assert widths(chain("m = Conv<group=2>(a, d)", d=weights(6, 3, 1, 1)))[0] == (6, 3)


def test_whole_blocks_are_left_for_onnxruntime():
    parts = {"w": pruned(48, 3, 1, 1, rows=range(25)), "b": weights(48), "v": weights(2, 48, 1, 1)}
    assert widths(chain("m = Relu(a)", options={**ALONE, "target": "ort-cpu"}, **parts)) == [(32, 3), (2, 32)]


def test_concat_of_whole_blocks_is_not_broken():
    parts = {"w": pruned(24, 3, 1, 1, rows=range(10)), "b": weights(24), "u": weights(24, 3, 1, 1)}
    body, options = "c = Conv(x, u)  m = Concat<axis=1>(a, c)", {**ALONE, "target": "ort-cpu"}
    chain(body, v=weights(2, 48, 1, 1), options=options, declines="would not suit", **parts)


def test_share_of_zeros_is_reported():
    finding = chain("m = Relu(a)").journal.findings["zero weights", "a"]
    assert finding.data == {"weights": 18, "zeros": 6, "channels": 6, "dead_channels": 2}
    assert not chain("m = Relu(a)", w=weights(6, 3, 1, 1)).journal.findings


def test_channels_that_pass_a_depthwise_conv_as_its_batch():
    text = """(float[2,2,2,3] x) => (float[2,2,2,5] y) {
        a = MatMul(x, w)  t = Transpose<perm=[3,1,2,0]>(a)  c = Conv<group=2>(t, d, b)
        r = Transpose<perm=[3,1,2,0]>(c)  y = MatMul(r, v) }"""
    parts = {"d": weights(2, 1, 1, 1), "b": weights(2), "v": weights(2, 5)}
    assert not check(text, w=pruned(3, 2, columns=[0]), options=ALONE, **parts).rules


@pytest.mark.parametrize(("length", "width"), [("T", 6), ("5", 4)])
def test_the_mean_of_no_rows_is_not_the_level_of_a_channel(length, width):
    text = f"""(float[N,{length},4] x) => (float[N,3] y) {{
        a = MatMul(x, w)  s = Add(a, b)  m = ReduceMean<axes=[1], keepdims=0>(s)  y = MatMul(m, v) }}"""
    parts = {"w": pruned(4, 6, columns=[1, 4]), "b": weights(6) + 2, "v": weights(6, 3)}
    assert widths(check(text, options=ALONE, sizes=[{"T": 0}, {"T": 2}], **parts))[0] == (4, width)


def test_channels_that_are_the_batch_of_a_grouped_conv():
    text = """(float[6,3] x) => (float[6,2] y) {
        a = MatMul(x, w)  t = Transpose(a)  s = Reshape(t, split)  c = Conv<group=2>(s, k)
        j = Reshape(c, join)  u = Transpose(j)  y = MatMul(u, v) }"""
    parts = {"w": weights(3, 5), "k": weights(2, 1, 1), "v": pruned(5, 2, rows=[0, 3])}
    result = check(text, options=ALONE, split=[5, 2, 3], join=[5, 6], **parts)
    assert (widths(result)[0], result.attribute("Conv", "group")) == ((3, 3), 2)
