import numpy as np
import pytest
from onnx import helper

from onnxopt.graph.protos import all_nodes
from tests.kit import CHECKED, assert_same, check, model, rewrite, run, weights

BOTH = ({"N": 1, "c": True}, {"N": 3, "c": False})
LOCAL = {"domains": {"local": 1}}


def branches(yes, no, condition="c", outputs="y", types=("float[] p", "float[] q")):
    return f"""{outputs} = If({condition}) <then_branch = yes () => ({types[0]}) {{ {yes} }},
        else_branch = no () => ({types[1]}) {{ {no} }}>"""


def flow(nodes, y="float[N,4] y", functions="", sizes=BOTH, **parts):
    return check(f"(float[N,4] x, bool c) => ({y}) {{ {nodes} }} {functions}", sizes=sizes, **parts)


def every_op(result):
    return [node.op_type for node in all_nodes(result.proto)]


@pytest.mark.parametrize(("truth", "op"), [(True, "Sin"), (False, "Cos")])
def test_a_constant_if_is_its_branch(truth, op):
    flow(branches("p = Sin(x)", "q = Cos(x)", "k"), k=truth, becomes=[op])


def test_a_condition_on_static_dims_is_constant():
    nodes = "s = Shape(x)  w = Gather(s, one)  k = Greater(w, one)  " + branches(
        "p = Sin(x)", "q = Cos(x)", "k"
    )
    flow(nodes, one=1, becomes=["Sin"])


def test_branches_that_use_one_name_for_their_own_weights():
    first = branches("w = Constant<value_float=2.0>()  t = Pow(w, x)  p = Sin(t)", "q = Neg(x)", "k", "a")
    second = branches("w = Constant<value_float=3.0>()  t = Pow(w, a)  p = Cos(t)", "q = Neg(a)", "k")
    proto = model(f"(float[N,4] x) => (float[N,4] y) {{ {first} {second} }}", k=True)
    check(proto, becomes=["Pow", "Sin", "Pow", "Cos"])


def test_large_weights_and_inner_ifs_come_along():
    inner = branches(
        "m = MatMul(x, w)  p = ReduceMax<axes=[1]>(m)", "q = ReduceMin<axes=[1]>(x)", outputs="r"
    )
    nodes = branches(inner, "s = Neg(x)", "k", types=("float[] r", "float[] s"))
    proto = model(f"(float[N,4] x, bool c) => (float[N,?] y) {{ {nodes} }}", k=True, w=weights(4, 9000))
    helper.get_node_attr_value(proto.graph.node[0], "then_branch").initializer.append(
        proto.graph.initializer.pop()
    )
    assert every_op(check(proto, sizes=BOTH)) == ["If", "MatMul", "ReduceMax", "ReduceMin"]


def test_a_kept_value_holds_its_branch_in_place():
    flow(
        branches("t = Sin(x)  p = Cos(t)", "q = Neg(x)", "k"),
        k=True,
        options={"keep": ["t"]},
        declines="t is kept",
    )


def test_an_unread_unknown_op_holds_its_branch_in_place():
    nodes = branches("t = acme.Log(x)  p = Cos(x)", "q = Neg(x)", "k")
    result = rewrite(model(f"(float[N,4] x) => (float[N,4] y) {{ {nodes} }}", k=True, domains={"acme": 1}))
    assert "Log" in every_op(result)


def test_rules_reach_into_branches():
    result = flow(
        branches("n = Neg(w)  t = Transpose(x)  u = Transpose(t)  p = Add(u, n)", "q = Cos(x)"), w=weights(4)
    )
    assert every_op(result) == ["If", "Add", "Cos"]


def test_an_if_loses_unread_and_common_results():
    types = ("float[] p, float[] p2, float[] p3", "float[] q, float[] q2, float[] q3")
    bodies = ("p = Sin(x)  p2 = Exp(x)  p3 = Identity(x)", "q = Cos(x)  q2 = Abs(x)  q3 = Identity(x)")
    result = flow(branches(*bodies, outputs="a, b, d", types=types) + "  y = Div(a, d)")
    assert every_op(result) == ["If", "Div", "Sin", "Cos"]


