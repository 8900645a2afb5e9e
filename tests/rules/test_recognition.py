import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.kit import check, not_on_the_oldest_runtime, rewrite, weights

NUMBERS = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "zero": 0.0, "eps": 1e-3, "cubic": 0.044715}
NUMBERS |= {"root2": 2**0.5, "rroot2": 0.5**0.5, "slope": (2 / np.pi) ** 0.5, "eighth": 0.125, "mhalf": -0.5}
ORT = {"target": "ort-cpu"}


def recognized(body, shape="N,4,8", *, dtype="float", outputs="", **parts):
    parts = {**NUMBERS, "gamma": 1 + weights(8), "beta": weights(8, seed=1), "last": [-1], **parts}
    if dtype == "double":
        parts = {k: np.float64(v) if isinstance(v, float) else v for k, v in parts.items()}
    result = check(f"({dtype}[{shape}] x) => ({dtype}[{shape}] y {outputs}) {{ {body} }}", **parts)
    assert rewrite(result.proto, **{"target": "portable", **parts.get("options", {})}).ops == result.ops
    return result


ERF = {
    "torch": "u = Div(x, root2) e = Erf(u) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
    "keras": "h = Mul(half, x) u = Mul(x, rroot2) e = Erf(u) a = Add(one, e) y = Mul(h, a)",
    "jax": "n = Neg(x) u = Mul(n, rroot2) e = Erf(u) a = Sub(one, e) h = Mul(x, half) y = Mul(h, a)",
    "multiplied out": "h = Div(x, two) u = Div(x, root2) e = Erf(u) m = Mul(h, e) y = Add(h, m)",
}
TANH_END = "s = Add(x, c) u = Mul(slope, s) t = Tanh(u) a = Add(one, t) h = Mul(half, a) y = Mul(x, h)"
TANH = {
    "torch": f"p = Pow(x, three) c = Mul(p, cubic) {TANH_END}",
    "jax": f"k = Mul(cubic, x) q = Mul(x, k) c = Mul(x, q) {TANH_END}",
}

QUICK = "k = Mul(x, three) s = Sigmoid(k) y = Mul(s, x)"


