import numpy as np
import pytest

from tests.kit import batchnorm, check, not_on_the_oldest_runtime, weights

ORT = {"target": "ort-cpu"}
LENGTHS = ({"N": 1, "S": 4}, {"N": 3, "S": 2}, {"N": 2, "S": 0}, {"N": 0, "S": 3})
CONSTANTS = {
    "e": weights(6, 16) + 1,
    **{f"{name}{i}": weights(16, 16, seed=seed + i) for name, seed in (("u", 0), ("d", 5)) for i in range(4)},
    **{f"{name}{i}": weights(16, seed=seed + i) + 1 for name, seed in (("g", 0), ("b", 5)) for i in range(4)},
    "c": weights(16, seed=9) + 2,
    "two": 2.0,
    "epsilon": 1e-5,
}
NORM = "n{i} = LayerNormalization(s{i}, g{i}, b{i})"
SPELLED = """m{i} = ReduceMean<axes=[-1]>(s{i})  z{i} = Sub(s{i}, m{i})  q{i} = Pow(z{i}, two)
    v{i} = ReduceMean<axes=[-1]>(q{i})  w{i} = Add(v{i}, epsilon)  r{i} = Sqrt(w{i})  o{i} = Div(z{i}, r{i})
    p{i} = Mul(o{i}, g{i})  n{i} = Add(p{i}, b{i})"""
BLOCK = "h{i} = MatMul(n{i}, u{i})  a{i} = Tanh(h{i})  f{i} = MatMul(a{i}, d{i})  s{j} = Add(s{i}, f{i})"


def stream(start="t = MatMul(x, e)  s0 = Add(t, c)", *, norm=NORM, blocks=2, edit=("", ""), **parts):
    """Blocks that read a stream through a norm and add to it, and a last norm and layer."""
    body = " ".join(f"{norm} {BLOCK}".format(i=i, j=i + 1) for i in range(blocks))
    end = f"{norm.format(i=blocks)} y = MatMul(n{blocks}, u{blocks})"
    text = f"""(float[N,S,{parts.pop("width", 6)}] x {parts.pop("inputs", "")}) => (float[?,?,16] y
        {parts.pop("outputs", "")}) {{ {start} {body} {end} }}"""
    return check(text.replace(*edit), **{"options": ORT, "sizes": LENGTHS, **CONSTANTS, **parts})


def centrings(after):
    """How many norms or values still have their mean taken off in each run."""
    return after.ops.count("LayerNormalization") + after.ops.count("Sub")


@pytest.mark.parametrize(("norm", "opset"), [(NORM, 17), (SPELLED, 11), (NORM, 23)])
def test_the_norms_of_a_stream_become_rms_norms(norm, opset):
    after = stream(norm=norm, opset=opset, sizes=LENGTHS[:2])
    assert centrings(after) == 0 and after.rules.count("fold_into_layers_after") == 3
    assert after.ops.count("RMSNormalization" if opset == 23 else "Sqrt") == 3


def test_what_no_layer_writes_is_centred_as_it_enters():
    assert centrings(stream("k = Abs(x)  s0 = Add(k, c)", width=16)) == 1


@pytest.mark.parametrize("start", ["s0 = Abs(x)", "k = Abs(x)  t = MatMul(x, w)  s0 = Concat<axis=1>(t, k)"])
@not_on_the_oldest_runtime("normalizes a flat row to NaN in the original")
def test_a_norm_of_rows_that_may_be_flat_keeps_its_form(start):
    sizes = [{"x": np.arange(1, 9).reshape(1, 8, 1) * np.full(16, 3.3)}]
    after = stream(
        start,
        width=16,
        blocks=3,
        edit=("(s0, g0", "<epsilon=1e-12>(s0, g0"),
        sizes=sizes,
        w=weights(16, 16, seed=20),
    )
    assert centrings(after) == 2 and after.ops.count("LayerNormalization") == 1


def test_a_stream_stays_if_centring_it_costs_what_it_saves():
    after = stream("s0 = Abs(x)", width=16, blocks=1, declines="in each run")
    assert after.ops.count("LayerNormalization") == 2


