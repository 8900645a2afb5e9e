import numpy as np
import pytest

from tests.kit import check, model, weights

LOWEST = float(np.finfo(np.float32).min)
ORT = {"target": "ort-cpu"}
FUSED = {"fused_attention": "one op"}
CONSTANTS = {
    **{f"w{name}": weights(16, 16, seed=seed) for seed, name in enumerate("qkvo")},
    **{f"b{name}": weights(16, seed=seed) for seed, name in enumerate("qkvo")},
    "heads": [0, 0, 2, 8],
    "whole": [0, 0, 16],
    "root": 8**0.5,
    "zero": 0.0,
    "one": 1.0,
    "fill": -np.inf,
}
# Full, padded on the right, padded on the left, and wholly masked.
KEEP = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0]])[:, None, None]
CAUSAL = KEEP * np.tri(5, dtype=int)
PLAIN = "p = Softmax(s)"
MASKED = "m = Where(keep, zero, fill) z = Add(s, m) p = Softmax(z)"
GUARD = "n = IsNaN(e) p = Where(n, zero, e)"


def guarded(softmax):
    return f"{softmax.replace('p = Softmax', 'e = Softmax')} {GUARD}"


def head(name, source="x", perm="0,2,1,3"):
    return f"""{name}0 = MatMul({source}, w{name}) {name}1 = Add(b{name}, {name}0)
        {name}2 = Reshape({name}1, heads) {name} = Transpose<perm=[{perm}]>({name}2)"""


def attend(softmax=PLAIN, *, keep=None, inputs="", query="x", x="4,S,16", y="4,?,16", outputs="", **parts):
    """One layer of self-attention. `softmax` leads from the scores s to the probabilities p."""
    inputs += "" if keep is None else f", bool[4,1,{'1' if keep.shape[2] == 1 else 'R'},T] keep"
    if keep is not None and keep.shape[2] > 1:
        x = "4,5,16"
    text = f"""(float[{x}] x {inputs}) => (float[{y}] y {outputs}) {{ {parts.pop("before", "")}
        {head("q", query)} {head("k", perm="0,2,3,1")} {head("v")}
        r = MatMul(q, k) s = Div(r, root) {softmax} o = MatMul(p, v)
        t = Transpose<perm=[0,2,1,3]>(o) j = Reshape(t, whole) u = MatMul(j, wo) y = Add(u, bo) }}"""
    parts.setdefault("sizes", [{"S": 3}, {"S": 9}] if keep is None else [{"keep": keep}])
    return check(text, **CONSTANTS | parts)


def test_scale_and_two_biases_leave_attention():
    result = attend()
    assert result.ops.count("Add") == 2 and "Div" not in result.ops
    assert {"drop_key_bias", "defer_value_bias"} <= set(result.rules)


@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
def test_key_bias_goes_under_a_hard_mask(fill):
    assert "drop_key_bias" in attend(MASKED, keep=KEEP, fill=fill).rules


def test_key_bias_goes_under_a_mask_made_of_integers():
    softmax = "f = Cast<to=1>(ones) h = Sub(one, f) m = Mul(h, fill) z = Add(s, m) p = Softmax(z)"
    result = attend(softmax, inputs=", int64[4,1,1,T] ones", fill=LOWEST, sizes=[{"ones": KEEP}])
    assert "drop_key_bias" in result.rules


def test_key_bias_stays_under_a_soft_mask():
    attend(MASKED, keep=KEEP[[0, 1, 2, 2]], fill=-1e4, declines="round differently")


def test_biases_stay_where_the_softmax_runs_over_the_queries():
    assert not {"drop_key_bias", "defer_value_bias"} & set(attend("p = Softmax<axis=2>(s)").rules)


def test_key_bias_stays_where_the_scores_are_an_output():
    assert "drop_key_bias" not in attend(outputs=", float[4,2,S,S] s").rules


@pytest.mark.parametrize(
    ("softmax", "parts"),
    [
        (PLAIN, {}),
        (MASKED, {"keep": KEEP, "fill": LOWEST}),
        ("z = Add(s, m) p = Softmax(z)", {"x": "4,5,16", "m": np.where(np.tri(5), 0, -np.inf).astype("f")}),
    ],
)
def test_idle_guard_goes(softmax, parts):
    assert "IsNaN" not in attend(guarded(softmax), **parts).ops


