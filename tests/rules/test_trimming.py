import numpy as np
import pytest

from tests.kit import check, feed_for, model, rewrite, run, weights
from tests.rules.test_padding import LOWEST, MASKS

CONSTANTS = {
    **{f"w{name}": weights(64, 64, scale=0.1, seed=seed) for seed, name in enumerate("qkv")},
    "table": weights(16, 64),
    "zero": 0.0,
    "unit": 1.0,
    "first": 0,
    "second": 1,
    "last": -1,
    "front": [0],
    "tokens": [1],
    "back": [-1],
}
SIZES = [{"N": 2, "S": len(mask[0]), "keep": np.array(mask)} for mask in MASKS]
FIRST_TOKEN = "y = Gather<axis=1>(h, first)"
MASKED_MEAN = """u = Unsqueeze(real, back)  m = Mul(h, u)
    total = ReduceSum<keepdims=0>(m, tokens)  count = ReduceSum(real, tokens)  n = Max(count, unit)  y = Div(total, n)"""
ADDED = "row = Unsqueeze(real, tokens)  off = Sub(unit, row)  mask = Mul(off, fill)  s1 = Add(s0, mask)"
SELECTED = "row = Unsqueeze(keep, tokens)  on = Cast<to=9>(row)  s1 = Where(on, s0, fill)"
INDICES = """on = Cast<to=9>(keep)  rows = Gather(size, first)  i = Range(first, rows, second)
    j = Range(first, length, second)  column = Unsqueeze(i, tokens)"""
PICKED = "row = Unsqueeze(picked, tokens)  mask = Where(row, zero, fill)  s1 = Add(s0, mask)"
BY_FLAT_INDEX = f"""{INDICES}  start = Mul(column, length)  at = Add(start, j)
    flat = Reshape(on, back)  picked = Gather(flat, at)  {PICKED}"""
BY_COORDINATES = f"""{INDICES}  both = Shape(keep)  a = Expand(column, both)  b = Expand(j, both)
    a1 = Unsqueeze(a, back)  b1 = Unsqueeze(b, back)  at = Concat<axis=-1>(a1, b1)
    picked = GatherND(on, at)  {PICKED}"""
POSITIONS = "end = Unsqueeze(length, front)  places = Slice(table, front, end)  e = Add(x, places)"


def encoder(head=FIRST_TOKEN, y="N,64", *, masking=ADDED, embedding=POSITIONS, fill=LOWEST, **parts):
    """One layer of attention, from e to h."""
    text = f"""(float[N,S,64] x, int64[N,S] keep) => (float[{y}] y) {{
        size = Shape(x)  length = Gather(size, second)  real = Cast<to=1>(keep)  {embedding}
        q = MatMul(e, wq)  k = MatMul(e, wk)  v = MatMul(e, wv)  kt = Transpose<perm=[0,2,1]>(k)
        s0 = MatMul(q, kt)  {masking}  p = Softmax(s1)  o = MatMul(p, v)  h = Tanh(o)  {head} }}"""
    return model(text, fill=fill, **CONSTANTS | parts)


def checked(proto, sizes=SIZES, **parts):
    return check(proto, sizes=sizes, options={"target": "ort-cpu"}, **parts)


def tokens_seen(result, sizes):
    """How many tokens reach the projection of the keys."""
    proto = result.proto
    (source,) = (node.input[0] for node in proto.graph.node if "wk" in node.input)
    proto.graph.output.add(name=source)
    return run(proto, feed_for(proto, sizes))[-1].shape[1]


@pytest.mark.parametrize(
    "proto",
    [
        encoder(),
        encoder(MASKED_MEAN),
        encoder("u = Unsqueeze(real, tokens)  y = MatMul(u, h)", "N,1,64"),
        encoder("u = Unsqueeze(real, back)  y = Mul(h, u)", "N,S,64"),
        encoder(masking=SELECTED),
        encoder(masking=BY_FLAT_INDEX),
        encoder(masking=BY_COORDINATES),
        encoder(embedding="c = CumSum(keep, second)  places = Gather(table, c)  e = Add(x, places)"),
    ],
    ids=["first", "mean", "product", "zeros", "Where", "flat index", "coordinates", "counted positions"],
)
def test_only_real_tokens_are_computed(proto):
    result = checked(proto)
    assert "trim_padding" in result.rules and "skip_padding" not in result.rules
    assert tokens_seen(result, SIZES[0]) == 3


