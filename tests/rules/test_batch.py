import numpy as np
import onnx
import pytest

from onnxopt import optimize
from onnxopt.errors import BadInput
from tests.kit import CHECKED, assert_same, check, feed_for, model, rewrite, run, weights

RANKER = "(float[N,6,8] u, float[N,8] item) => (float[N,?] y)"
CONSTANTS = {
    "w": weights(8, 8),
    "b": weights(8),
    "first": 0,
    "step": 1,
    "six": 6,
    "zero": [0],
    "one": [1],
    "two": [2],
    "eight": [8],
    "flat": [-1],
    "rows": [-1, 8],
}


def build(text, **parts):
    return model(text, **{**CONSTANTS, **parts})


def broadcast(text, *, options=None, batches=(1, 3), **parts):
    """Rewrite with `u` broadcast. The result, given u once, must match the original, given it tiled."""
    before = build(text, **parts)
    settings = {"broadcast": ["u"], "target": "portable", **(options or {})}
    after = rewrite(before, **settings)
    onnx.checker.check_model(after.proto, full_check=True)
    for batch in batches:
        feed = feed_for(after.proto, {"N": batch}, batch)
        tiled = np.concatenate([feed["u"]] * batch)
        assert_same(run(before, feed | {"u": tiled}), run(after.proto, feed))
    CHECKED.append((before, after.fired, {"sizes": [{"N": batch} for batch in batches], **settings}))
    return after


def finding(result):
    return next(finding for finding in result.journal.findings.values() if finding.topic == "broadcast")


def stops(result):
    return finding(result).data["stops"]


def test_tower_is_computed_once_and_broadcast():
    text = f"""{RANKER} {{ m = MatMul(u, w)  n = LayerNormalization(m, b)  p = ReduceSum<keepdims=0>(n, one)
        y = Mul(p, item) }}"""
    result = broadcast(text, batches=(1, 4))
    assert result.ops == ["MatMul", "LayerNormalization", "ReduceSum", "Mul"]
    assert [dim.dim_value for dim in result.proto.graph.input[0].type.tensor_type.shape.dim] == [1, 6, 8]
    assert finding(result).text.startswith("3 of 4 nodes run once for the whole batch; no Tile remains.")


@pytest.mark.parametrize("batch", ["N", "4"])
@pytest.mark.parametrize(
    "tower",
    [
        pytest.param(
            """t = Transpose<perm=[1,0,2]>(u)  f = Reshape(t, rows)  m = Gemm(f, w)  r = Reshape(m, heads)
            s = Softmax(r)  h = Reshape(s, tokens)  p = ReduceMax<axes=[0], keepdims=0>(h)""",
            id="batch merged with tokens and heads",
        ),
        pytest.param(
            """t = Transpose<perm=[1,0,2]>(u)  n = Shape<end=1>(item)  size = Concat<axis=0>(one, n, eight)
            h0 = Expand(b, size)  all, h = GRU<hidden_size=8>(t, wx, wx, "", "", h0)  p = Squeeze(h, zero)""",
            id="recurrent with a first state",
        ),
        pytest.param(
            """n = Shape(item)  k = Gather(n, first)  r = Range(first, k, step)  offsets = Mul(r, six)
            best = ArgMax<axis=1, keepdims=0>(u)  i = Gather<axis=1>(best, first)  at = Add(i, offsets)
            f = Flatten<axis=2>(u)  g = Gather(f, at)  p = MatMul(g, w)""",
            id="one token of each row",
        ),
        pytest.param(
            """q = QuantizeLinear(u, scale)  d = DequantizeLinear(q, scale)  l, r = Split<axis=1>(d)
            m = Mul(l, r)  p = ReduceSum<keepdims=0>(m, one)""",
            id="quantized and split",
        ),
    ],
)
def test_tile_sinks_through(tower, batch):
    text = f"{RANKER.replace('N', batch)} {{ {tower}  y = Mul(p, item) }}"
    parts = {"heads": [6, -1, 4], "tokens": [6, -1, 8], "wx": weights(1, 24, 8), "scale": 0.1}
    result = broadcast(text, batches=(1, 3) if batch == "N" else [4], **parts)
    assert "Tile" not in result.ops
    assert finding(result).data["shared_nodes"] >= len(result.ops) - 1


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("Softmax<axis=0>(m)", "not known to keep the rows apart"),
        ("CumSum(m, first)", "not known to keep the rows apart"),
        ("RandomUniformLike<seed=1.0>(m)", "draws random numbers"),
        ("Concat<axis=1>(m, item)", "also reads rows that differ"),
    ],
)
def test_tile_stops_at(call, reason):
    text = f"(float[N,8] u, float[N,8] item) => (float[N,?] y) {{ m = MatMul(u, w)  y = {call} }}"
    result = broadcast(text)
    assert result.ops.index("Tile") > min(result.ops.index(op) for op in {"MatMul", "Gemm"} & {*result.ops})
    assert reason in stops(result)["y"]


