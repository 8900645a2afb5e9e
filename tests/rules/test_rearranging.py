import itertools
import math
import random

import numpy as np
import pytest
from onnx import helper

from onnxopt.analysis.rearrangement import moves_one_axis
from tests.equivalence.properties import EFFORT
from tests.kit import assert_same, check, feed_for, model, rewrite, run, weights

ORT = {"target": "ort-cpu"}
ANY_BATCH = ({"N": 1}, {"N": 3}, {"N": 0})


def perms(after):
    nodes = (node for node in after.proto.graph.node if node.op_type == "Transpose")
    return [helper.get_node_attr_value(node, "perm") for node in nodes]


WINDOWS = """(float[N,4,6,8] x) => (float[?,4,8] y) {
    a = Transpose<perm=[0,2,1,3]>(x)  b = Reshape(a, apart)  c = Transpose<perm=[0,1,3,2,4,5]>(b)
    y = Reshape(c, windows) }"""


def test_two_transposes_with_a_reshape_between_are_one():
    check(
        WINDOWS,
        apart=[0, 3, 2, 2, 2, 8],
        windows=[-1, 4, 8],
        becomes=["Reshape", "Transpose", "Reshape"],
        sizes=ANY_BATCH,
    )


def test_a_reshape_across_moved_axes_keeps_both_transposes():
    assert len(perms(check(WINDOWS, apart=[0, 2, 2, 3, 2, 8], windows=[-1, 4, 8]))) == 2


def test_windows_that_are_folded_again_cancel():
    text = """(float[N,4,4,8] x) => (float[N,16,8] y) {
        a = Reshape(x, apart)  b = Transpose<perm=[0,1,3,2,4,5]>(a)  c = Reshape(b, windows)
        d = Transpose<perm=[0,2,1,3]>(c)  y = Reshape(d, tokens) }"""
    check(text, apart=[0, 2, 2, 2, 2, 8], windows=[-1, 2, 2, 16], tokens=[-1, 16, 8], becomes=["Reshape"])


def test_two_fast_transposes_do_not_become_a_slow_one():
    text = """(float[N,4,6,8] x) => (float[N,8,6,4] y) {
        a = Transpose<perm=[0,2,1,3]>(x)  b = Reshape(a, flat)  c = Transpose<perm=[0,2,1]>(b)
        y = Reshape(c, back) }"""
    assert len(perms(check(text, flat=[0, 24, 8], back=[0, 8, 6, 4]))) == 2


@pytest.mark.parametrize(
    ("shape", "perm", "count"),
    [
        ("N,16,5,3", [0, 3, 2, 1], 2),
        ("N,3,5,16", [0, 3, 2, 1], 2),
        ("N,3,2,5,M", [0, 4, 2, 1, 3], 2),
        ("N,2,8,3,4", [0, 3, 4, 1, 2], 1),
    ],
)
def test_a_slow_transpose_becomes_fast_ones(shape, perm, count):
    text = f"(float[{shape}] x) => (float[{','.join('?' * len(perm))}] y) {{ y = Transpose<perm={perm}>(x) }}"
    after = check(text, options=ORT, sizes=[*ANY_BATCH, {"M": 0}])
    assert len(perms(after)) == count
    assert all(moves_one_axis(each) or each[-1] == len(each) - 1 for each in perms(after))


@pytest.mark.parametrize(("shape", "reason"), [("N,3,5,2", "long runs"), ("1,16,5,3", "")])
def test_a_transpose_of_short_runs_or_few_elements_stays(shape, reason):
    text = f"(float[{shape}] x) => (float[?,?,?,?] y) {{ y = Transpose<perm=[0,3,2,1]>(x) }}"
    check(text, options=ORT, becomes=["Transpose"], declines=reason)


ROUND_A_CONV = """(float[N,12,4] x) => (float[N,12,4] y) {{
    a = Transpose<perm=[0,2,1]>(x)  b = Reshape(a, image)  c = {op}
    d = Reshape(c, flat)  y = Transpose<perm=[0,2,1]>(d) }}"""


