import numpy as np
import pytest
from onnx import numpy_helper

from tests.kit import batchnorm, check, model, rewrite, weights

NORM = "BatchNormalization<epsilon=0.02>(%s, gamma, beta, mean, var)"
ONLY = {"only": ["fusion"]}


@pytest.mark.parametrize(
    ("x", "layer", "shape"),
    [
        ("N,2,5,5", "Conv(x, w, b)", (4, 2, 3, 3)),
        ("N,2,5", "Conv(x, w)", (4, 2, 3)),
        ("N,6,5,5", "Conv<group=2>(x, w, b)", (4, 3, 3, 3)),
        ("N,4,4,4,4", "Conv<group=4>(x, w)", (4, 1, 2, 2, 2)),
        ("N,3,5,5", "ConvTranspose<strides=[2,2]>(x, w, b)", (3, 4, 2, 2)),
        ("N,4,5,5", "ConvTranspose<group=2>(x, w, b)", (4, 2, 2, 2)),
        ("N,4", "Gemm<alpha=0.5, beta=2.0, transB=1>(x, w, b)", (4, 4)),
        ("4,N", "Gemm<transA=1>(x, w)", (4, 4)),
        ("N,3", "MatMul(x, w)", (3, 4)),
    ],
)
def test_batchnorm_joins_the_layer(x, layer, shape):
    y = ",".join("?" * len(shape))
    text = f"(float[{x}] x) => (float[{y}] y) {{ c = {layer}  y = {NORM % 'c'} }}"
    result = check(text, w=weights(*shape), b=weights(4), **batchnorm(4))
    assert result.ops == [layer.partition("(")[0].partition("<")[0].replace("MatMul", "Gemm")]


def test_weights_are_folded_in_float64():
    w, norm = weights(4, 2, 1, 1), batchnorm(4)
    proto = rewrite(
        model(f"(float[N,2,5,5] x) => (float[N,4,5,5] y) {{ c = Conv(x, w)  y = {NORM % 'c'} }}", w=w, **norm)
    ).proto
    folded = next(numpy_helper.to_array(t) for t in proto.graph.initializer if len(t.dims) == 4)
    scale = norm["gamma"].astype(float) / np.sqrt(norm["var"].astype(float) + float(np.float32(0.02)))
    np.testing.assert_array_equal(folded, (w * scale[:, None, None, None]).astype(np.float32))


def test_batchnorm_across_the_rows_of_a_matmul_stays():
    text = f"(float[N,4,4] x) => (float[N,4,4] y) {{ c = MatMul(x, w)  y = {NORM % 'c'} }}"
    check(
        text,
        w=weights(4, 4),
        **batchnorm(4),
        becomes=["MatMul", "BatchNormalization"],
        declines="another axis",
    )


def test_batchnorm_in_training_mode_stays():
    text = """(float[N,2,5,5] x) => (float[N,4,5,5] y) {
        c = Conv(x, w)  y, m, v = BatchNormalization<training_mode=1>(c, gamma, beta, mean, var) }"""
    check(
        text,
        w=weights(4, 2, 1, 1),
        **batchnorm(4),
        becomes=["Conv", "BatchNormalization"],
        declines="training mode",
    )


def test_conv_whose_result_is_an_output_stays():
    text = (
        f"(float[N,2,5,5] x) => (float[N,4,5,5] y, float[N,4,5,5] c) {{ c = Conv(x, w)  y = {NORM % 'c'} }}"
    )
    check(
        text,
        w=weights(4, 2, 1, 1),
        **batchnorm(4),
        becomes=["Conv", "BatchNormalization"],
        declines="c is an output",
    )


@pytest.mark.parametrize(
    ("channels", "becomes"), [(2, ["Conv", "Conv"]), (1024, ["Conv", "BatchNormalization", "Conv"])]
)
def test_shared_weights_are_copied_only_if_small(channels, becomes):
    text = f"""(float[N,{channels},3,3] x, float[N,{channels},3,3] other) => (float[N,4,1,1] y, float[N,4,1,1] z) {{
        c = Conv(x, w)  y = {NORM % "c"}  z = Conv(other, w) }}"""
    check(text, w=weights(4, channels, 3, 3), **batchnorm(4), becomes=becomes)


