import itertools

import numpy as np
import pytest

from tests.kit import check, weights

END = 2**63 - 1
VECTORS = {f"v{n}".replace("-", "_"): [n] for n in range(-3, 7)} | {"end": [END], "front": [-END]}


def viewed(nodes, rank, becomes, x="float[N,1,4,6]", **parts):
    dims = f"[{','.join('?' * rank)}]" if rank else ""
    options = {"only": ["cleanup", "shapes", "views"]}
    text = f"({x} x) => (float{dims} y) {{ {nodes} }}"
    return check(text, becomes=becomes and becomes.split(), options=options, **{**VECTORS, **parts})


@pytest.mark.parametrize(
    ("nodes", "rank", "becomes"),
    [
        ("a = Squeeze(x, v1)  y = Unsqueeze(a, v1)", 4, "Identity"),
        ("a = Unsqueeze(x, v_1)  y = Unsqueeze(a, v_2)", 6, "Unsqueeze"),
        ("a = Flatten<axis=2>(x)  y = Unsqueeze(a, v2)", 3, "Reshape"),
        ("a = Transpose<perm=[0,2,1,3]>(x)  y = Squeeze(a, v2)", 3, "Squeeze"),
        ("a = Transpose<perm=[0,1,3,2]>(x)  y = Squeeze(a, v1)", 3, "Transpose Squeeze"),
        ("a = Squeeze(x, v1)  b = Sin(a)  y = Unsqueeze(b, v1)", 4, "Sin"),
        ("a = ReduceSum<keepdims=0>(x, v2)  y = Unsqueeze(a, v2)", 4, "ReduceSum"),
        ("a = ReduceSum(x, v_1)  y = Squeeze(a, v3)", 3, "ReduceSum"),
        ("a = ReduceSum<keepdims=0>(x, v2)  y = Unsqueeze(a, v3)", 4, "ReduceSum Unsqueeze"),
        ("a = Gather<axis=2>(x, v3)  y = Squeeze(a, v2)", 3, "Gather"),
        ("a = Gather<axis=2>(x, v3)  y = Flatten(a)", 2, "Gather Flatten"),
        ("a = Transpose<perm=[3,0,1,2]>(x)  y = Transpose(a)", 4, "Transpose"),
        ("a = Transpose(x)  y = Transpose(a)", 4, "Identity"),
        ("a = Slice(x, v_2, v_1, v3)  y = Squeeze(a, v3)", 3, "Gather"),
        ("a = Slice(x, v1, v3, v3)  y = Squeeze(a, v1)", 3, "Slice Squeeze"),
        ("a = Slice(x, v1, end, v3)  y = Slice(a, v0, v2, v2)", 4, "Slice"),
        ("a = Slice(x, v1, end, v0)  y = Slice(a, v1, v5, v0)", 4, "Slice"),
        ("a = Slice(x, v0, v_1, v0)  y = Slice(a, v1, end, v0)", 4, "Slice Slice"),
        ("a = Slice(x, v0, v2, v3)  b = Slice(x, v2, end, v3)  y = Concat<axis=-1>(a, b)", 4, "Identity"),
        ("a = Slice(x, v1, v2, v3)  b = Slice(x, v2, v5, v3)  y = Concat<axis=3>(a, b)", 4, "Slice"),
        ("a = Slice(x, v0, v2, v3)  b = Slice(x, v2, end, v3)  y = Concat<axis=3>(b, a)", 4, "Split Concat"),
        (
            "a = Slice(x, v0, v2, v3)  b = Slice(x, v3, end, v3)  y = Concat<axis=3>(a, b)",
            4,
            "Slice Slice Concat",
        ),
        ("a = Slice(x, v0, v4, v3)  b = Slice(x, v2, end, v3)  y = Add(a, b)", 4, "Slice Slice Add"),
        ("a, b = Split<axis=2>(x)  y = Concat<axis=2>(a, b)", 4, "Identity"),
        ("a, b = Split<axis=2>(x)  y = Concat<axis=3>(a, b)", 4, "Split Concat"),
        ("s = Sin(x)  a = Concat<axis=2>(x, s)  y = Concat<axis=-2>(s, a)", 4, "Sin Concat"),
        ("a = Concat<axis=2>(x, x)  y = Concat<axis=3>(a, a)", 4, "Concat Concat"),
        ("s = Sin(x)  c = Concat<axis=0>(x, s)  a, b = Split(c)  y = Sub(a, b)", 4, "Sin Sub"),
        ("s = Sin(x)  c = Concat<axis=2>(x, s)  y = Slice(c, v4, end, v2)", 4, "Sin"),
        ("s = Sin(x)  c = Concat<axis=2>(x, s)  y = Slice(c, v1, v3, v2)", 4, "Slice"),
        ("s = Sin(x)  c = Concat<axis=2>(x, s)  y = Slice(c, v3, v5, v2)", 4, "Sin Concat Slice"),
        ("s = Sin(x)  c = Concat<axis=2>(s, x)  y = Gather<axis=2>(c, v_3)", 4, "Gather"),
        ("s = Sin(x)  c = Concat<axis=0>(x, s)  y = Gather(c, v1)", 4, "Sin Concat Gather"),
        ("y = Gather<axis=1>(x, v_1)", 4, "Identity"),
    ],
)
def test_chains(nodes, rank, becomes):
    viewed(nodes, rank, becomes)