@pytest.mark.parametrize(
    ("softmax", "fill"),
    [(MASKED, -np.inf), (MASKED.replace("p = Softmax(z)", "a = Add(z, m) p = Softmax(a)"), LOWEST)],
)
def test_guard_stays_where_a_row_can_be_hidden(softmax, fill):
    result = attend(guarded(softmax), keep=KEEP, fill=fill, declines="whole row")
    assert "IsNaN" in result.ops and "defer_value_bias" not in result.rules


def test_guard_stays_where_the_scores_are_not_a_product():
    text = f"(float[2,2] s) => (float[2,2] p) {{ {guarded(PLAIN)} }}"
    check(text, zero=0.0, sizes=[{"s": [[-np.inf] * 2, [1, 2]]}], becomes=["Softmax", "IsNaN", "Where"])


@pytest.mark.parametrize("keep", [KEEP, CAUSAL])
def test_guard_becomes_a_factor_for_each_row(keep):
    assert "IsNaN" not in attend(guarded(MASKED), keep=keep, options=ORT).ops


@pytest.mark.parametrize(("fill", "fires"), [(LOWEST, True), (-np.inf, True), (-1e4, False)])
@pytest.mark.parametrize("where", ["Where(keep, s, fill)", "Where(keep, fill, s)"])
def test_filled_scores_become_a_sum(where, fill, fires):
    result = attend(f"z = {where} p = Softmax(z)", keep=KEEP, fill=fill, options=ORT)
    assert ("additive_mask" in result.rules) == fires


@pytest.mark.parametrize(("softmax", "keep"), [(PLAIN, None), (guarded(MASKED), KEEP)])
def test_single_query_needs_no_keys_or_values(softmax, keep):
    result = attend(softmax, keep=keep, inputs=", float[4,1,16] first", query="first", options=ORT)
    assert result.rules.count("project_the_single_query") == 2


def test_single_query_keeps_a_key_bias_that_has_to_stay():
    parts = {"inputs": ", float[4,1,16] first", "query": "first", "options": ORT}
    assert (
        attend(MASKED, keep=KEEP[[0, 1, 2, 2]], fill=-1e4, **parts).rules.count("project_the_single_query")
        == 2
    )
    attend(x="4,3,16", declines="too few tokens", **parts)


@pytest.mark.parametrize(
    ("softmax", "parts"),
    [
        (PLAIN, {}),
        (PLAIN, {"inputs": ", float[4,Q,16] other", "query": "other"}),
        (MASKED, {"keep": KEEP, "fill": LOWEST}),
        (MASKED, {"keep": CAUSAL, "fill": LOWEST}),
        (MASKED, {"keep": KEEP}),
        (guarded(MASKED), {"keep": KEEP}),
        (guarded(MASKED), {"keep": CAUSAL}),
        ("z = Add(s, m) p = Softmax(z)", {"x": "4,5,16", "m": weights(2, 5, 5)}),
    ],
)
def test_fused_attention(softmax, parts):
    result = attend(softmax, choose=FUSED, **parts)
    assert "MultiHeadAttention" in result.ops and "Softmax" not in result.ops


def test_attention_is_not_fused_where_the_mask_could_enlarge_the_batch():
    result = attend(MASKED, keep=KEEP, fill=LOWEST, x="N,S,16", sizes=[{"N": 1, "keep": KEEP}], choose=FUSED)
    assert "not proven to agree" in result.reasons


def test_attention_is_not_fused_where_its_probabilities_are_an_output():
    assert "Softmax" in attend(outputs=", float[4,2,S,S] p", choose=FUSED).ops


def test_fused_attention_with_the_heads_in_the_batch():
    text = """(float[6,S,8] q, float[6,8,5] k, float[6,5,4] v, float[6,1,5] m) => (float[6,S,4] y) {
        s = MatMul(q, k) z = Add(s, m) p = Softmax(z) y = MatMul(p, v) }"""
    assert "MultiHeadAttention" in check(text, choose=FUSED).ops


@pytest.mark.parametrize(("softmax", "parts"), [(PLAIN, {}), (MASKED, {"keep": KEEP, "fill": LOWEST})])
def test_head_by_head(softmax, parts):
    assert attend(softmax, choose={"fused_attention": "head by head"}, **parts).ops.count("Softmax") == 2


