import numpy as np
import pytest

from tests.kit import batchnorm, check, weights

LAST, FIRST = "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,3,1,2]>"
ALONE = {"only": ["layout", "cleanup"]}
SIZES = ({"N": 1, "H": 4, "W": 6}, {"N": 3, "H": 6, "W": 4})


def between(body, *, inward=LAST, outward=FIRST, shape="N,4,H,W", more="", **parts):
    """`body` computes b from a, between a Transpose and its inverse."""
    result = ",".join("?" * len(shape.split(",")))
    text = f"(float[{shape}] x{more}) => (float[{result}] y) {{ a = {inward}(x)  {body}  y = {outward}(b) }}"
    return check(text, **{"options": ALONE, "sizes": SIZES, **parts})


BODIES = {
    "unary": ("b = Sigmoid(a)", {}),
    "vector": ("b = Mul(c, a)", {"c": weights(4)}),
    "prelu": ("b = PRelu(a, c)", {"c": weights(1, 1, 4)}),
    "where": ("m = Greater(a, c)  b = Where(m, a, c)", {"c": weights(4)}),
    "pad": ('b = Pad<mode="reflect">(a, c)', {"c": [0, 1, 2, 0, 0, 0, 1, 0]}),
    "pad axes": ('b = Pad(a, c, "", axes)', {"c": [1, 2, 0, 3], "axes": [-1, 1], "opset": 18}),
    "old pad": ("b = Pad<pads=[0,1,2,0,0,0,1,3], value=2.0>(a)", {"opset": 9}),
    "concat": ("r = Relu(a)  b = Concat<axis=-1>(a, r)", {}),
    "split": ("p, q = Split<axis=3>(a)  b = Sub(p, q)", {}),
    "slice": (
        "b = Slice(a, s, e, axes, steps)",
        {"s": [-1, 1], "e": [0, 3], "axes": [3, 1], "steps": [-1, 1]},
    ),
    "implied slice": ("b = Slice(a, s, e)", {"s": np.int32([0, 1]), "e": np.int32([9, 3])}),
    "old slice": ("b = Slice<starts=[0,1], ends=[9,3]>(a)", {"opset": 9}),
    "mean": ("m = ReduceMean<axes=[1,2]>(a)  b = Mul(a, m)", {}),
    "sum": ("m = ReduceSum(a, c)  b = Add(a, m)", {"c": [-2]}),
    "all": ("m = ReduceMax<keepdims=0>(a)  b = Add(a, m)", {}),
    "softmax": ("b = Softmax(a)", {}),
    "resize": ('b = Resize<mode="linear">(a, "", c)', {"c": [1.0, 2.0, 3.0, 1.0]}),
    "resize axes": ('b = Resize<axes=[2,1]>(a, "", "", c)', {"c": [7, 9], "opset": 18}),
    "upsample": ("b = Upsample<scales=[1.0,2.0,3.0,1.0]>(a)", {"opset": 7}),
    "gather": ("b = Gather<axis=3>(a, c)", {"c": [3, 0, -1]}),
    "tile": ("b = Tile(a, c)", {"c": [1, 2, 1, 3]}),
    "qdq": (
        "q = QuantizeLinear<axis=3>(a, s, z)  b = DequantizeLinear<axis=-1>(q, s, z)",
        {"s": [0.1, 0.2, 0.3, 0.4], "z": np.uint8([1, 50, 100, 200])},
    ),
    "quantized vector": (
        "v = DequantizeLinear<axis=0>(c, s)  b = Add(a, v)",
        {"s": [0.1, 0.2, 0.3, 0.4], "c": np.int8([1, 2, 3, 4])},
    ),
    "shape": ("s = Shape<start=1, end=-1>(a)  f = Cast<to=1>(s)  t = Gather(f, c)  b = Add(a, t)", {"c": 1}),
}


@pytest.mark.parametrize("name", BODIES)
def test_transposes_cancel_across(name):
    body, parts = BODIES[name]
    assert "Transpose" not in between(body, **parts).ops


def test_operands_that_are_computed_are_reordered_at_run_time():
    sizes = [{"p": [0, 1, 2, 0, 0, 3, 0, 1]}]
    between("b = Pad(a, p)", more=", int64[8] p", sizes=sizes, becomes=["Gather", "Pad"])


def test_input_of_lower_rank_is_only_reshaped():
    assert "Transpose" not in between("b = Add(a, v)", more=", float[4] v", options={}).ops