def test_a_zero_in_a_target_copies_from_the_tensor_before_it():
    viewed("a = Reshape(x, p)  y = Reshape(a, q)", 4, "Reshape", p=[0, 3, 8], q=[0, 0, 2, -1])
    nodes = "a = Unsqueeze(x, v0)  y = Reshape(a, q)"
    viewed(nodes, 4, "Unsqueeze Reshape", "float[N,M,6]", q=[0, 0, 2, -1])


def test_a_zero_that_is_a_size_stays_one():
    nodes = "a = Reshape<allowzero=1>(x, p)  y = Reshape<allowzero=1>(a, q)"
    viewed(nodes, 2, "Reshape", "float[3,0,2]", p=[0, 7], q=[0, 5])


def test_negative_axes_count_in_the_rank_of_their_own_op():
    viewed("a = Squeeze<axes=[-1]>(x)  y = Squeeze<axes=[-2]>(a)", 2, "Squeeze", "float[N,1,3,1]", opset=11)


def test_every_pair_of_slices_of_one_axis():
    cuts = [(1, END, 1), (-1, -END, -1), (0, -1, 2), (4, 0, -2), (-9, 3, 1), (-9, -END, -1)]
    for (a, b, c), (d, e, f) in itertools.product(cuts, repeat=2):
        bounds = {name: [n] for name, n in zip("abcdef", (a, b, c, d, e, f), strict=True)}
        result = viewed(
            "s = Slice(x, a, b, v3, c)  y = Slice(s, d, e, v3, f)", 4, None, sizes=[{"N": 1}], **bounds
        )
        assert len(result.ops) == 1 or (c, f) != (1, 1)


def test_gathers_compose():
    viewed("a = Gather<axis=3>(x, p)  y = Gather<axis=-1>(a, q)", 4, "Gather", p=[5, -2, 0], q=[-1, 1])
    viewed("a = Gather<axis=3>(x, p)  y = Gather<axis=2>(a, q)", 4, "Gather Gather", p=[5, 1], q=[1, 0])
    viewed("y = Gather<axis=2>(x, p)", 4, "Gather", p=[0, 2, 1, 3])


def test_pads_add_up_where_they_fill_alike():
    pads = {"p": [0, 0, 1, 0, 0, 0, 0, 2], "crop": [0, 0, -1, 0, 0, 0, 0, 0], "fill": 2.0}
    viewed("a = Pad(x, p, fill)  y = Pad(a, p, fill)", 4, "Pad", **pads)
    viewed("a = Pad(x, p, fill)  y = Pad(a, p)", 4, "Pad Pad", **pads)
    viewed("a = Pad(x, crop)  y = Pad(a, p)", 4, "Pad Pad", **pads)
    viewed('a = Pad<mode="reflect">(x, p)  y = Pad<mode="reflect">(a, p)', 4, "Pad Pad", **pads)


def test_an_unsqueeze_passes_a_pad_only_to_a_purpose():
    viewed("a = Squeeze(x, v1)  b = Pad(a, p)  y = Unsqueeze(b, v_3)", 4, "Pad", p=[0, 1, 2, 0, 3, 0])
    viewed("b = Pad(x, p)  y = Unsqueeze(b, v1)", 5, "Pad Unsqueeze", p=[0] * 7 + [1])