SQUEEZE = "s = Shape(x)  d = Gather(s, last)  k = Equal(d, one)  " + branches(
    "p = Squeeze(x, last)", "q = Identity(x)", "k", "a"
)


def test_a_branch_whose_rank_cannot_work_is_never_taken():
    text = f"(float[N,4,T] x) => (float[N,3] y) {{ {SQUEEZE}  r = Relu(a)  y = Gemm(r, w) }}"
    result = check(text, last=[-1], one=[1], w=weights(4, 3), sizes=[{"N": 2, "T": 1}])
    assert sorted(result.ops) == ["Gemm", "Relu", "Squeeze"]


def test_branches_of_two_ranks_stay_if_both_can_work():
    text = f"(float[N,4,T] x) => (float y) {{ {SQUEEZE}  y = ReduceSum<keepdims=0>(a) }}"
    assert "If" in check(text, last=[-1], one=[1], sizes=[{"T": 1}, {"T": 2}]).ops


def test_a_loop_on_constants_that_reads_an_input():
    nodes = """y = Loop(three, yes, w) <body = b (int64 i, bool go, float[] acc) => (bool more, float[] next) {
        more = Identity(go)  t = Sin(acc)  next = Add(t, x) }>"""
    flow(nodes, three=3, yes=True, w=weights(1, 4), becomes=["Loop"])


def test_a_loop_loses_steady_states_and_unread_rows():
    nodes = """a, b, rows = Loop(three, "", x, w) <body = b (int64 i, bool go, float[] acc, float[] k)
        => (bool more, float[] next, float[] same, float[] row) {
        more = Identity(go)  next = Mul(acc, k)  same = Identity(k)  row = Exp(acc) }>  y = Add(a, b)"""
    result = flow(nodes, three=3, w=weights(4))
    assert every_op(result) == ["Loop", "Add", "Identity", "Mul"]


def test_a_shape_that_changes_from_trip_to_trip_is_not_folded():
    nodes = """all, y = Loop(three, "", w) <body = b (int64 i, bool go, float[] acc) => (bool more, float[] next, int64 n) {
        more = Identity(go)  n = Size(acc)  next = Concat<axis=0>(acc, acc) }>"""
    assert "Size" in every_op(flow(nodes, "int64[3] y", three=3, w=weights(2)))


def test_a_state_hides_the_outer_constant_of_its_name():
    nodes = """last, y = Scan(w, x) <num_scan_inputs=1, body = b (float[4] w, float[4] row) => (float[4] next, float[4] out) {
        t = Sin(w)  next = Add(t, row)  out = Neg(next) }>"""
    assert "Sin" in every_op(flow(nodes, w=weights(4)))


def function(text, opset=17):
    return f'<domain: "local", opset_import: ["": {opset}, "local": 1]> {text}'


def test_each_call_gets_its_own_attributes():
    body = """F <a, k: float = 3.0> (v) => (x) { y = Elu<alpha: float = @a>(v)  c = Constant<value_float: float = @k>()
        x = Pow(c, y) }"""
    nodes = "t = local.F<a=0.2, k=2.0>(x)  y = local.F(t)"
    result = flow(nodes, functions=function(body), ir=9, becomes=["Elu", "Pow"] * 2, **LOCAL)
    assert not result.proto.functions


def test_calls_within_calls_and_absent_arguments():
    functions = function("G (v, low) => (r) { r = Clip(v, low) }") + function(
        "F (v) => (r) { s = Sin(v)  r = local.G(s) }"
    )
    result = flow("y = local.F(x)", functions=functions, **LOCAL)
    assert "Sin" in result.ops
    assert not result.proto.functions


def test_a_function_with_a_branch_is_called_twice():
    yes = "k = Constant<value_float=2.0>()  p = Pow(k, v)"
    body = function(f"F (v, flag) => (r) {{ {branches(yes, 'q = Cos(v)', 'flag', 'r')} }}")
    flow("t = local.F(x, c)  y = local.F(t, c)", functions=body, becomes=["If", "If"], **LOCAL)


