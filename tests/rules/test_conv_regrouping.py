import numpy as np
import pytest

from tests.kit import batchnorm, check, model, rewrite, weights
from tests.rules.test_conv_choices import SIZES, chosen


def on_runtime(rule, text, *, fires=True, **parts):
    result = check(text, options={"target": "ort-cpu"}, **{"sizes": SIZES, **parts})
    assert (rule in result.rules) == fires
    return result


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "merged"),
    [(4, 8, 8, 2), (5, 4, 8, 2), (3, 2, 3, 1), (2, 16, 16, None), (2, 24, 24, None), (4, 1, 1, None)],
)
def test_narrow_groups_merge(groups, inputs, outputs, merged):
    text = f"""(float[N,{groups * inputs},H,W] x) => (float[N,{groups * outputs},?,?] y) {{
        y = Conv<group={groups}, pads=[1,1,1,1], strides=[2,1]>(x, w, b) }}"""
    parts = {"w": weights(groups * outputs, inputs, 3, 3), "b": weights(groups * outputs)}
    result = chosen("merge_narrow_groups", text, fires=merged is not None, **parts)
    assert result.attribute("Conv", "group") == (merged or groups)


@pytest.mark.parametrize(("inputs", "multiplier", "fires"), [(1, 3, True), (1, 1, False), (2, 2, False)])
def test_depthwise_multiplier(inputs, multiplier, fires):
    text = f"""(float[N,{4 * inputs},H,W] x) => (float[N,{4 * multiplier},?,?] y) {{
        y = Conv<group=4, pads=[1,1,1,1], strides=[2,2]>(x, w, b) }}"""
    parts = {"w": weights(4 * multiplier, inputs, 3, 3), "b": weights(4 * multiplier)}
    chosen("depthwise_multiplier_as_convs", text, fires=fires, **parts)


@pytest.mark.parametrize(
    ("cut", "fires"),
    [
        ("p, q = Split<axis=1>(r)", True),
        ("p = Slice(r, zero, half, one)  q = Slice(r, half, end, one)", True),
        ("p = Slice(r, zero, end, one, two)  q = Slice(r, half, end, one)", False),
        ("p = Concat<axis=1>(r, x)  q = Slice(r, half, end, one)", True),
        ("p = Softmax<axis=1>(r)  q = Slice(r, half, end, one)", False),
        ("m = Softmax<axis=1>(r)  p, q = Split<axis=1>(m)", False),
    ],
)
def test_split_before_conv(cut, fires):
    text = f"""(float[N,3,H,W] x) => (float[N,?,H,W] y) {{
        c = Conv(x, w, b)  s = Sigmoid(c)  silu = Mul(c, s)  r = Mul(silu, scale)  {cut}
        d = Conv(q, v)  y = Concat<axis=1>(p, d) }}"""
    parts = {"w": weights(32, 3, 1, 1), "b": weights(32), "v": weights(16, 16, 1, 1)}
    bounds = {"zero": [0], "one": [1], "two": [2], "half": [16], "end": [32]}
    on_runtime("split_before_conv", text, fires=fires, scale=weights(32, 1, 1), **parts, **bounds)


def test_split_into_parts_of_blocks_stays():
    text = """(float[N,3,H,W] x) => (float[N,8,H,W] p, float[N,8,H,W] y) {
        c = Conv(x, w)  p, q = Split<axis=1>(c)  y = Conv(q, v) }"""
    on_runtime("split_before_conv", text, fires=False, w=weights(16, 3, 1, 1), v=weights(8, 8, 1, 1))


DEPTHWISE = "d = Conv<group=80, pads=[1,1,1,1], strides=[2,2]>(r, k, b)  h = PRelu(d, slope)"


@pytest.mark.parametrize(
    ("middle", "kernel", "ops"),
    [(DEPTHWISE, 1, "Add"), (DEPTHWISE, 2, "Concat"), ("h = Tanh(r)", 1, "Add"), ("h = Tanh(r)", 2, None)],
)
def test_hidden_channels_in_slices(middle, kernel, ops):
    text = f"""(float[N,3,H,W] x) => (float[N,4,?,?] y) {{
        e = Conv(x, w, b)  r = Relu(e)  {middle}  y = Conv(h, v, c) }}"""
    parts = {"w": weights(80, 3, 1, 1), "b": weights(80), "k": weights(80, 1, 3, 3), "c": weights(4)}
    parts |= {"slope": weights(80, 1, 1), "v": weights(4, 80, kernel, kernel)}
    result = chosen("hidden_channels_in_slices", text, "32 channels", fires=ops is not None, **parts)
    assert ops is None or ops in result.ops


