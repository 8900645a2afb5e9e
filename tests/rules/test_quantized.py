import numpy as np
import pytest

from tests.kit import check, model, rewrite, run

Q, DQ = "QuantizeLinear", "DequantizeLinear"
PARTS = {
    "s": 0.05,
    "z": np.uint8(100),
    "other": np.uint8(7),
    "wq": np.random.default_rng(0).integers(0, 64, (3, 2, 3, 3), np.uint8),
    "ws": 0.01,
    "wz": np.uint8(32),
    "ring": [0, 0, 1, 2, 0, 0, 1, 0],
    "half": 0.5,
}
QDQ_CONV = f"d = {DQ}(p, s, z)  w = {DQ}(wq, ws, wz)  y = Conv(d, w)"
LINEAR_CONV = f"c = QLinearConv<kernel_shape=[3,3]>(p, s, z, wq, ws, wz, s, z)  y = {DQ}(c, s, z)"
INTEGER_CONV = "c = ConvInteger(p, wq, z, wz)  y = Cast<to=1>(c)"
CONVS = pytest.mark.parametrize(
    "conv", [QDQ_CONV, LINEAR_CONV, INTEGER_CONV], ids=["qdq", "linear", "integer"]
)


ON_THE_CPU = {"target": "ort-cpu"}


def quantized(body, **parts):
    return check(f"(float[N,2,5,5] x) => (float[N,?,?,?] y) {{ {body} }}", **{**PARTS, **parts})


@CONVS
@pytest.mark.parametrize(
    "pad",
    [f"q = {Q}(x, s, z)  p = Pad(q, ring, z)", f"f = Pad(x, ring)  p = {Q}(f, s, z)"],
    ids=["after", "before"],
)
def test_pad_with_the_zero_point_joins_the_conv(pad, conv):
    result = quantized(f"{pad}  {conv}")
    assert "Pad" not in result.ops
    assert result.ops.count(DQ) == conv.count(DQ)


@CONVS
@pytest.mark.parametrize(
    "pad",
    [
        f"q = {Q}(x, s, z)  p = Pad(q, ring)",
        f"f = Pad(x, ring, half)  p = {Q}(f, s, z)",
        f"f = Pad(x, ring)  p = {Q}(f, s, other)",
        f'q = {Q}(x, s, z)  p = Pad<mode="edge">(q, ring, z)',
    ],
    ids=["integer zero", "real half", "other zero point", "edge"],
)
def test_other_pads_stay(pad, conv):
    assert "Pad" in quantized(f"{pad}  {conv}", declines="does not fill with the zero point").ops


def test_pad_stays_before_scales_along_a_padded_axis():
    body = f"f = Pad(x, ring)  p = {Q}<axis=2>(f, rows)  d = {DQ}<axis=2>(p, rows)  w = {DQ}(wq, ws)  y = Conv(d, w)"
    quantized(body, rows=[0.1, 0.2] * 3 + [0.3], declines="for each channel")


@pytest.mark.parametrize(("fill", "pads"), [("", 0), (", half", 1)])
def test_pad_before_dynamic_quantization(fill, pads):
    body = f"""p = Pad(x, ring{fill})  q, scale, zero = DynamicQuantizeLinear(p)  c = ConvInteger(q, wq, zero, wz)
               f = Cast<to=1>(c)  y = Mul(f, scale)"""
    assert quantized(body).ops.count("Pad") == pads


@pytest.mark.parametrize(("again", "count"), [("s, z", 2), ("ws, z", 4), ("s, other", 4), ("s, signed", 4)])
def test_requantizing_goes_only_on_the_same_grid(again, count):
    body = f"q = {Q}(x, s, z)  d = {DQ}(q, s, z)  r = {Q}(d, {again})  y = {DQ}(r, {again})"
    assert len(quantized(body, signed=np.int8(100)).ops) == count