def test_shared_output_is_tiled_even_where_the_batch_is_inside_an_axis():
    text = f"{RANKER.replace('N,?', '?,8')} {{ t = Transpose<perm=[1,0,2]>(u)  f = Reshape(t, rows)  y = Softmax(f) }}"
    result = broadcast(text)
    assert result.ops.index("Tile") > result.ops.index("Softmax")
    assert result.rules.count("sink_tile") == 1


@pytest.mark.parametrize(
    ("table", "is_shared"), [(np.tile(weights(8), (4, 1)), True), (weights(4, 8), False)]
)
def test_constant_with_a_row_for_each_of_the_batch(table, is_shared):
    text = "(float[4,8] u) => (float[4,8] y) { a = Max(u, table)  y = Tanh(a) }"
    result = broadcast(text, options={"batch_size": 4}, batches=[4], table=table)
    assert (result.ops[-1] == "Tile") == is_shared


def test_reshape_that_cuts_the_batch_in_two_stops_the_tile():
    text = "(float[4,8] u) => (float[2,16] y) { r = Reshape(u, halves)  y = Tanh(r) }"
    assert broadcast(text, options={"batch_size": 4}, batches=[4], halves=[2, 16]).ops[0] == "Tile"


def test_tile_stays_where_the_other_operand_may_have_one_row():
    text = "(float[N,8] u, float[N] item, float[M,8] other) => (float[N,8] y) { y = Add(u, other) }"
    assert "Tile" in broadcast(text, batches=[5]).ops


@pytest.mark.parametrize("call", ["Add(u, item)", "MatMul(item, u)"])
def test_input_with_several_rows_for_each_of_the_batch(call):
    text = f"(float[6,8,8] u, float[6,8,8] item) => (float[6,8,8] y) {{ y = {call} }}"
    result = broadcast(text, options={"batch_size": 3}, batches=[3])
    assert "Tile" not in result.ops
    assert result.proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(
    "layer",
    ["MatMul(c, w24)", "Gemm<transB=1, alpha=0.5, beta=2.0>(c, wt, b)", "Gemm<beta=2.0>(c, w24, item)"],
)
def test_shared_half_of_a_layer_is_computed_once(layer, opset):
    text = f"(float[N,8] u, float[N,8] item) => (float[N,8] y) {{ t = Tanh(u)  c = Concat<axis=1>(u, item, t)  y = {layer} }}"
    result = broadcast(text, opset=opset, w24=weights(24, 8), wt=weights(8, 24))
    assert "split_shared_matmul" in result.rules
    assert "Tile" not in result.ops


def test_layer_with_weights_that_are_not_constant_stays_whole():
    text = "(float[N,8] u, float[N,8] item, float[16,8] v) => (float[N,8] y) { c = Concat<axis=1>(u, item)  y = MatMul(c, v) }"
    assert "no constant matrix" in broadcast(text).reasons


