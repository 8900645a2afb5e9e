import numpy as np
import pytest

from tests.kit import check, feed_for, run, weights

SIZES = ({"N": 1, "H": 3, "W": 4}, {"N": 3, "H": 21, "W": 38}, {"N": 0, "H": 4, "W": 4})


def chosen(rule, text, variant="", *, fires=True, **parts):
    result = check(text, choose={rule: variant}, **{"sizes": SIZES, **parts})
    assert (rule in result.rules) == fires
    return result


@pytest.mark.parametrize("variant", ["16 channels by rows", "16 channels by columns"])
@pytest.mark.parametrize(
    "attributes", ["pads=[2,3,2,3]", "pads=[1,3,4,2], strides=[1,1]", "pads=[3,3,3,3], strides=[2,2]"]
)
def test_fold_pixels(variant, attributes):
    text = f"(float[N,3,H,W] x) => (float[N,2,?,?] y) {{ c = Conv<{attributes}>(x, w, b)  y = Sigmoid(c) }}"
    chosen("fold_pixels_into_channels", text, variant, w=weights(2, 3, 7, 7), b=weights(2))


def test_fold_pixels_in_one_dimension():
    text = "(float[N,3,W] x) => (float[N,1,W] y) { y = Conv<pads=[3,3]>(x, w) }"
    chosen("fold_pixels_into_channels", text, "16 channels by columns", w=weights(1, 3, 7))


def test_pixels_are_not_folded_before_opset_11():
    text = "(float[N,3,W] x) => (float[N,1,W] y) { y = Conv<pads=[3,3]>(x, w) }"
    variant = "16 channels by columns"
    chosen(
        "fold_pixels_into_channels",
        text,
        variant,
        w=weights(1, 3, 7),
        opset=9,
        fires=False,
        declines="opset 11",
    )


def test_dilated_axis_is_not_folded():
    text = "(float[N,3,W] x) => (float[N,1,W] y) { y = Conv<pads=[6,6], dilations=[2]>(x, w) }"
    chosen("fold_pixels_into_channels", text, "16 channels by columns", w=weights(1, 3, 7), fires=False)


@pytest.mark.parametrize(
    ("attributes", "kernel"),
    [
        ("strides=[2,2]", (2, 2)),
        ("strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]", (3, 3)),
        ("strides=[3,2], pads=[0,1,2,0], output_padding=[2,1]", (5, 4)),
        ("strides=[3,1], output_padding=[1,0]", (2, 3)),
    ],
)
def test_transposed_as_conv(attributes, kernel):
    text = f"(float[N,3,H,W] x) => (float[N,2,?,?] y) {{ c = ConvTranspose<{attributes}>(x, w, b)  y = Relu(c) }}"
    chosen("transposed_as_conv", text, w=weights(3, 2, *kernel), b=weights(2), sizes=SIZES[:2])


def test_transposed_as_conv_in_one_dimension():
    text = "(float[N,3,W] x) => (float[N,2,?] y) { y = ConvTranspose<strides=[8], pads=[4,4]>(x, w) }"
    chosen("transposed_as_conv", text, w=weights(3, 2, 16), sizes=SIZES[:2])


@pytest.mark.parametrize("rule", ["transposed_as_conv", "upsampling_as_gemm"])
@pytest.mark.parametrize(
    "attributes",
    ["dilations=[2,2]", "strides=[2,2], output_shape=[7,7]", 'strides=[2,2], auto_pad="SAME_UPPER"'],
)
def test_other_transposed_convs_stay(rule, attributes):
    text = f"(float[N,3,4,4] x) => (float[N,2,?,?] y) {{ y = ConvTranspose<{attributes}>(x, w) }}"
    chosen(rule, text, w=weights(3, 2, 2, 2), sizes=SIZES[:1], fires=False)


def test_upsampling_chain_is_put_in_place_once():
    text = """(float[N,3,H,W] x) => (float[N,2,?,?] y) {
        a = ConvTranspose<strides=[2,3]>(x, w, b)  r = Relu(a)
        c = Conv(r, v)  s = Tanh(c)
        y = ConvTranspose<strides=[2,2]>(s, u) }"""
    parts = {"w": weights(3, 4, 2, 3), "b": weights(4), "v": weights(5, 4, 1, 1), "u": weights(5, 2, 2, 2)}
    result = chosen("upsampling_as_gemm", text, **parts, sizes=SIZES[:2])
    assert (result.ops.count("Gemm"), result.ops.count("Transpose")) == (3, 3)


