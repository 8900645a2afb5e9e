"""The count of each kernel's products, and the limit that follows from a profile."""

import numpy as np
import pytest

import onnxopt
from onnxopt.report import words
from onnxopt.runtime.limit import Peak, limit, measure_peak
from onnxopt.runtime.process import Runnable
from onnxopt.runtime.profile import NodeTime, profile
from tests.commands import network
from tests.kit import RUNTIME, FakeTimer, model, weights
from tests.report.reports import full_report, timing

# A millisecond at the peak is 50 million multiply-adds.
PEAK = Peak(fp32=100, int8=400)


def node(op, milliseconds, at_peak=None, reuse=1000, weight=(8, 8, 3, 3), calls=1):
    counts = {} if at_peak is None else {"multiply_adds": int(50e6 * at_peak), "weight_reuse": reuse}
    return NodeTime(op, op, milliseconds, [[1, 8, 9, 9], list(weight)], calls=calls, **counts)


def profiled(proto, **shapes):
    feed = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    return {each.op: each for each in profile(RUNTIME, Runnable(proto.SerializeToString()), feed, 1, runs=1)}


def test_products_are_counted_without_the_weights_that_the_runtime_packed():
    proto = model(
        """(float[1,6,9] x, float[2,5,4] a, float[7,3] b, float[3,2,4] s) => (float[1,4,7] c, float[2,5,8] m, float[3,6] g, float[3,1,2,5] h) {
            c = Conv<group=2>(x, k)  m = MatMul(a, w)  g = Gemm<transA=1>(b, v)  h = LSTM<hidden_size=5>(s, i, r) }""",
        k=weights(4, 3, 3),
        w=weights(4, 8),
        v=weights(7, 6),
        i=weights(1, 20, 4),
        r=weights(1, 20, 5),
    )
    nodes = profiled(proto, x=(1, 6, 9), a=(2, 5, 4), b=(7, 3), s=(3, 2, 4))
    assert {op: (each.multiply_adds, each.weight_reuse) for op, each in nodes.items()} == {
        "Conv": (4 * 7 * 3 * 3, 7),
        "MatMul": (2 * 5 * 4 * 8, 10),
        "Gemm": (3 * 7 * 6, 3),
        "LSTM": (3 * 2 * 20 * (4 + 5), 2),
    }


def test_a_node_in_a_loop_counts_for_every_iteration():
    proto = model(
        """(float[5,4] x) => (float[5,4] y) { y = Loop(n, "", x) <body = body (int64 i, bool go, float[5,4] a) => (bool on, float[5,4] b) {
            on = Identity(go)  b = MatMul(a, w) }> }""",
        n=np.array(3),
        w=weights(4, 4),
    )
    product = profiled(proto, x=(5, 4))["MatMul"]
    assert (product.calls, product.multiply_adds) == (3, 3 * 5 * 4 * 4)


def test_the_time_is_split_and_bounded():
    depthwise = node("Conv", 2, at_peak=0.5, weight=(8, 1, 3, 3))
    nodes = [node("Conv", 4, at_peak=3.5), depthwise, node("Gelu", 1), node("Transpose", 3), node("Loop", 10)]
    found = limit(nodes, PEAK)
    assert (found.arithmetic, found.slow_kernels, found.data_movement) == pytest.approx((0.4, 0.3, 0.3))
    assert (found.fp32_speedup, found.int8_speedup) == pytest.approx((10 / 4, 10 / 7))
    assert (found.largest_loss, found.batch_speedup) == ("Transpose", None)


def test_reading_weights_is_left_to_a_batch_or_to_int8():
    found = limit([node("MatMul", 8, at_peak=1, reuse=1), node("Softmax", 2, calls=1000)], PEAK)
    assert (found.data_movement, found.fp32_speedup, found.batch_speedup) == pytest.approx((0.8, 1.25, 10))


def test_nothing_is_promised_for_products_that_were_not_counted():
    found = limit([node("ConvTranspose", 5)], PEAK)
    assert (found.arithmetic, found.fp32_speedup, found.int8_speedup) == (1, 1, None)
    quantized = limit([node("QLinearConv", 5), node("Conv", 1, at_peak=1)], PEAK)
    assert (quantized.fp32_speedup, quantized.int8_speedup) == (None, None)


def test_a_profile_without_time_has_no_limit():
    assert limit([], PEAK) is None and limit([node("Shape", 0)], PEAK) is None


def test_the_peak_is_the_rate_of_each_product():
    peak = measure_peak(FakeTimer(lambda _, feed, __: 1e-3 if feed["x"].dtype == np.float32 else 0.25e-3))
    assert (peak.fp32, peak.int8) == pytest.approx((201.3, 805.3), abs=0.1)


@pytest.mark.parametrize(
    ("speedup", "transposing", "opening"),
    [
        (1.5, 9, "In the result, 50%"),
        (1.0, 1, "There was little to gain: 90%"),
        (1.0, 9, "Nothing sped up Transpose"),
    ],
)
def test_the_report_says_why_a_model_gained_nothing(speedup, transposing, opening):
    found = limit([node("Conv", 9, at_peak=9), node("Transpose", transposing)], PEAK)
    (sentence,) = (
        text for text in words.notes(full_report(timing=timing(speedup), limit=found)) if "peak" in text
    )
    assert sentence.startswith(opening) and "int8 up to" in sentence and "batch" not in sentence


def test_each_command_gives_the_limit():
    shapes = {"x": (64, 2, 6, 6)}
    found = [
        onnxopt.inspect(network(), shapes=shapes).limit,
        onnxopt.bench(network(), shapes=shapes, threads=1, seconds=0.01, profile=True).models[0].limit,
        onnxopt.optimize(network(), shapes=shapes, threads=1, tune=0, profile=True).report.limit,
    ]
    assert [each.arithmetic + each.slow_kernels + each.data_movement for each in found] == pytest.approx(
        [1] * 3
    )
