"""Wrong rules are planted beside the real ones, and must be caught, named and dropped."""

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.values import constant
from onnxopt.rewrite import Stage, const, op, rule
from onnxopt.rules import catalog
from tests.kit import FakeTimer, assert_same, batchnorm, feed_for, model, optimize, run, weights


def optimize_with(planted, proto, **options):
    # The planted rules are about Softplus, so nothing else may rewrite it.
    others = (each for each in catalog() if each.name != "softplus_by_exp")
    return optimize(proto, rules=(*others, *planted), **options)


@rule(op("Softplus", "x"))
def softplus_as_relu(g, x):
    return g.replace(g.op("Relu", x))


@rule(op("Elu", "x", name="node"))
def elu_slightly_off(g, node, x):
    return g.replace(g.op("Elu", x, alpha=1.05)) if operand(node, "alpha") == 1 else None


@rule(op("Flatten", "x"))
def batch_frozen(g, x):
    return g.replace(g.op("Reshape", x, [1, -1]))


@rule(op("Softplus", "x"))
def does_not_load(g, x):
    return g.replace(g.op("com.microsoft.NoSuchOp", x))


def network(middle="Softplus(n)", last="Identity(f)", output="float[N,?] y", **parts):
    text = f"""(float[N,3,H,W] x) => ({output}) {{
        c = Conv(x, w)  n = BatchNormalization(c, gamma, beta, mean, var)  m = {middle}
        d = Conv(m, v)  r = Relu(d)  p = GlobalAveragePool(r)  f = Flatten(p)  y = {last} }}"""
    return model(text, w=weights(4, 3, 1, 1), v=weights(6, 4, 1, 1), **batchnorm(4), **parts)


@pytest.mark.parametrize(
    ("planted", "middle", "place"),
    [
        (softplus_as_relu, "Softplus(n)", "m"),
        (elu_slightly_off, "Elu(n)", "m"),
        (batch_frozen, "Elu(n)", "f"),
        (does_not_load, "Softplus(n)", "m"),
    ],
)
def test_wrong_rule_is_caught_named_and_dropped(planted, middle, place):
    before = network(middle)
    after, report = optimize_with([planted], before)
    assert [(each.id, each.rule) for each in report.rollbacks] == [(f"{planted.name}@{place}", planted.name)]
    applied = {rewrite.rule for rewrite in report.rewrites}
    assert planted.name not in applied
    assert {"fold_batchnorm", "fuse_activation"} <= applied
    assert report.check.method == "end to end"
    feed = feed_for(before, {})
    assert_same(run(before, feed), run(after, feed))


def test_rule_that_is_wrong_again_and_again_is_dropped_whole():
    steps = " ".join(f"a{i} = Sin(b{i})  b{i + 1} = Softplus(a{i})" for i in range(6))
    _, report = optimize_with([softplus_as_relu], model(f"(float[N,8] b0) => (float[N,8] b6) {{ {steps} }}"))
    assert [each.whole_rule for each in report.rollbacks] == [False, True]
    assert not report.rewrites


@pytest.mark.parametrize(
    "last", ["y = Sigmoid(low)", "y = Softmax(low)", "e = Exp(low)  s = ReduceSum(e, one)  y = Div(e, s)"]
)
def test_fault_behind_a_saturated_output_is_caught(last):
    text = f"(float[N,3] x) => (float[N,3] y) {{ m = Softplus(x)  low = Sub(m, far)  {last} }}"
    _, report = optimize_with([softplus_as_relu], model(text, far=[30.0, 60.0, 70.0], one=[1]))
    assert "before it saturates" in report.rollbacks[0].reason


def test_floats_before_an_argmax_decide():
    _, report = optimize_with([elu_slightly_off], network("Elu(n)", "ArgMax<axis=1>(f)", "int64[N,1] y"))
    assert [each.rule for each in report.rollbacks] == ["elu_slightly_off"]


def test_flip_of_a_near_tie_is_no_fault():
    @rule(op("Mul", op("Div", "x", "k"), "k"))
    def cancel_division(g, x, k):
        return g.replace(g.op("Identity", x))

    text = """(float[N,64] x) => (int64[N,64] y) {
        a = Div(x, k)  b = Mul(a, k)  left = Unsqueeze(b, last)  right = Unsqueeze(x, last)
        both = Concat<axis=2>(left, right)  y = ArgMax<axis=2, keepdims=0>(both) }"""
    _, report = optimize_with([cancel_division], model(text, k=49.0, last=[2]))
    assert "cancel_division" in {rewrite.rule for rewrite in report.rewrites}
    assert (report.rollbacks, report.check.method) == ([], "by region")


def test_each_region_is_checked_round_a_custom_op():
    text = """(float[N,3,8,8] x) => (float[N,4,8,8] y) {
        u = vendor.Unknown(x)  c = Conv(u, w)  n = BatchNormalization(c, gamma, beta, mean, var)  y = Softplus(n) }"""
    _, report = optimize_with(
        [softplus_as_relu], model(text, domains={"vendor": 1}, w=weights(4, 3, 1, 1), **batchnorm(4))
    )
    assert [each.rule for each in report.rollbacks] == ["softplus_as_relu"]
    assert [rewrite.rule for rewrite in report.rewrites] == ["fold_batchnorm"]
    assert (report.check.method, report.check.regions_checked, report.timing) == ("by region", 1, None)


