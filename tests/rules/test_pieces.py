import numpy as np
import pytest

from tests.kit import check, model, rewrite, run, weights

SIZES = [{"N": count} for count in (5, 0, 1, 2, 4)]
W = weights(4, 4)
MICROSOFT = {"com.microsoft": 1}


def in_pieces(text, variant="2 rows", sizes=SIZES, **parts):
    after = check(text, choose={"batch_in_pieces": variant}, sizes=sizes, **parts)
    assert after.rules.count("batch_in_pieces") == 1
    return after


def inside(after):
    return [node.op_type for node in after.attribute("Loop", "body").node]


def after_the_loop(after):
    return after.ops[after.ops.index("Loop") + 1 :]


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("variant", ["1 row", "4 rows"])
def test_any_batch(opset, variant):
    text = "(float[N,3,H,6] x) => (float[N,4,H,6] y) { c = Conv<pads=[1,1,1,1]>(x, w)  y = Tanh(c) }"
    after = in_pieces(text, variant, [*SIZES, {"N": 9}], opset=opset, w=weights(4, 3, 3, 3))
    assert "Conv" in inside(after) and "Conv" not in after.ops


def test_rows_without_elements():
    after = in_pieces("(float[N,S,4] x) => (float[N,S,4] y) { y = MatMul(x, w) }", w=W)
    assert run(after.proto, {"x": weights(5, 0, 4)}, optimized=True)[0].shape == (5, 0, 4)


def test_layers_on_vectors_see_the_whole_batch():
    text = """(float[N,3,6,6] x) => (float[N,4] y) {
        c = Conv(x, k)  t = Tanh(c)  p = GlobalMaxPool(t)  f = Flatten(p)  y = Gemm(f, w) }"""
    after = in_pieces(text, k=weights(4, 3, 3, 3), w=W)
    assert "GlobalMaxPool" in inside(after) and after.ops[-1] == "Gemm"


def test_a_model_of_vectors_alone():
    assert "MatMul" in inside(in_pieces("(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=W))


def test_inputs_that_disagree_take_one_trip():
    text = "(float[N,3,4] a, float[N,3,4] b) => (float[N,3,4] y) { s = Add(a, b)  y = MatMul(s, w) }"
    one = weights(1, 3, 4)
    in_pieces(text, sizes=[*SIZES, {"N": 5, "a": one}, {"N": 5, "b": one}], w=W)


def test_work_on_an_input_without_rows_is_done_once():
    text = "(float[N,3,4] x, float[4,4] q) => (float[N,3,4] y) { e = Erf(q)  y = MatMul(x, e) }"
    assert "Erf" in in_pieces(text).ops


def test_the_batch_at_other_axes():
    text = """(float[3,N,4] x) => (float[3,4,N] y, float[3,1,N,2] h) {
        m = MatMul(x, w)  y = Transpose<perm=[0,2,1]>(m)  h = RNN<hidden_size=2>(m, u, r) }"""
    in_pieces(text, sizes=[{"N": 5}, {"N": 1}], w=W, u=weights(1, 2, 4), r=weights(1, 2, 2))


BATCH = "s = Shape(x)  n = Slice(s, zero, one)  count = Squeeze(n)"
CONSTANTS = {"w": W, "zero": [0], "one": [1], "last": [-1], "start": 0, "step": 1}


def around(nodes, **parts):
    """A model in which the nodes make z of m, between two layers."""
    text = f"(float[N,S,4] x) => (float[N,S,4] y) {{ {BATCH}  m = MatMul(x, w)  {nodes}  y = MatMul(z, w) }}"
    return model(text, **CONSTANTS, **parts)


def picking(stride, offsets="j = Range(start, length, step)"):
    """m[i, j] as TorchScript writes it, if the stride is the length of a row."""
    return f"""length = Gather(s, step)  i = Range(start, count, step)  u = Unsqueeze(i, one)  {offsets}
        b = Mul(u, {stride})  at = Add(b, j)  f = Flatten<axis=2>(m)  z = Gather(f, at)"""


def coordinates(order):
    """m[i, j] as dynamo writes it, if i comes first."""
    return f"""length = Gather(s, step)  i = Range(start, count, step)  j = Range(start, length, step)
        both = Slice(s, zero, two)  u = Unsqueeze(i, one)  a = Expand(u, both)  b = Expand(j, both)
        p = Unsqueeze(a, last)  q = Unsqueeze(b, last)  at = Concat<axis=-1>({order})  z = GatherND(m, at)"""


@pytest.mark.parametrize(
    "proto",
    [
        around("h = Reshape(m, heads)  p = Softmax(h)  z = Reshape(p, s)", heads=[-1, 2]),
        around(
            "t = Concat<axis=0>(n, one, one)  e = Expand(c, t)  z = Concat<axis=1>(e, m)", c=weights(1, 1, 4)
        ),
        around(
            "t = Concat<axis=0>(n, one, one)  e = Tile(c, t)  z = Concat<axis=1>(e, m)", c=weights(1, 1, 4)
        ),
        around(
            "t = Concat<axis=0>(n, one)  e = Tile(c, t)  h = Reshape(e, to)  z = Concat<axis=1>(h, m)",
            c=weights(2, 4),
            to=[-1, 2, 4],
        ),
        around("l = Gather(s, step)  f = Cast<to=1>(l)  z = Div(m, f)"),
        around(picking("length")),
        around(coordinates("p, q"), two=[2]),
        around("z = com.microsoft.MultiHeadAttention<num_heads=2>(m, x, x)", domains=MICROSOFT),
    ],
    ids=["merged", "Expand", "Tile", "tiled heads", "length", "flat index", "coordinates", "fused attention"],
)
def test_the_proof_gets_through(proto):
    assert "MatMul" not in in_pieces(proto, sizes=[{"N": 5}, {"N": 1}]).ops


@pytest.mark.parametrize(
    "proto",
    [
        around("z = Softmax<axis=0>(m)"),
        around("a = ReduceMean<axes=[0]>(m)  z = Sub(m, a)"),
        around("z = CumSum(m, start)"),
        around("z = Slice(m, last, far, zero, last)", far=[-(2**62)]),
        around("f = Cast<to=1>(count)  z = Div(m, f)"),
        around(
            "i = Range(start, count, step)  f = Cast<to=1>(i)  u = Unsqueeze(f, a)  z = Add(m, u)", a=[1, 2]
        ),
        around("t = Transpose<perm=[1,0,2]>(m)  r = Reshape(t, s)  z = Add(r, m)"),
        around("z = Slice(m, zero, n, one)"),
        around("q, a, b = DynamicQuantizeLinear(m)  z = DequantizeLinear(q, a, b)"),
        around(picking("three"), three=3),
        around(picking("length", "k = Range(start, length, step)  j = Sub(k, step)")),
        around(coordinates("q, p"), two=[2]),
    ],
    ids=[
        *("Softmax", "mean", "CumSum", "reversal", "size", "index", "Reshape", "Slice", "scale"),
        *("other stride", "negative offset", "swapped coordinates"),
    ],
)
def test_what_mixes_rows_stays_outside(proto):
    # With a dynamic length, the tokens could be what is split.
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 5
    assert "MatMul" in after_the_loop(in_pieces(proto, sizes=[{"N": 5}]))


def test_noise_stays_outside():
    after = rewrite(around("r = RandomNormalLike(m)  z = Add(m, r)"), choose={"batch_in_pieces": "2 rows"})
    assert "RandomNormalLike" in after_the_loop(after)


def test_a_kept_value_comes_out():
    after = in_pieces(around("z = Tanh(m)"), options={"keep": ["m"]})
    assert any("m" in node.output for node in after.proto.graph.node)


@pytest.mark.parametrize(("shape", "opset"), [("6,3,4", 17), ("N,3,4", 10)])
def test_no_loop_for_a_static_batch_or_an_old_opset(shape, opset):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ y = MatMul(x, w) }}"
    check(text, choose={"batch_in_pieces": "2 rows"}, becomes=["MatMul"], opset=opset, w=W)


