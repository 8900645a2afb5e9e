import pytest

from tests.kit import check, rewrite, weights

END = 2**63 - 1
W = {name: weights(8, 8, seed=seed) for seed, name in enumerate(("w", "wq", "wk", "wv"))}
NUMBERS = {
    "first": 0,
    "third": 2,
    "last": -1,
    "zero": [0],
    "one": [1],
    "two": [2],
    "back": [-1],
    "end": [END],
}
SIZES = ({"N": 1, "S": 3}, {"N": 3, "S": 6})
ONLY = {"only": ["hoisting", "cleanup"]}
LAYER = """
    q = MatMul(x, wq)  qh = Reshape(q, heads)  qt = Transpose<perm=[0,2,1,3]>(qh)
    k = MatMul(x, wk)  kh = Reshape(k, heads)  kt = Transpose<perm=[0,2,3,1]>(kh)
    v = MatMul(x, wv)  vh = Reshape(v, heads)  vt = Transpose<perm=[0,2,1,3]>(vh)
    scores = MatMul(qt, kt)  masked = Add(scores, mask)  p = Softmax(masked)
    c = MatMul(p, vt)  ct = Transpose<perm=[0,2,1,3]>(c)  merged = Reshape(ct, width)
    r = Add(merged, x)  n = LayerNormalization(r, gamma)
    f = MatMul(n, w)  a = Relu(f)  h = Add(a, n)
"""


def hoisted(text, sizes=SIZES, **parts):
    constants = {**W, **NUMBERS, "heads": [0, 0, 2, 4], "width": [0, 0, 8], "gamma": weights(8), **parts}
    result = check(text, options=ONLY, sizes=sizes, **constants)
    assert not rewrite(result.proto, target="portable", **ONLY).rules
    return result


def selected(result):
    return sorted(node.input[0] for node in result.proto.graph.node if node.op_type in ("Gather", "Slice"))


@pytest.mark.parametrize(
    ("selection", "shape"),
    [
        ("Gather<axis=1>(h, first)", "N,8"),
        ("Gather<axis=-2>(h, last)", "N,8"),
        ("Gather<axis=1>(h, third)", "N,8"),
        ("Slice(h, zero, one, one)", "N,?,8"),
        ("Slice(h, back, end, one)", "N,?,8"),
    ],
)
def test_last_layer_is_computed_for_one_token(selection, shape):
    text = f"(float[N,S,8] x, float[1,1,1,1] mask) => (float[{shape}] y) {{ {LAYER}  y = {selection} }}"
    assert selected(hoisted(text)) == ["x"]


@pytest.mark.parametrize(
    ("index", "cut"), [("first", ["mask", "x"]), ("last", ["mask", "x"]), ("third", ["masked"])]
)
def test_only_an_end_is_taken_of_what_may_be_broadcast(index, cut):
    text = f"""(float[N,S,8] x, float[N,1,Q,S] mask) => (float[N,2,S] y) {{
        {LAYER}  y = Gather<axis=2>(p, {index}) }}"""
    assert selected(hoisted(text, sizes=({"N": 2, "S": 4, "Q": 4}, {"N": 2, "S": 4, "Q": 1}))) == cut


def test_tokens_that_are_merged_with_the_batch():
    text = """(float[N,6,8] x) => (float[N,8] y) {
        flat = Reshape(x, rows)  m = Gemm(flat, w)  h = Reshape(m, tokens)  y = Gather<axis=1>(h, third) }"""
    assert selected(hoisted(text, rows=[-1, 8], tokens=[-1, 6, 8]))[0] != "h"


def test_positions_given_at_run_time():
    text = "(float[N,6,8] x, int64[2] at) => (float[N,2,8] y) { h = MatMul(x, w)  y = Gather<axis=1>(h, at) }"
    hoisted(text, sizes=[{"at": [4, -1]}], becomes=["Gather", "MatMul"])


def test_columns_are_cut_from_the_weights():
    text = "(float[N,8] x) => (float[N,2] y) { h = Gemm(x, w, gamma)  y = Slice(h, zero, two, one) }"
    hoisted(text, becomes=["Gemm"])


def test_slice_that_lists_every_axis():
    text = "(float[N,6,8] x) => (float[N,2,8] y) { h = MatMul(x, w)  y = Slice(h, starts, ends) }"
    hoisted(text, starts=[0, 1, 0], ends=[END, 3, 8], becomes=["Slice", "MatMul"])


def test_slice_of_an_old_opset():
    text = "(float[N,6,8] x) => (float[N,2,8] y) { h = MatMul(x, w)  y = Slice<starts=[1], ends=[3], axes=[1]>(h) }"
    hoisted(text, opset=9, becomes=["Slice", "MatMul"])


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("m = MatMul(x, w)  h = Softmax<axis=1>(m)", id="mixes rows"),
        pytest.param("m = Neg(x)  h = Add(m, x)  z = Abs(m)", id="would need two selections"),
        pytest.param("h = MatMul(x, w)  z = Abs(h)", id="has another reader"),
        pytest.param("z = MatMul(x, w)  h = Transpose<perm=[0,2,1]>(z)", id="is an output"),
        pytest.param(
            "q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  h = MatMul(d, w)", id="is quantized"
        ),
    ],
)
def test_stays_below_what(body):
    extra = ", float[N,6,8] z" if "z =" in body else ""
    text = f"(float[N,6,8] x) => (float[N,?] y{extra}) {{ {body}  y = Gather<axis=1>(h, first) }}"
    assert selected(hoisted(text, s=0.1)) == ["h"]


@pytest.mark.parametrize(
    ("length", "call", "stop", "cut"),
    [
        ("8", "Tanh(x)", 2, "x"),
        ("8", "Tanh(x)", 4, "h"),
        ("8", "MatMul(x, w)", 7, "x"),
        ("S", "MatMul(x, w)", 7, "h"),
    ],
)
def test_moves_only_where_enough_is_left_out(length, call, stop, cut):
    text = f"(float[N,{length},8] x) => (float[N,?,8] y) {{ h = {call}  y = Slice(h, zero, stop, one) }}"
    assert selected(hoisted(text, stop=[stop])) == [cut]


def test_float8_is_not_gathered():
    text = "(float[16,8] x) => (float[8] y) { a = Cast<to=17>(x) b = Cast<to=1>(a) y = Gather(b, i) }"
    assert selected(hoisted(text, i=0, opset=19, ir=9)) == ["b"]