@pytest.mark.parametrize(
    ("kernel", "pads"),
    [((3, 3), [1, 1, 1, 1]), ((3, 5), [0, 0, 0, 0]), ((4, 2), [2, 0, 1, 1]), ((3, 3), [4, 3, 3, 4])],
)
@pytest.mark.parametrize("scales", [[1.0, 1.0, 2.0, 2.0], [1.0, 1.0, 4.0, 2.0]])
def test_conv_before_resize(kernel, pads, scales):
    text = f'(float[N,3,H,W] x) => (float[N,2,?,?] y) {{ r = Resize(x, "", scales)  c = Conv<pads={pads}>(r, w, b)  y = Relu(c) }}'
    chosen("conv_before_resize", text, scales=scales, w=weights(2, 3, *kernel), b=weights(2), sizes=SIZES[:2])


def test_conv_before_the_resized_parts_of_a_concat():
    text = """(float[N,3,2,3] a, float[N,1,8,12] b, float[N,2,4,6] c) => (float[N,2,8,12] y) {
        ra = Resize(a, "", four)  rc = Resize(c, "", two)  all = Concat<axis=1>(ra, b, rc)
        conv = Conv<pads=[1,1,1,1]>(all, w, bias)  y = Relu(conv) }"""
    scales = {"four": [1.0, 1.0, 4.0, 4.0], "two": [1.0, 1.0, 2.0, 2.0]}
    chosen("conv_before_resize", text, **scales, w=weights(2, 6, 3, 3), bias=weights(2), sizes=SIZES[:2])


@pytest.mark.parametrize(
    ("resize", "factor"),
    [
        ('Resize<mode="linear">', 2.0),
        ("Resize", 3.0),
        ("Resize", 2.5),
        ('Resize<nearest_mode="ceil">', 2.0),
        ('Resize<coordinate_transformation_mode="align_corners">', 4.0),
    ],
)
def test_other_resizes_stay(resize, factor):
    text = f'(float[N,3,H,W] x) => (float[N,2,?,?] y) {{ r = {resize}(x, "", scales)  y = Conv(r, w) }}'
    chosen(
        "conv_before_resize",
        text,
        scales=[1.0, 1.0, factor, factor],
        w=weights(2, 3, 3, 3),
        sizes=SIZES[:2],
        fires=False,
    )


def test_run_of_1d_convs_is_lifted_whole():
    text = """(float[N,4,W] x) => (float[N,4,W] y, float[N,4,W] r) {
        a = Conv<pads=[2,2], dilations=[2]>(x, w, b)  r = PRelu(a, slope)
        c = Conv<pads=[1,1], group=4>(r, v)  y = Add(c, x) }"""
    result = chosen(
        "conv_1d_as_2d", text, w=weights(4, 4, 3), b=weights(4), v=weights(4, 1, 3), slope=weights(4, 1)
    )
    assert result.ops.count("Unsqueeze") == 1
    assert result.ops.count("Squeeze") == 2


def test_residual_enters_the_blocked_layout_through_a_unit_conv():
    text = """(float[N,16,W] x) => (float[N,16,W] y) {
        c = Conv<pads=[1,1]>(x, w)  t = Tanh(c)  y = Add(t, x) }"""
    ops = ["Unsqueeze", "Conv", "Conv", "Tanh", "Add", "Squeeze"]
    assert sorted(chosen("conv_1d_as_2d", text, w=weights(16, 16, 3)).ops) == sorted(ops)


@pytest.mark.parametrize("opset", [11, 18])
def test_sibling_convs_merge_where_their_windows_agree(opset):
    text = """(float[N,3,H,W] x) => (float[N,2,?,?] y, float[N,4,?,?] z, float[N,2,?,?] other) {
        y = Conv(x, w, b)  other = Conv<strides=[2,2]>(x, u)  z = Conv(x, v) }"""
    parts = {
        "w": weights(2, 3, 3, 3),
        "b": weights(2),
        "v": weights(4, 3, 3, 3),
        "u": weights(2, 3, 3, 3, seed=1),
    }
    assert chosen("merge_sibling_convs", text, **parts, opset=opset, sizes=SIZES[:2]).ops.count("Conv") == 2


@pytest.mark.parametrize(("middle", "pads", "fires"), [(8, 0, True), (1, 0, False), (8, 1, False)])
def test_compose_convs(middle, pads, fires):
    text = f"(float[N,4,H,W] x) => (float[N,4,?,?] y) {{ a = Conv<pads=[1,1,1,1]>(x, w, b)  y = Conv<pads={[pads] * 4}>(a, v, c) }}"
    chosen(
        "compose_convs",
        text,
        w=weights(middle, 4, 3, 3),
        b=weights(middle),
        v=weights(4, middle, 1, 1),
        c=weights(4),
        fires=fires,
    )


