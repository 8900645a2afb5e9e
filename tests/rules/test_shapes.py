import numpy as np
import pytest

from tests.kit import IS_OLDEST_RUNTIME, check, rewrite, weights

CONSTANTS = {"i0": 0, "i1": 1, "i2": 2, "v0": [0], "v1": [1], "v2": [2], "rest": [-1], "heads": [2, 4]}
SIZES = ({"N": 1, "M": 1}, {"N": 3, "M": 4}, {"N": 2, "M": 6})
DIMS = "s = Shape(x)  a = Gather(s, i0)  b = Gather(s, i1)  n = Unsqueeze(a, v0)  m = Unsqueeze(b, v0)"


def shaped(nodes, output, inputs="float[N,M,8] x", sizes=SIZES, **parts):
    result = check(f"({inputs}) => ({output}) {{ {DIMS}  {nodes} }}", sizes=sizes, **{**CONSTANTS, **parts})
    assert not rewrite(result.proto, target="portable").rules
    return result


def target(result, op_type):
    name = result.node(op_type).input[1]
    return next(
        np.frombuffer(t.raw_data, np.int64).tolist() for t in result.proto.graph.initializer if t.name == name
    )


def test_dims_in_place_are_copied():
    nodes = "t = Concat<axis=0>(n, m, heads)  y = Reshape(x, t)"
    result = shaped(nodes, "float[N,M,2,4] y", sizes=(*SIZES, {"N": 0}), becomes=["Reshape"])
    assert target(result, "Reshape") == [0, 0, 2, 4]


def test_one_product_is_left_to_the_runtime():
    nodes = "p = Mul(n, m)  t = Concat<axis=0>(p, heads)  y = Reshape(x, t)"
    assert target(shaped(nodes, "float[?,2,4] y", becomes=["Reshape"]), "Reshape") == [-1, 2, 4]


def test_an_open_dim_is_not_put_beside_a_batch_that_could_be_empty():
    nodes = "t = Concat<axis=0>(n, heads, m)  y = Reshape(x, t)"
    shaped(nodes, "float[N,2,4,M] y", sizes=(*SIZES, {"N": 0}), declines="no constant target")


def test_an_open_dim_stays_where_the_original_has_it():
    nodes = "t = Concat<axis=0>(n, heads, rest)  y = Reshape(x, t)"
    assert target(shaped(nodes, "float[N,2,4,M] y", becomes=["Reshape"]), "Reshape") == [0, 2, 4, -1]


def test_two_products_make_a_flatten():
    nodes = "p = Mul(m, eight)  t = Concat<axis=0>(n, p)  y = Reshape(x, t)"
    shaped(nodes, "float[N,?] y", eight=[8], becomes=["Flatten"])


def test_swapped_dims_are_still_read_at_run_time():
    nodes = "t = Concat<axis=0>(m, n, heads)  y = Reshape(x, t)"
    shaped(nodes, "float[M,N,2,4] y", becomes=["Shape", "Gather", "Concat", "Reshape"])


def test_the_dims_of_another_input_are_not_those_of_this_one():
    nodes = "t = Concat<axis=0>(n, m, rest)  y = Reshape(other, t)"
    sizes = [{"N": 2, "M": 3, "other": weights(3, 2, 8)}]
    assert "Shape" in shaped(nodes, "float[N,M,8] y", "float[N,M,8] x, float[N,M,8] other", sizes).ops


def test_stored_value_info_is_not_believed():
    text = "(float[N,4] x) => (int64[2] y) <float[1,4] r> { r = Sin(x)  y = Shape(r) }"
    check(text, becomes=["Shape"])


def test_static_dims_fold():
    shaped("c = Gather(s, i2)  f = Cast<to=1>(c)  y = Div(x, f)", "float[N,M,8] y", becomes=["Div"])


def test_sizes_are_read_from_the_input():
    nodes = "r = Sin(x)  u = Shape(r)  c = Gather(u, i1)  f = Cast<to=1>(c)  y = Div(r, f)"
    assert shaped(nodes, "float[N,M,8] y").node("Shape").input == ["x"]


def test_a_size_that_depends_on_the_data_is_read_where_it_arises():
    nodes = "z = NonZero(x)  t = Transpose(z)  u = Shape(t)  c = Gather(u, i0)  d = Cast<to=6>(c)  e = Cast<to=7>(d)  y = Unsqueeze(e, v0)"
    assert shaped(nodes, "int64[1] y").ops[-2:] == ["Shape", "Gather"]


def test_the_detour_by_which_torch_orders_pads():
    nodes = """k = Sub(m, v1)  p = Concat<axis=0>(v0, k, zeros)  q = Reshape(p, pairs)  r = Slice(q, rest, first, v0, rest)
        t = Transpose(r)  u = Reshape(t, rest)  y = Pad(x, u)"""
    parts = {"zeros": [0] * 4, "pairs": [-1, 2], "first": [-(2**63) + 1]}
    shaped(nodes, "float[N,M,?] y", becomes=["Shape", "Gather", "Add", "Concat", "Pad"], **parts)