def test_tokens_enter_and_leave_a_conv_channels_last():
    text = ROUND_A_CONV.format(op="Conv<pads=[1,1,1,1], group=4>(b, w)")
    after = check(text, options=ORT, image=[0, 4, 3, 4], flat=[0, 4, 12], w=weights(4, 1, 3, 3))
    assert after.ops == ["Reshape", "Transpose", "Conv", "Transpose", "Reshape"]


def test_without_a_conv_the_transposes_stay():
    text = ROUND_A_CONV.format(op="MaxPool<pads=[1,1,1,1], kernel_shape=[3,3]>(b)")
    assert perms(check(text, options=ORT, image=[0, 4, 3, 4], flat=[0, 4, 12])) == [[0, 2, 1]] * 2


GATHER = {"gather_tokens": ""}
SHIFTED = """(float[{shape}] x) => (float[?,4,?] y) {{
    a = Slice(x, one, end, rows)  b = Slice(x, zero, one, rows)  c = Concat<axis={axis}>(a, b)
    d = Slice(c, one, end, columns)  e = Slice(c, zero, one, columns)  f = Concat<axis=2>(d, e)
    r = Reshape(f, apart)  t = Transpose<perm=[0,1,3,2,4,5]>(r)  y = Reshape(t, windows) }}"""


def shifted_windows(shape="N,4,6,8", axis=1):
    width = int(shape.rpartition(",")[2])
    dims = {"apart": [0, 2, 2, -1 if "W" in shape else 3, 2, width], "windows": [-1, 4, width]}
    bounds = {"zero": [0], "one": [1], "end": [2**40], "rows": [axis], "columns": [2]}
    return model(SHIFTED.format(shape=shape, axis=axis), **dims, **bounds)


def test_shifted_windows_are_one_gather():
    check(shifted_windows(), choose=GATHER, sizes=ANY_BATCH, becomes=["Reshape", "Gather", "Reshape"])


@pytest.mark.parametrize("shape", ["N,4,W,8", "N,4,6,2"], ids=["dynamic", "narrow"])
def test_windows_that_get_no_gather(shape):
    assert "Gather" not in check(shifted_windows(shape), choose=GATHER, sizes=[{"W": 6}]).ops


@pytest.mark.parametrize("axis", [0, 3], ids=["batch", "channels"])
def test_a_shift_along_another_axis_stays(axis):
    assert "Concat" in check(shifted_windows(axis=axis), choose=GATHER, sizes=[{"N": 3}]).ops


def test_merged_patches_are_one_gather():
    parts = " ".join(f"p{at} = Slice(x, start{at}, end, axes, steps)" for at in range(4))
    text = f"(float[N,4,6,8] x) => (float[N,2,3,32] y) {{ {parts}  y = Concat<axis=-1>(p0, p1, p2, p3) }}"
    starts = {f"start{at}": [at % 2, at // 2] for at in range(4)}
    after = check(text, choose=GATHER, sizes=ANY_BATCH, end=[9, 9], axes=[1, 2], steps=[2, 2], **starts)
    assert after.ops == ["Reshape", "Gather", "Reshape"]


VARIANTS = pytest.mark.parametrize("variant", ["by reductions", "by slices"])


@VARIANTS
@pytest.mark.parametrize("call", ["Softmax<axis=1>", "Softmax<axis=-2>", "LogSoftmax<axis=1>"])
def test_softmax_over_a_middle_axis(call, variant):
    text = f"(float[N,3,4,5] x) => (float[N,3,4,5] y) {{ large = Mul(x, k)  y = {call}(large) }}"
    after = check(text, choose={"softmax_in_place": variant}, k=100.0, sizes=ANY_BATCH)
    assert "Exp" in after.ops


@VARIANTS
@pytest.mark.parametrize(("outputs", "keeps_conv"), [(1, False), (2, False), (3, True)])
def test_expected_values_are_taken_before_the_division(outputs, keeps_conv, variant):
    text = """(float[N,4,8,5] x) => (float[N,?,4,5] y) {
        t = Transpose<perm=[0,2,1,3]>(x)  p = Softmax<axis=1>(t)  y = Conv(p, w, b) }"""
    after = check(text, choose={"softmax_in_place": variant}, w=weights(outputs, 8, 1, 1), b=weights(outputs))
    assert "Softmax" not in after.ops
    assert ("Conv" in after.ops) == keeps_conv


@pytest.mark.parametrize(("shape", "axis", "opset"), [("N,3,4", 2, 17), ("N,3,4", 1, 12), ("N,M,4", 1, 17)])
def test_a_softmax_that_stays(shape, axis, opset):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ y = Softmax<axis={axis}>(x) }}"
    check(text, choose={"softmax_in_place": "by slices"}, opset=opset, becomes=["Softmax"])


