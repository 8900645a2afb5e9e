import numpy as np
import pytest

from tests.kit import batchnorm, check, run, weights

ORT = {"target": "ort-cpu"}
NUMBERS = {"zero": 0.0, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "sixth": 1 / 6, "minus": -1.0}
NORM = "BatchNormalization(%s, gamma, beta, mean, var)"


def flat(body, dtype="float", **parts):
    return check(f"({dtype}[N,16] x) => ({dtype}[N,16] y) {{ {body} }}", **{**NUMBERS, **parts})


def image(body, outputs="float[N,?,?,?] y", **parts):
    constants = {**NUMBERS, "w": weights(16, 3, 3, 3), **batchnorm(16), "options": ORT}
    return check(f"(float[N,3,8,8] x) => ({outputs}) {{ {body} }}", **{**constants, **parts})


@pytest.mark.parametrize("opset", [12, 22])
@pytest.mark.parametrize(
    ("body", "becomes"),
    [
        ("a = Relu(x)  y = Min(a, two)", "Clip"),
        ("a = Clip(x, minus, one)  y = Clip(a, two, three)", "Clip"),
        ("a = Clip(x, two, one)  y = Max(zero, a)", "Clip"),
        ('a = Clip(x, "", two)  b = Max(minus, a)  y = Relu(b)', "Clip"),
        ("a = Max(x, minus)  y = Relu(a)", "Relu"),
    ],
)
def test_clamps_merge(body, becomes, opset):
    flat(body, opset=opset, ir=10, becomes=[becomes])


def test_clamps_merge_into_attributes_before_opset_11():
    flat("a = Relu(x)  y = Clip<min=-1.0, max=2.0>(a)", opset=9, becomes=["Clip"])


@pytest.mark.parametrize(("dtype", "numpy"), [("double", np.float64), ("int64", np.int64)])
def test_merged_bounds_keep_the_type(dtype, numpy):
    flat("a = Max(x, low)  y = Min(a, high)", dtype, low=numpy(-1), high=numpy(2), becomes=["Clip"])


def test_double_clamps_stay_where_clip_has_no_kernel():
    flat(
        "a = Relu(x)  y = Min(a, high)",
        "double",
        high=np.float64(2),
        opset=11,
        becomes=["Relu", "Min"],
        declines="this type",
    )


@pytest.mark.parametrize("bound", [weights(16), np.float32("nan")])
def test_bound_that_is_no_single_number_stays(bound):
    flat("a = Relu(x)  y = Min(a, bound)", bound=bound, becomes=["Relu", "Min"])


@pytest.mark.parametrize(
    ("body", "becomes"),
    [
        ("a = Sigmoid(x)  y = Clip(a, zero, six)", ["Sigmoid"]),
        ("a = Tanh(x)  y = Max(a, minus)", ["Tanh"]),
        ("a = Tanh(x)  y = Relu(a)", ["Tanh", "Relu"]),
    ],
)
def test_clamp_goes_if_it_cannot_bite(body, becomes):
    flat(body, becomes=becomes)


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, three)  c = Clip(a, zero, six)  m = Mul(x, c)  y = Div(m, six)",
        "a = Add(three, x)  r = Relu(a)  c = Min(r, six)  s = Mul(c, sixth)  y = Mul(s, x)",
        "a = Add(x, three)  c = Clip(a, zero, six)  s = Div(x, six)  y = Mul(s, c)",
    ],
)
def test_hard_swish_in_any_grouping(body):
    flat(body, opset=11, options={"target": "ort-cpu"}, becomes=["HardSigmoid", "Mul"])
    flat(body, opset=14, becomes=["HardSwish"])
    assert "HardSigmoid" not in flat(body, opset=11, declines="OpenVINO").ops


def test_hard_swish_with_another_factor_keeps_it():
    body = "a = Add(x, three)  c = Clip(a, zero, six)  m = Mul(x, c)  y = Mul(m, near)"
    flat(body, near=0.167, opset=11, options={"target": "ort-cpu"}, becomes=["HardSigmoid", "Mul", "Mul"])


def test_hard_sigmoid_as_keras_2_wrote_it():
    flat(
        "m = Mul(x, slope)  a = Add(m, half)  y = Clip(a, zero, one)",
        slope=0.2,
        half=0.5,
        becomes=["HardSigmoid"],
    )


@pytest.mark.parametrize("clip", ["Clip(a, minus, six)", "Clip(a, zero, three)"])
def test_other_bounds_are_no_hard_sigmoid(clip):
    flat(f"a = Add(x, three)  c = {clip}  y = Div(c, six)", becomes=["Add", "Clip", "Div"])


