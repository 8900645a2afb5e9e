import numpy as np
import pytest

from onnxopt.rules.conv.bilinear import direct, fourier, winograd
from onnxopt.rules.conv.methods import METHODS
from tests.kit import assert_same, batchnorm, check, feed_for, is_sound, model, rewrite, run, weights

# From less than one tile to several strips, and an empty batch.
SIZES = (
    {"N": 1, "H": 1, "W": 2},
    {"N": 3, "H": 9, "W": 14},
    {"N": 2, "H": 70, "W": 75},
    {"N": 0, "H": 4, "W": 4},
)


FOR_LONG_KERNELS = ("FFT 32", "FFT 64", "Winograd 10")


def fast(text, variant, **parts):
    result = check(text, choose={"fast_convolution": variant}, **{"sizes": SIZES, **parts})
    assert "fast_convolution" in result.rules
    return result


@pytest.mark.parametrize(
    "algorithm",
    [
        winograd(4, 3),
        winograd(6, 3),
        winograd(8, 5),
        winograd(6, 2),
        winograd(7, 3),
        winograd(9, 3),
        winograd(10, 7),
        fourier(16, 7),
        fourier(32, 11),
        direct(3),
    ],
)
def test_algorithm_is_a_correlation(algorithm):
    x, w = weights(algorithm.span).astype(float), weights(algorithm.kernel.shape[1]).astype(float)
    result = algorithm.result @ ((algorithm.kernel @ w) * (algorithm.data @ x))
    np.testing.assert_allclose(result, np.correlate(x, w), atol=1e-11)


@pytest.mark.parametrize("variant", [name for name in METHODS if name.split(",")[0] not in FOR_LONG_KERNELS])
def test_every_method_at_every_size(variant):
    text = "(float[N,3,H,W] x) => (float[N,4,H,W] y) { c = Conv<pads=[1,1,1,1]>(x, w, b)  y = Relu(c) }"
    fast(text, variant, w=weights(4, 3, 3, 3), b=weights(4))


@pytest.mark.parametrize(
    "variant", [f"Winograd 6{form}" for form in ("", ", strips", ", weights first", ", in blocks")]
)
@pytest.mark.parametrize(
    ("attributes", "kernel"),
    [
        ("pads=[4,0,0,6], dilations=[2,3]", (3, 2)),
        ("pads=[0,2,0,2]", (1, 5)),
        ("pads=[3,1,2,0]", (4, 1)),
        ('auto_pad="SAME_LOWER"', (2, 4)),
    ],
)
def test_any_padding_and_dilation(variant, attributes, kernel):
    text = f"(float[N,2,H,W] x) => (float[N,3,?,?] y) {{ y = Conv<{attributes}>(x, w, b) }}"
    fast(text, variant, w=weights(3, 2, *kernel), b=weights(3))


@pytest.mark.parametrize("opset", [11, 13, 22])
@pytest.mark.parametrize(
    "variant",
    ["FFT 32", "FFT 64, strips", "FFT 16, weights first", "FFT 16, in blocks", "Winograd 10, strips"],
)
def test_wide_dilated_1d_kernel(variant, opset):
    text = "(float[N,4,W] x) => (float[N,5,W] y) { y = Conv<pads=[12,12], dilations=[3]>(x, w) }"
    fast(
        text, variant, w=weights(5, 4, 9), opset=opset, ir=10, sizes=({"N": 2, "W": 1}, {"N": 1, "W": 12001})
    )


CHAIN = """(float[N,2,H,W] x) => (float[N,2,H,W] y) {
    a = Conv<pads=[1,1,1,1]>(x, w, b)  r = %s  y = Conv<pads=[1,1,1,1]>(r, w2, b) }"""
CHAIN_WEIGHTS = {"w": weights(2, 2, 3, 3), "w2": weights(2, 2, 3, 3, seed=1), "b": weights(2), "one": 1.0}


@pytest.mark.parametrize("activation", ["Relu(a)", "Sigmoid(a)", "Clip(a, one)", "Max(one, a)"])
def test_chain_pads_with_zeros_whatever_the_activation_makes_of_zero(activation):
    fast(CHAIN % activation, "Winograd 6, strips", **CHAIN_WEIGHTS)


def test_chain_changes_layout_only_at_its_ends():
    assert fast(CHAIN % "Relu(a)", "Winograd 6, strips", **CHAIN_WEIGHTS).ops.count("Transpose") == 2


@pytest.mark.parametrize("variant", ["Winograd 8", "Winograd 8 by rows, strips"])
def test_file_does_not_grow_with_the_transformed_weights(variant):
    before = model("(float[N,64,H,W] x) => (float[N,64,?,?] y) { y = Conv(x, w) }", w=weights(64, 64, 3, 3))
    after = rewrite(before, choose={"fast_convolution": variant}).proto
    assert after.ByteSize() < 1.1 * before.ByteSize()
    feed = feed_for(before, {"N": 1, "H": 20, "W": 20})
    assert_same(run(before, feed), run(after, feed, optimized=True))


@pytest.mark.parametrize(
    ("attributes", "shape", "settings", "reason"),
    [
        ("<strides=[2,2]>", (2, 2, 3, 3), {}, ""),
        ("<group=2>", (2, 1, 3, 3), {}, ""),
        ("", (2, 2, 4, 4), {}, ""),
        ("", (2, 2, 3, 3), {"opset": 10}, "opset 11"),
        ("", (2, 2, 3, 3), {"options": {"low_memory": True}}, "--low-memory"),
    ],
)
def test_declines(attributes, shape, settings, reason):
    text = f"(float[N,2,H,W] x) => (float[N,2,?,?] y) {{ y = Conv{attributes}(x, w) }}"
    check(
        text,
        choose={"fast_convolution": "Winograd 4"},
        w=weights(*shape),
        becomes=["Conv"],
        declines=reason,
        **settings,
    )