def test_a_masked_softmax_over_a_middle_axis_keeps_its_zeros():
    mask = np.array([[0], [-np.inf], [0]], np.float32)
    text = "(float[N,3,4] x) => (float[N,3,4] y) { m = Add(x, mask)  y = Softmax<axis=1>(m) }"
    check(text, choose={"softmax_in_place": "by slices"}, mask=mask)


def random_chain(rng):
    """Reshapes and Transposes in turn, on the factors of [N, 4, 6, S, 8], with targets that are computed."""
    axes = [["N"], [2, 2], [2, 3], ["S"], [8]]
    nodes, constants = ["shape = Shape(v0)  N = Gather(shape, first)  S = Gather(shape, fourth)"], {}
    for step in range(0, 2 * rng.randint(1, 3), 2):
        factors = [factor for axis in axes for factor in axis]
        edges = [0, *sorted(rng.sample(range(1, len(factors)), rng.randint(1, 5))), len(factors)]
        axes = [factors[start:end] for start, end in itertools.pairwise(edges)]
        for at, axis in enumerate(axes):
            constants[f"c{step}_{at}"] = [math.prod(each for each in axis if isinstance(each, int))]
            n, s = (name if name in axis else "one" for name in "NS")
            nodes.append(f"m{step}_{at} = Mul({n}, {s})  d{step}_{at} = Mul(m{step}_{at}, c{step}_{at})")
        perm = rng.sample(range(len(axes)), len(axes))
        nodes.append(f"""t{step} = Concat<axis=0>({", ".join(f"d{step}_{at}" for at in range(len(axes)))})
            v{step + 1} = Reshape<allowzero=1>(v{step}, t{step})  v{step + 2} = Transpose<perm={perm}>(v{step + 1})""")
        axes = [axes[axis] for axis in perm]
    text = (
        f"(float[N,4,6,S,8] v0) => (float[{','.join('?' * len(axes))}] v{step + 2}) {{ {' '.join(nodes)} }}"
    )
    return model(text, first=[0], fourth=[3], one=[1], **constants)


@pytest.mark.parametrize("seed", range(4 * EFFORT))
def test_random_chains_of_views(seed):
    before = random_chain(random.Random(seed))
    after = rewrite(before, **ORT).proto
    for feed in (feed_for(before, {"N": n, "S": s}) for n, s in ((1, 1), (3, 5), (0, 2), (2, 0))):
        assert_same(run(before, feed), run(after, feed))


IN_PLACE = {"norm_in_place": ""}


def norm_of_channels(there="0,2,3,1", back="0,3,1,2", axis=-1, channels=4, **constants):
    text = f"""(float[N,{channels},H,4] x) => (float[?,?,?,?] y) {{ a = Transpose<perm=[{there}]>(x)
        n = LayerNormalization<axis={axis}>(a, scale, shift)  b = Transpose<perm=[{back}]>(n)  y = Neg(b) }}"""
    return model(text, **{"scale": weights(channels), "shift": weights(channels, seed=1)} | constants)


def test_a_norm_over_the_channels_needs_no_transposes():
    after = check(norm_of_channels(), choose=IN_PLACE, sizes=[*ANY_BATCH, {"H": 0}])
    assert not {"Transpose", "LayerNormalization"} & set(after.ops)


@pytest.mark.parametrize(
    "settings",
    [
        {"there": "0,2,1,3"},
        {"back": "0,1,3,2"},
        {"channels": 130},
        {"axis": 2, "scale": weights(4, 4), "shift": weights(4, 4)},
    ],
    ids=["from another layout", "to another layout", "wide", "over two axes"],
)
def test_a_norm_that_keeps_its_kernel(settings):
    assert "LayerNormalization" in check(norm_of_channels(**settings), choose=IN_PLACE).ops