def test_a_picked_token_is_kept_though_it_is_padding():
    assert tokens_seen(checked(encoder("y = Gather<axis=1>(h, at)", at=4), SIZES[:5]), SIZES[0]) == 5


def test_a_mask_that_leaves_a_trace_cuts_nothing():
    assert tokens_seen(checked(encoder(fill=-3.0)), SIZES[0]) == 6


def test_inputs_that_disagree_and_empty_ones_are_left_whole():
    sizes = [{"N": 2, "S": 6, "keep": keep} for keep in ([[1, 1, 0, 0, 0, 0]], [[1], [0]])]
    checked(encoder(MASKED_MEAN), [*sizes, {"N": 0, "S": 6}, {"N": 2, "S": 0}])


@pytest.mark.parametrize(
    "proto",
    [
        encoder("y = Gather<axis=1>(h, last)"),
        encoder("y = ReduceSum<keepdims=0>(h, tokens)"),
        encoder("u = Unsqueeze(real, back)  m = Mul(h, u)  y = ReduceMean<axes=[1], keepdims=0>(m)"),
        encoder("u = Unsqueeze(real, back)  m = Mul(h, u)  y = ReduceMax<axes=[1], keepdims=0>(m)"),
        encoder(embedding="f = Cast<to=1>(length)  e = Div(x, f)"),
        encoder(embedding="e = CumSum<reverse=1>(x, second)"),
        encoder(embedding="e = Softmax<axis=1>(x)"),
        encoder(embedding="e = Slice(x, back, far, tokens, back)", far=[-(2**62)]),
        encoder(embedding="r = Range(length, first, last)  places = Gather(table, r)  e = Add(x, places)"),
        encoder(masking=BY_FLAT_INDEX.replace("Mul(column, length)", "Mul(column, second)")),
    ],
    ids=[
        "last",
        "sum",
        "mean",
        "max",
        "length",
        "CumSum",
        "Softmax",
        "reversal",
        "countdown",
        "other stride",
    ],
)
def test_what_depends_on_the_padding_keeps_it(proto):
    assert "trim_padding" not in checked(proto, SIZES[:3]).rules


def test_every_token_is_kept_unless_the_user_gives_them_up():
    checked(encoder("y = Identity(h)", "N,S,64"), declines="--zero-padding")


def test_a_second_run_and_the_portable_target_trim_nothing():
    assert (
        "trim_padding"
        not in rewrite(rewrite(encoder()).proto).rules + rewrite(encoder(), target="portable").rules
    )


CAUSAL = """one = Unsqueeze(length, front)  square = Concat<axis=0>(one, one)  full = Expand(fill, square)
    causal = Trilu(full, second)  earlier = Add(s0, causal)"""


def test_a_mask_below_the_known_ones_may_send_a_row_to_the_padding():
    proto = encoder(masking=f"{CAUSAL}  {SELECTED.replace('s0', 'earlier')}")
    assert "trim_padding" not in checked(proto, SIZES[2:3]).rules


def test_scores_may_be_scaled_by_a_computed_number():
    scaled = "width = Gather(size, first)  f = Cast<to=1>(width)  scaled = Div(s0, f)"
    assert "trim_padding" in checked(encoder(masking=f"{scaled}  {ADDED.replace('s0', 'scaled')}")).rules


def test_an_output_that_no_pad_can_refill_keeps_the_padding():
    proto, mask = encoder(), model("(int64[N,S] keep) => (int16[N,S] z) { z = Cast<to=5>(keep) }").graph
    proto.graph.node.extend(mask.node)
    proto.graph.output.extend(mask.output)
    checked(proto, SIZES[:1], declines="cannot be padded")


def test_a_mask_of_whole_queries_is_no_padding():
    proto = encoder(
        "y = Identity(h)", "N,S,64", masking=ADDED.replace("Unsqueeze(real, tokens)", "Unsqueeze(real, back)")
    )
    assert "skip_padding" not in checked(proto, SIZES[:3]).rules