@pytest.mark.parametrize(
    ("clamp", "scale", "zero", "stays"),
    [
        ("Relu", 0.05, np.uint8(0), False),
        ("Relu", 0.05, np.int8(-128), False),
        ("Relu", 0.05, np.uint8(1), True),
        ("Relu", 0.05, np.int8(0), True),
        ("Clip", 1.99 / 255, np.uint8(0), False),
        ("Clip", 2 / 254, np.uint8(0), True),
    ],
)
@pytest.mark.parametrize("is_before", [True, False])
def test_clamp_goes_only_where_the_range_makes_it_idle(clamp, scale, zero, stays, is_before):
    bounds = ", low, high" * (clamp == "Clip")
    before = f"c = {clamp}(x{bounds})  q = {Q}(c, s, z)  y = {DQ}(q, s, z)"
    after = f"q = {Q}(x, s, z)  d = {DQ}(q, s, z)  y = {clamp}(d{bounds})"
    result = quantized(before if is_before else after, s=scale, z=zero, low=0.0, high=2.0)
    assert (clamp in result.ops, "narrower" in result.reasons) == (stays, stays)


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
def test_units_and_weights_stay_quantized(target):
    body = f"""p = {Q}(x, s, z)  d = {DQ}(p, s, z)  w = {DQ}(wq, ws, wz)  c = Conv(d, w)  r = Relu(c)
               q = {Q}(r, s, z)  e = {DQ}(q, s, z)  k = {DQ}(other, ws)  m = Mul(e, k)  o = {Q}(m, s, z)  y = {DQ}(o, s, z)"""
    quantized(body, options={"target": target}, becomes=[Q, DQ, DQ, "Conv", "Relu", Q, DQ, DQ, "Mul", Q, DQ])


@pytest.mark.parametrize(("zero", "count"), [(np.uint8(9), 1), (np.int8(9), 2)])
def test_signed_tensor_does_not_gain_readers_for_onnxruntime(zero, count):
    body = f"q = {Q}(x, s, z)  d = {DQ}(q, s, z)  r = {Q}(d, s, z)  e = {DQ}(r, s, z)  y = Mul(d, e)"
    assert quantized(body, z=zero, options={"target": "ort-cpu"}).ops.count(Q) == count


@pytest.mark.parametrize(
    ("activation", "kernel"),
    [
        ("g = Sigmoid(d)  y = Mul(d, g)", "QuickGelu"),
        ("m = Mul(d, root)  g = Sigmoid(m)  y = Mul(d, g)", "QuickGelu"),
        ("m = Div(d, root)  e = Erf(m)  g = Add(e, one)  h = Mul(d, g)  y = Mul(h, half)", "Gelu"),
    ],
)
def test_an_activation_of_dequantized_numbers_is_one_op(activation, kernel):
    after = quantized(
        f"q = {Q}(x, s, z)  d = {DQ}(q, s, z)  {activation}", root=2**0.5, one=1.0, options=ON_THE_CPU
    )
    assert [op.rpartition(".")[2] for op in after.ops] == [Q, DQ, kernel]


@pytest.mark.parametrize(
    "body",
    [
        "g = Sigmoid(x)  y = Mul(x, g)",
        f"q = {Q}(x, s, z)  d = {DQ}(q, s, z)  g = Sigmoid(d)  m = Mul(d, g)  y = Max(m, g)",
    ],
)
def test_an_activation_of_floats_or_with_a_shared_gate_stays(body):
    assert "Sigmoid" in quantized(body, options=ON_THE_CPU).ops


@pytest.mark.parametrize("start", [f"q = {Q}(x, half)  a = {DQ}(q, half)", "a = Sin(x)"])
def test_the_tanh_gelu_of_a_scalar_does_not_become_a_kernel_that_refuses_it(start):
    before = model(
        f"""(float x) => (float y) {{ {start}  c = Mul(a, a)  d = Mul(c, a)  e = Mul(d, cubic)  f = Add(a, e)
            g = Mul(f, slope)  t = Tanh(g)  u = Add(t, one)  h = Mul(a, u)  m = Mul(h, half)  y = Cos(m) }}""",
        cubic=0.044715, slope=(2 / np.pi) ** 0.5, one=1.0, half=0.5,
    )  # fmt: skip
    after, feed = rewrite(before, verify=False, **ON_THE_CPU), {"x": np.ones((), np.float32)}
    assert run(after.proto, feed, optimized=True)[0] == pytest.approx(run(before, feed)[0])