def test_rows_sorted_by_length_come_back_in_order():
    text = """(float[N,S,4] x, float[N,S] mask) => (float[N,S,4] y) {
        m = MatMul(x, w)  u = Unsqueeze(mask, last)  a = Add(m, u)  y = Softmax<axis=1>(a) }"""
    mask = np.arange(5) < np.array([[5], [1], [0], [3], [2]])
    sizes = [{"mask": mask}, {"mask": mask[:1]}, {"N": 3, "S": 0}, *SIZES]
    after = in_pieces(text, "2 rows by length", sizes, w=W, last=[-1])
    assert "TopK" in [node.op_type for node in after.attribute("If", "then_branch").node]


def shrinking(count):
    """Eight Convs, the first `count` of which halve the image. The second's result is an output too."""
    layers = (
        f"c{i + 1} = Conv<pads=[1,1,1,1], strides=[{1 + (i < count)},{1 + (i < count)}]>(t{i}, k)  t{i + 1} = Tanh(c{i + 1})"
        for i in range(8)
    )
    text = f"(float[N,2,32,32] t0) => (float[N,C,A,B] t8, float[N,C,8,8] t2) {{ {'  '.join(layers)} }}"
    return model(text, k=weights(2, 2, 3, 3))


def test_early_layers_go_row_by_row():
    after = in_pieces(shrinking(4), "8 rows, early layers by row", [{"N": 11}, {"N": 3}, {"N": 0}])
    (inner,) = (node for node in after.attribute("Loop", "body").node if node.op_type == "Loop")
    assert (
        inside(after).count("Conv") == [node.op_type for node in inner.attribute[0].g.node].count("Conv") == 4
    )


def test_an_image_that_stays_large_has_no_late_layers():
    check(shrinking(3), choose={"batch_in_pieces": "8 rows, early layers by row"}, declines="early layers")


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,3,4] x) => (string[N,3,4] y) { m = MatMul(x, w)  i = Cast<to=7>(m)  y = Cast<to=8>(i) }",
        "(string[N,3,4] x) => (float[N,3,4] y) { f = Cast<to=1>(x)  y = MatMul(f, w) }",
    ],
)
def test_strings_are_not_taken_in_pieces(text):
    check(text, choose={"batch_in_pieces": "2 rows"}, sizes=(), declines="taken in parts", w=weights(4, 4))
