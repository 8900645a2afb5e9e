import numpy as np
import pytest

from tests.kit import check, model, not_on_the_oldest_runtime, rewrite, weights

ONLY = {"only": ["cleanup"]}
END = 2**63 - 1


def cleaned(nodes, becomes, x="float[N,4] x", y="float[?,?] y", **parts):
    return check(f"({x}) => ({y}) {{ {nodes} }}", becomes=becomes.split(), options=ONLY, **parts)


@pytest.mark.parametrize(
    ("nodes", "c"),
    [
        ("a = Identity(x)", 0),
        ("a = Dropout(x)", 0),
        ("a = Cast<to=1>(x)", 0),
        ("a = Concat<axis=0>(x)", 0),
        ("a = Concat<axis=0>(c, x)", np.zeros((0, 4), np.float32)),
        ("a = Add(c, x)", [0.0] * 4),
        ("a = Div(x, c)", 1.0),
        ("a = Pow(x, c)", 1.0),
        ("a = Reshape(x, c)", [-1, 4]),
        ("a = Expand(x, c)", [1, 4]),
        ("a = Tile(x, c)", [1, 1]),
        ('a = Resize(x, "", c)', [1.0, 1.0]),
        ("a = Pad(x, c)", [0] * 4),
        ("a = Transpose<perm=[0,1]>(x)", 0),
        ("a = Slice(x, zeros, c)", [END, 4]),
        ("a = Slice(x, zeros, c)", [10**9, 10**9]),
        ("b = Cos(x)  a = Where(c, b, x)", False),
        ("b = Neg(x)  a = Neg(b)", 0),
    ],
)
def test_no_op_goes(nodes, c):
    cleaned(f"{nodes}  y = Sin(a)", "Sin", c=c, zeros=[0, 0])


@pytest.mark.parametrize(
    ("node", "c"),
    [
        ("Sub(c, x)", 0.0),
        ("Div(c, x)", 1.0),
        ("Add(x, c)", 1e-20),
        ("Mul(x, c)", [[1.0, 1.0, 1.0]]),
        ("Mul(x, c)", np.ones((1, 0), np.float32)),
        ("Expand(x, c)", [1, 3]),
        ("Slice(x, zero, c)", [2]),
        ("Slice(x, last, c, zero, last)", [-END]),
        ("Where(yes, x, c)", [[1.0, 2.0]]),
    ],
)
def test_lookalike_of_a_no_op_stays(node, c):
    cleaned(f"y = {node}", node.partition("(")[0], "float[N,1] x", c=c, zero=[0], last=[-1], yes=True)


def test_a_pool_of_one_element_goes_unless_it_strides():
    types = {"x": "float[N,2,4] x", "y": "float[N,2,?] y"}
    cleaned("a = MaxPool<kernel_shape=[1]>(x)  y = Sin(a)", "Sin", **types)
    cleaned("y = MaxPool<kernel_shape=[1], strides=[2]>(x)", "MaxPool", **types)


def test_a_resize_that_keeps_the_dims_may_still_move_pixels():
    nodes = 'y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, box, "", c)'
    cleaned(nodes, "Resize", "float[2,4] x", box=[0.0, 0.0, 1.0, 0.5], c=[2, 4], sizes=())
    cleaned('y = Resize<mode="linear">(x, "", c)', "Resize", c=[1.0, 1.2])


def test_a_reduction_of_one_element_goes():
    cleaned("a = ReduceMax<axes=[-1]>(x)  y = Sin(a)", "Sin", "float[N,1] x")
    cleaned("y = ReduceMean<axes=[1], keepdims=0>(x)", "Squeeze", "float[N,1,4] x")
    cleaned("y = ReduceMean<axes=[0,1]>(x)", "ReduceMean", "float[N,1] x")


def test_repeated_and_negated_ops():
    cleaned("a = Floor(x)  y = Floor(a)", "Floor")
    cleaned("n = Not(c)  s = Sin(x)  y = Where(n, x, s)", "Sin Where", "float[N,4] x, bool[N,4] c")


def test_dropout_stays_for_its_mask_and_in_training():
    cleaned("y, mask = Dropout(x)", "Dropout", y="float[N,4] y, bool[N,4] mask")
    cleaned("y = Dropout(x, half, yes)", "Dropout", half=0.5, yes=True, sizes=())


def test_dead_nodes_and_weights_go_but_inputs_stay():
    result = cleaned(
        "a = Mul(x, w)  b = Sin(a)  y = Cos(x)", "Cos", "float[N,4] x, float[2] idle", w=weights(4), v=1.0
    )
    assert not result.proto.graph.initializer


def test_an_unknown_op_is_neither_removed_nor_merged_nor_folded():
    text = "(float[N,4] x) => (float[N,4] y) { a = acme.Log(x)  b = acme.Draw(w)  c = acme.Draw(w)  y = Sum(x, b, c) }"
    result = rewrite(model(text, domains={"acme": 1}, w=weights(4)), target="portable")
    assert result.ops == ["Log", "Draw", "Draw", "Sum"]


def test_what_only_a_branch_reads_is_alive():
    nodes = """same = Identity(x)  s = Sin(x)  y = If(c) <then_branch = a () => (float[N,4] p) { p = Mul(same, w) },
        else_branch = b () => (float[N,4] q) { q = Neg(s) }>"""
    cleaned(nodes, "Sin If", "float[N,4] x, bool c", w=weights(4), sizes=({"c": True}, {"c": False}))