@pytest.mark.parametrize("op", ["Div", "Mod", "Max", "Min", "Sub"])
def test_arithmetic_that_is_no_polynomial(op):
    nodes = f"d = Sub(a, b)  q = {op}(b, i2)  r = {op}(d, i2)  u = Unsqueeze(q, v0)  w = Unsqueeze(r, v0)  y = Concat<axis=0>(n, u, w, m)"
    shaped(nodes, "int64[4] y")


def test_shapes_in_int32():
    nodes = "c = Cast<to=6>(s)  d = Slice(c, v0, v2)  e = Concat<axis=0>(d, tail)  t = Cast<to=7>(e)  y = Reshape(x, t)"
    shaped(nodes, "float[N,M,4,2] y", tail=np.int32([4, 2]), becomes=["Reshape"])


def test_expand_needs_only_the_dims_that_grow():
    nodes = "r = ReduceMax<axes=[2]>(x)  y = Expand(r, s)"
    assert target(shaped(nodes, "float[N,M,8] y", becomes=["ReduceMax", "Expand"]), "Expand") == [1, 1, 8]


def test_expand_to_a_dynamic_dim_stays():
    shaped("y = Expand(w, s)", "float[N,M,8] y", w=weights(1, 1, 8), becomes=["Shape", "Expand"])


def test_a_kept_shape_survives():
    nodes = "t = Concat<axis=0>(n, m, heads)  y = Reshape(x, t)"
    result = check(
        f"(float[N,M,8] x) => (float[N,M,2,4] y) {{ {DIMS} {nodes} }}", options={"keep": ["t"]}, **CONSTANTS
    )
    assert any("t" in node.output for node in result.proto.graph.node)


def test_a_computed_zero_copies_a_dim_of_the_tensor_before_it():
    nodes = "t = Concat<axis=0>(n, rest)  f = Reshape(w, rest)  y = Reshape(f, t)  z = Shape(y)  k = Gather(z, v0)"
    shaped(nodes, "float[?,?] y, int64[1] k", "float[N,M,8] x, float[K,6] w", ({"N": 0}, {"N": 2}))


def test_integers_are_not_flattened_before_opset_9():
    nodes = "s = Shape(x)  n = Gather(s, v0)  m = Gather(s, v1)  p = Mul(m, v2)  t = Concat<axis=0>(n, p)  y = Reshape(x, t)"
    result = check(f"(int64[N,M,2] x) => (int64[N,?] y) {{ {nodes} }}", opset=8, **CONSTANTS)
    assert "Flatten" not in result.ops


@pytest.mark.parametrize(("to", "big"), [(6, np.int32([2**30])), (7, [2**62])])
def test_a_multiple_of_a_size_may_overflow(to, big):
    nodes = f"c = Cast<to={to}>(n)  p = Mul(c, big)  q = Cast<to=7>(p)  y = Less(q, v0)"
    shaped(nodes, "bool[1] y", big=big)


def test_a_minus_one_under_allowzero_proves_no_dim_positive():
    text = """(float[N,S,W,2] x) => (float[N,S,?] y) {
        shape = Shape<end=2>(x)  target = Concat<axis=0>(shape, rest)  y = Reshape<allowzero=1>(x, target) }"""
    check(text, rest=[-1], sizes=[{"N": 2}, {"N": 0}][: 1 if IS_OLDEST_RUNTIME else 2])


@pytest.mark.parametrize(("factor", "is_constant"), [(2, True), (3, False)])
@pytest.mark.parametrize("mode", ["half_pixel", "align_corners"])
def test_a_resize_to_a_multiple_of_its_input_gets_constant_scales(factor, is_constant, mode):
    text = f"""(float[N,2,H,W] x) => (float[N,2,?,?] y) {{ shape = Shape(x)  sizes = Mul(shape, factors)
        y = Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, , , sizes) }}"""
    assert (check(text, factors=[1, 1, factor, 4]).ops == ["Resize"]) == is_constant


@pytest.mark.parametrize(
    ("shape", "mode"), [("N,2,H", "half_pixel"), ("N,2,H,W", "tf_crop_and_resize")], ids=["signal", "crop"]
)
def test_a_resize_that_keeps_its_sizes(shape, mode):
    count = len(shape.split(","))
    text = f"""(float[{shape}] x) => (float[{",".join("?" * count)}] y) {{ shape = Shape(x)  sizes = Mul(shape, factors)
        y = Resize<coordinate_transformation_mode="{mode}">(x, roi, , sizes) }}"""
    roi = [0.0] * count + [1.0] * (count - 1) + [0.5]
    assert "Shape" in check(text, factors=[1] * (count - 1) + [2], roi=roi).ops


def test_a_vector_of_indices_is_not_written_size_by_size():
    detour = "  ".join(f"d{step + 1} = Add(d{step}, v1)" for step in range(30))
    nodes = f"d0 = Neg(m)  {detour}  z = Neg(d30)  y = Mul(n, steps)"
    assert shaped(nodes, "int64[12] y, int64[1] z", steps=list(range(12))).ops.count("Mul") <= 2
