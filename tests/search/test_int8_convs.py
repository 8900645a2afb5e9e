"""Convs in int8: dense 1x1 layers, the ops that a static region goes through, and the layouts."""

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxopt.search.int8.coherence import COHERENT_WEIGHT, felt_square
from onnxopt.search.int8.unit import Form
from tests.kit import FakeTimer, feed_for, model, not_on_the_oldest_runtime, weights
from tests.search.networks import bottleneck, samples
from tests.search.test_int8 import forms, optimize, quantize, said, unseen_error
from tests.search.test_int8_layers import error_on, stored


@pytest.mark.parametrize("form", [Form.PER_TENSOR, Form.SMOOTHED, Form.PER_TOKEN, Form.ROTATED])
def test_wide_1x1_convs_run_as_dense_layers(only, form):
    only(form)
    after = quantize(before := bottleneck())
    assert forms(after) == {"a": form.key, "d": "fp32", "y": form.key}
    assert after.ops.count("MatMulIntegerToFloat") == 2 and 0 < unseen_error(before, after.proto) < 0.04


def test_the_transposes_lie_next_to_the_fp32_convs(only):
    only(Form.PER_TENSOR)
    before = model(
        """(float[N,96,6,6] x) => (float[N,96,6,6] y) { a = Conv(x, w) s = Sigmoid(a) p = Mul(a, s)
            d = Conv<group=128, pads=[1,1,1,1]>(p, k) m = GlobalAveragePool(d) t = Mul(m, d) y = Conv(t, v) }""",
        w=weights(128, 96, 1, 1, scale=0.1), k=weights(128, 1, 3, 3), v=weights(96, 128, 1, 1),
    )  # fmt: skip
    after = quantize(before)
    conv, nodes = after.node("Conv"), after.proto.graph.node
    assert [node.op_type for node in nodes if conv.input[0] in node.output] == ["Transpose"]
    assert {node.op_type for node in nodes if conv.output[0] in node.input} == {
        "GlobalAveragePool",
        "Transpose",
    }
    assert 0 < unseen_error(before, after.proto) < 0.04


def sandwich(between, channels=32, **constants):
    """Two 3x3 Convs, with the nodes that make p of a between them."""
    return model(
        f"""(float[N,16,6,6] x) => (float[N,16,H,W] y) {{
            a = Conv<pads=[1,1,1,1]>(x, w, b) {between} y = Conv<pads=[1,1,1,1]>(p, v) }}""",
        w=weights(channels, 16, 3, 3, scale=0.2), b=weights(channels), v=weights(16, channels, 3, 3), half=0.5, **constants,
    )  # fmt: skip