def test_equal_nodes_merge():
    cleaned("a = Add(x, w)  b = Add(v, x)  y = Div(a, b)", "Add Div", w=weights(4), v=weights(4))
    cleaned("a = Softmax(x)  b = Softmax<axis=-1>(x)  y = Div(a, b)", "Softmax Div")


@pytest.mark.parametrize(("a", "b"), [("Elu(x)", "Elu<alpha=0.5>(x)"), ("Sub(x, w)", "Sub(w, x)")])
def test_unequal_nodes_stay_apart(a, b):
    cleaned(f"a = {a}  b = {b}  y = Max(a, b)", f"{a[:3]} {a[:3]} Max", w=weights(4))


def test_each_random_op_draws_for_itself():
    nodes = "a = RandomUniformLike(w)  b = RandomUniformLike(w)  c = RandomNormal<shape=[4]>()  y = Sum(x, a, b, c)"
    cleaned(nodes, "RandomUniformLike RandomUniformLike RandomNormal Sum", w=weights(4), sizes=())


def test_equal_outputs_keep_their_names():
    cleaned(
        "y = Sin(x)  z = Sin(x)  echo = Identity(x)",
        "Sin Identity Identity",
        y="float[N,4] z, float[N,4] y, float[N,4] echo",
    )


def test_weights_merge_only_if_type_dims_and_contents_agree():
    w = weights(40, 40)
    late = w.copy()
    late[-1, -1] += 1
    constants = {"w": w, "twin": w.copy(), "late": late, "deep": w[None], "bits": w.view(np.int32)}
    nodes = "y = Sum(x, w, twin, late, deep)  i = Cast<to=6>(x)  z = Min(i, bits)"
    result = cleaned(nodes, "Sum Cast Min", "float[40] x", "float[1,40,40] y, int32[40,40] z", **constants)
    assert [tensor.name for tensor in result.proto.graph.initializer] == ["w", "late", "deep", "bits"]


def test_constants_fold():
    cleaned("t = Transpose(w)  s = Sin(t)  y = MatMul(x, s)", "MatMul", w=weights(300, 4))


@pytest.mark.parametrize(
    "op", ["Div", "Mod", pytest.param("Mod<fmod=1>", marks=not_on_the_oldest_runtime("rounds it")), "Mul"]
)
def test_integers_fold_as_the_runtime_computes_them(op):
    parts = {"a": [-7, 7, 7, 2**62 + 1], "b": [2, -2, 2, 3]}
    cleaned(f"k = {op}(a, b)  y = Add(x, k)", "Add", "int64[N,4] x", "int64[N,4] y", **parts)


def test_strings_fold():
    parts = {"a": np.array(["né"], object), "b": np.array(["", "c"], object), "sizes": [{"x": [2, 0]}]}
    cleaned("s = Concat<axis=0>(a, b)  y = Gather(s, x)", "Gather", "int64[2] x", "string[2] y", **parts)


@pytest.mark.parametrize(
    "grow", ["ConstantOfShape<value=float[1] {2}>(dims)", "Expand(w, dims)", "Tile(w, times)"]
)
def test_a_fold_does_not_bloat_the_file(grow):
    parts = {"w": weights(4, 1), "dims": [4, 500], "times": [1, 500], "declines": "would take 8,000 bytes"}
    cleaned(
        f"big = {grow}  y = MatMul(x, big)", f"{grow.replace('<', '(').partition('(')[0]} MatMul", **parts
    )


def test_a_large_middle_folds_when_the_end_is_small():
    nodes = "big = Tile(w, times)  s = Sin(big)  k = ReduceMax<axes=[0]>(s)  y = Add(x, k)"
    cleaned(nodes, "Add", w=weights(2, 4), times=[500, 1])


def test_a_shared_weight_is_not_stored_twice():
    cleaned(
        "t = Transpose(w)  a = MatMul(x, w)  y = MatMul(a, t)", "Transpose MatMul MatMul", w=weights(4, 300)
    )


def test_quantized_weights_stay_quantized():
    parts = {"q": np.arange(4, dtype=np.int8), "scale": 0.1}
    cleaned("w = DequantizeLinear(q, scale)  n = Neg(w)  y = Mul(x, n)", "DequantizeLinear Neg Mul", **parts)


def test_a_default_that_can_be_overridden_is_no_constant():
    sizes = ({"N": 2}, {"N": 2, "gain": 3.0})
    cleaned(
        "n = Abs(gain)  a = Mul(x, gain)  y = Mul(a, n)",
        "Abs Mul Mul",
        "float[N,4] x, float gain",
        gain=1.0,
        sizes=sizes,
    )


def test_ir3_lists_a_folded_weight_as_an_input():
    proto = model(
        "(float[N,4] x, float[4] w) => (float[N,4] y) { n = Neg(w)  y = Add(x, n) }",
        opset=8,
        ir=3,
        w=weights(4),
    )
    result = check(proto, becomes=["Add"])
    assert len(result.proto.graph.input) == 2


@pytest.mark.parametrize(("count", "is_folded"), [(512, True), (5000, False)])
def test_a_function_of_a_shared_vector_is_folded_if_it_is_short(count, is_folded):
    text = f"""(float[N,{count},2] x) => (float[N,{count},2] y) {{
        m = Mul(x, a)  s = Sin(m)  r = Reciprocal(a)  y = Mul(s, r) }}"""
    assert ("Reciprocal" not in check(text, a=weights(1, count, 1) + 3).ops) == is_folded