def test_a_function_of_another_opset_stays():
    body = function("F (v) => (r) { r = Softmax(v) }", opset=11)
    result = rewrite(model(f"(float[N,2,4] x) => (float[N,2,4] y) {{ y = local.F(x) }} {body}", **LOCAL))
    assert result.ops == ["F"]
    assert "another opset" in result.reasons


@pytest.mark.parametrize(
    ("nodes", "becomes"),
    [
        ("q = SequenceConstruct(x, s)  y = SequenceAt(q, last)", "Sin"),
        (
            "e = SequenceEmpty()  p = SequenceInsert(e, x)  q = SequenceInsert(p, s, last)  y = ConcatFromSequence<axis=1>(q)",
            "Sin Concat",
        ),
        ("p = SequenceConstruct(x, s)  q = SequenceErase(p)  y = SequenceAt(q, last)", "Identity"),
        ("q = SequenceConstruct(x, s)  n = SequenceLength(q)  f = Cast<to=1>(n)  y = Pow(f, x)", "Pow"),
        ("q = SplitToSequence<axis=1>(x, three)  y = SequenceAt(q, last)", "Split"),
        ("q = SplitToSequence(x, three)  y = SequenceAt(q, zero)", "Slice"),
        ("q = SplitToSequence(x, three)  y = SequenceAt(q, last)", "SplitToSequence SequenceAt"),
        ("q = SplitToSequence<keepdims=0>(x)  r = SequenceAt(q, last)  y = Add(x, r)", "Gather Add"),
        (
            "q = SequenceConstruct(x, s)  i = Cast<to=7>(c)  y = SequenceAt(q, i)",
            "Sin SequenceConstruct Cast SequenceAt",
        ),
        ("o = Optional(s)  y = OptionalGetElement(o)", "Sin"),
        ("o = Optional(s)  h = OptionalHasElement(o)  y = Where(h, x, s)", "Identity"),
    ],
)
def test_detours(nodes, becomes):
    flow(f"s = Sin(x)  {nodes}", "float[?,?] y", last=-1, zero=0, three=3, becomes=becomes.split())


def test_stacking_a_sequence():
    nodes = "s = Sin(x)  q = SequenceConstruct(x, s)  y = ConcatFromSequence<axis=-1, new_axis=1>(q)"
    assert "Concat" in flow(nodes, "float[N,4,2] y").ops


def test_a_sequence_that_is_an_output_is_neither_folded_nor_split():
    flow("y = SequenceConstruct(w, w)", "seq(float[4]) y", w=weights(4), becomes=["SequenceConstruct"])
    flow("y = SplitToSequence<axis=1>(x)", "seq(float[N,1]) y", becomes=["SplitToSequence"])


def test_an_optional_input_is_asked_at_run_time():
    text = "(optional(float[2]) o) => (bool y) { y = OptionalHasElement(o) }"
    check(text, sizes=(), becomes=["OptionalHasElement"])


def test_a_branch_that_gives_gemm_a_vector_can_work():
    nodes = "s = Shape(x)  d = Gather(s, zero)  k = Equal(d, one)  " + branches(
        "p = Squeeze(x, zero)", "q = Neg(x)", "k", "a"
    )
    text = f"(float[N,4] x) => (float[N,3] y) {{ {nodes}  y = Gemm(a, w) }}"
    assert "If" in check(text, zero=[0], one=[1], w=weights(4, 3)).ops
    CHECKED.clear()  # With the batch fixed at 1, a mutant would break the standard on every input.


def test_a_split_of_width_one_that_drops_its_axis_stays():
    nodes = "q = SplitToSequence<axis=1, keepdims=0>(x, one)  r = SequenceAt(q, one)  z = Shape(r)"
    check(
        f"(float[N,4] x) => (int64[?] z) {{ {nodes} }}",
        one=1,
        becomes=["SplitToSequence", "SequenceAt", "Shape"],
    )