@pytest.mark.parametrize(
    ("shape", "inward", "outward"),
    [
        ("N,4,W", [0, 2, 1], [0, 2, 1]),
        ("N,4,2,H,W", [0, 2, 3, 4, 1], [0, 4, 1, 2, 3]),
        ("4,N,W", [1, 2, 0], [2, 0, 1]),
    ],
)
def test_any_rank_and_permutation(shape, inward, outward):
    ends = {"inward": f"Transpose<perm={inward}>", "outward": f"Transpose<perm={outward}>"}
    between("s = Add(a, c)  b = Relu(s)", shape=shape, c=weights(4), becomes=["Add", "Relu"], **ends)


def test_cluster_goes_channels_last_as_well():
    body = """n = BatchNormalization(a, gamma, beta, mean, var)  p = GlobalAveragePool(n)
              m = Mul(n, p)  b = Concat<axis=1>(m, a)"""
    result = between(body, inward=FIRST, outward=LAST, shape="N,H,W,4", **batchnorm(4))
    assert result.ops == ["Mul", "Add", "ReduceMean", "Mul", "Concat"]


def test_network_ends_with_one_transpose_at_its_input():
    text = f"""(float[N,H,W,4] x) => (float[N,4] y) {{
        s = Mul(x, half)  a = {FIRST}(s)  b = Conv<pads=[1,1,1,1]>(a, w)  c = {LAST}(b)  d = Add(c, bias)
        e = Relu(d)  p = Pad(e, ring)  f = {FIRST}(p)  g = Conv(f, w2)  h = {LAST}(g)  i = Add(h, e)
        j = {FIRST}(i)  k = SpaceToDepth<blocksize=2>(j)  l = {LAST}(k)  m = Tanh(l)
        n = {FIRST}(m)  o = DepthToSpace<blocksize=2>(n)  q = {LAST}(o)
        y = ReduceMean<axes=[1,2], keepdims=0>(q) }}"""
    parts = {"w": weights(4, 4, 3, 3), "w2": weights(4, 4, 3, 3, seed=1), "bias": weights(4), "half": 0.5}
    result = check(text, sizes=SIZES, ring=[0, 1, 1, 0, 0, 1, 1, 0], declines="--io-layout nchw", **parts)
    assert " ".join(result.ops) == "Transpose Conv Relu Conv SpaceToDepth Tanh DepthToSpace ReduceMean"


def test_one_dimensional_convs_spelled_in_two_dimensions():
    text = f"""(float[N,4,1,W] x) => (float[N,4,1,W] y) {{
        a = {LAST}(x)  b = Squeeze(a, one)  c = Add(b, bias)  d = Unsqueeze(c, one)  y = {FIRST}(d) }}"""
    check(text, one=[1], bias=weights(4), options=ALONE, becomes=["Squeeze", "Add", "Unsqueeze"])


def test_reshapes_that_stand_for_transposes_cancel():
    text = "(float[2,4,1,1] x) => (float[2,4,1,1] y) { a = Reshape(x, s)  b = Mul(a, c)  y = Reshape(b, t) }"
    check(text, s=[2, 1, 1, 4], t=[2, 4, 1, 1], c=weights(4), options=ALONE, becomes=["Mul"])


@pytest.mark.parametrize("last", ["ReduceSum<keepdims=0>(a, axes)", "Gather<axis=1>(a, index)"])
def test_transpose_shrinks_behind_an_op_that_drops_an_axis(last):
    text = f"(float[N,4,8,W] x) => (float[N,W,4] y) {{ a = {LAST}(x)  y = {last} }}"
    check(text, axes=[1], index=2, options=ALONE, becomes=[last.partition("<")[0], "Transpose"])


def test_inner_value_that_is_an_output_gets_the_one_transpose():
    text = f"(float[N,4,H,W] x) => (float[N,4,H,W] y, float[N,H,W,4] b) {{ a = {LAST}(x)  b = Relu(a)  c = Exp(b)  y = {FIRST}(c) }}"
    assert check(text, options=ALONE).ops.count("Transpose") == 1


def test_fringe_that_enlarges_stays_behind():
    text = f"""(float[N,4,H,W] x) => (float[N,4,H,W] y, float[N,?,?,4] z) {{
        a = {LAST}(x)  b = Relu(a)  y = {FIRST}(b)  z = Resize(b, "", scales) }}"""
    check(text, scales=[1.0, 4.0, 4.0, 1.0], options=ALONE, becomes=["Relu", "Transpose", "Resize"])