def decoder(repeat="Expand({0}5, copies)", mask="2,1,3,T", **parts):
    """Four heads of queries, which share two of keys and values, with a cache."""
    caches = " ".join(
        f"""all{n} = Concat<axis=2>(past{n}, {n}) {n}5 = Unsqueeze(all{n}, axis)
            {n}6 = {repeat.format(n)} {n}7 = Reshape({n}6, four)"""
        for n in "kv"
    )
    text = f"""(float[2,4,3,8] q, float[2,2,3,8] k, float[2,2,3,8] v, float[2,2,4,8] pastk, float[2,2,4,8] pastv,
        float[{mask}] m) => (float[2,4,3,8] y, float[2,2,7,8] allk, float[2,2,7,8] allv) {{ {caches}
        t = Transpose<perm=[0,1,3,2]>(k7) s = MatMul(q, t) z = Add(s, m) p = Softmax(z) y = MatMul(p, v7) }}"""
    parts = {"axis": [2], "copies": [1, 1, 2, 1, 1], "four": [2, 4, 7, 8], "options": ORT, **parts}
    return check(text, sizes=[{"T": 7, "R": 3}, {"T": 1, "R": 1}], **parts)


@pytest.mark.parametrize("mask", ["2,1,3,T", "2,1,1,T", "R,T", "T"])
def test_grouped_queries_share_their_keys(mask):
    assert "grouped_queries" in decoder(mask=mask).rules
    assert decoder(mask=mask, choose=FUSED).attribute("MultiHeadAttention", "num_heads") == 2


def test_heads_that_are_not_grouped_in_runs_or_have_their_own_masks_stay():
    assert "grouped_queries" not in decoder(axis=[1], copies=[1, 2, 1, 1, 1]).rules
    decoder(mask="2,4,3,T", declines="from head to head")


def test_siblings_merge():
    result = attend(choose={"merge_sibling_matmuls": ""})
    assert result.ops.count("MatMul") == 4 and result.ops.count("Split") == 1
    text = "(float[N,16] x) => (float[N,16] y, float[N,3] z) { y = Gemm(x, wq, bq) z = Gemm<transB=1>(x, w) }"
    check(
        text, **CONSTANTS, w=weights(3, 16), choose={"merge_sibling_matmuls": ""}, becomes=["Gemm", "Split"]
    )


RMS = "p = Mul(a, a) m = ReduceMean<axes=[-1]>(p) e = Add(m, eps) r = Sqrt(e) n = Div(a, r) y = Mul(n, bk)"


@pytest.mark.parametrize("outputs", ["", ", float[N,3,16] a"])
@pytest.mark.parametrize(
    ("norm", "fused"),
    [
        ("y = LayerNormalization<epsilon=0.1>(a, bk, bv)", "SkipLayerNormalization"),
        (RMS, "SkipSimplifiedLayerNormalization"),
    ],
)
def test_skip_norm(norm, fused, outputs):
    text = f"(float[N,3,16] x) => (float[N,3,16] y {outputs}) {{ h = Relu(x) b = Add(h, bq) a = Add(x, b) {norm} }}"
    check(text, **CONSTANTS, eps=0.1, choose={"skip_norm": ""}, becomes=["Relu", fused])


@pytest.mark.parametrize("options", [{}, ORT])
def test_skip_before_a_norm_becomes_a_sum(options):
    def layer(norm):
        text = f"(float[N,3,16] x) => (float[N,3,16] y) {{ h = Relu(x) b = Add(h, bq) a = Add(x, b) {norm} }}"
        return check(text, **CONSTANTS, options=options).ops

    assert layer("y = LayerNormalization(a, bk)") == ["Relu", "Sum", "LayerNormalization"]
    assert layer("y = Tanh(a)") == ["Relu", "Add", "Add", "Tanh"]


def test_skip_that_may_be_broadcast_stays():
    text = "(float[N,3,16] x, float[M,3,16] h) => (float[?,3,16] y) { a = Add(x, h) y = LayerNormalization(a, bk) }"
    check(text, **CONSTANTS, choose={"skip_norm": ""}, sizes=[{"N": 1, "M": 2}], declines="may be broadcast")


def rotated(angles="Concat<axis=-1>(f, f)", **parts):
    turns = " ".join(
        f"""{n}l = Slice({source}, start, half, last) {n}u = Slice({source}, half, end, last) {n}n = Neg({n}u)
            {n}s = Concat<axis=-1>({n}n, {n}l) {n}a = Mul({source}, cos) {n}b = Mul(sin, {n}s) {n} = Add({n}a, {n}b)"""
        for n, source in (("z", "x"), ("y", "r"))
    ).replace("yl =", "r = Relu(x) yl =")
    text = f"""(float[N,2,S,8] x, float[B,1,R,4] f) => (float[?,2,?,8] y, float[?,2,?,8] z) {{
        g = Neg(f) a = {angles} cos = Cos(a) sin = Sin(a) {turns} }}"""
    sizes = [
        {"N": n, "B": b, "S": s, "R": r}
        for n, b, s, r in ((3, 3, 5, 5), (3, 1, 5, 1), (1, 2, 1, 4), (1, 1, 1, 1), (0, 0, 3, 3), (2, 1, 0, 0))
    ]
    proto = model(text, start=[0], half=[4], end=[8], last=[3])
    return check(proto, sizes=sizes, choose={"rotary_embedding": ""}, **parts)