def test_gemm_with_a_bias_for_each_row():
    text = "(float[N,8] u, float[N,8] item) => (float[N,8] y) { y = Gemm<beta=0.5>(u, w, item) }"
    assert "Tile" not in broadcast(text).ops


def test_lookup_with_indices_that_differ():
    text = "(float[4,8] u, int64[4] item) => (float[4,8] y) { i = Mod(item, three)  j = Sub(i, two)  y = Gather(u, j) }"
    assert "Tile" not in broadcast(text, options={"batch_size": 2}, batches=[2], three=3).ops


def bags(ramp, pool="ReduceMean<axes=[0], keepdims=0>(found)"):
    return f"""(int64[N,6] u, float[N,8] item) => (float[?,8] y) {{
        ids = Reshape(u, flat)  size = Shape(ids)  total = Gather(size, first)  ramp = {ramp}
        starts = Concat<axis=0>(ramp, size)  ends = Slice(starts, one, end)  count = Shape(ends)  trips = Gather(count, first)
        y = Loop<body = bag (int64 i, bool go) => (bool again, float[8] pooled) {{
            s = Gather(starts, i)  e = Gather(ends, i)  s1 = Unsqueeze(s, zero)  e1 = Unsqueeze(e, zero)
            some = Slice(ids, s1, e1, zero)  found = Gather(table, some)  pooled = {pool}  again = Identity(go)
        }}>(trips, yes) }}"""


@pytest.mark.parametrize(
    ("text", "is_shared"),
    [
        (bags("Range(first, total, six)"), True),
        (bags("Range(step, total, six)"), False),
        (bags("Range(first, total, four)"), False),
        (bags("Range(first, total, six)", "ReduceProd<axes=[0], keepdims=0>(found)"), False),
    ],
)
def test_embedding_bags_of_one_length(text, is_shared):
    result = broadcast(text, table=weights(20, 8), end=[2**63 - 1], yes=True, four=4)
    assert ("Loop" not in result.ops) == is_shared
    assert (result.ops[-1] == "Tile") == is_shared


@pytest.mark.parametrize(
    ("last", "offsets", "is_shared"),
    [
        (
            "sum = ReduceSum(tail, zero)  n = Sub(total, s)  f = Cast<to=1>(n)  a = Div(sum, f)",
            [0, 6, 12],
            True,
        ),
        ("a = ReduceSum(tail, zero)", [0, 6, 12], False),
        ("a = ReduceMean<axes=[0]>(tail)", [0, 5, 12], False),
    ],
)
def test_embedding_bags_that_are_collected_in_a_list(last, offsets, is_shared):
    text = f"""(int64[2,6] u, float[2,8] item) => (float[2,8] y) {{
        ids = Reshape(u, flat)  found = Gather(table, ids)  empty = SequenceEmpty()
        count, all = Loop<body = bag (int64 trip, bool go, int64 i, seq(float[1,8]) so_far)
                => (bool again, int64 next, seq(float[1,8]) longer) {{
            at = Reshape(i, flat)  at1 = Add(at, one)  at2 = Add(at, two)
            s = Slice(offsets, at, at1)  e = Slice(offsets, at1, at2)  is_last = Equal(i, step)
            pooled = If<then_branch = t () => (float[1,8] a) {{ tail = Slice(found, s, total)  {last} }},
                else_branch = e () => (float[1,8] c) {{ some = Slice(found, s, e)  c = ReduceMean<axes=[0]>(some) }}
            >(is_last)
            longer = SequenceInsert(so_far, pooled)  next = Add(i, step)  again = Less(next, bags)
        }}>("", yes, first, empty)
        y = ConcatFromSequence<axis=0>(all) }}"""
    parts = {"table": weights(20, 8), "offsets": offsets, "total": [12], "bags": 2, "yes": True}
    result = broadcast(text, batches=[2], **parts)
    assert ("listed_bags_as_rows" in result.rules) == is_shared