@pytest.mark.parametrize(
    "step", ["Mul(c, k)", "Mul(k, c)", "Div(c, k)", "Add(k, c)", "Sub(c, k)", "Sub(k, c)"]
)
@pytest.mark.parametrize("k", [1.7, 2 + weights(4, 1, 1), 2 + weights(1, 4, 1, 1)])
def test_arithmetic_joins_the_conv_before(step, k):
    text = f"(float[N,2,6,6] x) => (float[N,4,4,4] y) {{ c = Conv(x, w)  y = {step} }}"
    check(text, w=weights(4, 2, 3, 3), k=k, becomes=["Conv"])


@pytest.mark.parametrize(
    ("step", "k"),
    [
        ("Add(c, k)", weights(4)),
        ("Mul(c, k)", weights(4, 1)),
        ("Div(k, c)", 2.0),
        ("Div(c, k)", 0.0),
        ("Add(c, k)", -1e9),
        ("Mul(c, k)", 1e-38),
    ],
)
def test_other_arithmetic_stays(step, k):
    text = f"(float[N,2,6,6] x) => (float[N,4,4,4] y) {{ c = Conv(x, w)  y = {step} }}"
    check(text, w=weights(4, 2, 3, 3), k=k, becomes=["Conv", step[:3]])


def test_constant_that_enlarges_the_result_stays():
    text = "(float[1,4] x) => (float[2,3,5] y) { c = Gemm(x, w)  y = Add(c, k) }"
    check(text, w=weights(4, 5), k=weights(2, 3, 5), becomes=["Gemm", "Add"])


def test_scale_passes_the_bias_of_a_matmul():
    text = "(float[N,3,4] x) => (float[N,3,5] y) { p = MatMul(x, w)  c = Add(p, b)  y = Mul(c, k) }"
    check(text, w=weights(4, 5), b=weights(5), k=weights(5, seed=1), becomes=["MatMul", "Add"], options=ONLY)


@pytest.mark.parametrize(
    ("x", "layer", "shape", "k"),
    [
        ("N,4,5,5", "Conv<group=2>(s, w)", (6, 2, 3, 3), (4, 1, 1)),
        ("N,4", "Gemm<alpha=2.0>(s, w)", (4, 6), (4,)),
        ("4,N", "Gemm<transA=1>(s, w)", (4, 6), (4, 1)),
    ],
)
def test_scale_and_shift_join_the_layer_after(x, layer, shape, k):
    text = f"(float[{x}] x) => (float[{','.join('?' * len(shape))}] y) {{ a = Sub(x, k)  s = Div(a, d)  y = {layer} }}"
    check(text, w=weights(*shape), k=weights(*k), d=2 + weights(*k, seed=1), becomes=[layer[:4]])


@pytest.mark.parametrize("layer", ["Conv<pads=[1,1,1,1]>", "ConvTranspose"])
def test_only_the_scale_joins_a_layer_that_pads(layer):
    text = f"(float[N,3,5,5] x) => (float[N,3,?,?] y) {{ a = Mul(x, k)  s = Add(a, c)  y = {layer}(s, w) }}"
    check(
        text, w=weights(3, 3, 3, 3), k=2 + weights(3, 1, 1), c=0.5, becomes=["Add", layer.partition("<")[0]]
    )


def test_batchnorm_before_a_padded_conv_stays():
    text = f"(float[N,3,5,5] x) => (float[N,4,5,5] y) {{ n = {NORM % 'x'}  y = Conv<pads=[1,1,1,1]>(n, w) }}"
    check(
        text,
        w=weights(4, 3, 3, 3),
        **batchnorm(3),
        becomes=["BatchNormalization", "Conv"],
        declines="padding",
    )