@pytest.mark.parametrize(
    ("pool", "fires"),
    [
        ("AveragePool<kernel_shape=[2,2], strides=[2,2]>", True),
        ("AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>", True),
        ("GlobalAveragePool", True),
        ("AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1>", False),
        ("AveragePool<kernel_shape=[2,2]>", False),
        ("AveragePool<kernel_shape=[3,3], strides=[2,2]>", False),
        ("AveragePool<kernel_shape=[2,2], strides=[2,2], count_include_pad=1>", False),
    ],
)
def test_average_before_conv(pool, fires):
    text = f"(float[N,3,H,W] x) => (float[N,16,?,?] y) {{ c = Conv(x, w, b)  y = {pool}(c) }}"
    on_runtime("average_before_conv", text, fires=fires, w=weights(16, 3, 1, 1), b=weights(16))


@pytest.mark.parametrize(("pixels", "bias"), [("H,W", 0), ("2,5", 1)])
def test_average_with_counted_zeros_moves_where_they_thin_no_bias_out(pixels, bias):
    text = f"""(float[N,3,{pixels}] x) => (float[N,16,?,?] y) {{
        c = Conv(x, w, b)  y = AveragePool<kernel_shape=[2,2], strides=[2,2], count_include_pad=1>(c) }}"""
    on_runtime(
        "average_before_conv", text, w=weights(16, 3, 1, 1), b=weights(16) * bias, sizes=({}, {"H": 1})
    )


@pytest.mark.parametrize(("kernel", "needs_if"), [(2, False), (3, True)])
def test_a_pool_can_leave_an_empty_image(kernel, needs_if):
    text = f"""(float[N,16,H,W] x) => (float[N,16,?,?] y) {{
        p = MaxPool<kernel_shape=[{kernel},{kernel}], strides=[2,2]>(x)  y = Resize<mode="linear">(p, , scales) }}"""
    result = on_runtime("bilinear_resize_in_blocks", text, scales=[1.0, 1, 2, 2], sizes=({}, {"W": 1}))
    assert ("If" in result.ops) == needs_if


@pytest.mark.parametrize("scale", [1e20, 1e-23])
def test_layers_stay_apart_if_their_product_does_not_fit_a_float(scale):
    parts = {"u": weights(4, 4, scale=scale), "v": weights(4, 4, scale=scale, seed=1), "sizes": ()}
    text = "(float[N,4] x) => (float[N,4] y) { a = MatMul(x, u)  y = MatMul(a, v) }"
    on_runtime("compose_linear_layers", text, fires=False, **parts)
    parts.update({name: parts[name][..., None, None] for name in "uv"})
    text = "(float[N,4,H,W] x) => (float[N,4,H,W] y) { a = Conv(x, u)  y = Conv(a, v) }"
    chosen("compose_convs", text, fires=False, **parts)


SIZES_OF_Z = "shape = Shape<start=2>(z)  outer = Shape<end=2>(x)  sizes = Concat<axis=0>(outer, shape)"
TWO_SIZES = ({"N": 1, "H": 3, "W": 4, "Y": 7, "X": 9}, {"N": 2, "H": 6, "W": 1, "Y": 2, "X": 1})
EMPTY = {"N": 1, "H": 0, "W": 4, "Y": 0, "X": 8}
RESIZES = [
    'mode="linear"',
    'mode="linear", coordinate_transformation_mode="align_corners"',
    'mode="cubic", coordinate_transformation_mode="pytorch_half_pixel", exclude_outside=1',
    'mode="nearest"',
]


