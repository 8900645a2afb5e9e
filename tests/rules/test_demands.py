import pytest

from tests.kit import check, weights

ORT = {"target": "ort-cpu"}


def after_two_strides(kernel):
    """Positions for the tokens that two Convs make, counted as torch.export does."""
    text = """(float[N,1,S] x) => (float[N,2,?] y) {
        a = Conv<strides=[4]>(x, first)  b = Conv<strides=[2]>(a, second)
        size = Shape(x)  length = Gather(size, two)  room = Add(length, less)  steps = Div(room, eight)
        count = Add(steps, one)  places = Range(zero, count, one)  real = Cast<to=1>(places)
        s = Add(b, real)  shape = Shape(b)  y = Expand(s, shape) }"""
    numbers = {"zero": 0, "one": 1, "two": 2, "eight": 8, "less": -kernel}
    sizes = [{"S": length} for length in (15, 22, 23, 40)]
    return text, {"first": weights(2, 1, 7), "second": weights(2, 2, 3), "sizes": sizes, **numbers}


def test_a_computed_length_is_that_after_the_convs():
    text, parts = after_two_strides(15)
    after = check(text, **parts)
    assert "floor_of_size" in after.rules and "Expand" not in after.ops


def test_a_dividend_that_may_be_negative_rounds_up():
    text, parts = after_two_strides(20)
    assert "floor_of_size" not in check(text, **parts | {"sizes": [{"S": 15}, {"S": 30}]}).rules


def heads(last):
    """A projection whose length is read off another input."""
    text = f"""(float[N,S,8] x, float[N,T] mask) => (float[?,?,?] y) {{
        size = Shape(mask)  split = Concat<axis=0>(size, heads)  whole = Concat<axis=0>(size, rest)
        p = MatMul(x, w)  r = Reshape<allowzero=1>(p, split)  s = Softmax(r)
        j = Reshape<allowzero=1>(s, whole)  y = {last} }}"""
    return text, {"w": weights(8, 8), "v": weights(8, 8, seed=1), "heads": [-1, 4], "rest": [-1]}


@pytest.mark.parametrize(("last", "is_demanded"), [("MatMul(j, v)", True), ("Abs(j)", False)])
def test_a_later_layer_fixes_the_number_of_heads(last, is_demanded):
    text, parts = heads(last)
    sizes = [{"S": 3, "T": 3}] if is_demanded else [{"S": 3, "T": 3}, {"S": 6, "T": 3}]
    after = check(text, options=ORT, sizes=sizes, **parts)
    assert ("demanded_reshape" in after.rules) == ("reshape_before_projection" in after.rules) == is_demanded


def test_a_conv_in_a_branch_demands_nothing_of_the_other_runs():
    text = """(float[1,1,S] x, bool c) => (float[?,?,?] y, int64[?] places) {
        y = If(c) <then_branch = a () => (float[?,?,?] p) { p = Conv(x, w) },
                   else_branch = b () => (float[?,?,?] q) { q = Abs(x) }>
        size = Shape(x)  length = Gather(size, two)  room = Sub(length, four)
        steps = Range(zero, room, one)  places = Shape(steps) }"""
    check(text, sizes=[{"S": 2, "c": False}], w=weights(1, 1, 5), zero=0, one=1, two=2, four=4)
