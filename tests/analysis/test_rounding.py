"""Rules that round differently leave a value alone where a later op would magnify the difference."""

import cProfile
import pstats

import numpy as np
import pytest

from tests.kit import batchnorm, check, model, rewrite, run, weights

COUNTING = np.arange(2160, dtype=np.float32).reshape(2, 1080)
CELL = "unit = Div(x, height)  cell = Mul(unit, cells)"
NUMBERS = {"height": 1080.0, "cells": 14.0, "zero": 0.0, "one": 1.0, "two": 2.0, "seven": 7.0, "eps": 1e-8}
NORM = "BatchNormalization(c, gamma, beta, mean, var)"


def is_merged(body, result="float", **constants):
    text = f"(float[N,T] x) => ({result}[?,?] y) {{ {CELL}  {body} }}"
    return "merge_scales_and_shifts" in rewrite(model(text, **NUMBERS, **constants), only=["fusion"]).rules


def assert_bitwise_same(proto, x, **options):
    after = rewrite(proto, **options)
    np.testing.assert_array_equal(run(after.proto, {"x": x})[0], run(proto, {"x": x})[0])
    return after


@pytest.mark.parametrize(
    "sink",
    [
        "y = Floor(v)",
        "y = Mod<fmod=1>(v, seven)",
        "i = Cast<to=6>(v)  y = Cast<to=1>(i)",
        "b = Equal(v, seven)  y = Where(b, one, zero)",
        "b = Less(v, seven)  y = Where(b, one, zero)",
        "i = ArgMax(v)  y = Cast<to=1>(i)",
        "y = Log(v)",
        "y = Acos(v)",
        "y = Sqrt(v)",
        "y = Div(one, v)",
        "y = Pow(v, eps)",
        "y = Sin(v)",
        "q = QuantizeLinear(v, two)  y = DequantizeLinear(q, two)",
    ],
)
@pytest.mark.parametrize(
    "way",
    [
        "v = Clip(cell, zero, cells)",
        "t = Transpose(cell)  c = Concat<axis=0>(t, t)  v = Abs(c)",
        "s = Sub(cell, x)  v = ReduceMax<axes=[1]>(s)",
        "v = MatMul(cell, average)",
    ],
)
def test_sinks_are_found_through_other_ops(way, sink):
    assert not is_merged(f"{way}  {sink}", average=np.full((3, 3), 1 / 3, np.float32))


@pytest.mark.parametrize(
    "body",
    [
        "y = Relu(cell)",
        "y = Div(cell, x)",
        "y = Pow(cell, two)",
        "s = Shape(cell)  y = Reshape(x, s)",
        "p = Softmax(cell)  y = Log(p)",
        "p = MatMul(cell, w)  y = Floor(p)",
        "e = Elu(cell)  k = Mul(e, two)  b = Greater(cell, zero)  y = Where(b, e, k)",
    ],
)
def test_harmless_readers_do_not_count(body):
    assert is_merged(body, w=weights(3, 3))


def test_a_jump_at_zero_is_no_kink():
    assert not is_merged("b = Greater(cell, zero)  y = Where(b, cell, one)")


@pytest.mark.parametrize(
    "body",
    [
        """y = If(flag) <then_branch = t () => (float[N,T] a) { a = Floor(cell) },
                         else_branch = e () => (float[N,T] b) { b = Abs(x) }>""",
        """y = Loop(trips, flag, cell) <body = b (int64 i, bool c, float[N,T] s) => (bool d, float[N,T] r) {
            d = Identity(c)  r = Floor(s) }>""",
        """y = Scan(cell) <num_scan_inputs=1, body = b (float[T] s) => (float[T] r) { r = Floor(s) }>""",
    ],
)
def test_sinks_inside_subgraphs(body):
    assert not is_merged(body, flag=True, trips=2)


@pytest.mark.parametrize(
    ("step", "after", "stays"),
    [("Abs(s)", "Floor(last)", True), ("Floor(s)", "Abs(last)", True), ("Abs(s)", "Abs(last)", False)],
)
def test_a_state_is_followed_out_of_a_loop_and_into_its_next_trip(step, after, stays):
    text = f"""(float[N,T] x) => (float[N,T] y) {{
        last = Loop(trips, flag, x) <body = b (int64 i, bool c, float[N,T] s) => (bool d, float[N,T] r) {{
            d = Identity(c)  f = {step}  e = Add(f, x)  u = Div(x, height)  k = Mul(u, cells)  r = Max(k, e) }}>
        y = {after} }}"""
    result = rewrite(model(text, flag=True, trips=2, **NUMBERS), only=["fusion"])
    assert bool(result.rules) != stays


def test_whole_cells_stay_whole():
    text = f"(float[N,T] x) => (float[N,T] y) {{ {CELL}  r = Relu(cell)  y = Floor(r) }}"
    assert "which the Floor y magnifies" in assert_bitwise_same(model(text, **NUMBERS), COUNTING).reasons