def test_rotary_embedding():
    assert rotated().ops.count("RotaryEmbedding") == 2
    rotated("Concat<axis=-1>(f, g)", declines="same angles")


DOUBLED = "column = Unsqueeze(f, last)  twice = Expand(column, two)  angles = Reshape(twice, joined)"


@pytest.mark.parametrize("tokens", ["1,S,1", "1,1,S"])
@pytest.mark.parametrize(
    ("angles", "odd", "is_fused"),
    [(DOUBLED, 1, True), (DOUBLED, 0, False), ("angles = Concat<axis=-1>(f, f)", 1, False)],
    ids=["pairs", "other columns", "other angles"],
)
def test_rotary_embedding_of_neighbouring_columns(tokens, angles, odd, is_fused):
    shape = tokens.replace("1", "N", 1).replace("1", "3")
    text = f"""(float[{shape},4] x, float[{tokens},2] f) => (float[?,?,?,4] y) {{
        {angles}  cos = Cos(angles)  sin = Sin(angles)
        even = Slice(x, zero, end, last, two)  odd = Slice(x, start, end, last, two)  minus = Neg(odd)
        a = Unsqueeze(minus, last)  b = Unsqueeze(even, last)  pairs = Concat<axis=-1>(a, b)
        swapped = Reshape(pairs, joined)  p = Mul(x, cos)  q = Mul(swapped, sin)  y = Add(p, q) }}"""
    proto = model(text, zero=[0], start=[odd], end=[4], last=[-1], two=[2], joined=[0, 0, 0, 4])
    after = check(proto, choose={"rotary_embedding": ""}, sizes=[{"N": 2, "S": 5}, {"N": 0, "S": 1}])
    assert ("RotaryEmbedding" in after.ops) == is_fused


def test_key_bias_stays_where_the_keys_are_the_queries():
    text = f"""(float[N,5,16] x) => (float[N,2,5,5] y) {{ {head("q")}
        k = Transpose<perm=[0,1,3,2]>(q) s = MatMul(q, k) y = Softmax(s) }}"""
    check(text, options={"only": ["drop_key_bias"]}, declines="serve as queries", **CONSTANTS)


@pytest.mark.parametrize(
    ("tokens", "heads", "reason"), [("T", 2, "there may be no keys"), (5, 1, "heads share the values")]
)
def test_value_bias_stays(tokens, heads, reason):
    text = f"""(float[3,2,5,8] q, float[3,2,8,{tokens}] k, float[3,{tokens},16] x) => (float[3,5,16] y) {{
        {head("v")} s = MatMul(q, k) p = Softmax(s) o = MatMul(p, v)
        t = Transpose<perm=[0,2,1,3]>(o) j = Reshape(t, whole) y = MatMul(j, wo) }}"""
    parts = {"wv": weights(16, 8 * heads), "bv": weights(8 * heads), "heads": [0, 0, heads, 8]}
    options = {"only": ["defer_value_bias"]}
    check(text, options=options, sizes=[{"T": 0}, {"T": 2}], declines=reason, **CONSTANTS | parts)


def test_fused_attention_whose_values_have_another_depth():
    text = """(float[3,2,S,4] q, float[3,2,4,5] k, float[3,2,5,6] v) => (float[3,2,S,6] y) {
        s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"""
    assert "MultiHeadAttention" in check(text, choose=FUSED).ops


@pytest.mark.parametrize(("choose", "softmax"), [(None, "Softmax"), (FUSED, "MultiHeadAttention")])
def test_grouped_queries_of_any_batch_and_length(choose, softmax):
    text = """(float[N,6,S,4] x) => (float[N,4,S,4] y) { q, k = Split<axis=1>(x, parts)
        k5 = Unsqueeze(k, axis) k6 = Expand(k5, copies) four = Shape(q) v = Reshape(k6, four)
        t = Transpose<perm=[0,1,3,2]>(v) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v) }"""
    parts = {"parts": [4, 2], "axis": [2], "copies": [1, 1, 2, 1, 1]}
    result = check(text, options=ORT, choose=choose, sizes=[{"N": 0}, {"N": 2}, {"S": 1}], **parts)
    assert "grouped_queries" in result.rules and softmax in result.ops


