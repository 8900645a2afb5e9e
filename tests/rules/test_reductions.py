import numpy as np
import pytest

from tests.kit import check, weights

ORT = {"target": "ort-cpu"}
BATCHES = ({"N": 1, "S": 6}, {"N": 3, "S": 2}, {"N": 0, "S": 4})


def reduce(op_type, shape, axes, *, keeps=1, **parts):
    count = shape.count(",") + 1 - (0 if keeps else len(axes))
    text = f"""(float[{shape}] x) => (float[{",".join("?" * count)}] y) {{
        y = {op_type}<keepdims={keeps}>(x, axes) }}"""
    return check(text, **{"options": ORT, "opset": 18, "axes": axes, "sizes": BATCHES, **parts})


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMean", "ReduceL2", "ReduceSumSquare"])
@pytest.mark.parametrize(("shape", "axes", "keeps"), [("N,64,64", [1], 1), ("N,8,8,4,16", [1, 2], 0)])
def test_a_sum_over_middle_axes_is_a_product(op_type, shape, axes, keeps):
    after = reduce(op_type, shape, axes, keeps=keeps)
    assert "MatMul" in after.ops and not any(name.startswith("Reduce") for name in after.ops)


def test_a_sum_may_have_any_number_of_terms_but_a_mean_must_have_some():
    assert "MatMul" in reduce("ReduceSum", "N,S,64", [1], sizes=[*BATCHES, {"S": 0}]).ops
    reduce("ReduceMean", "N,S,64", [1], becomes=["ReduceMean"])


@pytest.mark.parametrize(
    ("shape", "axes"),
    [("N,64,64", [2]), ("2,64,64", [1]), ("N,8,16", [1]), ("N,2048,4", [1]), ("N,16,4,4,16", [1, 3])],
    ids=["last", "two rows", "small", "short rows", "apart"],
)
def test_a_sum_that_stays(shape, axes):
    reduce("ReduceSum", shape, axes, becomes=["ReduceSum"])


def test_squares_are_summed_by_the_vectorized_kernel_unless_the_rows_are_short():
    reduce("ReduceL2", "N,64,64", [2], becomes=["Mul", "ReduceSum", "Sqrt"])
    reduce("ReduceL2", "N,512,8", [2], becomes=["ReduceL2"])


def test_squares_are_summed_before_a_transpose():
    text = """(float[N,128,32] x) => (float[N,32,128] y) {
        t = Transpose<perm=[0,2,1]>(x)  n = ReduceL2<axes=[2]>(t)  s = Softmax(t)  y = Div(s, n) }"""
    assert "MatMul" in check(text, options=ORT).ops


@pytest.mark.parametrize("name", ["Max", "Min"])
def test_an_extreme_is_taken_by_halves_if_there_are_any(name):
    assert name in reduce(f"Reduce{name}", "N,64,64", [1], keeps=0).ops
    reduce(f"Reduce{name}", "N,65,64", [1], becomes=[f"Reduce{name}"])


@pytest.mark.parametrize(("axis", "square"), [(1, "Mul"), (2, "Pow")])
def test_a_square_is_a_product_except_in_a_norm(axis, square):
    text = f"(float[N,3,4] x) => (float[N,?,?] y) {{ p = Pow(x, two)  y = ReduceMean<axes=[{axis}]>(p) }}"
    check(text, options=ORT, two=2.0, becomes=[square, "ReduceMean"])


@pytest.mark.parametrize(("shape", "becomes"), [((3, 1), ["BatchNormalization"]), ((4,), ["Mul", "Add"])])
def test_a_scale_and_a_shift_by_channel_take_one_pass(shape, becomes):
    text = "(float[N,3,4] x) => (float[N,3,4] y) { m = Mul(x, s)  y = Add(m, c) }"
    check(text, options=ORT, becomes=becomes, s=weights(*shape), c=weights(*shape, seed=1))


@pytest.mark.parametrize(
    ("rows", "count", "transposes"),
    [(32, 64, 2), (8, 256, 0), (32, 4, 0)],
    ids=["windows", "few rows", "few"],
)
def test_many_columns_are_gathered_as_rows(rows, count, transposes):
    text = f"(float[N,{rows},70,1] x) => (float[N,{rows},3,{count},1] y) {{ y = Gather<axis=2>(x, i) }}"
    after = check(text, options=ORT, i=(np.arange(3)[:, None] + np.arange(count)) % 70 - 1, sizes=BATCHES)
    assert after.ops.count("Transpose") == transposes


@pytest.mark.parametrize(
    ("shape", "other", "is_squeezed"),
    [
        ("N,4,256,1", (), True),
        ("N,4,256,1,1", (4, 1, 1, 1), True),
        ("N,4,8,1", (), False),
        ("N,1,1024", (), False),
    ],
)
def test_a_broadcast_drops_last_axes_of_size_one(shape, other, is_squeezed):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ y = Sub(c, x) }}"
    assert ("Squeeze" in check(text, options=ORT, c=weights(*other), sizes=BATCHES).ops) == is_squeezed


def test_the_epsilon_of_a_norm_stays_where_the_runtime_fuses_it():
    text = "(float[N,1024,4] x) => (float[N,1024,1] y) { m = ReduceMean<axes=[2]>(x)  y = Add(m, c) }"
    check(text, options=ORT, c=0.5, becomes=["ReduceMean", "Add"])


@pytest.mark.parametrize(
    ("target", "becomes"), [([1, 1, 2], "Concat"), ([1, 1, 8], "Expand"), ([1, 1, 1, 2], "Expand")]
)
def test_a_short_repeat_is_a_concat(target, becomes):
    text = f"(float[N,512,1] x) => (float[{','.join('?' * len(target))}] y) {{ y = Expand(x, target) }}"
    check(text, options=ORT, target=target, becomes=[becomes])


@pytest.mark.parametrize(("before", "becomes_product"), [("r = Abs(s)", False), ("r = Abs(q)", True)])
def test_a_sum_stays_where_its_rounding_is_magnified(before, becomes_product):
    text = f"""(float[N,64,64] x) => (float[N,1,64] y) {{
        s = ReduceMean<axes=[1]>(x)  p = Mul(x, x)  q = ReduceMean<axes=[1]>(p)  {before}  y = Sqrt(r) }}"""
    assert ("MatMul" in check(text, options=ORT).ops) == becomes_product


@pytest.mark.parametrize("squares", ["q = ReduceMean<axes=[1]>(p)", "s = ReduceSum(p, axes)  q = Div(s, n)"])
def test_the_sums_of_a_variance_that_cancels_keep_their_order(squares):
    text = f"""(float[N,100,64] x) => (float[N,1,64] y) {{ m = ReduceMean<axes=[1]>(x)  p = Mul(x, x)
        {squares}  k = Mul(m, m)  v = Sub(q, k)  y = Sqrt(v) }}"""
    sizes = [{"x": weights(1, 100, 64) + 100}]
    sizes += [{"x": weights(3, 100, 64) + 100}]
    after = check(text, options=ORT, sizes=sizes, axes=[1], n=100.0, tolerance=0)
    assert after.rules.count("sum_in_order") == 2