def test_an_epsilon_still_guards_its_log():
    text = """(float[N,T] x) => (float[N,T] y) {
        s = Sub(one, x)  h = Mul(s, two)  safe = Add(h, eps)  y = Log(safe) }"""
    assert_bitwise_same(model(text, **NUMBERS), np.ones((1, 2), np.float32))


def test_a_counted_share_stays_exact():
    text = (
        "(float[N,41] x) => (float[N,1] y) { total = MatMul(x, w)  share = Div(total, n)  y = Floor(share) }"
    )
    assert_bitwise_same(model(text, w=np.ones((41, 1), np.float32), n=41.0), np.ones((2, 41), np.float32))


def test_a_hard_sigmoid_before_a_step_keeps_its_spelling():
    text = """(float[N,T] x) => (float[N,T] y) {
        u = Div(x, height)  c = Clip(u, zero, one)  k = Mul(c, height)  y = Floor(k) }"""
    assert_bitwise_same(model(text, **NUMBERS), COUNTING)


@pytest.mark.parametrize(("first", "stays"), [("Tanh", True), ("Sigmoid", True), ("HardSigmoid", False)])
def test_a_clamp_stays_after_an_approximation_that_may_overshoot(first, stays):
    text = f"(float[N,T] x) => (float[N,T] y) {{ t = {first}(x)  c = Clip(t, low, one)  y = Ceil(c) }}"
    assert ("Clip" in rewrite(model(text, low=-1.0, one=1.0)).ops) == stays


@pytest.mark.parametrize("tail", ["r = Relu(n)  p = Conv(r, v)  y = ArgMax(p)", "y = ArgMax(n)"])
def test_batchnorm_folds_before_a_selection(tail):
    text = f"(float[N,2,5,5] x) => (int64[?,?,?,?] y) {{ c = Conv(x, w)  n = {NORM}  {tail} }}"
    assert (
        "fold_batchnorm"
        in rewrite(model(text, w=weights(4, 2, 3, 3), v=weights(4, 4, 1, 1), **batchnorm(4))).rules
    )


@pytest.mark.parametrize(("centre", "spread"), [(127.5, 127.5), (116.0, 1.0)])
def test_pixels_are_normalized_inside_the_first_layer(centre, spread):
    text = (
        "(float[N,3,5,5] x) => (float[N,4,3,3] y) { c = Sub(x, centre)  u = Div(c, spread)  y = Conv(u, w) }"
    )
    check(text, w=weights(4, 3, 3, 3), centre=centre, spread=spread, becomes=["Conv"])


@pytest.mark.parametrize("steps", ["y = Gemm(c, w)", "s = Mul(c, k)  y = Add(s, k)"])
def test_inputs_near_their_centre_keep_their_digits(steps):
    text = f"(float[N,3] x) => (float[N,3] y) {{ c = Sub(x, centre)  {steps} }}"
    near = [{"x": 88.3 + weights(6, 3, scale=0.01)}]
    assert (
        check(text, centre=88.3, w=weights(3, 3, scale=9), k=37.1, sizes=near, tolerance=2e-7).ops[0] == "Sub"
    )


@pytest.mark.parametrize(
    ("tail", "stays"),
    [
        ("p = Mul(c, c)  e = Add(p, eps)  y = Log(e)", True),
        ("p = Mul(c, c)  m = Conv(p, bank)  e = Add(m, eps)  y = Log(e)", True),
        ("y = LpNormalization<axis=1>(c)", True),
        ("y = Hardmax(c)", True),
        ("r = Relu(c)  m = Conv(r, v)  y = Hardmax(m)", False),
        ("n = Sin(x)  s = Add(c, n)  y = LpNormalization<axis=1>(s)", False),
    ],
)
def test_no_fast_convolution_leaks_into_silence(tail, stays):
    text = f"(float[N,4,T] x) => (float[N,4,T] y) {{ c = Conv<pads=[4,0]>(x, w)  {tail} }}"
    proto = model(text, w=weights(4, 4, 5), v=weights(4, 4, 1), bank=abs(weights(4, 4, 1)), eps=1e-10)
    assert ("fast_convolution" not in rewrite(proto, choose={"fast_convolution": "FFT 16"}).rules) == stays


def test_work_grows_in_proportion_to_the_graph():
    def calls(count):
        steps = (f"a{n} = Div(v{n}, k)  b{n} = Mul(a{n}, k)  v{n + 1} = Abs(b{n})" for n in range(count))
        proto = model(f"(float[N,2] v0) => (float[N,2] y) {{ {' '.join(steps)} y = Floor(v{count}) }}", k=3.0)
        profile = cProfile.Profile()
        assert not profile.runcall(rewrite, proto, only=["fusion"]).rules
        return pstats.Stats(profile).total_calls

    calls(2)
    assert calls(200) < 4.2 * calls(50)