def test_large_mean_is_subtracted_first():
    text = "(float[N,4] x) => (float[N,2] y) { s = Sub(x, mean)  y = Gemm(s, w) }"
    check(text, w=weights(4, 2), mean=5000.0, becomes=["Sub", "Gemm"], declines="precision")


def test_end_of_a_gelu_stays_for_the_runtime_to_fuse():
    text = """(float[N,3,4] x) => (float[N,3,2] y) {
        a = Div(x, root)  e = Erf(a)  p = Add(e, one)  q = Mul(x, p)  h = Mul(q, half)  y = MatMul(h, w) }"""
    assert not check(
        text, root=2**0.5, one=1.0, half=0.5, w=weights(4, 2), options=ONLY, declines="Gelu"
    ).rules


def test_run_of_arithmetic_is_one_mul_and_one_add():
    text = "(float[N,4] x) => (float[N,4] y) { a = Sub(x, k)  b = Div(a, k)  c = Add(b, v)  y = Mul(c, v) }"
    check(text, k=1.5, v=weights(4), becomes=["Mul", "Add"])


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,4] x) => (float[N,4] y) { a = Add(x, big)  y = Sub(a, big) }",
        "(float[N,4] x) => (float[N,4] y) { a = Div(x, k)  b = Mul(a, k)  y = Floor(b) }",
        "(float[4] x) => (float[4] y) { a = Div(x, k)  y = Mul(a, k) }",
        "(int64[N,4] x) => (int64[N,4] y) { a = Div(x, three)  y = Mul(a, three) }",
    ],
)
def test_arithmetic_whose_rounding_matters_stays(text):
    assert not check(text, big=12582912.0, k=3.0, three=3, options=ONLY).rules


@pytest.mark.parametrize(
    ("name", "dtype", "far"), [("float", np.float32, -1e9), ("float16", np.float16, -1e3)]
)
def test_bias_is_not_lost_beside_a_mask(name, dtype, far):
    text = f"({name}[2,4] x) => ({name}[2,4] y) {{ off = Sub(one, x)  mask = Mul(off, far)  y = Add(mask, bias) }}"
    constants = {"one": dtype(1), "far": dtype(far), "bias": weights(4).astype(dtype)}
    check(text, options=ONLY, sizes=[{"x": np.ones((2, 4))}], **constants)


def test_float16_layer_takes_in_no_large_shift():
    text = "(float16[N,4] x) => (float16[N,3] y) { c = Sub(x, mean)  y = Gemm(c, w) }"
    constants = {"mean": np.float16(200), "w": weights(4, 3).astype(np.float16)}
    check(text, options=ONLY, declines="precision", sizes=[{"x": 200 + weights(5, 4)}], **constants)


JOINED = """(float[N,2,5,5] x) => (float[N,?,?,?] y %s) {
    a = Conv(x, w, b)  c = %s  both = Concat<axis=%d>(a, c)  y = %s }"""
JOINED_WEIGHTS = {"w": weights(2, 2, 1, 1), "v": weights(2, 2, 1, 1, seed=1), "b": weights(2), "two": 2.0}


def test_a_norm_after_a_concat_goes_into_each_conv():
    text = JOINED % ("", "Conv(x, v)", -3, NORM % "both")
    check(text, becomes=["Conv", "Conv", "Concat"], options=ONLY, **JOINED_WEIGHTS, **batchnorm(4))


@pytest.mark.parametrize(
    "parts",
    [
        ("", "Tanh(x)", 1, "Mul(both, two)"),
        ("", "Conv(x, v)", 2, "Mul(both, two)"),
        ("", "Conv(x, v)", 1, "Mul(both, by_column)"),
        (", float[N,2,5,5] a", "Conv(x, v)", 1, "Mul(both, two)"),
        (", float[N,4,5,5] both", "Conv(x, v)", 1, "Mul(both, two)"),
    ],
)
def test_a_scale_stays_after_a_concat(parts):
    assert check(JOINED % parts, options=ONLY, by_column=weights(5), **JOINED_WEIGHTS).ops[-1] == "Mul"