def test_random_ops_get_the_same_noise():
    text = (
        "(float[N,8] x) => (float[N,8] y) { i = Identity(x)  noise = RandomNormalLike(i)  y = Add(x, noise) }"
    )
    after, report = optimize_with([], model(text))
    assert (report.check.method, report.check.largest_error) == ("end to end", 0)
    assert not any(attribute.name == "seed" for node in after.graph.node for attribute in node.attribute)


def test_ill_conditioned_model_is_checked_by_region():
    @rule(op("Mul", op("Mul", "x", const("a")), const("b")))
    def merge_factors(g, x, a, b):
        return g.replace(g.op("Mul", x, constant(a) * constant(b)))

    text = "(float[N,64] x) => (float[N,64] y) { a = Mul(x, k)  b = Mul(a, far)  y = Sin(b) }"
    _, report = optimize_with([merge_factors], model(text, k=1.37, far=1e5))
    assert (report.rollbacks, report.check.method, report.check.regions_checked) == ([], "by region", 1)
    assert "ill-conditioned" in report.check.notes[0]


def test_rule_that_raises_costs_only_its_own_rewrite():
    @rule(op("Softplus"))
    def broken(g):
        raise IndexError("oops")

    _, report = optimize_with([broken], network())
    assert [(fault.rule, fault.reason) for fault in report.faults] == [("broken", "IndexError: oops")]
    assert "fold_batchnorm" in {rewrite.rule for rewrite in report.rewrites}


@rule(op("Softplus", "x"))
def slow_softplus(g, x):
    tail = g.op("Log", g.op("Add", g.op("Exp", g.op("Neg", g.op("Abs", x))), np.float32(1)))
    return g.replace(g.op("Add", g.op("Relu", x), tail))


@pytest.mark.parametrize(("tune", "rolled_back"), [(1, ["slow_softplus"]), (0, [])])
def test_slower_result_loses_the_rule_that_made_it_so(tune, rolled_back):
    timer = FakeTimer(lambda content, *_: 2e-3 if b"Exp" in content else 1e-3)
    _, report = optimize_with([slow_softplus], network(), timer=timer, tune=tune, skip=["conv"])
    assert [each.rule for each in report.rollbacks] == rolled_back
    assert report.timing.outcome == ("no change" if tune else "slower")
    assert "fold_batchnorm" in {rewrite.rule for rewrite in report.rewrites}


def with_function(proto, text):
    header = '<domain: "local", opset_import: ["": 17, "vendor": 1]>'
    proto.functions.append(onnx.parser.parse_function(f"{header} {text}"))
    return proto


@pytest.mark.parametrize(
    "first",
    [
        "u = local.f(x)",
        """u = If(yes) <then_branch = a () => (float[N,8] t) { t = vendor.Unknown(x) },
                        else_branch = b () => (float[N,8] e) { e = Neg(x) }>""",
        """dead = vendor.Unknown(x)
           u = If(yes) <then_branch = a () => (float[N,8] t) { t = RandomNormalLike(x) },
                        else_branch = b () => (float[N,8] e) { e = Neg(x) }>""",
    ],
)
def test_region_that_cannot_be_repeated_is_not_blamed(first):
    text = f"(float[N,8] x) => (float[N,8] y) {{ {first}  y = Softplus(u) }}"
    proto = model(text, domains={"vendor": 1, "local": 1}, yes=True)
    with_function(proto, "f (a) => (b) { b = vendor.Unknown(a) }")
    _, report = optimize_with([softplus_as_relu], proto)
    assert [each.rule for each in report.rollbacks] == ["softplus_as_relu"]
    assert (report.check.regions_checked, report.check.regions_unchecked) == (0, 1)


@pytest.mark.parametrize("body", ["b = Sin(a)", "b = Sin(a)  dead = vendor.Unknown(a)"])
def test_regions_are_checked_past_a_function_and_a_dead_custom_op(body):
    text = """(float[N,8] x) => (float[N,8] y) { dead = vendor.Unknown(x)
        u = If(yes) <then_branch = a () => (float[N,8] t) { t = local.f(x) },
                     else_branch = b () => (float[N,8] e) { e = Neg(x) }>
        y = Softplus(u) }"""
    proto = with_function(
        model(text, domains={"vendor": 1, "local": 1}, yes=True), f"f (a) => (b) {{ {body} }}"
    )
    _, report = optimize_with([softplus_as_relu], proto)
    assert [each.rule for each in report.rollbacks] == ["softplus_as_relu"]
    assert "inline_branch" in {rewrite.rule for rewrite in report.rewrites}