TRIMMED = "s = Shape(x)  w = Gather(s, one)  e = Sub(w, one)  t = Slice(x, zero, e, one)  "
MISFITS = {"one": [1], "zero": [0], "w3": weights(3, 4), "w2": weights(2, 4)}
INNER = branches("a = MatMul(t, w2)", "b = Add(t, w2)", outputs="q", types=("float[] a", "float[] b"))


@pytest.mark.parametrize(
    "idle",
    [
        "q = MatMul(t, w2)",
        "q = com.microsoft.FusedMatMul(t, w2)",
        "q = Concat<axis=0>(t, x)",
        "z = Sub(e, e)  d = Div(w, z)  f = Cast<to=1>(d)  q = Mul(x, f)",
        INNER,
    ],
)
def test_a_branch_that_cannot_take_the_proven_dims_goes(idle):
    nodes = TRIMMED + branches("p = MatMul(t, w3)", idle)
    flow(
        nodes,
        sizes=[{"N": 2, "c": True}],
        becomes=["Slice", "MatMul"],
        domains={"com.microsoft": 1},
        **MISFITS,
    )


def test_an_idle_branch_loses_a_declaration_that_the_proven_dims_contradict():
    nodes = TRIMMED + branches("p = MatMul(t, w3)", "q = Relu(t)", types=("float[N,4] p", "float[N,4] q"))
    flow(nodes, sizes=[{"N": 2, "c": True}], becomes=["Slice", "If"], **MISFITS)


def test_proven_dims_are_not_declared_to_a_branch_that_cannot_take_them():
    nodes = TRIMMED + branches("p = MatMul(t, w3)", "q = MatMul(t, w2)")
    result = flow(nodes, sizes=[{"N": 2, "c": True}], options={"only": ["dead_node"]}, **MISFITS)
    assert "If" in result.ops


def test_fixed_shapes_rule_out_the_branch_for_other_shapes():
    nodes = branches("p = MatMul(x, w3)", "q = MatMul(x, w2)")
    proto = model(f"(float[N,K] x, bool c) => (float[N,4] y) {{ {nodes} }}", **MISFITS)
    after, feed = rewrite(proto, fix_shapes={"x": (1, 2)}), {"x": weights(1, 2), "c": np.array(False)}
    assert_same(run(proto, feed), run(after.proto, feed, optimized=True))


def test_a_loop_whose_body_cannot_take_the_proven_dims_makes_no_trip():
    body = (
        "body (int64 i, bool go, float[] a) => (bool on, float[] b) { on = Identity(go)  b = MatMul(t, w2) }"
    )
    nodes = f'{TRIMMED} n = Cast<to=7>(c)  l = Loop(n, "", x) <body = {body}>  y = Neg(l)'
    flow(nodes, sizes=[{"N": 2, "c": False}], becomes=["Neg"], **MISFITS)


@pytest.mark.parametrize(("opset", "copies"), [(13, 0), (14, 1)])
def test_equal_sequences_of_a_branch_merge_only_where_an_identity_takes_them(opset, copies):
    lists = ("seq(float[N,4]) p, seq(float[N,4]) q", "seq(float[N,4]) u, seq(float[N,4]) v")
    twins = "p = SequenceConstruct(x)  q = SequenceConstruct(x)"
    others = "u = SequenceConstruct(x, x)  v = SequenceConstruct(x)"
    joins = "k = ConcatFromSequence<axis=0>(a)  l = ConcatFromSequence<axis=0>(b)  y = Concat<axis=0>(k, l)"
    result = flow(branches(twins, others, outputs="a, b", types=lists) + joins, "float[?,4] y", opset=opset)
    assert every_op(result).count("Identity") == copies


def test_equal_maps_stay_apart():
    zipped = "ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(x)"
    outputs = "seq(map(int64, float[])) y, seq(map(int64, float[])) z"
    text = f"(float[N,2] x) => ({outputs}) {{ y = {zipped}  z = {zipped} }}"
    check(text, domains={"ai.onnx.ml": 1}, becomes=["ZipMap", "ZipMap"], declines="does not take its type")
