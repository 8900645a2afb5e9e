import numpy as np
import pytest

from tests.kit import check, weights

RING = [0, 0, 1, 1, 0, 0, 1, 1]
W = weights(3, 2, 3, 3)


def padded(pad, reader, **parts):
    return check(
        f"(float[N,2,H,W] x) => (float[N,?,?,?] y) {{ p = {pad}  y = {reader} }}",
        **{"pads": RING, "w": W, **parts},
    )


def test_zero_pad_joins_conv():
    result = padded("Pad(x, pads)", "Conv<pads=[0,1,0,2]>(p, w)", becomes=["Conv"])
    assert result.attribute("Conv", "pads") == [1, 2, 1, 3]
    assert result.node("Conv").name == "p+y"


def test_zero_pad_joins_depthwise_conv():
    padded("Pad(x, pads)", "Conv<group=2>(p, w)", w=weights(2, 1, 3, 3), becomes=["Conv"])


def test_pads_follow_the_order_of_the_axes_input():
    result = padded(
        'Pad(x, pads, "", axes)', "Conv(p, w)", opset=18, pads=[2, 0, 0, 1], axes=[-1, 2], becomes=["Conv"]
    )
    assert result.attribute("Conv", "pads") == [0, 2, 1, 0]


def test_attributes_of_old_opsets():
    padded("Pad<pads=[0,0,1,1,0,0,1,1]>(x)", "Conv(p, w)", opset=9, becomes=["Conv"])
    padded("Pad<pads=[0,0,1,1,0,0,1,1], value=1.5>(x)", "Conv(p, w)", opset=9, becomes=["Pad", "Conv"])


def test_same_padding_is_spelled_out_where_the_stride_is_one():
    padded("Pad(x, pads)", 'Conv<auto_pad="SAME_LOWER">(p, w)', w=weights(3, 2, 2, 4), becomes=["Conv"])


@pytest.mark.parametrize(
    ("pad", "conv", "pads", "reason"),
    [
        ('Pad<mode="reflect">(x, pads)', "Conv", RING, "does not fill with zeros"),
        ("Pad(x, pads, fill)", "Conv", RING, "does not fill with zeros"),
        ("Pad(x, pads)", "Conv", [0, 0, -1, 1, 0, 0, 1, -1], "crops"),
        ("Pad(x, pads)", "Conv", [1, 0, 0, 0, 0, 0, 0, 0], "pads the batch"),
        ("Pad(x, pads)", 'Conv<auto_pad="SAME_UPPER", strides=[2,2]>', RING, "only at run time"),
    ],
)
def test_conv_declines(pad, conv, pads, reason):
    text = f"(float[N,2,H,W] x) => (float[?,3,?,?] y) {{ p = {pad}  y = {conv}(p, w) }}"
    check(text, pads=pads, w=W, fill=0.5, becomes=["Pad", "Conv"], declines=reason)


def test_pad_shared_by_two_convs_joins_both():
    text = "(float[N,2,6,6] x) => (float[N,3,6,6] y, float[N,3,6,6] z) { p = Pad(x, pads)  y = Conv(p, w)  z = Conv(p, v) }"
    check(text, pads=RING, w=W, v=-W, becomes=["Conv", "Conv"])


def test_pad_that_is_an_output_stays():
    text = "(float[N,2,6,6] x) => (float[N,3,6,6] y, float[N,2,8,8] p) { p = Pad(x, pads)  y = Conv(p, w) }"
    check(text, pads=RING, w=W, becomes=["Pad", "Conv"], declines="p is an output")


@pytest.mark.parametrize(
    ("pad", "pool"),
    [
        ("Pad(x, pads)", "AveragePool<kernel_shape=[3,3]>"),
        ("Pad(x, pads)", "AveragePool<kernel_shape=[3,3], pads=[1,0,1,0], count_include_pad=1>"),
        ("Pad(x, pads)", "LpPool<kernel_shape=[2,2]>"),
        ("Pad(x, pads, lowest)", "MaxPool<kernel_shape=[3,3], strides=[2,2]>"),
        ('Pad<mode="edge">(x, pads)', "MaxPool<kernel_shape=[2,2]>"),
    ],
)
def test_pad_joins_pool(pad, pool):
    text = f"(float[N,2,6,7] x) => (float[N,2,?,?] y) {{ p = {pad}  y = {pool}(p) }}"
    check(text, pads=RING, lowest=-np.inf, becomes=[pool.partition("<")[0]])


def test_a_pool_keeps_its_pad_where_the_input_may_be_empty():
    pool = "AveragePool<kernel_shape=[2,2]>(p)"
    padded("Pad(x, pads)", pool, sizes=[{"H": 0}, {"H": 3}], declines="may be empty")
    padded('Pad<mode="edge">(x, pads)', "MaxPool<kernel_shape=[2,2]>(p)", becomes=["MaxPool"])


def test_a_conv_proves_that_the_input_of_a_pool_is_not_empty():
    text = """(float[N,2,H,W] x) => (float[N,3,?,?] y) {
        c = Conv<strides=[2,2]>(x, w)  t = Tanh(c)  p = Pad(t, pads)  y = AveragePool<kernel_shape=[2,2]>(p) }"""
    check(text, pads=RING, w=W, becomes=["Conv", "Tanh", "AveragePool"])


def test_an_average_keeps_its_pad_where_it_may_overhang_a_thin_image():
    text = """(float[N,2,H,W] x) => (float[N,3,?,?] y) {
        c = Conv<pads=[1,1,1,1]>(x, w)  t = Tanh(c)  p = Pad(t, pads)
        y = AveragePool<kernel_shape=[4,4], strides=[2,2]>(p) }"""
    check(text, pads=RING, w=W, sizes=[{"H": 1}], declines="may overhang")


def test_zeros_cannot_win_after_a_relu():
    text = "(float[N,2,6,6] x) => (float[N,2,6,6] y) { r = Relu(x)  p = Pad(r, pads)  y = MaxPool<kernel_shape=[3,3]>(p) }"
    check(text, pads=RING, becomes=["Relu", "MaxPool"])


@pytest.mark.parametrize(
    ("pool", "reason"),
    [
        ("MaxPool<kernel_shape=[3,3]>", "could be the largest"),
        ("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>", "does not count its own padding"),
        ("AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>", "ceil_mode"),
        ("AveragePool<kernel_shape=[1,2]>", "wholly in the padding"),
    ],
)
def test_pool_declines(pool, reason):
    padded("Pad(x, pads)", f"{pool}(p)", declines=reason, becomes=["Pad", pool.partition("<")[0]])