def test_tiles_are_left_alone_without_the_option():
    text = "(float[1,8] u) => (float[4,8] y) { t = Tile(u, repeats)  y = Tanh(t) }"
    assert not rewrite(build(text, repeats=[4, 1]), only=["batch"]).rules


HEAD = "(float[N,8] u, float[N,8] item) => (float[N,8] y) { t = MatMul(u, w)  y = Mul(t, item) }"


def test_fp16_pair_comes_first_and_is_checked():
    proto, report = optimize(build(HEAD), broadcast="u", broadcast_fp16=True, tune=0, threads=1)
    assert [node.attribute[0].i for node in proto.graph.node[:2]] == [
        onnx.TensorProto.FLOAT16,
        onnx.TensorProto.FLOAT,
    ]
    assert not report.rollbacks
    assert report.check.largest_error < 1e-5


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (HEAD, {"samples": [{"u": weights(1, 8), "item": weights(4, 8)}]}),
        (HEAD.replace("N", "4"), {"samples": [{"u": weights(1, 8), "item": weights(4, 8)}]}),
        (HEAD.replace("N", "4"), {"samples": [{"u": weights(2, 8), "item": weights(4, 8)}], "batch_size": 2}),
        (HEAD.replace("N", "?"), {"batch_size": 5}),
    ],
)
def test_original_is_fed_the_tiled_input(text, options):
    _, report = optimize(build(text), broadcast="u", tune=0, threads=1, **options)
    assert not report.rollbacks
    assert report.check.method == "end to end"


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("float[N,8] user, float[N,8] item", {"broadcast": "usr"}, "Did you mean 'user'"),
        ("float u, float[N,8] item", {}, "is a scalar"),
        ("float[] u, float[N,8] item", {}, "rank of 'u' is unknown"),
        ("float[6,8] u, float[4,8] item", {}, "is 6, which a batch size of 4 does not divide"),
        ("float[6,8] u, float[6,8] item", {"batch_size": 4}, "does not divide"),
        ("float[6,8] u, float[6,8] item", {"batch_size": 0}, "at least 1"),
        ("float[6,8] u, float[N,8] item", {}, "Give it with --batch-size"),
        ("float[N,8] u, float[N,8] item", {"broadcast": ["u", "item"]}, "Give it with --batch-size"),
        ("int64[N] u, float[N,8] item", {"broadcast_fp16": True}, "names none"),
    ],
)
def test_bad_input(inputs, options, message):
    with pytest.raises(BadInput, match=message):
        rewrite(model(f"({inputs}) => (float[?,8] y) {{ y = Neg(item) }}"), **{"broadcast": "u", **options})


def test_an_input_of_one_row_does_not_pass_for_the_batch():
    proto = build("(float[N,8] u, float[1,8] setting) => (float[N,8] y) { y = Add(u, setting) }")
    with pytest.raises(BadInput, match="--batch-size N"):
        rewrite(proto, broadcast=["u"])


@pytest.mark.parametrize(
    ("width", "axis", "fires"),
    [(3, 1, True), (3, 0, False), ("W", 1, False)],
    ids=["rows", "mixed", "dynamic"],
)
def test_positions_from_a_mask_of_ones_are_computed_once(width, axis, fires):
    text = f"""(float[N,{width}] x) => (float[N,{width}] y) {{
        shape = Shape(x)  ones = ConstantOfShape<value=float[1]{{1}}>(shape)
        places = CumSum(ones, axis)  angles = Div(places, period)  waves = Sin(angles)  y = Add(x, waves) }}"""
    sizes = [{"N": 0}, {"N": 1}, {"N": 4}]
    after = check(text, options={"target": "ort-cpu"}, sizes=sizes, axis=axis, period=3.0)
    assert ("compute_constants_once" in after.rules) == fires
    assert ("Sin" in after.ops) != fires