def test_a_stream_goes_through_an_image_a_class_token_and_a_mask():
    start = """turned = Transpose<perm=[0,2,1]>(x)  t = Conv<pads=[1,1]>(turned, kernel, c)
        rows = Transpose<perm=[0,2,1]>(t)  masked = Mul(rows, mask)  s0 = Concat<axis=1>(token, masked)"""
    constants = {"kernel": weights(16, 6, 3) + 0.1, "token": weights(2, 1, 16) + 1}
    after = stream(start, inputs=", float[N,S,1] mask", sizes=[{"N": 2, "S": 3}], **constants)
    assert centrings(after) == 0


@pytest.mark.parametrize(
    "start",
    [
        "t = MatMul(x, e)  s0 = Add(t, two)",
        "t = MatMul(x, e)  k = Mul(t, t)  s0 = Add(k, c)",
        "t = MatMul(x, e)  s0 = Div(two, t)",
        "t = MatMul(x, e)  s0 = Pad(t, pads, two)",
    ],
    ids=["scalar", "product", "divisor", "padding"],
)
def test_an_op_that_is_not_linear_is_not_followed(start):
    after = stream(start, blocks=3, pads=[0, 1, 0, 0, 0, 0], sizes=LENGTHS[:2], tolerance=1e-4)
    assert after.ops.count("Sub") == 1


def test_a_value_that_is_needed_whole_keeps_its_mean():
    assert stream(blocks=3, outputs=", float[N,S,16] s0").ops.count("Sub") == 1
    assert centrings(stream(outputs=", float[N,S,16] s2")) == 3


def test_shared_weights_are_not_centred():
    assert centrings(stream(edit=("MatMul(a0, d0)", "MatMul(a0, u1)"))) == 1


def test_a_norm_keeps_its_form_where_no_layer_takes_its_shift():
    assert stream(outputs=", float[N,S,16] n1").ops.count("LayerNormalization") == 1


def test_a_norm_without_a_scale_keeps_its_form():
    assert stream(g1=np.ones(16, np.float32)).ops.count("LayerNormalization") == 1


def test_two_norms_of_one_value_keep_their_form():
    twin = "Tanh(h1)  twin = LayerNormalization(s1, g0)"
    assert centrings(stream(edit=("Tanh(h1)", twin), outputs=", float[N,S,16] twin")) == 2


def test_a_stream_may_be_measured():
    after = stream(edit=("Tanh(h1)", "Tanh(h1)  k = Shape(s1)  size = Neg(k)"), outputs=", int64[3] size")
    assert centrings(after) == 0


@pytest.mark.parametrize(
    "inner", ["k = LayerNormalization(x, g0)", "j = Add(x, c)  k = LayerNormalization(j, g0)"]
)
def test_a_stream_ends_at_a_subgraph(inner):
    start = f"""z = If(flag) <then_branch = yes () => (float[N,S,16] k) {{ {inner} }},
        else_branch = no () => (float[N,S,16] l) {{ l = Abs(x) }}>  s0 = Add(x, c)"""
    parts = {"inputs": ", bool flag", "outputs": ", float[N,S,16] z", "sizes": [{"flag": True}]}
    assert centrings(stream(start, width=16, blocks=3, **parts)) == 1


def test_a_portable_stream_keeps_its_norms():
    assert stream(options={}).ops.count("LayerNormalization") == 3


def affine_before(readers, *, outputs="float[?,?,16] y, float[?,?,16] z", **parts):
    text = f"(float[N,4,16] x) => ({outputs}) {{ m = Mul(x, g0)  n = Add(m, b0)  {readers} }}"
    constants = {"zero": [0], "one": [1], "four": [4], "pads": [0, 1, 0, 0, 0, 0]}
    return check(text, options=ORT, **{**CONSTANTS, **constants, **parts})


TWO_LAYERS = "y = MatMul(n, u0)  z = MatMul(n, u1)"


def test_a_scale_and_a_shift_go_into_several_layers():
    assert sorted(affine_before(TWO_LAYERS).ops) == ["Add", "Add", "MatMul", "MatMul"]


def test_a_shift_joins_the_bias_that_a_layer_has():
    after = affine_before("p = MatMul(n, u0)  y = Add(p, c)  z = MatMul(n, u1)")
    assert after.ops.count("Add") == 2 and "merge_scales_and_shifts" not in after.rules