def test_rounding_by_an_earlier_rewrite_is_not_blamed_on_a_later_one():
    @rule(op("Sign", "x"), stage=Stage.FUSE)
    def sign_of_negation(g, x):
        return None if kind(x.producer()) == "Neg" else g.replace(g.op("Neg", g.op("Sign", g.op("Neg", x))))

    @rule(op("Softsign", "x"), stage=Stage.RUNTIME)
    def spelled_out(g, x):
        return g.replace(g.op("Mul", x, g.op("Reciprocal", g.op("Add", g.op("Abs", x), 1))))

    text = """(float[N,64] x) => (float[N,64] y) { dead = vendor.Unknown(x)
        a = Softsign(x)  m = Abs(x)  n = Add(m, one)  b = Div(x, n)  d = Sub(a, b)
        s = Sign(d)  i = Identity(s)  y = Sin(i) }"""
    _, report = optimize_with([sign_of_negation, spelled_out], model(text, domains={"vendor": 1}, one=1.0))
    assert not report.rollbacks
    assert {"sign_of_negation", "spelled_out"} <= {rewrite.rule for rewrite in report.rewrites}


def test_outputs_that_show_nothing_prove_nothing():
    text = "(float[N,8] x) => (float[N,8] y) { s = Softplus(x)  n = Sub(low, s)  y = Sqrt(n) }"
    _, report = optimize_with([softplus_as_relu], model(text, low=-1.0))
    assert [each.rule for each in report.rollbacks] == ["softplus_as_relu"]
    assert report.check.method == "by region" and "not finite" in report.check.notes[0]


def test_result_must_load_where_the_original_loads_but_accepts_no_input():
    text = "(float[N,8] x) => (float[?,?] y) { g = Gather(x, far)  y = Softplus(g) }"
    _, report = optimize_with([does_not_load], model(text, far=[10**6]))
    assert [each.rule for each in report.rollbacks] == ["does_not_load"]


def test_regions_are_checked_on_an_input_that_shows_the_difference():
    @rule(op("Softsign", "x"))
    def two_rows_only(g, x):
        return g.replace(g.op("Slice", g.op("Div", x, g.op("Add", g.op("Abs", x), 1)), [0], [2]))

    text = "(float[N,8] x) => (float[?,8] y) { s = Softsign(x)  y = Round(s) }"
    _, report = optimize_with([two_rows_only], model(text))
    assert [each.rule for each in report.rollbacks] == ["two_rows_only"]
    assert report.check.method == "end to end"


def test_flip_before_a_final_sigmoid_is_no_fault():
    text = """(float[N,64] x) => (float[N,64] y) {
        a = Div(x, k)  b = Mul(a, k)  d = Sub(b, x)  s = Sign(d)  y = Sigmoid(s) }"""
    proto = model(text, k=49.0)
    other = model("(float[N,64] x) => (float[N,64] y) { s = Sub(x, x)  y = Sigmoid(s) }")
    assert not optimize_with([], proto)[1].rollbacks
    assert onnxopt.verify(proto, other).outcome == "undecided"


@pytest.mark.parametrize(("shapes", "rows"), [({}, 64), ({"item": (5, 8)}, 5)])
def test_broadcast_is_timed_at_a_real_batch(shapes, rows):
    text = "(float[N,8] user, float[N,8] item) => (float[N,8] y) { u = Sin(user)  y = Add(u, item) }"
    _, report = optimize_with([], model(text), broadcast=["user"], shapes=shapes)
    assert report.timing.shapes == {"user": (rows, 8), "item": (rows, 8)}


def test_a_fault_that_the_outputs_hide_is_caught_inside():
    text = (
        "(float[N,8] x) => (float[N,8] y) { s = Softplus(x)  m = MatMul(s, w)  d = Sub(m, far)  y = Relu(d) }"
    )
    _, report = optimize_with([softplus_as_relu], model(text, w=weights(8, 8), far=100.0))
    assert [each.id for each in report.rollbacks] == ["softplus_as_relu@s"]
    assert report.check.method == "end to end"


def test_the_search_for_a_slowdown_comes_to_an_end():
    def slow_rule(name, op_type):
        def slower(g, x):
            exp, inverse = g.op("Exp", x), g.op("Exp", g.op("Neg", x))
            sinh, cosh = (g.op("Mul", g.op(join, exp, inverse), 0.5) for join in ("Sub", "Add"))
            return g.replace({"Sinh": sinh, "Cosh": cosh, "Tanh": g.op("Div", sinh, cosh)}[op_type])

        slower.__name__ = name
        return rule(op(op_type, "x"))(slower)

    planted = [slow_rule(f"slow_{each.lower()}", each) for each in ("Tanh", "Sinh", "Cosh")]
    proto = model("(float[N,8] x) => (float[N,8] y) { s = Sin(x)  t = Tanh(s)  u = Sinh(t)  y = Cosh(u) }")
    timer = FakeTimer(lambda content, *_: 2e-3 if b"Exp" in content else 1e-3)
    _, report = optimize(proto, rules=planted, timer=timer, tune=1)
    assert len(report.rollbacks) == 2 and report.timing.outcome == "slower"