@pytest.mark.parametrize("attributes", RESIZES)
def test_pointwise_conv_before_the_resized_parts_of_a_concat(attributes):
    text = f"""(float[N,3,H,W] x, float[N,2,Y,X] z) => (float[N,4,Y,X] y) {{ {SIZES_OF_Z}
        up = Resize<{attributes}>(x, , , sizes)  all = Concat<axis=1>(z, up)  y = Conv(all, w, b) }}"""
    parts = {"w": weights(4, 5, 1, 1), "b": weights(4)}
    assert chosen("pointwise_conv_before_resize", text, sizes=TWO_SIZES, **parts).ops[-1] == "Add"


@pytest.mark.parametrize(
    ("attributes", "scales", "kernel", "fires"),
    [
        ('mode="linear"', [1, 1, 2.5, 3], 1, True),
        ('mode="linear"', [1, 1, 2, 2], 2, False),
        ('mode="nearest"', [1, 1.25, 2, 2], 1, False),
        (
            'coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=5.0',
            [1, 1, 2, 2],
            1,
            False,
        ),
    ],
)
def test_pointwise_conv_before_resize(attributes, scales, kernel, fires):
    text = f"""(float[N,3,H,W] x) => (float[N,4,?,?] y) {{
        up = Resize<{attributes}>(x, roi, scales)  y = Conv(up, w, b) }}"""
    parts = {"w": weights(4, 3, kernel, kernel), "b": weights(4), "roi": [0.0, 0, -0.5, 0, 1, 1, 1, 1]}
    parts["scales"] = np.array(scales, np.float32)
    chosen("pointwise_conv_before_resize", text, fires=fires, sizes=SIZES[:2], **parts)


@pytest.mark.parametrize("attributes", RESIZES)
def test_resize_as_matmuls(attributes):
    text = f"""(float[N,3,H,W] x, float[N,2,Y,X] z) => (float[N,3,Y,X] y) {{ {SIZES_OF_Z}
        y = Resize<{attributes}>(x, , , sizes) }}"""
    chosen("resize_as_matmuls", text, sizes=TWO_SIZES)


@pytest.mark.parametrize(("scale", "fires"), [(0.5, True), (2.5, True), (1.25, False)])
@pytest.mark.parametrize("opset", [11, 19])
def test_resize_by_scales_as_matmuls(scale, fires, opset):
    text = '(float[N,3,H,W] x) => (float[N,3,?,?] y) { y = Resize<mode="cubic">(x, roi, scales) }'
    parts = {"roi": np.zeros(0, np.float32), "scales": [1.0, 1, scale, 2]}
    chosen("resize_as_matmuls", text, fires=fires, opset=opset, ir=9, sizes=(*SIZES, EMPTY), **parts)


@pytest.mark.parametrize(
    ("count", "source", "resize", "ops"),
    [
        (16, "Abs(x)", "<mode='linear'>(s, , scales)", ["Abs", "Size", "Greater", "If"]),
        (
            16,
            "MaxPool<kernel_shape=[2,2], pads=[0,0,1,1]>(x)",
            "<mode='linear'>(s, , scales)",
            ["MaxPool", "Conv", "Resize"],
        ),
        (8, "Abs(x)", "<mode='linear'>(s, , scales)", None),
        (16, "Abs(x)", "<mode='cubic'>(s, , scales)", None),
        (16, "Abs(x)", "<mode='linear'>(s, , uneven)", None),
        (8, "Conv(x, w)", "<mode='linear'>(s, , scales)", None),
        (
            8,
            "Conv(x, w)",
            "<mode='linear', coordinate_transformation_mode='pytorch_half_pixel'>(s, , scales)",
            ["Conv", "Resize"],
        ),
    ],
)
def test_bilinear_resize_in_blocks(count, source, resize, ops):
    text = f"(float[N,{count},H,W] x) => (float[N,{count},?,?] y) {{ s = {source}  y = Resize{resize} }}"
    parts = {"w": weights(count, count, 1, 1), "scales": [1.0, 1, 2, 3], "uneven": [1.0, 1, 2, 2.5]}
    sizes = (*SIZES, EMPTY) if source == "Abs(x)" else SIZES
    on_runtime(
        "bilinear_resize_in_blocks",
        text.replace("'", '"'),
        fires=bool(ops),
        becomes=ops,
        sizes=sizes,
        **parts,
    )


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("mode", ["CRD", "DCR"])
def test_depth_to_space_by_axis(mode, opset):
    text = f'(float[N,18,H,W] x) => (float[N,2,?,?] y) {{ y = DepthToSpace<blocksize=3, mode="{mode}">(x) }}'
    chosen("depth_to_space_by_axis", text, opset=opset, sizes=(*SIZES, {"N": 2, "H": 0, "W": 3}))