def test_they_go_through_a_roll_of_the_tokens():
    roll = "a = Slice(n, one, four, one)  b = Slice(n, zero, one, one)  r = Concat<axis=1>(a, b)"
    assert "Mul" not in affine_before(f"{roll}  y = MatMul(r, u0)  z = MatMul(n, u1)").ops


@pytest.mark.parametrize(
    "readers",
    [
        "y = MatMul(n, u0)  z = Tanh(n)",
        "r = Pad(n, pads)  y = MatMul(r, u0)  z = MatMul(n, u1)",
        "r = Concat<axis=1>(n, x)  y = MatMul(r, u0)  z = MatMul(n, u1)",
        "y = MatMul(n, u0)  z = Identity(n)",
    ],
    ids=["activation", "padding", "other tokens", "output"],
)
def test_they_stay_where_something_else_needs_them(readers):
    assert "Mul" in affine_before(readers).ops


@pytest.mark.parametrize(("tokens", "products"), [(4, 0), ("S", 1)])
def test_they_go_through_a_mean_unless_it_may_have_no_terms(tokens, products):
    text = f"""(float[N,{tokens},16] x) => (float[N,16] y) {{
        m = Mul(x, g0)  n = Add(m, b0)  r = ReduceMean<axes=[1], keepdims=0>(n)  y = MatMul(r, u0) }}"""
    assert check(text, options=ORT, sizes=[{"S": 0}, {"S": 2}], **CONSTANTS).ops.count("Mul") == products


def test_a_large_shift_stays():
    affine_before(TWO_LAYERS, b0=np.full(16, 300, np.float32), declines="cost precision")


def test_a_batchnorm_goes_into_convs_unless_one_pads():
    text = """(float[N,4,5,5] x) => (float[?,?,?,?] y, float[?,?,?,?] z) {{
        n = BatchNormalization(x, gamma, beta, mean, var)  y = Conv(n, a)  z = Conv<group=2, pads={}>(n, b) }}"""
    parts = {"options": ORT, "a": weights(3, 4, 1, 1), "b": weights(4, 2, 3, 3), **batchnorm(4)}
    check(text.format([0] * 4), becomes=["Conv", "Conv"], **parts)
    check(text.format([1] * 4), declines="padding", **parts)


@pytest.mark.parametrize(("outputs", "count"), [("", 0), (", float[?,?,16] a", 1)])
def test_a_stream_goes_through_a_split_whose_parts_all_stay_in_it(outputs, count):
    start = "t = MatMul(x, e)  a, b = Split<axis=1>(t, lengths)  s0 = Concat<axis=1>(b, a)"
    after = stream(start, outputs=outputs, lengths=[1, 3], sizes=[{"S": 4}])
    assert centrings(after) == 3 * count


RESIDUAL = "h = MatMul(n, u0)  a = Tanh(h)  f = MatMul(a, d0)  s = Add(n, f)  t = Mul(s, g1)  y = Add(t, b1)"


@pytest.mark.parametrize(
    ("scale", "last", "products"),
    [
        (CONSTANTS["g0"], "Mul(s, g1)", 1),
        (np.arange(16, dtype=np.float32), "Mul(s, g1)", 2),
        (2.0, "Abs(s)", 1),
    ],
    ids=["carried", "a scale of 0", "no next scale"],
)
def test_a_scale_moves_along_a_residual_stream(scale, last, products):
    after = affine_before(RESIDUAL.replace("Mul(s, g1)", last), outputs="float[N,4,16] y", g0=scale)
    assert after.ops.count("Mul") == products and (after.ops[0] == "MatMul") == (scale is CONSTANTS["g0"])


@pytest.mark.parametrize(("rows", "products"), [([0, 6, 16], 0), ([0, -1, 8], 1)], ids=["whole", "split"])
def test_a_layer_scale_goes_into_the_layer_before_the_views(rows, products):
    text = """(float[N,16,2,3] x) => (float[N,?,?] y) {
        p = Conv<group=16>(x, w, c)  t = Transpose<perm=[0,2,3,1]>(p)  r = Reshape(t, rows)  y = Mul(s, r) }"""
    parts = {"w": weights(16, 1, 1, 1), "c": weights(16), "s": weights(rows[-1], seed=1), "rows": rows}
    assert check(text, options=ORT, **parts).ops.count("Mul") == products
