import onnx
import onnxruntime as ort
import pytest

from tests.kit import check, not_on_the_oldest_runtime, weights


def between_convs(body, channels=16, **parts):
    text = f"""(float[N,3,8,8] x) => (float[N,16,?,?] y) {{
        c = Conv(x, w)  a = Sigmoid(c)  {body}  y = Conv<pads=[1,1,1,1]>(b, v) }}"""
    return check(
        text, w=weights(16, 3, 1, 1), v=weights(16, channels, 3, 3), options={"target": "ort-cpu"}, **parts
    )


def reorders(proto, folder):
    """How often the runtime leaves its blocked layout."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "runtime.onnx"), 4
    ort.InferenceSession(proto.SerializeToString(), options)
    return sum(node.op_type == "ReorderOutput" for node in onnx.load(folder / "runtime.onnx").graph.node)


@pytest.mark.parametrize(
    ("body", "parts", "rule"),
    [
        ("b = Add(a, k)", {"k": 0.5}, "scale_and_shift_by_channel"),
        ("b = ReduceMean<axes=[-1,2]>(a)", {}, "spatial_reduction_as_pool"),
        ("b = ReduceMax<axes=[2,3]>(a)", {}, "spatial_reduction_as_pool"),
        ("t = Tanh(a)  b = Concat<axis=-3>(a, t)", {"channels": 32}, "concat_on_axis_one"),
        ('b = Resize(a, "", scales)', {"scales": [1.0, 1.0, 3.0, 2.0]}, "nearest_resize_by_repeating"),
        ("t = Tanh(a)  s = Add(a, t)  b = LeakyRelu(s)", {}, "activation_after_unit_conv"),
        ("d = Conv(a, u)  b = PRelu(d, k)", {"k": [0.2], "u": weights(16, 16, 1, 1)}, "prelu_with_one_slope"),
    ],
)
@not_on_the_oldest_runtime("leaves its blocked layout at more ops")
def test_repair_keeps_the_layout_unbroken(body, parts, rule, tmp_path):
    result = between_convs(body, **parts)
    assert rule in result.rules
    assert reorders(result.proto, tmp_path) <= 1


def test_residual_gate_is_one_pass():
    result = between_convs("p = GlobalAveragePool(a)  m = Mul(a, p)  b = Add(a, m)")
    assert result.ops == ["FusedConv", "GlobalAveragePool", "BatchNormalization", "Mul", "Conv"]


@pytest.mark.parametrize(
    ("body", "parts"),
    [
        ("b = Add(a, k)", {"k": weights(8)}),
        ("b = ReduceMean<axes=[2]>(a)", {}),
        ('b = Resize(a, "", scales)', {"scales": [1.0, 1.0, 1.5, 2.0]}),
        ('b = Resize<nearest_mode="floor">(a, "", scales)', {"scales": [1.0, 1.0, 2.0, 2.0]}),
        ("b = PRelu(a, k)", {"k": weights(16, 1, 1)}),
    ],
)
def test_what_means_something_else_stays(body, parts):
    assert between_convs(body, **parts).rules == ["fuse_activation"]