def test_value_read_in_a_subgraph_is_an_exit():
    text = f"""(float[N,4,H,W] x, bool c) => (float[N,4,H,W] y, float[N,H,W,4] z) {{
        a = {LAST}(x)  b = Relu(a)  y = {FIRST}(b)
        z = If(c) <then_branch = t () => (float[N,H,W,4] p) {{ p = Neg(b) }},
                   else_branch = e () => (float[N,H,W,4] q) {{ q = Abs(b) }}> }}"""
    check(text, options=ALONE, becomes=["Relu", "Transpose", "If"])


@pytest.mark.parametrize(
    ("body", "parts", "reason"),
    [
        ("b = LayerNormalization(r, c)", {"c": weights(4)}, "blocked by b (LayerNormalization)"),
        ("b = Softmax<axis=3>(r)", {"opset": 11}, "before opset 13"),
        ("b = LpNormalization(r)", {}, "b (LpNormalization), which would be slower"),
        ("b = ReduceSum(r, p)", {"more": ", int64[1] p", "sizes": [{"p": [1]}]}, "only at run time"),
        ("g = Gather(r, c)  b = ReduceMax<axes=[0], keepdims=0>(g)", {"c": [[0], [0]]}, "axes of their own"),
        ("b = Tile(r, p)", {"more": ", int64[K] p", "sizes": [{"p": [1, 2, 1, 1]}]}, "b (Tile)"),
    ],
)
def test_blocked_cluster_names_its_blocker(body, parts, reason):
    assert between(f"r = Relu(a)  {body}", declines=reason, **parts).ops.count("Transpose") == 2


def test_interpolation_is_not_moved_off_the_last_axes():
    body = 'b = Resize<mode="cubic">(a, "", c)'
    result = between(body, inward=FIRST, outward=LAST, shape="N,H,W,4", c=[1.0, 1.0, 2.0, 2.0])
    assert result.ops == ["Transpose", "Resize", "Transpose"]


@pytest.mark.parametrize("maximum", ["GlobalMaxPool", "ReduceMax<axes=[2,3]>"])
def test_maximum_stays_on_the_last_axes(maximum):
    text = f"(float[N,H,W,4] x) => (float[N,4,1,1] y) {{ a = {FIRST}(x)  y = {maximum}(a) }}"
    assert check(text, options=ALONE).ops[0] == "Transpose"


def test_no_transpose_is_traded_for_two():
    text = f"(float[N,H,W,4] p, float[N,H,W,4] q) => (float[N,4,H,W] y) {{ s = Add(p, q)  y = {FIRST}(s) }}"
    check(text, becomes=["Add", "Transpose"])


def test_transpose_does_not_come_between_dequantize_and_its_reader():
    text = f"""(uint8[N,4,16,W] x) => (float[N,1,W,2] y) {{
        a = {LAST}(x)  d = DequantizeLinear(a, s)  m = ReduceMax<axes=[1]>(d)  q = QuantizeLinear(m, s)
        e = DequantizeLinear(q, s)  y = MatMul(e, w) }}"""
    result = check(text, s=0.1, w=weights(4, 2), options=ALONE)
    assert result.ops[2:] == ["QuantizeLinear", "Transpose", "DequantizeLinear", "MatMul"]


@pytest.mark.parametrize(
    "shuffle",
    ["DepthToSpace<blocksize=2>", 'DepthToSpace<blocksize=2, mode="CRD">', "SpaceToDepth<blocksize=2>"],
)
def test_pixel_shuffle_goes_channels_last(shuffle):
    result = between(f"b = {shuffle}(a)", inward=FIRST, outward=LAST, shape="N,H,W,8")
    assert result.ops.count("Transpose") == 1
    assert shuffle.partition("<")[0] not in result.ops


