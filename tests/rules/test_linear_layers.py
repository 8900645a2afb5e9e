import pytest

from tests.kit import assert_same, check, feed_for, model, run, weights

ORT = {"target": "ort-cpu"}
CONVS, GEMMS = ({"linear_layers_with_bias": variant} for variant in ("1x1 convolutions", "gemms"))
LENGTHS = ({"N": 1, "S": 4}, {"N": 3, "S": 1}, {"N": 2, "S": 0}, {"N": 0, "S": 3})
MLP = {"w": weights(8, 12), "b": weights(12), "v": weights(12, 8), "c": weights(8)}


def packed(parts, *, width=16, **constants):
    text = f"""(float[N,S,8] x) => (float[?,?,?,?] q, float[?,?,?,?] k, float[?,?,?,?] v) {{
        p = MatMul(x, w)  s = Add(b, p)  r = Reshape(s, heads)  t = Transpose<perm=[2,0,3,1,4]>(r)  {parts} }}"""
    return model(
        text, w=weights(8, 3 * width), b=weights(3 * width), heads=[0, 0, 3, 2, width // 2], **constants
    )


GATHERS = "q = Gather(t, i0)  k = Gather(t, i1)  v = Gather(t, i2)"
SPLIT = "q1, k1, v1 = Split(t)  q = Squeeze(q1, a)  k = Squeeze(k1, a)  v = Squeeze(v1, a)"


@pytest.mark.parametrize("parts", [GATHERS, SPLIT])
def test_a_packed_projection_is_taken_apart(parts):
    after = check(packed(parts, i0=0, i1=1, i2=-1, a=[0]), options=ORT, sizes=LENGTHS)
    assert sorted(after.ops) == sorted(["MatMul", "Add", "Reshape", "Transpose"] * 3)


def test_parts_within_each_head_are_taken_apart():
    text = """(float[N,S,8] x) => (float[N,S,2,8] q, float[N,S,2,12] v) {
        p = MatMul(x, w)  r = Reshape(p, heads)  q, v = Split<axis=3>(r, widths) }"""
    after = check(text, options=ORT, sizes=LENGTHS, w=weights(8, 40), heads=[0, 0, 2, 20], widths=[8, 12])
    assert sorted(after.ops) == ["MatMul", "MatMul", "Reshape", "Reshape"]


@pytest.mark.parametrize(
    "before",
    [
        packed(GATHERS, width=4, i0=0, i1=1, i2=2),
        packed(GATHERS, i0=0, i1=1, i2=-2),
        packed(GATHERS.replace("Gather", "Gather<axis=1>"), i0=0, i1=1, i2=2),
        packed("q = Gather(t, i0)  k = Gather(t, i1)  v = ReduceSum<keepdims=0>(t, a)", i0=0, i1=1, a=[0]),
    ],
    ids=["narrow", "overlapping", "rows", "read whole"],
)
def test_a_projection_that_stays_packed(before):
    assert check(before, options=ORT, sizes=[{"N": 3}]).ops.count("MatMul") == 1


def mlp(shape):
    return f"""(float[{shape}] x) => (float[{shape}] y) {{
        p = MatMul(x, w)  h = Add(p, b)  s = Sigmoid(h)  a = Mul(h, s)  o = MatMul(a, v)  z = Add(c, o)
        r = Add(z, x)  y = Mul(r, c) }}"""


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("shape", ["N,S,8", "N,2,3,8", "N,S,S,8"])
@pytest.mark.parametrize(("choose", "layer"), [(CONVS, "Conv"), (GEMMS, "Gemm")])
def test_a_perceptron_with_its_residual(choose, layer, shape, opset):
    before = model(mlp(shape), opset=opset, **MLP)
    after = check(before, choose=choose, sizes=LENGTHS)
    assert (after.ops.count(layer), after.ops.count("MatMul")) == (2, 0)
    assert all(len(node.input) == 3 for node in after.proto.graph.node if node.op_type == layer)
    # Only an optimized session has the blocked layout.
    for feed in (feed_for(before, size) for size in LENGTHS):
        assert_same(run(before, feed), run(after.proto, feed, optimized=True))


MIXER = """(float[N,4,H,W] picture) => (float[N,?,8] y, int64[4] size) {{
    e = Conv(picture, stem)  shape = Shape(e)  f = Reshape(e, flat)  t = Transpose<perm=[0,2,1]>(f)  x = {norm}
    p = MatMul(x, w)  h = Add(p, b)  u = Transpose<perm=[0,2,1]>(h)
    batch = Gather(shape, i0)  plane = Gather(shape, i23)  target = Concat<axis=0>(batch, twelve, plane)
    image = Reshape(u, target)  m = Conv<pads=[1,1,1,1], group=12>(image, depthwise)  size = Shape(m)
    n = Reshape(m, flat)  k = Transpose<perm=[0,2,1]>(n)  a = Relu(k)  o = MatMul(a, v)  y = Add(o, c) }}"""


@pytest.mark.parametrize(("norm", "transposes"), [("LayerNormalization(t, c)", 3), ("Identity(t)", 1)])
def test_a_depthwise_conv_between_the_layers_loses_its_transposes(norm, transposes):
    after = check(
        MIXER.format(norm=norm),
        choose=CONVS,
        sizes=[{"N": 1, "H": 3, "W": 4}, {"N": 2, "H": 1, "W": 5}],
        **MLP,
        stem=weights(8, 4, 1, 1),
        depthwise=weights(12, 1, 3, 3),
        flat=[0, 0, -1],
        i0=[0],
        i23=[2, 3],
        twelve=[12],
    )
    assert (after.ops.count("Transpose"), after.ops.count("MatMul")) == (transposes, 0)


def test_sibling_layers_share_one_image_and_a_table_stays_outside():
    text = """(float[N,6,8] x) => (float[N,6,12] y, float[N,6,12] z) {
        p = MatMul(x, w)  y = Add(p, table)  q = MatMul(x, u)  z = Add(q, b) }"""
    after = check(text, choose=CONVS, **MLP, u=weights(8, 12, seed=1), table=weights(6, 12))
    assert [after.ops.count(op) for op in ("Conv", "Transpose", "Add")] == [2, 3, 1]


def test_images_of_two_sizes_are_left_alone():
    text = """(float[N,12,8] x) => (float[N,12,3,4] y, float[N,12,2,6] z) {
        p = MatMul(x, w)  a = Reshape(p, tall)  y = Transpose<perm=[0,3,1,2]>(a)
        d = Reshape(p, wide)  z = Transpose<perm=[0,3,1,2]>(d) }"""
    check(text, choose=CONVS, declines="different sizes", tall=[0, 3, 4, 12], wide=[0, 2, 6, 12], **MLP)


def test_a_layer_proves_the_channels_that_its_input_leaves_open():
    text = "(float[N,S,C] x) => (float[N,S,12] y) { y = MatMul(x, w) }"
    assert "Conv" in check(text, choose=CONVS, sizes=[{"C": 8}], **MLP).ops


def test_odd_channels_stay_a_product():
    text = "(float[N,6,7] x) => (float[N,6,8] y) { y = MatMul(x, w) }"
    check(text, choose=CONVS, declines="in fours", becomes=["MatMul"], w=weights(7, 8))


def test_without_a_bias_no_gemm_is_offered():
    check(
        "(float[N,6,8] x) => (float[N,6,12] y) { y = MatMul(x, w) }", choose=GEMMS, becomes=["MatMul"], **MLP
    )


def test_a_layer_is_composed_with_the_pointwise_conv_behind_its_views():
    text = """(float[N,6,4] x) => (float[N,12,2,3] y, int64[4] size) {
        p = MatMul(x, w)  h = Add(p, b)  t = Transpose<perm=[0,2,1]>(h)  r = Reshape(t, image)
        size = Shape(r)  y = Conv(r, v, c) }"""
    constants = {"w": weights(4, 8), "b": weights(8), "v": weights(12, 8, 1, 1), "c": weights(12)}
    after = check(text, options=ORT, image=[0, 8, 2, 3], **constants)
    assert (after.ops.count("MatMul"), after.ops.count("Conv")) == (1, 0)


def test_a_size_that_a_resize_reads_is_no_reason_to_keep_the_rounding():
    text = """(float[N,T,4] x, float[N,8,1,1] z) => (float[N,12,T,1] y, float[N,8,T,1] wide) {
        p = MatMul(x, w)  t = Transpose<perm=[0,2,1]>(p)  r = Unsqueeze(t, last)
        size = Shape(r)  wide = Resize(z, "", "", size)  y = Conv(r, v) }"""
    constants = {"w": weights(4, 8), "v": weights(12, 8, 1, 1), "last": [3]}
    assert "Conv" not in check(text, options=ORT, sizes=[{"N": 2, "T": 5}], **constants).ops


@pytest.mark.parametrize(
    ("middle", "between", "bias", "count"),
    [
        (8, "Identity", 1, 1),
        (2, "Identity", 1, 2),
        (8, "Transpose<perm=[0,2,1]>", 1, 2),
        (8, "Identity", 1e6, 2),
    ],
    ids=["wide", "a bottleneck", "another axis", "a huge bias"],
)
def test_two_products_are_composed_where_that_is_less_work(middle, between, bias, count):
    text = f"""(float[N,8,6] x) => (float[N,8,6] y) {{
        p = MatMul(x, w)  h = Add(p, b)  t = {between}(h)  y = MatMul(t, v) }}"""
    after = check(text, options=ORT, w=weights(6, middle), b=bias * weights(middle), v=weights(middle, 6))
    assert after.ops.count("MatMul") == count


@pytest.mark.parametrize(("width", "count"), [(12, 1), (1, 2)])
def test_two_heads_that_are_summed_are_one(width, count):
    text = "(float[N,8] x) => (float[N,12] y) { p = Gemm(x, w, b)  q = MatMul(x, u)  y = Add(p, q) }"
    after = check(text, w=weights(8, 12), b=weights(12), u=weights(8, width, seed=1))
    assert sum(op in ("Gemm", "MatMul") for op in after.ops) == count


@pytest.mark.parametrize(("inner", "count"), [("[0,2,1]", 1), ("[1,0,2]", 2)])
def test_a_transposed_product_swaps_its_factors(inner, count):
    text = f"""(float[3,4,3] p, float[3,3,3] v) => (float[3,3,4] y) {{
        t = Transpose<perm={inner}>(v)  m = MatMul(p, t)  y = Transpose<perm=[0,2,1]>(m) }}"""
    assert check(text).ops.count("Transpose") == count


@pytest.mark.parametrize(
    ("inner", "result"),
    [("Gather<axis=2>(r, i0)", "float[?,?,?]"), ("Shape(s)", "int64[3]")],
    ids=["part", "dims"],
)
def test_a_branch_keeps_what_it_reads_of_a_layer(inner, result):
    text = f"""(float[N,6,8] x, bool c) => (float[N,6,16] y, {result} z) {{
        p = MatMul(x, w)  s = Add(p, b)  r = Reshape(s, heads)  y = Gather<axis=2>(r, i1)
        z = If(c) <then_branch = yes () => ({result} u) {{ u = {inner} }},
                   else_branch = no () => ({result} v) {{ a = {inner}  v = Neg(a) }}> }}"""
    constants = {"w": weights(8, 32), "b": weights(32), "heads": [0, 0, 2, 16], "i0": 0, "i1": 1}
    check(text, choose=CONVS, sizes=[{"c": True}, {"c": False}], **constants)


WIDE = {"w": weights(32, 64), "b": weights(1, 64), "v": weights(64, 32), "c": weights(32), "g": weights(32)}


def wide_block(*, shape="N,3,32", outputs="", **parts):
    text = f"""(float[{shape}] x) => (float[?,?,32] y {outputs}) {{
        p = MatMul(x, w)  h = Add(b, p)  a = Tanh(h)  l, r = Split<axis=2>(a)  gated = Mul(l, r)
        both = Concat<axis=2>(gated, l)  q = MatMul(both, v)  d = Add(q, c)  s = Add(d, x)
        m = ReduceMean<axes=[2]>(s)  t = Mul(s, m)  y = Softmax<axis=1>(t) }}"""
    return check(text, **{"options": ORT, "sizes": LENGTHS, "tolerance": 2e-4, **WIDE, **parts})


def test_layers_with_a_bias_become_gemms_on_one_matrix():
    after = wide_block()
    assert after.ops.count("Gemm") == 2 and after.ops.count("Add") == 1
    assert after.attribute("Split", "axis") == -1


def test_an_output_is_not_flattened():
    assert wide_block(outputs=", float[N,3,64] h").ops.count("Gemm") == 1


def test_an_old_opset_flattens_only_what_a_constant_target_restores():
    assert "Gemm" not in wide_block(opset=13, shape="N,S,32").ops
    assert wide_block(opset=13).ops.count("Gemm") == 2


@pytest.mark.parametrize("shape", ["N,S,32", "1,16400,32"])
def test_a_layer_whose_result_may_leave_the_cache_stays(shape):
    after = wide_block(shape=shape, sizes=LENGTHS if "S" in shape else [])
    assert after.ops.count("Gemm") == 1 and after.ops[0] == "MatMul"


def test_two_layers_in_one_sum_add_its_bias_once():
    text = """(float[N,S,64] x, float[N,S,64] z) => (float[N,S,32] y) {
        p = MatMul(x, v)  f = Abs(x)  q = MatMul(f, u)  s = Sum(p, q, c)  y = LayerNormalization(s, g) }"""
    after = check(text, options=ORT, sizes=LENGTHS, u=weights(64, 32, seed=1), **WIDE)
    assert after.ops.count("Gemm") == 1


def test_no_size_is_read_off_a_value_that_waits_for_it():
    text = """(float[N,S,T,64] x) => (float[N,?,64] y) {
        p = MatMul(x, w)  a = Add(p, b)  r = Reshape(a, joined)  s = Softmax(r)
        q = MatMul(s, v)  c = Add(q, b)  y = Softmax(c) }"""
    parts = {"w": weights(64, 64), "v": weights(64, 64, seed=1), "b": weights(64), "joined": [0, -1, 64]}
    assert check(text, options=ORT, **parts).ops.count("Gemm") == 2