EXTREMES = ({"N": 9, "x": [-np.inf, -1e30, -90, -12, -1e-3, 0, 19, 90, np.inf]}, {"N": 50})


@pytest.mark.parametrize(
    ("body", "opset"), [("y = Mish(x)", 18), ("s = Softplus(x)  t = Tanh(s)  y = Mul(t, x)", 9)]
)
def test_mish_by_exp(body, opset):
    result = on_runtime(
        "mish_by_exp", f"(float[N] x) => (float[N] y) {{ {body} }}", opset=opset, sizes=EXTREMES
    )
    assert {"Mish", "Softplus"}.isdisjoint(result.ops)


@pytest.mark.parametrize("declared", ["float[8]", "double[N]"])
def test_mish_of_few_numbers_or_another_type_stays(declared):
    text = f"({declared} x) => ({declared} y) {{ y = Mish(x) }}"
    on_runtime("mish_by_exp", text, opset=18, fires=False, sizes=())


@pytest.mark.parametrize("activation", ["Elu", "Elu<alpha=0.5>", "Selu"])
def test_elu_by_exp(activation):
    chosen("elu_by_exp", f"(float[N] x) => (float[N] y) {{ y = {activation}(x) }}", sizes=EXTREMES)


@pytest.mark.parametrize(("steepness", "fires"), [(1, True), (100, False)])
def test_prelu_by_relu(steepness, fires):
    text = "(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = PRelu(x, slope) }"
    chosen("prelu_by_relu", text, fires=fires, slope=weights(3, 1, 1) * steepness)


BRANCHES = "(float[N,4,H,W] x) => (float[N,4,?,?] y) { a = Conv<%s>(x, w, b)  s = %s  y = Add(s, a) }"
SAME = "pads=[1,1,1,1]"