ACTIVATIONS = ["Relu(c)", "LeakyRelu<alpha=0.3>(c)", "Sigmoid(c)", "Tanh(c)", "HardSigmoid<beta=0.4>(c)"]


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "Clip(c, minus, one)", "Min(one, c)"])
@pytest.mark.parametrize(("conv", "shape"), [("Conv", (16, 3, 3, 3)), ("Conv<group=3>", (3, 1, 3, 3))])
def test_conv_takes_its_activation_in(activation, conv, shape):
    image(f"c = {conv}(x, w)  y = {activation}", w=weights(*shape), becomes=["FusedConv"])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gemm_takes_its_activation_in(activation):
    flat(f"c = Gemm(x, w)  y = {activation}", w=weights(16, 16), options=ORT, becomes=["FusedGemm"])


def test_fused_node_is_named_after_its_parts():
    result = image(f"conv1 = Conv(x, w)  bn1 = {NORM % 'conv1'}  relu1 = Relu(bn1)", "float[N,16,6,6] relu1")
    assert [node.name for node in result.proto.graph.node] == ["conv1+bn1+relu1"]


def test_portable_target_has_no_fused_ops():
    image("c = Conv(x, w)  y = Relu(c)", options={}, becomes=["Conv", "Relu"])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("c = Conv(x, w)  r = Relu(c)  y = Sub(r, c)", "c is also read by y"),
        (
            "c = Conv(x, w)  n = Sin(x)  d = Conv(n, v)  s = Add(c, d)  y = Relu(s)",
            "fuses Conv, Add and activation itself",
        ),
        ("c = ConvTranspose(x, t)  y = Relu(c)", "no fused kernel for Relu after ConvTranspose"),
        (
            "c = AveragePool<kernel_shape=[2,2]>(x)  y = Clip(c, zero, one)",
            "no fused kernel for Clip after AveragePool",
        ),
        ("c = Mul(x, x)  y = Min(c, one)", "no fused kernel for Clip after Mul"),
    ],
)
def test_fusion_declines(body, reason):
    assert (
        "FusedConv"
        not in image(body, v=weights(16, 3, 3, 3, seed=1), t=weights(3, 2, 2, 2), declines=reason).ops
    )


def test_gemm_has_no_fused_clip():
    flat(
        "c = Gemm(x, w)  y = Clip(c, zero, six)",
        w=weights(16, 16),
        options=ORT,
        becomes=["Gemm", "Clip"],
        declines="no fused kernel",
    )


def test_nothing_is_fused_across_an_output():
    image(
        "c = Conv(x, w)  y = Relu(c)",
        "float[N,16,6,6] y, float[N,16,6,6] c",
        becomes=["Conv", "Relu"],
        declines="c is an output",
    )


def test_lone_batchnorm_fuses_as_a_depthwise_conv():
    result = image(f"n = {NORM % 'x'}  y = Relu(n)", **batchnorm(3), becomes=["FusedConv"])
    assert result.attribute("FusedConv", "group") == 3


def test_clamp_moves_up_past_a_maxpool():
    image(
        "c = Conv(x, w)  p = MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(c)  y = Clip(p, minus, one)",
        becomes=["FusedConv", "MaxPool"],
    )


def test_clamp_stays_after_a_maxpool_whose_conv_is_read_elsewhere():
    body = "c = Conv(x, w)  p = MaxPool<kernel_shape=[2,2]>(c)  y = Relu(p)"
    image(
        body,
        "float[N,16,5,5] y, float[N,16,6,6] c",
        becomes=["Conv", "MaxPool", "Relu"],
        declines="another reader",
    )


@pytest.mark.parametrize(
    "body",
    [
        "t = Tanh(x)  c = Clip(t, minus, one)  y = Acos(c)",
        "s = Sigmoid(x)  c = Clip(s, zero, one)  d = Sub(one, c)  y = Sqrt(d)",
    ],
)
def test_clamp_that_keeps_a_rounding_error_from_becoming_nan_stays(body):
    flat(body, declines="magnifies", sizes=[{"x": np.linspace(7, 19, 16000).reshape(-1, 16)}])


def test_clip_without_an_upper_bound_is_no_gate():
    after = flat("c = Clip<min=0.0>(x)  m = Mul(x, c)  y = Mul(m, sixth)", opset=10)
    assert "HardSigmoid" not in after.ops


def test_softplus_keeps_the_digits_of_tiny_results():
    after = check("(float[N] x) => (float[N] y) { y = Softplus(x) }", options={"target": "ort-cpu"})
    x = np.array([-np.inf, -60, -17, -9, -0.3, 0, 2, 100, np.inf], np.float32)
    assert "Softplus" not in after.ops
    for optimized in (False, True):
        np.testing.assert_allclose(
            run(after.proto, {"x": x}, optimized=optimized)[0], np.logaddexp(0, x), 1e-6
        )


@pytest.mark.parametrize(
    ("exponent", "becomes"),
    [(4, ["Mul", "Mul"]), (-1.0, ["Reciprocal"]), (-2.0, ["Reciprocal", "Mul"]), (5.0, ["Pow"])],
)
def test_power_by_products(exponent, becomes):
    text = "(float[N,5] x) => (float[N,5] y) { y = Pow(x, e) }"
    check(text, options={"target": "ort-cpu", "only": ["power_by_products"]}, e=exponent, becomes=becomes)