def test_an_expand_goes_where_the_op_broadcasts_anyway():
    viewed("s = Shape(x)  e = Expand(w, s)  y = Sub(e, x)", 4, "Sub", w=weights(6))
    viewed("s = Shape(x)  e = ConstantOfShape<value=float[1] {3}>(s)  y = Sub(e, x)", 4, "Sub")
    viewed("e = Expand(x, p)  y = Sub(e, w)", 4, "Expand Sub", p=[3, 1, 1], w=weights(6))
    viewed("e = Expand(x, p)  y = Expand(e, q)", 5, "Expand", p=[3, 1, 1], q=[2, 1, 1, 1, 1])


@pytest.mark.parametrize(
    ("source", "middle", "becomes"),
    [
        ("float", 11, "Identity"),
        ("float16", 11, "Cast"),
        ("bool", 7, "Cast"),
        ("int32", 7, "Cast"),
        ("float", 10, "Cast Cast"),
        ("float", 6, "Cast Cast"),
        ("float", 9, "Cast Cast"),
        ("int64", 11, "Cast Cast"),
        ("int8", 2, "Cast Cast"),
    ],
)
def test_casts_merge_only_if_the_first_loses_nothing(source, middle, becomes):
    viewed(f"a = Cast<to={middle}>(x)  y = Cast<to=1>(a)", 2, becomes, f"{source}[N,8]")


def test_a_cast_from_float_does_not_wrap_like_one_from_an_integer():
    text = "(int16[N,8] x) => (int8[N,8] y) { a = Cast<to=1>(x)  y = Cast<to=3>(a) }"
    check(text, becomes=["Cast", "Cast"], declines="second Cast may overflow")


def test_cast_like_needs_only_the_type():
    viewed("y = CastLike(x, w)", 2, "Cast", "int32[N,8]", w=np.float32(1))


def test_huge_steps_do_not_overflow():
    viewed("a = Slice(x, v0, p, v0, p)  y = Slice(a, v0, p, v0, p)", 4, "Slice", p=[2**40])


STACK = """(float[N,3,4] a, float[N,3,4] b, float[%s] w) => (float[%s] y) {
    p = Unsqueeze(a, axis)  q = Unsqueeze(b, axis)  stack = Concat<axis=%d>(p, q)  %s }"""
WEIGHED = "product = Mul(w, stack)  y = ReduceSum<keepdims=0>(product, axis)"


@pytest.mark.parametrize(
    ("w", "y", "axis", "nodes", "fires"),
    [
        ("1", "N,3,4", 1, "y = ReduceSum<keepdims=0>(stack, axis)", True),
        ("N,2,3,1", "N,3,4", 1, WEIGHED, True),
        ("2", "N,3,4", -1, WEIGHED, True),
        ("3,4", "N,3,4", 1, WEIGHED, False),
        ("N,1,3,1", "N,3,4", 1, WEIGHED, False),
        ("1", "N,1,3,4", 1, "y = ReduceSum(stack, axis)", False),
        ("1", "N,2,4", 1, "y = ReduceSum<keepdims=0>(stack, v2)", False),
    ],
)
def test_sum_of_stack(w, y, axis, nodes, fires):
    options = {"target": "ort-cpu", "only": ["sum_of_stack"]}
    assert bool(check(STACK % (w, y, axis, nodes), options=options, axis=[axis], v2=[2]).rules) == fires


@pytest.mark.parametrize(("last", "is_one"), [([-1, 2, 4, 3], True), ([-1, 2, 3, 4], False)])
def test_a_transpose_between_reshapes_of_other_axes(last, is_one):
    text = """(float[N,2,3,4] x) => (float[N,2,?,?] y) {
        j = Reshape(x, first)  t = Transpose<perm=[0,2,1]>(j)  y = Reshape(t, last) }"""
    assert (check(text, first=[-1, 3, 4], last=last).ops == ["Transpose"]) == is_one


def test_keys_are_transposed_in_the_dims_in_which_they_are_multiplied():
    text = """(float[N,4,5,4] q, float[N,2,2,3,4] x) => (float[N,4,5,3] y) {
        j = Reshape(x, first)  t = Transpose<perm=[0,2,1]>(j)  k = Reshape(t, last)  y = MatMul(q, k) }"""
    check(text, first=[-1, 3, 4], last=[-1, 4, 4, 3], becomes=["Reshape", "Transpose", "MatMul"])