def kernels(proto, tmp_path):
    """The ops that the runtime makes of the model."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 3
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


@pytest.mark.parametrize(
    ("between", "form"),
    [
        ("s = HardSigmoid<alpha=0.3, beta=-0.2>(a) p = Mul(a, s)", Form.STATIC_THROUGHOUT),
        ("p = HardSwish(a)", Form.STATIC_THROUGHOUT),
        ("h = HardSwish(a) m = Mul(h, half) p = Add(m, half)", Form.STATIC_THROUGHOUT),
        ("l, r = Split<axis=1>(a) p = Concat<axis=1>(r, l)", Form.STATIC_THROUGHOUT),
        ("n = BatchNormalization(a, gamma, b, b, variance) p = Relu(n)", Form.STATIC_THROUGHOUT),
        ("p = LeakyRelu<alpha=0.2>(a)", Form.STATIC),
        ('p = Resize<mode="nearest">(a, "", whole)', Form.STATIC),
        ('p = Resize<mode="nearest">(a, "", broken)', Form.STATIC),
    ],
)
@pytest.mark.parametrize("target", ["ort-cpu", "portable"])
def test_a_region_goes_on_through(only, between, form, target, tmp_path):
    only(form)
    scales = {"whole": np.float32([1, 1, 2, 3]), "broken": np.float32([1, 1, 1.5, 1.5])}
    norm = {"gamma": weights(32) * (np.arange(32) > 0), "variance": np.ones(32, np.float32)}
    after = quantize(
        before := sandwich(between, **scales, **norm), max_error=0.2, target=target, only=["cleanup"]
    )
    assert set(forms(after).values()) == {form.key} and 0 < unseen_error(before, after.proto) < 0.05
    assert not {"HardSigmoid", "HardSwish"} & set(after.ops)
    if target == "ort-cpu":
        assert ("Resize" in after.ops) == ("broken" in between)
        assert kernels(after.proto, tmp_path).count("DequantizeLinear") == 1


@pytest.mark.parametrize(
    ("between", "kernel"),
    [
        ("s = Sigmoid(a) p = Mul(a, s)", "QuickGelu"),
        ("d = Div(a, root) e = Erf(d) s = Add(e, one) m = Mul(a, s) p = Mul(m, half)", "Gelu"),
    ],
)
@not_on_the_oldest_runtime("puts Transposes round the float kernel")
def test_a_smooth_activation_is_one_float_kernel_inside_its_region(only, between, kernel, tmp_path):
    only(Form.STATIC_THROUGHOUT)
    after = quantize(before := sandwich(between, root=2**0.5, one=1.0), max_error=0.2)
    ran = kernels(after.proto, tmp_path)
    assert ran[2:7] == ["QLinearConv", "DequantizeLinear", kernel, "QuantizeLinear", "QLinearConv"]
    assert 0 < unseen_error(before, after.proto) < 0.04


def test_an_activation_with_a_kept_node_ends_the_region(only):
    only(Form.STATIC_THROUGHOUT)
    before = sandwich(
        "h = HardSwish(a) c = Conv(h, u) s = HardSigmoid(c) p = Mul(c, s)", u=weights(32, 32, 1, 1)
    )
    after = quantize(before, keep_fp32=["Mul"], max_error=0.2, only=["cleanup"])
    assert "HardSigmoid" in after.ops and "HardSwish" not in after.ops


@pytest.mark.parametrize(
    ("between", "is_cut"), [("p = HardSwish(a)", True), ("h = HardSwish(a) p = Add(h, a)", False)]
)
def test_the_range_leaves_out_what_only_an_activation_would_see(only, between, is_cut):
    only(Form.STATIC_THROUGHOUT)
    after = quantize(before := sandwich(between), max_error=0.2)
    arrays = {each.name: onnx.numpy_helper.to_array(each) for each in after.proto.graph.initializer}
    first = next(node for node in after.proto.graph.node if node.op_type == "QLinearConv")
    scale, zero = (arrays[name] for name in first.input[6:8])
    assert scale * zero > 3 and (scale * zero < 4) == is_cut and unseen_error(before, after.proto) < 0.04


@pytest.mark.parametrize(
    ("slopes", "convs"),
    [
        (np.linspace(-0.5, 1, 32).reshape(32, 1, 1), 3),
        (np.linspace(-0.5, 2, 32).reshape(1, 32, 1, 1), 4),
        (np.linspace(0, 0.5, 6), 2),
    ],
)
def test_prelu_runs_on_integers_if_its_slopes_are_by_channel(only, slopes, convs):
    only(Form.STATIC)
    after = quantize(before := sandwich("p = PRelu(a, k)", k=slopes.astype(np.float32)), max_error=0.2)
    assert after.ops.count("QLinearConv") == convs and ("PRelu" in after.ops) == (convs == 2)
    assert 0 < unseen_error(before, after.proto) < 0.04


@pytest.mark.parametrize(
    ("shape", "kernel", "settings"),
    [
        ("H,W", (2, 2), "strides=[2,2]"),
        ("H,W", (4, 3), "strides=[2,3], pads=[1,0,1,1], output_padding=[0,2]"),
        ("H", (5,), "strides=[2], pads=[2,2], output_padding=[1]"),
    ],
)
def test_a_region_goes_on_through_conv_transpose(only, shape, kernel, settings, tmp_path):
    only(Form.STATIC)
    ones, loud = (1,) * len(kernel), np.float32([1, 8] * 3)
    before = model(
        f"""(float[N,8,{shape}] x) => (float[N,4,{shape.lower()}] y) {{
            a = Conv(x, w) t = ConvTranspose<{settings}>(a, k, b) r = Relu(t) y = Conv(r, v) }}""",
        w=weights(8, 8, *ones), k=weights(8, 6, *kernel) * loud.reshape(-1, *ones), b=weights(6),
        v=weights(4, 6, *ones) / loud.reshape(-1, *ones),
    )  # fmt: skip
    rng = np.random.default_rng(0)
    *feeds, unseen = (
        {"x": rng.standard_normal((2, 8, *[n] * len(kernel)), np.float32)} for n in [9] * 8 + [5]
    )
    after = quantize(before, samples=feeds, max_error=0.2)
    assert set(forms(after).values()) == {"static"} and 0 < error_on(unseen, before, after.proto) < 0.05
    assert kernels(after.proto, tmp_path).count("DequantizeLinear") == 1


@pytest.mark.parametrize(
    ("stored_shape", "group", "padded_shape"),
    [((27, 3, 3, 3), 1, (28, 4, 3, 3)), ((8, 6, 1, 1), 1, (8, 6, 1, 1)), ((40, 1, 3, 3), 40, (48, 1, 3, 3))],
)
def test_channels_are_padded_for_the_direct_kernels(only, stored_shape, group, padded_shape):
    only(Form.STATIC)
    before = model(
        f"(float[N,{stored_shape[1] * group},7,7] x) => (float[N,{stored_shape[0]},H,W] y) {{ y = Conv<group={group}>(x, w, b) }}",
        w=weights(*stored_shape), b=weights(stored_shape[0]),
    )  # fmt: skip
    after = quantize(before)
    assert padded_shape in [tuple(each.dims) for each in after.proto.graph.initializer]
    assert "QLinearConv" in after.ops and 0 < unseen_error(before, after.proto) < 0.03


@pytest.mark.parametrize(("second", "scales"), [("q = Identity(c)", 1), ("q = Relu(c)", 2)])
def test_the_parts_of_a_concat_take_its_scale_unless_a_relu_needs_its_own(only, second, scales):
    only(Form.STATIC)
    before = model(
        f"""(float[N,16,6,6] x) => (float[N,16,4,4] y) {{
            a = Conv(x, w) c = Conv(x, u) {second} p = Concat<axis=1>(a, q) y = Conv(p, v) }}""",
        w=weights(16, 16, 1, 1), u=weights(16, 16, 1, 1, scale=0.1, seed=1), v=weights(16, 32, 3, 3),
    )  # fmt: skip
    after = quantize(before, only=["cleanup"])
    parts = [node for node in after.proto.graph.node if node.output[0] in after.node("Concat").input]
    assert len({node.input[1] for node in parts}) == scales and unseen_error(before, after.proto) < 0.04


def test_a_split_keeps_its_range_for_a_part_that_leaves_the_region(only):
    only(Form.STATIC_THROUGHOUT)
    before = model(
        """(float[N,16,6,6] x) => (float[N,16,6,6] y, float[N,8,6,6] z) { a = Conv(x, w) l, r = Split<axis=1>(a)
            c = Concat<axis=1>(l, x) p = Relu(c) y = Conv(p, v) z = Neg(r) }""",
        w=weights(16, 16, 1, 1), v=weights(16, 24, 1, 1),
    )  # fmt: skip
    after = quantize(before, only=["cleanup"], max_error=2)
    assert set(forms(after).values()) == {"static_throughout"} and unseen_error(before, after.proto) < 0.04


@pytest.mark.parametrize(("form", "kernel"), [(Form.STATIC, 3), (Form.SMOOTHED, 1)])
def test_branches_share_the_integers_of_a_conv(only, form, kernel):
    only(form)
    before = model(
        """(float[N,96,6,6] x, bool c) => (float[N,96,H,W] y) { y = If(c) <
            then_branch = first () => (float[N,96,H,W] p) { s = Sin(x) p = Conv(s, w) },
            else_branch = second () => (float[N,96,H,W] q) { t = Softsign(x) q = Conv(t, w, b) }> }""",
        w=weights(96, 96, kernel, kernel), b=weights(96),
    )  # fmt: skip
    feeds = [feed | {"c": np.array(index < 4)} for index, feed in enumerate(samples(before))]
    after = quantize(before, samples=feeds)
    assert forms(after) == dict.fromkeys("pq", form.key) and stored(after.proto) < 0.35 * stored(before)
    for taken in True, False:
        assert 0 < error_on(samples(before, 1, 50)[0] | {"c": np.array(taken)}, before, after.proto) < 0.03


def test_a_batch_norm_after_a_dense_conv_goes_before_the_transpose(only):
    only(Form.PER_TENSOR)
    before = model(
        """(float[N,96,6,6] x) => (float[N,96,6,6] y) { a = Conv(x, w) r = Softsign(a)
            n = BatchNormalization(r, gamma, beta, mean, variance) y = Conv<group=96, pads=[1,1,1,1]>(n, k) }""",
        w=weights(96, 96, 1, 1, scale=0.1), k=weights(96, 1, 3, 3), gamma=weights(96), beta=weights(96, seed=1),
        mean=weights(96, seed=2), variance=np.ones(96, np.float32),
    )  # fmt: skip
    after = quantize(before, only=["cleanup"])
    assert after.ops[-2:] == ["Transpose", "Conv"] and 0 < unseen_error(before, after.proto) < 0.03


def test_convs_that_a_choice_composes_are_quantized_as_one():
    before = model(
        "(float[N,16,8,8] x) => (float[N,16,6,6] y) { a = Conv(x, w) y = Conv(a, v) }",
        w=weights(128, 16, 3, 3), v=weights(16, 128, 1, 1),
    )  # fmt: skip

    def seconds_of(content, *_):
        return 1e-6 * len(content) * (0.2 if b"QLinearConv" in content else 1)

    result, report = optimize(before, tune=60, timer=FakeTimer(seconds_of), verify=False)
    assert [node.op_type for node in result.graph.node].count("QLinearConv") == 1
    assert any(each.rule == "compose_convs" and each.chosen is not None for each in report.tuning.decisions)
    assert 0 < unseen_error(before, result) < 0.03


def test_an_error_that_a_sample_has_everywhere_counts_for_more():
    rng = np.random.default_rng(0)
    white, coherent = rng.standard_normal((128, 64)), rng.standard_normal((4, 64)).repeat(32, 0)
    assert felt_square(white) < 1.3 and 0.8 * COHERENT_WEIGHT < felt_square(coherent) < 1.2 * COHERENT_WEIGHT


def gated(channels):
    return model(
        f"(float[N,{channels},6,6] x) => (float[N,96,6,6] y) {{ m = GlobalAveragePool(x) s = Sigmoid(m) t = Mul(x, s) y = Conv(t, w) }}",
        w=weights(96, channels, 1, 1),
    )  # fmt: skip


@pytest.mark.parametrize(("form", "channels"), [(Form.SMOOTHED, 96), (Form.ROTATED, 48)])
def test_a_gate_takes_in_the_smoothing(only, form, channels):
    only(form)
    gain = np.where(np.arange(channels) % 16, 1, 20).reshape(-1, 1, 1)
    after = quantize(before := gated(channels), samples=samples(before, gain=gain), only=["cleanup"])
    scaling = next(node for node in after.proto.graph.node if node.op_type == "Mul")
    assert after.node("Sigmoid").output[0] in next(
        n.input for n in after.proto.graph.node if n.output[0] == scaling.input[0]
    )
    assert after.ops.count("Mul") == 2 and 0 < unseen_error(before, after.proto, gain) < 0.03


def test_smoothing_is_not_trusted_where_each_sample_has_other_loud_channels(only):
    only(Form.SMOOTHED)
    before, estimates = gated(96), []
    for step in 0, 1:
        gains = (np.where(np.arange(96) == step * index, 50, 1).reshape(-1, 1, 1) for index in range(8))
        feeds = [samples(before, 1, index, gain)[0] for index, gain in enumerate(gains)]
        estimates.append(said(quantize(before, samples=feeds, max_error=1), "int8 layer")["y"].data["error"])
    assert estimates[1] > 2 * estimates[0]


@pytest.mark.parametrize(
    ("start", "is_padded"), [("p = Neg(x)", True), ("p = Transpose<perm=[0,3,1,2]>(x)", False)]
)
def test_a_strided_conv_pads_only_an_input_that_has_its_channels_first(only, start, is_padded):
    only(Form.STATIC)
    before = model(
        f"(float[N,3,3,3] x) => (float[N,16,1,1] y) {{ {start} y = Conv<strides=[2,2]>(p, w) }}", w=weights(16, 3, 3, 3)
    )  # fmt: skip
    ops = quantize(before, max_error=1).ops
    assert "QLinearConv" in ops and ("Pad" in ops) == is_padded


@pytest.mark.parametrize(("group", "form"), [(1, "static"), (32, "fp32")])
def test_operation_counts_leave_narrow_groups_in_fp32(group, form):
    before = model(
        f"(float[N,64,16,16] x) => (float[N,128,10,10] y) {{ y = Conv<group={group}>(x, w) }}", w=weights(128, 64 // group, 7, 7)
    )  # fmt: skip
    assert forms(quantize(before)) == {"y": form}


@pytest.mark.parametrize(
    ("height", "settings", "is_conv"),
    [
        ("6", "strides=[2,2]", True),
        ("H", "pads=[1,1,1,1], count_include_pad=1", True),
        ("H", "strides=[3,3]", False),
        ("6", "pads=[1,1,1,1]", False),
        ("6", "strides=[2,2], ceil_mode=1", False),
    ],
)
def test_an_average_pool_runs_as_a_depthwise_conv(only, height, settings, is_conv):
    only(Form.STATIC)
    before = model(
        f"""(float[N,16,{height},6] x) => (float[N,16,?,?] y) {{
            a = Conv(x, w) r = Relu(a) p = AveragePool<kernel_shape=[3,3], {settings}>(r) y = Conv(p, v) }}""",
        w=weights(16, 16, 1, 1), v=weights(16, 16, 1, 1, seed=1),
    )  # fmt: skip
    *feeds, unseen = (feed_for(before, {"N": 4, "H": 6}, seed) for seed in range(9))
    after = quantize(before, samples=feeds, only=["cleanup"], max_error=1)
    assert ("AveragePool" not in after.ops) == is_conv and 0 < error_on(unseen, before, after.proto) < 0.04
