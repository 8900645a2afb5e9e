import numpy as np
import pytest

from tests.kit import check, not_on_the_oldest_runtime, weights

W, B = weights(6, 8), weights(8)


def test_matmul_and_add_become_gemm():
    text = "(float[N,6] x, float[N,8] c) => (float[N,8] y) { p = MatMul(x, w) y = Add(b, p) }"
    check(text, w=W, b=B, becomes=["Gemm"])


def test_addend_that_may_enlarge_the_product_stays():
    text = "(float[M,6] x, float[N,8] c) => (float[?,8] y) { p = MatMul(x, w) y = Add(p, c) }"
    check(text, w=W, sizes=[{"M": 1, "N": 3}], declines="may be larger")


def test_integers_have_no_gemm():
    text = "(int32[N,6] x) => (int32[N,8] y) { p = MatMul(x, w) y = Add(p, b) }"
    check(text, w=np.ones((6, 8), np.int32), b=np.ones(8, np.int32), becomes=["MatMul", "Add"])


def test_transposes_join_gemm():
    text = """(float[6,N] a, float[6,8] b) => (float[N,8] y) {
        s = Transpose(a) t = Transpose(b) y = Gemm<transB=1>(s, t) }"""
    check(text, becomes=["Gemm"])


@pytest.mark.parametrize(
    ("gemm", "shape", "becomes"),
    [
        ("Gemm(f, w, b)", [2, 3, 8], ["MatMul", "Add"]),
        ("Gemm<transB=1>(f, wt)", [2, 3, 8], ["MatMul"]),
        ("Gemm<alpha=2.0>(f, w, b)", [2, 3, 8], ["Reshape", "Gemm", "Reshape"]),
        ("Gemm(f, w, b)", [3, 2, 8], ["Reshape", "MatMul", "Add"]),
        ("Gemm(f, w, b)", [2, 6, 4], ["Reshape", "Gemm", "Reshape"]),
        ("Gemm(f, w, rows)", [2, 3, 8], ["Reshape", "Gemm", "Reshape"]),
    ],
)
def test_gemm_between_reshapes(gemm, shape, becomes):
    text = f"(float[2,3,6] x) => (float{shape} y) {{ f = Reshape(x, flat) p = {gemm} y = Reshape(p, shape) }}"
    check(text, w=W, wt=W.T, b=B, rows=W, flat=[-1, 6], shape=shape, becomes=becomes)


@pytest.mark.parametrize(
    ("equation", "a", "b", "y", "becomes"),
    [
        ("bhid,bhjd->bhij", "N,2,3,4", "N,2,5,4", "N,2,3,5", ["Transpose", "MatMul"]),
        ("bij, bjk -> bik", "N,3,4", "1,4,5", "N,3,5", ["MatMul"]),
        ("...i,ij->...j", "N,3,4", "4,5", "N,3,5", ["MatMul"]),
        ("kj,ik", "4,5", "N,4", "N,5", ["MatMul"]),
        ("ij,j->i", "N,4", "4", "N", ["MatMul"]),
        ("bhid,hdj->bhij", "N,2,3,4", "2,4,5", "N,2,3,5", ["MatMul"]),
        ("bihd,bjhd->bhij", "N,3,2,4", "N,5,2,4", "N,2,3,5", ["Transpose", "Transpose", "MatMul"]),
        ("ijk,jkl->il", "N,3,4", "3,4,5", "N,5", ["Einsum"]),
        ("bi,bi->b", "N,4", "N,4", "N", ["Einsum"]),
        ("ii,ij->j", "4,4", "4,5", "5", ["Einsum"]),
        ("ij,jk->ik", "N,1", "4,5", "N,5", ["Einsum"]),
    ],
)
def test_einsum(equation, a, b, y, becomes):
    text = f'(float[{a}] a, float[{b}] b) => (float[{y}] y) {{ y = Einsum<equation="{equation}">(a, b) }}'
    check(text, becomes=becomes, options={"only": "matmul"})


@not_on_the_oldest_runtime("fails on the original")
def test_einsum_of_one_operand():
    check(
        '(float[N,2,3] a) => (float[3,N,2] y) { y = Einsum<equation="ijk->kij">(a) }', becomes=["Transpose"]
    )
    check('(float[N,2,3] a) => (float[3,N] y) { y = Einsum<equation="ijk->ki">(a) }', becomes=["Einsum"])


def projected(body, outputs="float[N,?,?] y", **parts):
    text = f"(float[N,3,6] x, float[N,3,8] z) => ({outputs}) {{ p = MatMul(x, w) q = Add(b, p) {body} }}"
    return check(text, w=W, b=B, s=0.3, options={"only": "matmul"}, **parts).ops


def test_scale_crosses_a_transpose():
    assert projected("t = Transpose<perm=[0,2,1]>(q) y = Mul(t, s)") == ["MatMul", "Add", "Transpose"]


def test_scale_stays_where_others_would_see_it():
    assert "Mul" in projected("t = Neg(q) y = Mul(t, s)", "float[N,3,8] y, float[N,3,8] q")
    assert "Mul" in projected("t = Neg(q) m = Mul(t, s) y = Add(m, q)")
    assert "Mul" in projected("t = Add(q, z) y = Mul(t, s)")
    assert "Mul" in projected("t = Relu(q) y = Mul(t, s)")
    assert "Div" in projected("t = Mul(q, q) y = Div(t, s)")


def test_scale_goes_into_one_part_of_a_split():
    body = "l, r = Split<axis=-1>(q) m = Mul(r, s) y = Sub(l, m)"
    assert projected(body) == ["MatMul", "Add", "Split", "Sub"]
    assert "Mul" in projected("l, r, o = Split<axis=1>(q) m = Mul(r, s) y = Sum(l, m, o)")


def test_scale_of_some_columns_does_not_pass_shared_weights():
    text = """(float[N,40] x) => (float[N,20] y, float[N,40] z) {
        h = MatMul(x, first) p = MatMul(h, shared) z = MatMul(x, shared)
        l, r = Split<axis=-1>(p) m = Mul(r, s) y = Sub(l, m) }"""
    assert "Mul" in check(text, first=weights(40, 40), shared=weights(40, 40, seed=1), s=0.3).ops


def test_scale_crosses_a_rotation():
    body = """l, r = Split<axis=-1>(q) n = Neg(r) c = Concat<axis=-1>(n, l)
        u = Mul(z, q) v = Mul(c, z) a = Add(u, v) y = Div(a, s)"""
    assert "Div" not in projected(body)


def test_scale_crosses_a_matmul():
    keys = "t = Transpose<perm=[0,2,1]>(z) k = Mul(t, s)"
    assert "Mul" not in projected(f"{keys} y = MatMul(q, k)")
    assert projected(f"{keys} r = Relu(q) m = Mul(r, s) y = MatMul(m, k)").count("Mul") == 1
