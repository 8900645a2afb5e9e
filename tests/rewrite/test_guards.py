"""What the driver refuses, or repairs, for every rule."""

import numpy as np
import onnx_ir as ir
import pytest

from onnxopt.graph.values import constant
from onnxopt.rewrite import WHOLE_GRAPH, Stage, const, op, rule
from tests.kit import model, rewrite, run, weights
from tests.rewrite.engine import abs_of_neg, double_neg, drive, driver_for, finish

BRANCHES = (
    "If(c) <then_branch = t () => (float[2] p) {{ {} }}, else_branch = e () => (float[2] q) {{ q = Sin(x) }}>"
)


def graph(nodes, outputs="float[2] y"):
    return f"(float[2] x, bool c) => ({outputs}) {{ {nodes} }}"


def test_a_fused_node_is_named_after_its_parts_and_keeps_the_value_name():
    after = drive(graph("n = Neg(x)  a = Abs(n)  y = Sin(a)"), abs_of_neg)
    assert (after.ops, after.node("Abs").name, after.node("Abs").output) == (["Abs", "Sin"], "n+a", ["a"])


@pytest.mark.parametrize(
    ("text", "keep", "reason"),
    [
        (graph("n = Neg(x)  a = Abs(n)  y = Add(a, n)"), [], "n is also read by y"),
        (graph("n = Neg(x)  y = Abs(n)", "float[2] y, float[2] n"), [], "n is an output"),
        (graph("n = Neg(x)  y = Abs(n)"), ["n"], "n is kept"),
        (graph(f"n = Neg(x)  a = Abs(n)  y = {BRANCHES.format('p = Add(a, n)')}"), [], "n is also read by p"),
        (graph(f"n = Neg(x)  y = {BRANCHES.format('p = Abs(n)')}"), [], "it would move work into a subgraph"),
    ],
)
def test_an_inner_node_that_must_stay(text, keep, reason):
    driver = driver_for(text, [abs_of_neg], keep=keep)
    driver.run(Stage.SIMPLIFY)
    assert (finish(driver).rules, finish(driver).reasons) == ([], reason)
    assert all(use.node.graph for value in driver.model.values() for use in value.uses())


@pytest.mark.parametrize(
    ("first", "becomes"), [("s = Sin(x)  a = Neg(s)", ["Sin", "Cos"]), ("a = Neg(x)", ["Identity", "Cos"])]
)
def test_a_kept_value_survives_under_its_name(first, becomes):
    after = drive(graph(f"{first}  b = Neg(a)  y = Cos(b)"), double_neg, keep=["b"])
    assert after.ops == becomes and after.proto.graph.node[0].output == ["b"]


def test_a_branch_does_not_return_an_outer_value():
    after = drive(graph(f"s = Sin(x)  y = {BRANCHES.format('a = Neg(s)  p = Neg(a)')}"), double_neg)
    assert [node.op_type for node in after.attribute("If", "then_branch").node] == ["Identity"]


def test_an_op_that_the_opset_or_the_target_lacks():
    for kind in ("Gelu", "com.microsoft.QuickGelu"):
        newer = rule(op("Relu", "x"))(lambda g, x, kind=kind: g.replace(g.op(kind, x)))
        assert f"it needs {kind}" in drive(graph("y = Relu(x)"), newer).reasons


@pytest.mark.parametrize(("second", "fires"), [("Sin(a)", True), ("Mul(a, w)", False)])
def test_shared_weights_are_not_copied(second, fires):
    @rule(op("Sub", "x", const("w")))
    def sub_as_add(g, x, w):
        return g.replace(g.op("Add", x, -constant(w)))

    text = f"(float x) => (float[20000] y) {{ a = Sub(x, w)  y = {second} }}"
    after = drive(text, sub_as_add, parts={"w": weights(20_000)})
    assert ("Add" in after.ops, "would grow" in after.reasons) == (fires, not fires)
    assert len(after.proto.graph.initializer) == 1


def test_small_copies_of_a_shared_weight_are_bounded_together():
    @rule(op("Sub", "x", const("w")))
    def sub_as_add(g, x, w):
        return g.replace(g.op("Add", x, -constant(w)))

    chain = " ".join(f"h{k + 1} = Sub(h{k}, w)" for k in range(9))
    after = drive(f"(float h0) => (float[3000] h9) {{ {chain} }}", sub_as_add, parts={"w": weights(3000)})
    assert after.ops.count("Add") == 2
    assert "would grow by 36,000 bytes in all" in after.reasons


def test_a_rule_that_raises_costs_one_rewrite():
    @rule(op("Sin", "x"))
    def broken(g, x):
        return g.op("Cos", x).missing

    after = drive(graph("s = Sin(x)  n = Neg(s)  y = Abs(n)"), broken, abs_of_neg)
    assert after.ops == ["Sin", "Abs"] and "AttributeError" in after.journal.faults["broken"].reason


def test_what_only_the_patch_left_unread_goes_but_an_unknown_op_stays():
    @rule(op("Sub", "x", "x"))
    def zero(g, x):
        return g.replace(g.op("Identity", np.zeros(2, np.float32)))

    text = graph("u = my.Op(x)  a = Add(u, w)  b = Sin(a)  y = Sub(b, b)")
    after = drive(text, zero, parts={"w": 1.0, "domains": {"my": 1}})
    assert after.ops == ["Op", "Identity"] and "w" not in [
        tensor.name for tensor in after.proto.graph.initializer
    ]


def test_each_rule_for_the_whole_graph_sees_it_in_order():
    seen = []

    @rule(WHOLE_GRAPH)
    def swap_first(g, graph):
        first = graph[0]
        return (
            g.replace_values({first.outputs[0]: g.op("Cos", *first.inputs)})
            if first.op_type == "Sin"
            else None
        )

    @rule(WHOLE_GRAPH)
    def look(g, graph):
        seen.append([node.op_type for node in graph])

    drive(graph("s = Sin(x)  y = Exp(s)"), swap_first, look)
    assert seen[0] == ["Cos", "Exp"]


def test_a_patch_may_read_a_later_value():
    @rule(op("Abs", "x"))
    def borrow(g, x):
        return g.replace(g.op("Sqrt", g.model.value("square")))

    after = drive(graph("a = Abs(x)  square = Mul(x, x)  y = Add(a, square)"), borrow)
    assert after.ops == ["Mul", "Sqrt", "Add"]


def test_the_names_in_new_subgraphs_clash_with_nothing():
    @rule(op("Where", "c", "a", "b"))
    def branch(g, c, a, b):
        def body(value):
            node = ir.Node("", "Identity", [value], version=g.opset, outputs=[ir.Value(name="s")], name="s")
            return ir.Graph([], node.outputs, nodes=[node], name="body")

        return g.replace(g.op("If", c, then_branch=body(a), else_branch=body(b)))

    after = drive(graph("s = Sin(x)  y = Where(c, s, x)"), branch)
    outputs = [after.attribute("If", name).output[0].name for name in ("then_branch", "else_branch")]
    assert outputs == ["s_2", "s_3"]


def test_no_rule_writes_a_gather_of_rows_of_strings():
    text = "(string[2,2] x) => (string[2] y) { s = Slice(x, one, two, zero)  y = Squeeze(s, zero) }"
    proto = model(text, zero=np.array([0]), one=np.array([1]), two=np.array([2]))
    (row,) = run(rewrite(proto).proto, {"x": np.array([["a", "b"], ["c", "d"]], object)})
    assert row.tolist() == ["c", "d"]