SQUEEZE_EXCITE = """(float[N,3,%s] x) => (float[N,2,?,?] y) {
    a = Conv(x, w)  d = Conv<group=6, pads=[1,1,1,1]>(a, depthwise, b)
    p = GlobalAveragePool(d)  e = Conv(p, excite)  g = Sigmoid(e)  m = Mul(g, d)  y = Conv(m, v, c) }"""
BLOCK = {
    "w": weights(6, 3, 1, 1),
    "depthwise": weights(6, 1, 3, 3),
    "b": weights(6),
    "excite": weights(6, 6, 1, 1),
    "v": weights(2, 6, 1, 1),
    "c": weights(2),
}


def test_gate_into_weights():
    chosen("gate_into_weights", SQUEEZE_EXCITE % "H,W", **BLOCK, sizes=SIZES[:2])


def test_gate_into_weights_takes_an_empty_batch_under_the_runtimes_optimizations():
    result = chosen("gate_into_weights", SQUEEZE_EXCITE % "H,W", **BLOCK, sizes=SIZES[:1])
    feed = feed_for(result.proto, {"N": 0, "H": 5, "W": 6})
    assert run(result.proto, feed, optimized=True)[0].shape[0] == 0


@pytest.mark.parametrize(
    ("batch", "size", "fires"), [("2", "7,41", True), ("N", "7,41", False), ("2", "H,W", False)]
)
def test_gate_at_full_size(batch, size, fires):
    text = (SQUEEZE_EXCITE % size).replace("[N,", f"[{batch},")
    chosen("gate_at_full_size", text, **BLOCK, sizes=SIZES[:2], fires=fires)


def test_channels_are_padded_through_their_cluster():
    result = chosen("pad_channels", SQUEEZE_EXCITE % "H,W", "to 16", **BLOCK, sizes=SIZES[:2])
    assert [
        a.i for node in result.proto.graph.node for a in node.attribute if a.name == "group" and a.i > 1
    ] == [16]


def test_channels_of_an_output_are_not_padded():
    chosen(
        "pad_channels",
        "(float[N,3,H,W] x) => (float[N,6,H,W] y) { y = Conv(x, w) }",
        "to 8",
        w=BLOCK["w"],
        fires=False,
    )


IDS = [{"ids": [[-7, -4, -1, 0, 3, 4, 99]]}]


@pytest.mark.parametrize(("classes", "fires"), [([0, 1, 2, 3], True), ([1, 2, 3, 4], False)])
def test_comparison_as_lookup(classes, fires):
    text = """(int32[1,7] ids) => (float[1,7,3] y) {
        column = Unsqueeze(ids, last)  hits = Equal(column, classes)  hot = Cast<to=1>(hits)  y = MatMul(hot, w) }"""
    chosen(
        "comparison_as_lookup",
        text,
        last=[2],
        classes=np.int32(classes),
        w=weights(4, 3),
        sizes=IDS,
        fires=fires,
    )


@pytest.mark.parametrize(("values", "fires"), [([0.0, 1.0], True), ([0.1, 0.9], False)])
def test_one_hot_as_lookup(values, fires):
    text = "(int64[1,7] ids) => (float[1,7,3] y) { hot = OneHot(ids, depth, values)  y = MatMul(hot, w) }"
    chosen("one_hot_as_lookup", text, depth=4, values=values, w=weights(4, 3), sizes=IDS, fires=fires)


def test_upsampling_needs_a_gemm_without_bias():
    text = "(float[N,3,H,W] x) => (float[N,4,?,?] y) { y = ConvTranspose<strides=[2,2]>(x, w) }"
    check(
        text, w=weights(3, 4, 2, 2), opset=9, choose={"upsampling_as_gemm": ""}, declines="needs its input C"
    )


@pytest.mark.parametrize(
    ("count", "groups", "outputs", "fires"),
    [(18, 18, 18, True), (21, 1, 5, True), (20, 20, 20, False), (7, 1, 5, False), (18, 2, 18, False)],
)
def test_pad_one_conv(count, groups, outputs, fires):
    text = f"(float[N,{count},H,W] x) => (float[N,{outputs},?,?] y) {{ y = Conv<group={groups}>(x, w, b) }}"
    chosen("pad_one_conv", text, w=weights(outputs, count // groups, 3, 3), b=weights(outputs), fires=fires)