@pytest.mark.parametrize(
    ("split", "perm", "merged", "shuffle"),
    [
        ([-1, 4, 6, 2, 2, 2], [0, 1, 3, 2, 4, 5], [-1, 8, 12, 2], "DepthToSpace"),
        ([-1, 4, 6, 2, 2, 2], [0, 1, 4, 2, 5, 3], [-1, 8, 12, 2], "DepthToSpace"),
        ([-1, 2, 2, 3, 2, 8], [0, 1, 3, 2, 4, 5], [-1, 2, 3, 32], "SpaceToDepth"),
        ([-1, 4, 6, 2, 4, 1], [0, 1, 3, 2, 4, 5], [-1, 8, 24, 1], None),
        ([-1, 4, 6, 2, 2, 2], [0, 1, 3, 2, 4, 5], [-1, 12, 8, 2], None),
    ],
)
def test_pixel_shuffle_goes_channels_first(split, perm, merged, shuffle):
    text = f"""(float[N,3,4,6] x) => (float[N,?,?,?] y) {{
        c = Conv(x, w)  a = {LAST}(c)  r = Relu(a)  s = Reshape(r, split)  t = Transpose<perm={perm}>(s)
        m = Reshape(t, merged)  b = Tanh(m)  y = {FIRST}(b) }}"""
    result = check(text, w=weights(8, 3, 1, 1), split=split, merged=merged)
    assert result.ops == ["Conv", "Relu", shuffle, "Tanh"] if shuffle else "DepthToSpace" not in result.ops


def test_quantized_operators_of_onnxruntime():
    body = """q = QuantizeLinear(a, s, z)  m = com.microsoft.QLinearMul(c, s, z, q, s, z, s, z)
              t = com.microsoft.QLinearSigmoid(m, s, z, s, z)  b = DequantizeLinear(t, s, z)"""
    parts = {"s": 0.05, "z": np.uint8(100), "c": np.uint8([90, 110, 120, 130])}
    options = {**ALONE, "target": "ort-cpu"}
    assert "Transpose" not in between(body, domains={"com.microsoft": 1}, options=options, **parts).ops


def test_transpose_that_exists_anyway_is_no_saving():
    text = f"""(float[2,4,4,4] x) => (float[2,4,4,4] y, float[2,4,2,4] z) {{
        y = {LAST}(x)  s = Slice(x, zero, two, three)  z = {LAST}(s) }}"""
    check(text, zero=[0], two=[2], three=[3], options=ALONE, becomes=["Transpose", "Slice"])


def test_batch_norm_leaves_its_attributes_behind():
    body = "b = BatchNormalization<epsilon=0.01, momentum=0.5>(a, gamma, beta, mean, var)"
    result = between(body, inward=FIRST, outward=LAST, shape="N,H,W,4", **batchnorm(4))
    assert result.ops == ["Mul", "Add"]


def test_float8_is_not_transposed():
    text = f"(float8e4m3fn[2,3,4,5] x) => (float[2,4,5,3] y) {{ a = Cast<to=1>(x) y = {LAST}(a) }}"
    check(text, opset=19, ir=9, options=ALONE, sizes=[], becomes=["Cast", "Transpose"])


def test_interpolation_of_integers_keeps_its_layout():
    text = f"""(uint8[1,3,6,6] x) => (uint8[1,3,11,13] y) {{
        a = {LAST}(x) b = Resize<mode="linear">(a, "", "", s) y = {FIRST}(b) }}"""
    sizes = [{"x": np.random.default_rng(0).integers(0, 255, (1, 3, 6, 6))}]
    check(text, s=[1, 11, 13, 3], options=ALONE, sizes=sizes, becomes=["Transpose", "Resize", "Transpose"])


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("shuffle", ["DepthToSpace<blocksize=2>", "SpaceToDepth<blocksize=2>"])
def test_a_pixel_shuffle_of_an_empty_image(shuffle, opset):
    sizes = [{"N": 2, "H": 4, "W": 6} | {name: 0} for name in "NHW_"]
    between(f"b = {shuffle}(a)", inward=FIRST, outward=LAST, shape="N,H,W,8", opset=opset, sizes=sizes)


def test_a_cluster_that_another_rule_has_changed_is_still_explained():
    text = """(float[N,T,2] x) => (float[N,?,3] y) {
        t = Transpose<perm=[0,2,1]>(x)  q = QuantizeLinear(t, s, z)  c = QLinearConv(q, s, z, w, s, z, k, z)
        d = DequantizeLinear(c, k, z)  r = Relu(d)  p = QuantizeLinear(r, k, z)  e = DequantizeLinear(p, s, z)
        y = Transpose<perm=[0,2,1]>(e) }"""
    parts = {"s": 0.05, "k": 0.2, "z": np.int8(0), "w": (weights(3, 2, 3) * 30).astype(np.int8)}
    check(text, opset=11, options={"target": "ort-cpu"}, declines="blocked by", **parts)