@pytest.mark.parametrize(
    ("attributes", "groups", "second", "shape", "merges"),
    [
        (SAME, 1, "Conv(x, v, b)", (4, 4, 1, 1), True),
        (f"{SAME}, strides=[2,2]", 2, "Conv<strides=[2,2], group=4>(x, v)", (4, 1, 1, 1), True),
        (SAME, 1, "Conv<pads=[1,0,1,0], dilations=[2,1], group=2>(x, v)", (4, 2, 2, 1), True),
        (SAME, 4, "Identity(x)", (1,), True),
        (SAME, 1, "BatchNormalization(x, gamma, beta, mean, var)", (1,), True),
        (SAME, 4, "Conv(x, v)", (4, 4, 1, 1), False),
        (SAME, 1, "Conv<pads=[0,2,0,2]>(x, v)", (4, 4, 1, 5), False),
        (SAME, 1, "Conv(x, v)", (1, 4, 1, 1), False),
        (SAME, 1, "Relu(x)", (1,), False),
    ],
)
def test_parallel_convs_merge(attributes, groups, second, shape, merges):
    parts = {"w": weights(4, 4 // groups, 3, 3), "b": weights(4), "v": weights(*shape), **batchnorm(4)}
    result = check(BRANCHES % (f"{attributes}, group={groups}", second), sizes=SIZES, **parts)
    assert (result.ops == ["Conv"]) == merges


def test_branch_of_another_size_is_broadcast_and_stays():
    parts = {"w": weights(4, 4, 3, 3), "b": weights(4)}
    sizes = ({"N": 1, "H": 3, "W": 3},)
    check(BRANCHES % ("group=1", "Identity(x)"), sizes=sizes, becomes=["Conv", "Add"], **parts)


def test_identity_stays_out_of_weights_that_will_be_narrowed():
    proto = model(BRANCHES % (SAME, "Identity(x)"), w=weights(4, 4, 3, 3), b=weights(4))
    assert "narrower type" in rewrite(proto, target="portable", precision="fp16").reasons


@pytest.mark.parametrize(
    ("count", "attributes", "fires"), [(16, 0, True), (16, 1, True), (16, 2, False), (3, 0, False)]
)
def test_bilinear_resize_if_whole(count, attributes, fires):
    text = f"""(float[N,{count},H,W] x, float[N,2,Y,X] z) => (float[N,{count},Y,X] y) {{ {SIZES_OF_Z}
        y = Resize<{RESIZES[attributes]}>(x, , , sizes) }}"""
    doubled = [{"N": 2, "H": 3, "W": 4, "Y": 6, "X": width} for width in (8, 7)]
    chosen("bilinear_resize_if_whole", text, "by 2", fires=fires, sizes=(*doubled, EMPTY))


@pytest.mark.parametrize(
    ("attributes", "fires"),
    [
        ("kernel_shape=[7,9], pads=[3,4,3,4]", True),
        ('kernel_shape=[8,8], auto_pad="SAME_UPPER"', True),
        ("kernel_shape=[5,5], pads=[2,2,2,2]", False),
        ("kernel_shape=[7,7], pads=[3,3,2,3]", False),
        ("kernel_shape=[7,7], pads=[3,3,3,3], strides=[2,2]", False),
    ],
)
def test_separable_max_pool(attributes, fires):
    text = f"(float[N,3,H,W] x) => (float[N,3,?,?] y) {{ y = MaxPool<{attributes}>(x) }}"
    on_runtime("separable_max_pool", text, fires=fires)


def test_a_prelu_with_only_tiny_slopes_stays():
    text = "(float[N,2,3,3] x) => (float[N,2,3,3] y) { y = PRelu(x, a) }"
    check(text, a=np.full((2, 1, 1), 1e-5, np.float32), choose={"prelu_by_relu": ""}, becomes=["PRelu"])


@pytest.mark.parametrize(
    ("resize", "conv", "kernel", "fires"),
    [
        ('<mode="linear">(x, "", by3)', "pads=[1,1,1,1]", (3, 3), True),
        ('<mode="cubic">(x, "", "", sizes)', "pads=[2,0,1,1], dilations=[2,1], strides=[1,2]", (3, 2), True),
        (
            '<mode="linear", coordinate_transformation_mode="align_corners">(x, "", "", sizes)',
            "",
            (1, 5),
            True,
        ),
        ('<mode="nearest">(x, "", by3)', "pads=[1,1,1,1]", (3, 3), True),
        ('<mode="linear">(x, "", slightly)', "pads=[1,1,1,1]", (3, 3), False),
        ('<mode="linear">(x, "", by3)', "pads=[2,2,2,2]", (3, 3), False),
        ('<mode="linear">(x, "", by3)', "", (1, 1), False),
    ],
)
def test_taps_before_resize(resize, conv, kernel, fires):
    text = f"""(float[N,3,H,W] x) => (float[N,2,?,?] y) {{
        front = Shape<end=2>(x)  sizes = Concat<axis=0>(front, side)
        r = Resize{resize}  y = Conv{f"<{conv}>" if conv else ""}(r, w, b) }}"""
    parts = {"by3": [1.0, 1, 3, 3], "slightly": [1.0, 1, 1.2, 2], "side": [11, 14], "b": weights(2)}
    sizes = (*SIZES, {"N": 1, "H": 1, "W": 1})
    chosen(
        "taps_before_resize", text, "all parts", fires=fires, sizes=sizes, w=weights(2, 3, *kernel), **parts
    )


@pytest.mark.parametrize("variant", ["all parts", "not the first part", "not the last part"])
def test_taps_before_the_resized_parts_of_a_pyramid(variant):
    text = """(float[N,2,H,W] x) => (float[N,3,H,W] y) { sizes = Shape(x)
        a = GlobalAveragePool(x)  c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        p = Resize<mode="linear">(a, "", "", sizes)  q = Resize<mode="linear">(c, "", "", sizes)
        all = Concat<axis=1>(p, x, q)  y = Conv<pads=[1,1,1,1]>(all, w, b) }"""
    chosen("taps_before_resize", text, variant, w=weights(3, 6, 3, 3), b=weights(3))