BY_ROWS = ["Winograd 7 by rows", "Winograd 8 by rows, strips"]


@pytest.mark.parametrize("variant", BY_ROWS)
@pytest.mark.parametrize(
    ("attributes", "kernel", "opset"),
    [("pads=[4,0,2,2], dilations=[3,2]", (3, 2), 11), ("pads=[0,0,4,0]", (5, 1), 22)],
)
def test_rows_with_any_padding(variant, attributes, kernel, opset):
    text = f"(float[N,17,H,W] x) => (float[N,3,?,?] y) {{ y = Conv<{attributes}>(x, w, b) }}"
    fast(text, variant, w=weights(3, 17, *kernel), b=weights(3), opset=opset, ir=10)


@pytest.mark.parametrize("attributes", ["pads=[2,1,2,1]", "pads=[1,3,1,0]"])
def test_rows_need_pixels(attributes):
    text = f"(float[N,2,H,W] x) => (float[N,2,?,?] y) {{ y = Conv<{attributes}>(x, w) }}"
    check(text, choose={"fast_convolution": BY_ROWS[0]}, w=weights(2, 2, 3, 3), becomes=["Conv"])


@pytest.mark.parametrize(("variant", "opset"), [("Winograd 4", 11), ("Winograd 4, strips", 17)])
def test_tiles_make_an_image_of_padding_alone(variant, opset):
    text = "(float[N,2,H,W] x) => (float[N,2,?,?] y) { y = Conv<pads=[2,2,2,2]>(x, w, b) }"
    fast(text, variant, w=weights(2, 2, 3, 3), b=weights(2), opset=opset, sizes=[{"H": 0}, {"N": 0}, {}])


BLOCK = """(float[N,2,H,W] x) => (float[N,2,H,W] y) {
    a = Conv<pads=[1,1,1,1]>(x, w, b)  s = Sigmoid(a)  silu = Mul(a, s)
    c = Conv<pads=[1,1,1,1]>(silu, w2, b)  p = PRelu(c, slope)  sum = Add(p, silu)
    n = BatchNormalization(sum, gamma, beta, mean, var)  both = Concat<axis=1>(n, x)
    y = Conv<pads=[1,1,1,1]>(both, w3) }"""
BLOCK_WEIGHTS = {**CHAIN_WEIGHTS, **batchnorm(2), "slope": weights(2, 1, 1), "w3": weights(2, 4, 3, 3)}


@pytest.mark.parametrize(
    "variant", [*BY_ROWS, "Winograd 6, strips", "Winograd 4, weights first", "Winograd 4, in blocks"]
)
def test_chain_through_activations_residuals_and_concats(variant):
    result = fast(BLOCK, variant, **BLOCK_WEIGHTS)
    assert result.rules.count("fast_convolution") == 3
    if "by rows" in variant:
        values = {output for node in result.proto.graph.node for output in node.output}
        assert values.isdisjoint({"silu", "n", "both"})


@pytest.mark.parametrize(
    "tail",
    [
        "r = Relu(a)  y = Add(r, plane)",
        "r = Relu(a)  m = ReduceMean<axes=[1]>(x)  y = Mul(r, m)",
        "r = Relu(a)  c = Softmax<axis=1>(r)  y = Add(r, c)",
        "r = Tanh(a)  c = Softmax<axis=1>(a)  y = Add(r, c)",
    ],
)
def test_epilogue_ends_before_what_tiles_cannot_do(tail):
    text = f"(float[1,2,5,2] x) => (float[1,2,5,2] y) {{ a = Conv<pads=[1,1,1,1]>(x, w, b)  {tail} }}"
    assert fast(text, BY_ROWS[1], plane=weights(2), sizes=({},), **CHAIN_WEIGHTS).ops[-1] in ("Add", "Mul")


def test_rows_run_in_the_blocked_layout_with_any_batch():
    before = model(BLOCK, **BLOCK_WEIGHTS)
    after = rewrite(before, choose={"fast_convolution": BY_ROWS[1]}).proto
    for feed in filter(is_sound, (feed_for(before, size) for size in SIZES)):
        assert_same(run(before, feed), run(after, feed, optimized=True))


@pytest.mark.parametrize("variant", BY_ROWS)
def test_rows_take_their_channel_count_from_the_weights(variant):
    text = "(float[N,C,H,W] x) => (float[N,2,?,?] y) { y = Conv(x, w) }"
    fast(text, variant, w=weights(2, 5, 3, 3), sizes=({"N": 2, "C": 5, "H": 9, "W": 4},))


@pytest.mark.parametrize(
    ("attributes", "more", "is_inside"),
    [
        ("pads=[4,1,3,1]", "", True),
        ("pads=[9,0,5,2], strides=[2,3], dilations=[2,1]", "", True),
        ("pads=[4,2,4,2]", "", False),
        ("pads=[4,1,3,1]", ", float[N,16,H,W] r", False),
    ],
)
def test_a_first_conv_runs_inside_the_strips(attributes, more, is_inside):
    text = f"""(float[N,3,H,W] x) => (float[N,2,?,?] y {more}) {{
        a = Conv<{attributes}>(x, w, b)  s = Sigmoid(a)  r = Mul(s, a)  y = Conv<pads=[1,1,1,1]>(r, w2) }}"""
    parts = {"w": weights(16, 3, 8, 3), "b": weights(16), "w2": weights(2, 16, 3, 3)}
    assert ("Conv" not in fast(text, BY_ROWS[1], **parts).ops) == is_inside