def ops_as_loaded(proto, folder):
    """The ops that ONNX Runtime has left after its fusions."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.log_severity_level = 3
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    ort.InferenceSession(proto.SerializeToString(), options)
    return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


@pytest.mark.parametrize("body", [*ERF.values(), *TANH.values()])
def test_gelu(body, tmp_path):
    recognized(body, opset=20, becomes=["Gelu"])
    # The runtime fuses the tanh form only where it is no output of the graph.
    text = f"(float[N,4,8] x) => (float[N,4,8] z) {{ {body}  z = Abs(y) }}"
    result = check(text, options=ORT, **NUMBERS)
    assert not any(node.domain for node in result.proto.graph.node)
    assert ops_as_loaded(result.proto, tmp_path) == ["FastGelu" if "Tanh" in body else "Gelu", "Abs"]


@pytest.mark.parametrize("opset", [11, 17, 20])
@pytest.mark.parametrize("body", [ERF["torch"], ERF["keras"], TANH["torch"], TANH["jax"], QUICK])
def test_no_rule_takes_a_piece_of_an_activation_between_convs(body, opset, tmp_path):
    text = f"""(float[N,16,5,5] image) => (float[N,16,5,5] z) {{
        x = Conv(image, w)  {body}  g = Mul(y, three)  z = Conv(g, v) }}"""
    parts = {"w": weights(16, 16, 1, 1), "v": weights(16, 16, 1, 1, seed=1), "opset": opset, **NUMBERS}
    portable, default = check(text, **parts), check(text, options=ORT, **parts)
    assert portable.ops.count("Mul") <= body.count("Mul")
    first, activation, last = ops_as_loaded(default.proto, tmp_path)
    assert first == last == "Conv"
    assert activation.endswith("Gelu")


def test_long_gelu_is_respelled_where_there_is_no_op():
    recognized(ERF["jax"], becomes=["Div", "Erf", "Add", "Mul", "Mul"])
    assert len(recognized(TANH["jax"]).ops) == 8


def test_gelu_keeps_another_factor():
    recognized(ERF["torch"].replace("half", "three"), opset=20, becomes=["Gelu", "Mul"])


@pytest.mark.parametrize(
    ("body", "change"),
    [(ERF["torch"], {"root2": 1.414}), (ERF["torch"], {"one": 1.1}), (TANH["torch"], {"cubic": 0.045})],
)
def test_near_misses_are_no_gelu(body, change):
    assert "Gelu" not in recognized(body, opset=20, **change).ops


def test_gelu_with_an_inner_output_stays():
    recognized(ERF["torch"], opset=20, outputs=", float[N,4,8] e", declines="e is an output")


def test_constant_that_adds_an_axis_is_no_gelu():
    text = f"(float[N] x) => (float[1,N] y) {{ {ERF['torch']} }}"
    assert "Gelu" not in check(text, opset=20, **NUMBERS | {"one": [[1.0]]}).ops


def test_float64_gelu_stays():
    assert "Tanh" in recognized(TANH["torch"], dtype="double", opset=20, options=ORT).ops


@not_on_the_oldest_runtime("has no opset 24")
def test_silu(tmp_path):
    result = recognized(QUICK, opset=24, options=ORT, becomes=["Mul", "Sigmoid", "Mul"])
    assert ops_as_loaded(result.proto, tmp_path) == ["QuickGelu"]
    recognized(QUICK, opset=24, becomes=["Mul", "Sigmoid", "Mul"])
    recognized("n = Neg(x) e = Exp(n) a = Add(one, e) y = Div(x, a)", becomes=["Sigmoid", "Mul"])
    assert "Exp" in recognized("n = Neg(x) e = Exp(n) a = Add(two, e) y = Div(x, a)").ops


def test_hard_swish():
    body = "h = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, h)"
    recognized(body, becomes=["HardSwish"])
    recognized(body, opset=13, becomes=["HardSigmoid", "Mul"])
    recognized("h = HardSigmoid(x) y = Mul(x, h)", becomes=["HardSigmoid", "Mul"])


def torch_norm(axes="-1", x="x", y="y"):
    return f"""m = ReduceMean<axes=[{axes}]>({x}) d = Sub({x}, m) p = Pow(d, two) v = ReduceMean<axes=[{axes}]>(p)
        e = Add(v, eps) r = Sqrt(e) n = Div(d, r) s = Mul(n, gamma) {y} = Add(s, beta)"""


def keras_norm(mean="ReduceMean<axes=[-1]>({})", x="x", y="y"):
    return f"""m = {mean.format(x)} d = Sub({x}, m) p = Mul(d, d) v = {mean.format("p")}
        e = Add(v, eps) r = Sqrt(e) i = Reciprocal(r) k = Mul(i, gamma)
        a = Mul({x}, k) b = Mul(m, k) c = Sub(beta, b) {y} = Add(a, c)"""


JAX_NORM = """t = ReduceSum<keepdims=0>(x, last) m = Mul(t, eighth) q = Mul(x, x)
    u = ReduceSum<keepdims=0>(q, last) w = Mul(u, eighth) mm = Mul(m, m) f = Sub(w, mm) v = Max(zero, f)
    vk = Unsqueeze(v, last) e = Add(vk, eps) i = Pow(e, mhalf) k = Mul(i, gamma)
    mk = Unsqueeze(m, last) d = Sub(x, mk) s = Mul(d, k) y = Add(s, beta)"""
RMS = """p = Pow(x, two) v = ReduceMean(p, last) e = Add(v, eps) r = Sqrt(e) i = Div(one, r)
    n = Mul(x, i) y = Mul(gamma, n)"""


@pytest.mark.parametrize("body", [torch_norm(), keras_norm(), JAX_NORM])
def test_layer_norm(body):
    result = recognized(body, becomes=["LayerNormalization"])
    assert result.attribute("LayerNormalization", "epsilon") == pytest.approx(1e-3)
    assert len(recognized(body, opset=15).ops) == 9


def test_layer_norm_over_channels():
    vectors = {"gamma": weights(4, 1), "beta": weights(4, 1, seed=1)}
    recognized(torch_norm("1"), **vectors, becomes=["Transpose", "LayerNormalization", "Transpose"])


def test_unbiased_variance():
    body = torch_norm().replace("e = Add(v, eps)", "b = Mul(v, bessel) e = Add(b, eps)")
    recognized(body, bessel=8 / 7, becomes=["LayerNormalization"])


def test_rms_norm():
    recognized(RMS, opset=23, ir=11, becomes=["RMSNormalization"])
    recognized(RMS, opset=18, becomes=["Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul"])


def test_instance_norm():
    vectors = {"gamma": weights(1, 4, 1, 1), "beta": weights(4, 1, 1)}
    recognized(keras_norm("GlobalAveragePool({})"), "N,4,3,5", **vectors, becomes=["InstanceNormalization"])
    last = ["Transpose", "InstanceNormalization", "Transpose"]
    recognized(torch_norm("1,2"), "N,3,5,8", opset=11, becomes=last)


def test_a_norm_over_axes_that_may_be_empty_is_no_instance_norm():
    result = recognized(torch_norm("1,2"), "N,H,W,8", sizes=[{"H": 0}, {"H": 2}], declines="may be empty")
    assert "InstanceNormalization" not in result.ops


@pytest.mark.parametrize(
    "body",
    [
        torch_norm().replace("v = ReduceMean<axes=[-1]>", "v = ReduceMean<axes=[0]>"),
        torch_norm().replace("Div(d, r)", "Div(x, r)"),
        torch_norm().replace("e = Add(v, eps) r = Sqrt(e)", "e = Sqrt(v) r = Add(e, eps)"),
        torch_norm().replace("axes=[-1]", "axes=[-1], keepdims=0"),
        JAX_NORM.replace("Unsqueeze(m, last)", "Unsqueeze(m, first)"),
        JAX_NORM.replace("Max(zero, f)", "Max(two, f)"),
    ],
)
def test_near_misses_are_no_norm(body):
    assert "LayerNormalization" not in recognized(body, "8,8", first=[0]).ops


def test_norm_of_unknown_width_or_float64_stays():
    recognized(torch_norm(), "N,W", gamma=2.0, beta=1.0, declines="no op for a norm")
    recognized(torch_norm(), dtype="double", gamma=2.0, beta=1.0, declines="no op for a norm")


def test_norm_stops_at_a_value_that_is_needed():
    recognized(torch_norm(), outputs=", float[N,4,8] s", becomes=["LayerNormalization", "Add"])


def test_scale_and_shift_join_a_norm():
    body = "n = LayerNormalization(x, gamma) s = Mul(n, k) y = Add(s, beta)"
    recognized(body, k=weights(8, seed=3), becomes=["LayerNormalization"])
    recognized(body, k=weights(4, 1), becomes=["LayerNormalization", "Mul", "Add"])


TORCH_GROUPS = """g = Reshape(x, split) n = InstanceNormalization(g, ones, zeros) b = Reshape(n, join)
    s = Mul(b, gamma) y = Add(s, beta)"""


def test_group_norm():
    parts = {"split": [0, 2, -1], "join": [0, 6, 3, 5], "ones": [1.0, 2.0], "zeros": [0.0, 0.5], "ir": 10}
    parts |= {"gamma": weights(6, 1, 1), "beta": weights(6, 1, 1, seed=1)}
    recognized(TORCH_GROUPS, "N,6,3,5", opset=21, **parts, becomes=["GroupNormalization"])
    assert "GroupNormalization" not in recognized(TORCH_GROUPS, "N,6,3,5", opset=18, **parts).ops
    parts["split"], parts["join"] = [0, 2, -1], [0, 3, 6, 5]
    parts["gamma"] = parts["beta"] = weights(3, 1, 1)
    assert "GroupNormalization" not in recognized(TORCH_GROUPS, "N,3,6,5", opset=21, **parts).ops


def test_group_norm_with_channels_last():
    body = f"g = Reshape(x, split) {keras_norm('ReduceMean({}, axes)', 'g', 'z')} y = Reshape(z, join)"
    parts = {"split": [0, 3, 5, 2, 4], "join": [0, 3, 5, 8], "axes": [1, 2, 4], "ir": 10, "opset": 21}
    parts |= {"gamma": weights(2, 4), "beta": weights(2, 4, seed=1)}
    recognized(body, "2,3,5,8", **parts, becomes=["Transpose", "GroupNormalization", "Transpose"])
    assert "GroupNormalization" not in recognized(body, "N,3,5,8", **parts, sizes=[{"N": 0}, {"N": 2}]).ops


def test_softmax():
    body = """m = ReduceMax<axes=[1], keepdims=0>(x) f = Max(lowest, m) k = Unsqueeze(f, axis) d = Sub(x, k)
        e = Exp(d) t = ReduceSum(e, over) y = Div(e, t)"""
    recognized(body, "8,8,8", lowest=-np.inf, axis=[1], over=[1], becomes=["Softmax"])
    assert "Exp" in recognized(body, "8,8,8", lowest=-np.inf, axis=[1], over=[2]).ops
    assert "Exp" in recognized(body, "8,8,8", lowest=-np.inf, axis=[2], over=[1]).ops


@pytest.mark.parametrize(("keepdims", "fires"), [(1, True), (0, False)])
def test_statistic_must_have_its_axes_before_it_is_expanded(keepdims, fires):
    body = f"""q = Mul(x, x) v = ReduceMean<keepdims={keepdims}>(q, last) a = Add(v, eps) r = Sqrt(a)
        e = Expand(r, square) y = Div(x, e)"""
    result = recognized(body, "8,8", square=[8, 8], opset=23, options={"only": ["normalization"]})
    assert ("RMSNormalization" in result.ops) == fires


@pytest.mark.parametrize(("axis", "is_recognized"), [(1, False), (2, True)])
def test_a_variance_that_cancels_is_recognized_only_over_features(axis, is_recognized):
    text = f"""(float[N,5,4] x) => (float[N,5,4] y) {{
        mean = ReduceMean<axes=[{axis}]>(x)  squares = Mul(x, x)  power = ReduceMean<axes=[{axis}]>(squares)
        mean2 = Mul(mean, mean)  variance = Sub(power, mean2)  floored = Add(variance, eps)
        deviation = Sqrt(floored)  centred = Sub(x, mean)  y = Div(centred, deviation) }}"""
    after = check(text, eps=1e-6, declines=None if is_recognized else "rounding noise")
    assert ("normalization" in after.rules) == is_recognized


@pytest.mark.parametrize(("slope", "products"), [(1.702, 1), (100.0, 2)])
def test_the_layers_round_a_quick_gelu_take_its_slope(slope, products):
    text = """(float[N,4] x) => (float[N,4] y) {
        h = MatMul(x, w)  m = Mul(h, slope)  s = Sigmoid(m)  a = Mul(h, s)  y = MatMul(a, v) }"""
    after = check(text, options={"target": "ort-cpu"}, slope=slope, w=weights(4, 6), v=weights(6, 4))
    assert after.ops.count("Mul") == products