EMPTY_TOO = [{"N": 1, "S": 3}, {"N": 3, "S": 5}, {"N": 0, "S": 2}, {"N": 2, "S": 0}]


def test_the_products_read_the_heads_in_place():
    result = attend(x="N,S,16", y="?,?,16", options=ORT, sizes=EMPTY_TOO)
    assert result.ops.count("FusedMatMul") == 2 and result.ops.count("Transpose") == 2


def test_a_single_sequence_has_its_heads_in_place_already():
    result = attend(x="1,S,16", y="1,?,16", options=ORT, sizes=EMPTY_TOO)
    assert result.ops.count("FusedMatMul") == 2 and result.ops.count("Transpose") == 1


@pytest.mark.parametrize("keys", ["N,S,2,8", "1,S,2,8", "N,S,1,8"])
def test_heads_that_are_read_in_place_may_be_broadcast(keys):
    text = f"""(float[N,3,2,8] a, float[{keys}] b) => (float[N,2,3,S] y) {{
        q = Transpose<perm=[0,2,1,3]>(a)  k = Transpose<perm=[0,2,3,1]>(b)  y = MatMul(q, k) }}"""
    assert "FusedMatMul" in check(text, options=ORT, sizes=EMPTY_TOO).ops


def test_heads_that_are_copied_anyway_are_read_from_the_copy():
    text = """(float[N,3,2,8] a, float[N,2,8,S] k) => (float[N,2,3,S] y, float[N,2,3,8] q) {
        q = Transpose<perm=[0,2,1,3]>(a)  y = MatMul(q, k) }"""
    check(text, options=ORT, becomes=["Transpose", "MatMul"])


def test_heads_that_come_tokens_first_are_read_in_place():
    text = """(float[3,N,16] a, float[4,N,16] b) => (float[N,2,3,4] y) {
        q1 = Reshape(a, stack)  q2 = Transpose<perm=[1,0,2]>(q1)  q = Reshape(q2, queries)
        k1 = Reshape(b, stack)  k2 = Transpose<perm=[1,2,0]>(k1)  k = Reshape(k2, keys)  y = MatMul(q, k) }"""
    targets = {"stack": [0, -1, 8], "queries": [-1, 2, 3, 8], "keys": [-1, 2, 8, 4]}
    check(text, options=ORT, becomes=["Reshape", "Reshape", "FusedMatMul"], **targets)


@pytest.mark.parametrize(("axis", "reshapes"), [(2, 0), (0, 4)])
def test_heads_come_out_of_the_batch(axis, reshapes):
    text = f"""(float[N,2,3,8] a) => (float[N,2,3,8] y) {{ b = Abs(a)  c = Tanh(a)
        q = Reshape(a, stack)  k = Reshape(b, stack)  v = Reshape(c, stack)  t = Transpose<perm=[0,2,1]>(k)
        r = MatMul(q, t)  s = Div(r, root)  p = Softmax<axis={axis}>(s)  o = MatMul(p, v)  y = Reshape(o, apart) }}"""
    sizes = [{"N": 1}, {"N": 3}]
    after = check(text, stack=[-1, 3, 8], apart=[-1, 2, 3, 8], root=3.0, sizes=sizes)
    assert after.ops.count("Reshape") == reshapes


OPEN = """size = Shape(x)  length = Gather(size, second)  places = Range(start, length, second)
    seen = GreaterOrEqual(places, least)  m = Where(seen, zero, fill)  z = Add(s, m)  p = Softmax(z)"""


@pytest.mark.parametrize("least", [0, 1])
def test_a_mask_that_hides_nothing_goes(least):
    assert ("Where" in attend(OPEN, second=1, start=0, least=least).ops) == bool(least)


def test_a_mask_of_zeros_stays_if_it_may_broadcast():
    softmax = "size = Shape(other)  m = ConstantOfShape(size)  z = Add(s, m)  p = Softmax(z)"
    attend(softmax, inputs=", float[T,1] other", sizes=[{"S": 1, "T": 3}], declines="may broadcast")


@pytest.mark.parametrize(("widths", "products"), [([64, 64], 2), ([120, 8], 1)])
def test_a_projection_that_is_split_comes_apart(widths, products):
    text = """(float[N,64] x) => (float[N,?] a, float[N,?] b) { p = MatMul(x, w)  a, b = Split<axis=1>(p, widths) }"""
    assert check(text, options=ORT, w=weights(64, 128), widths=widths).ops.count("MatMul") == products
